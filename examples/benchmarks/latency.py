"""The FastPERT paper's tables 2 and 3, its sweep of lambda and its paired t-test.

    python examples/benchmarks/latency.py boutique trainticket simulator
    python examples/benchmarks/latency.py --alibaba CALLS_FOLDER METRICS_FOLDER

Named data sets use rolling splits: train on the first 50, 60, 70, 80 and 90% in time, test on the
next tenth, and pool the errors. Alibaba's files get PERT-GNN's filters and the paper's split: 75%
to train and 10% to stop early, then 15% to test.
"""

from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
from common import load_tables, parser_for, show, timed
from latency_models import GBDT, FastPERT, PerAPI
from scipy import stats
from sklearn.model_selection import KFold

import fastpert as fp

LAMBDAS = (0, 1e-5, 1e-4, 4e-4, 1e-3, 1e-2, 1e-1, 1)
PAPER_COUNTS = {"paper, 2021": (1_750_000, 65), "paper, 2022": (1_500_000, 1084)}


def paper(**changes: object) -> Callable[[], FastPERT]:
    return lambda: FastPERT(fp.FastPERTRegressor.from_paper(**changes))


def table_2(gnn_epochs: int) -> dict[str, Callable]:
    models = {
        "per-API mean": lambda: PerAPI("mean"),
        "per-API median, p95": lambda: PerAPI("quantiles"),
        "GBDT": lambda: GBDT(quantiles=False),
        "GBDT, quantile loss": lambda: GBDT(quantiles=True),
        "ProjectPERT": paper(paths="longest"),
        "FastPERT as published": paper(),
        "fastpert default": lambda: FastPERT(fp.FastPERTRegressor()),
    }
    if gnn_epochs:
        from pert_gnn import PERTGNN

        models["PERT-GNN"] = lambda: PERTGNN(gnn_epochs)
    return models


def score(make: Callable, splits: Iterable[tuple[fp.Traces, fp.Traces]]) -> dict[str, float]:
    """Pool a model's errors. MAE and MAPE are its median's, where it has one; times are sums."""
    frames, outputs, training, inference = [], [], 0.0, 0.0
    for train, test in splits:
        model = make()
        training += timed(model.fit, train)[1]
        output, seconds = timed(model.predict, test)
        frames, outputs, inference = [*frames, test.frame], [*outputs, output], inference + seconds
    frame, (mean, median, p95) = pd.concat(frames), np.vstack(outputs).T
    errors = fp.latency_errors(frame, median, {0.95: p95}).iloc[-1]
    return {
        "MAPE %": 100 * errors["mape"],
        "MAE ms": errors["mae_ms"],
        "deviance": fp.latency_errors(frame, mean).iloc[-1]["deviance"],
        "p95 pinball": errors["p95_pinball_ms"],
        "p95 covers %": 100 * errors["p95_coverage"] if np.isfinite(p95).all() else np.nan,
        "train s": training,
        "predict s": inference,
    }


def compare(models: dict, splits: list) -> pd.DataFrame:
    return pd.DataFrame({name: score(make, splits) for name, make in models.items()}).T


def t_tests(traces: fp.Traces, models: dict) -> pd.DataFrame:
    """Test, one-sided and paired over five folds of consecutive requests, against GBDT."""
    folds = [(traces[train], traces[test]) for train, test in KFold(5).split(traces)]
    names = ("GBDT", "FastPERT as published", "fastpert default")
    scores = {name: pd.DataFrame([score(models[name], [fold]) for fold in folds]) for name in names}
    rows = {
        (name, error): stats.ttest_rel(
            scores[name][error], scores["GBDT"][error], alternative="less"
        )[:2]
        for name in names[1:]
        for error in ("MAPE %", "MAE ms")
    }
    return pd.DataFrame(rows, ["t", "p"]).T


def report(name: str, traces: fp.Traces, splits: list, gnn_epochs: int) -> None:
    models = table_2(gnn_epochs)
    show(f"{name}: table 2", compare(models, splits))
    schemes = {paths: paper(paths=paths) for paths in ("entry", "longest", "all", "critical")}
    show(f"{name}: table 3", compare(schemes, splits).iloc[:, :3])
    sweep = {weight: paper(task_weight=weight) for weight in LAMBDAS}
    show(f"{name}: lambda", compare(sweep, splits).iloc[:, :3])
    show(f"{name}: paired t-test against GBDT", t_tests(traces, models))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("names", nargs="*", help="boutique, trainticket, hotrod or simulator")
    parser.add_argument("--alibaba", nargs=2, metavar=("CALLS", "METRICS"))
    parser.add_argument("--gnn-epochs", type=int, default=100, help="0 leaves PERT-GNN out")
    arguments = parser.parse_args()
    for name in arguments.names:
        traces = fp.TracePERTGraph().build(*load_tables(name, arguments.data))
        traces = traces[~traces.frame["error"]]
        report(name, traces, list(fp.rolling_splits(traces)), arguments.gnn_epochs)
    if arguments.alibaba:
        calls, metrics = arguments.alibaba
        filters = fp.TracePERTGraph(min_coverage=0.6, min_traces=101)
        traces = filters.build(fp.read_alibaba(calls), fp.read_alibaba_metrics(metrics))
        counts = PAPER_COUNTS | {"these files": (len(traces), traces.frame["api"].nunique())}
        print(traces.report)
        show("After the filters", pd.DataFrame(counts, ["traces", "APIs"]).T)
        report("Alibaba", traces, [traces.split(0.85)], arguments.gnn_epochs)


if __name__ == "__main__":
    main()
