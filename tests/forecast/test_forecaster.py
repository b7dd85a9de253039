import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from support import ROOT, T0

import fastpert as fp

STEP = pd.Timedelta("5min")
MODELS = ["auto", "boosting", "linear", "last", "lstm", "transformer"]


def series(values, name="a"):
    return pd.DataFrame(
        {"series": name, "time": T0 + STEP * np.arange(len(values)), "efficiency": values}
    )


def workloads(count, steps=500, seed=0):
    """Noisy hourly cycles of any level and size."""
    rng, t = np.random.default_rng(seed), np.arange(steps)
    return pd.concat(
        [
            series(
                10 ** rng.uniform(-2, 2)
                * (5 + np.sin(t * np.pi / 6 + rng.uniform(0, 6)) + rng.normal(0, 0.3, steps)),
                f"w{seed}-{i}",
            )
            for i in range(count)
        ],
        ignore_index=True,
    )


@pytest.fixture(scope="module")
def fitted():
    return {
        name: fp.SLOForecaster(name, epochs=4 if name in MODELS[-2:] else 60).fit(workloads(10))
        for name in MODELS
    }


@pytest.mark.parametrize("name", MODELS)
def test_unseen_series_are_forecast_with_calibrated_intervals(fitted, name):
    errors = fp.forecast_errors(fitted[name].backtest(workloads(6, seed=1)))
    assert errors["coverage"].between(0.85, 0.95).all()
    assert (errors["skill"] == 0).all() if name == "last" else (errors["skill"] > 0.3).all()
    assert errors["lag"].tolist() == ([1, 2, 3] if name == "last" else [0, 0, 0])


@pytest.mark.parametrize("name", MODELS)
def test_backtest_equals_predict_and_nothing_looks_ahead(fitted, name):
    frame = workloads(2, 420, seed=2).sample(frac=0.93, random_state=0)
    backtest = fitted[name].backtest(frame, above=5)
    for origin in backtest["origin"].unique()[[0, 40, 350]]:
        expected = backtest[backtest["origin"] == origin]
        altered = frame.assign(efficiency=frame["efficiency"].mask(frame["time"] > origin, 99))
        for table in (
            fitted[name].predict(frame[frame["time"] <= origin], above=5),
            fitted[name].backtest(altered, above=5),
            fitted[name].predict(altered, now=origin, above=5),
        ):
            columns = list(expected.columns[:-2])
            pd.testing.assert_frame_equal(
                expected[columns[:3]].merge(table)[columns],
                expected[columns].reset_index(drop=True),
                rtol=1e-4,
                atol=1e-5,
            )


def test_a_model_that_does_worse_than_the_last_value_loses_trust():
    zigzag = series(5 + np.arange(3000) % 2 + np.random.default_rng(0).normal(0, 0.01, 3000))
    walk = series(100 + np.random.default_rng(1).normal(size=600).cumsum())
    guarded, blind = (
        fp.SLOForecaster.from_paper("lstm", epochs=2, trust=trust).fit(zigzag)
        for trust in (True, False)
    )
    late = guarded.backtest(walk).tail(1500)
    assert blind.score(walk) < -10
    assert fp.forecast_errors(late)["skill"].min() > -0.1
    assert (late["status"] == "distrusted").mean() > 0.9


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", MODELS[-2:])
def test_a_model_trained_on_a_gpu_is_reproducible_and_runs_on_a_cpu(name, tmp_path):
    frame, state = workloads(6, seed=1), torch.cuda.get_rng_state()
    model, twin = (
        fp.SLOForecaster(name, epochs=4, device="cuda").fit(workloads(10)) for _ in range(2)
    )
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert model.score(frame) > 0.3
    model.save(tmp_path / "m")
    expected = model.predict(frame)["forecast"]
    for other in (twin, fp.load(tmp_path / "m").set_params(device="cpu")):
        np.testing.assert_allclose(other.predict(frame)["forecast"], expected, rtol=1e-3)


def test_breach_probability_is_calibrated(fitted):
    frame = workloads(1, 2000, seed=3)
    high, low = frame["efficiency"].quantile([0.85, 0.1])
    table = fitted["auto"].backtest(frame, above=high, below=low)
    breached = ~table["actual"].between(low, high)
    for _, rows in table.groupby(pd.cut(table["breach_probability"], 3), observed=True):
        assert breached[rows.index].mean() == pytest.approx(
            rows["breach_probability"].mean(), abs=0.08
        )


def test_every_history_gets_an_answer_with_a_status(fitted):
    good = workloads(1, 100, seed=4)
    cases = {
        "ok": good,
        "stale": good[:60],
        "short": good[-5:],
        "flat": good.assign(efficiency=0.4),
        "gaps": good.drop([90, 91]),
        "irregular": pd.concat([good, good[-3:]]),
        "empty": good.assign(efficiency=np.nan),
    }
    table = (
        fitted["auto"]
        .predict(pd.concat(rows.assign(series=name) for name, rows in cases.items()))
        .set_index("series")
    )
    assert (table["status"] == table.index).all()
    assert (table["reason"] != "").tolist() == (table.index != "ok").tolist()
    assert table["forecast"].isna().tolist() == (table.index == "empty").tolist()
    assert table.loc["flat", "forecast"].tolist() == [0.4] * 3
    assert table.loc["stale", "p95"].isna().all()
    assert table.loc["irregular", "forecast"].tolist() == pytest.approx(
        table.loc["ok", "forecast"].tolist()
    )
    assert (
        fitted["auto"].predict(good, now=good["time"].max() + 10 * STEP)["status"].tolist()
        == ["stale"] * 3
    )
    assert fitted["auto"].predict(good[:0]).empty


def test_jitter_and_finer_rows_change_nothing(fitted):
    frame = workloads(1, 100, seed=5)
    jittered = frame.assign(
        time=frame["time"]
        + pd.to_timedelta(np.random.default_rng(0).integers(-20, 20, 100), unit="s")
    )
    finer = pd.concat(
        [frame.assign(time=frame["time"] + pd.Timedelta(minutes=m)) for m in range(5)]
    )
    for table in (jittered, finer):
        np.testing.assert_allclose(
            fitted["linear"].predict(table)["forecast"], fitted["linear"].predict(frame)["forecast"]
        )


def test_too_little_history_falls_back_to_the_last_value():
    frame = series([1.0, 2, 4]).drop(columns="series")
    with pytest.warns(fp.FastPERTWarning, match="too few"):
        assert fp.SLOForecaster().fit(frame).predict(frame)["forecast"].tolist() == [4] * 3


def test_any_target_and_a_column_that_leads_it():
    rng = np.random.default_rng(0)
    queue = rng.normal(size=3001)
    frame = (
        series(50 + queue[:-1])
        .rename(columns={"efficiency": "cost"})
        .assign(queue=queue[1:], noise=rng.normal(size=3000))
    )
    model = fp.SLOForecaster("linear", target="cost", horizon=1, lookback=6).fit(frame[:2000])
    assert (model.features_, model.step_) == (["queue"], STEP)
    assert model.score(frame[2000:]) > 0.6
    with pytest.warns(fp.FastPERTWarning, match="lacks 'queue'"):
        assert model.score(frame[2000:].drop(columns="queue")) > 0


def test_a_daily_cycle_is_used():
    day = np.where(np.isin(np.arange(288), [17, 100, 101, 230]), 9.0, 1)
    frame = series(np.tile(day, 16) + np.random.default_rng(0).normal(0, 0.05, 16 * 288))
    model = fp.SLOForecaster("boosting").fit(frame)
    assert model.predict(frame[: 15 * 288 + 17])["forecast"][0] > 6


def test_scores_by_hand():
    table = pd.DataFrame(
        {
            "series": "a",
            "step": 1,
            "forecast": [1.0, 2, 5],
            "actual": [1.0, 5, 1],
            "last": [7.0, 5, 9],
            "p5": 0,
            "p95": 2,
        }
    )
    row = fp.forecast_errors(table).loc[1]
    rmse = (25 / 3) ** 0.5
    assert row[:5].tolist() == pytest.approx([rmse, 100 * rmse / (7 / 3), 7 / 3, 0.5, 2 / 3])


def test_the_papers_tables_and_training_range():
    frame = series(np.append(np.random.default_rng(0).uniform(2, 3, 150), np.full(20, 50)))
    lstm, transformer = (
        fp.SLOForecaster.from_paper(name, epochs=1).fit(frame) for name in ("lstm", "transformer")
    )
    assert lstm.fitted_.weights["body.lstm.weight_hh_l0"].shape == (4 * 50, 50)
    assert transformer.fitted_.weights["body.encoder.7.self_attn.inward.0.weight"].shape == (
        10 * 3,
        8,
    )
    assert lstm.predict(frame)["forecast"].between(2, 3).all()


@pytest.mark.parametrize(
    "params",
    [
        {"model": "lstm", "filters": 4, "bidirectional": True, "layers": 2, "dropout": 0.1},
        {"model": "transformer", "lookback": 7, "horizon": 1},
        {"model": "auto", "horizon": 1},
    ],
)
def test_fits_are_reproducible_and_leave_global_state_alone(params, capfd):
    frame, before = workloads(2, 200), (torch.get_rng_state(), np.random.get_state()[1].copy())  # noqa: NPY002
    model = fp.SLOForecaster(**params, epochs=2).fit(frame)
    pd.testing.assert_frame_equal(clone(model).fit(frame).predict(frame), model.predict(frame))
    assert torch.equal(before[0], torch.get_rng_state())
    np.testing.assert_array_equal(before[1], np.random.get_state()[1])  # noqa: NPY002
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("name", MODELS)
def test_saved_and_pickled_forecasters_answer_the_same(fitted, name, tmp_path):
    frame = workloads(2, 80, seed=6)
    expected = fitted[name].predict(frame)
    fitted[name].save(tmp_path / "m")
    for other in (fp.load(tmp_path / "m"), pickle.loads(pickle.dumps(fitted[name]))):
        pd.testing.assert_frame_equal(other.predict(frame), expected)


@pytest.mark.parametrize("name", ["auto", "lstm", "transformer"])
def test_version_1_files_still_open(name):
    expected = pd.read_json(ROOT / "tests/files/v1-answers.json", typ="series")[name]
    table = fp.load(ROOT / f"tests/files/v1-{name}.fastpert").predict(
        series(5 + np.sin(np.arange(400) * np.pi / 6))
    )
    assert table[["forecast", "p95"]].iloc[-1].tolist() == pytest.approx(expected, rel=1e-4)


def test_grid_search_cuts_every_series_by_time():
    frame = workloads(4, 400).sample(frac=1, random_state=0)
    for train, test in fp.SeriesTimeSplit(3).split(frame):
        assert (
            frame.iloc[train].groupby("series")["time"].max()
            < frame.iloc[test].groupby("series")["time"].min()
        ).all()
    search = GridSearchCV(
        fp.SLOForecaster(), {"model": ["last", "linear"]}, cv=fp.SeriesTimeSplit(2)
    ).fit(frame)
    assert search.best_params_ == {"model": "linear"}


def test_tuning_stops_poor_trials_early():
    start = fp.SLOForecaster("boosting", epochs=90, learning_rate=0.002, units=8)
    best, trials = fp.tune(start, workloads(3, 300), 8, {"learning_rate": [0.001, 0.1]})
    assert (best.learning_rate, best.validation_error_) == (0.1, trials["validation_error"].min())
    assert trials["stopped_early"].any()


def test_bad_input_is_explained():
    for params, message in [
        ({"model": "arima"}, "'lstm'"),
        ({"target": "cost"}, "no column 'cost'"),
        ({"horizon": 0}, "at least 1"),
        ({"model": "lstm", "device": "tpu9"}, "device="),
    ]:
        with pytest.raises(fp.InputError, match=message):
            fp.SLOForecaster(**params).fit(workloads(1))


@pytest.mark.parametrize(
    "first",
    [
        "import torch, lightgbm",
        "import lightgbm, torch",
        "import sys; sys.meta_path.insert(0, NoTorch())",
    ],
)
def test_torch_is_optional_and_imports_in_either_order(first):
    code = f"""
class NoTorch:
    def find_spec(self, name, *_):
        if name == "torch":
            raise ModuleNotFoundError(name)
{first}
import fastpert as fp, numpy as np, pandas as pd
time = pd.date_range("2024", periods=200, freq="min")
frame = pd.DataFrame({{"time": time, "efficiency": np.sin(range(200))}})
for name in ("auto", "lstm"):
    print(len(fp.SLOForecaster(name, epochs=1).fit(frame).predict(frame)))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.split() == (["3"] if "NoTorch" in first else ["3", "3"])
    assert ('pip install ".[neural]"' in result.stderr) == ("NoTorch" in first)


@pytest.mark.filterwarnings("ignore:Of .* rows")
def test_real_machines_beat_the_last_value(data):
    frame = fp.efficiency(pd.read_parquet(data / "bitbrains/usage.parquet"))
    names = frame["series"].unique()
    train, test = (
        frame[frame["series"].isin(names[::4])].groupby("series").head(2500),
        frame[frame["series"].isin(names[1::8])].groupby("series").tail(1000),
    )
    assert fp.SLOForecaster().fit(train).score(test) > 0.18


def test_a_stand_in_for_an_untrained_model_says_so():
    history = workloads(1, steps=40)
    with pytest.warns(fp.FastPERTWarning, match="too few"):
        forecast = fp.SLOForecaster("linear").fit(history).predict(history)
    assert set(zip(forecast["status"], forecast["trust"], strict=True)) == {("untrained", 0)}


@pytest.mark.parametrize("name", ["service", "machine"])
def test_series_under_another_name_are_not_averaged(name):
    with pytest.raises(fp.InputError, match=f"'{name}' tells its rows apart"):
        fp.SLOForecaster("last").fit(workloads(2).rename(columns={"series": name}))
    fp.SLOForecaster("last").fit(workloads(1).rename(columns={"series": name}))
