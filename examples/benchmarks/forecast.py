"""The forecasting paper's tables IV and V, on the public data at hand.

    python examples/benchmarks/forecast.py ours paper peers

`ours` trains each model on half of Bitbrains' machines and tests it on the others, and "auto" also
on half of Google's jobs. `paper` trains tables II and III on one machine, as the paper does on one
job. `peers` needs `pip install neuralforecast chronos-forecasting`.

Table IV is the paper's own test series, which no model here has seen. Table V is unseen machines.
"""

import numpy as np
import pandas as pd
from common import parser_for, show, timed
from workloads import bitbrains, google, papers_job

import fastpert as fp

PAPERS_RMSE = {
    "paper's LSTM": (0.0029, 0.0038, 0.0049),
    "paper's Transformer": (0.0029, 0.004, 0.005),
}
STEPS = [1, 2, 3]


def summary(backtest: pd.DataFrame, seconds: float = np.nan) -> dict[str, float]:
    errors = fp.forecast_errors(backtest)
    row = {f"RMSE t+{step}": errors.loc[step, "rmse"] for step in STEPS}
    row |= {f"% t+{step}": errors.loc[step, "rmse_percent"] for step in STEPS}
    row["over last"] = np.exp(np.log(1 - errors["skill"]).mean())
    return row | {"covers %": 100 * errors.get("coverage", pd.Series()).mean(), "train s": seconds}


def run(
    models: dict, train: pd.DataFrame, test: pd.DataFrame, job: pd.DataFrame, title: str
) -> None:
    four, five = {}, {}
    for name, model in models.items():
        seconds = timed(model.fit, train)[1]
        four[name], five[name] = (
            summary(model.backtest(job)),
            summary(model.backtest(test), seconds),
        )
    four |= {
        name: dict(zip(four[next(iter(models))], rmse, strict=False))
        for name, rmse in PAPERS_RMSE.items()
    }
    show(f"Table IV, trained on {title}", pd.DataFrame(four).T.dropna(axis=1, how="all"))
    show(f"Table V, trained on {title}", pd.DataFrame(five).T)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("parts", nargs="+", choices=["ours", "paper", "peers"])
    arguments = parser.parse_args()
    (train, test), job = bitbrains(arguments.data), papers_job(arguments.data)
    if "ours" in arguments.parts:
        models = {
            m: fp.SLOForecaster(m)
            for m in ("last", "linear", "boosting", "auto", "lstm", "transformer")
        }
        run(models, train, test, job, "Bitbrains")
        run({"auto": fp.SLOForecaster()}, *google(arguments.data), job, "Google")
    if "paper" in arguments.parts:
        # The paper's job has no other columns here, so the models get the target alone.
        models = {m: fp.SLOForecaster.from_paper(m, features=[]) for m in ("lstm", "transformer")}
        run(models, train[train["series"] == train["series"].iloc[0]], test, job, "one machine")
    if "peers" in arguments.parts:
        import peers

        peers.compare(train, test, summary)


if __name__ == "__main__":
    main()
