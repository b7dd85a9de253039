import copy

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk
from support import fit, two_services

import fastpert as fp

CPU = np.random.default_rng(0).uniform(0.1, 0.7, 100)


def ratios(traces):
    errors = fp.evaluate_rolling(fp.FastPERTRegressor(), traces).loc["(all)"]
    return {
        name: errors[name] / errors[f"baseline_{name}"]
        for name in ("deviance", "p50_pinball_ms", "p95_pinball_ms")
    }, errors


def test_errors_equal_scikit_learns():
    rng = np.random.default_rng(0)
    actual, mean, upper, weight = rng.uniform(1, 9, (4, 200))
    actual[:5] = 0
    frame = pd.DataFrame(
        {"api": rng.choice(["a", "b"], 200), "latency_ms": actual, "sample_weight": weight}
    )
    errors = fp.latency_errors(frame, mean, {0.9: upper})
    mae = sk.mean_absolute_error(actual, mean, sample_weight=weight)
    assert errors.loc["(all)"].to_dict() == pytest.approx(
        {
            "requests": 200,
            "zero_latencies": 5,
            "mae_ms": mae,
            "mape": sk.mean_absolute_percentage_error(
                actual[5:], mean[5:], sample_weight=weight[5:]
            ),
            "wape": mae / np.average(actual, weights=weight),
            "deviance": sk.mean_poisson_deviance(actual, mean, sample_weight=weight),
            "p90_pinball_ms": sk.mean_pinball_loss(actual, upper, alpha=0.9, sample_weight=weight),
            "p90_coverage": np.average(actual <= upper, weights=weight),
        }
    )
    a = frame["api"] == "a"
    assert errors.loc["a", "mae_ms"] == pytest.approx(
        np.average(np.abs(actual - mean)[a], weights=weight[a])
    )


def test_rolling_splits_test_each_later_tenth_once(traces):
    sizes = [
        (len(train), len(test), train.start.max() <= test.start.min())
        for train, test in fp.rolling_splits(traces)
    ]
    assert sizes == [(n, 2000, True) for n in range(10_000, 20_000, 2000)]


def test_without_signal_the_model_matches_the_baseline(tables):
    spans, metrics = tables
    found = []
    for seed in range(3):
        shuffled = metrics.groupby("service", observed=True)[["cpu", "memory"]].transform(
            np.random.default_rng(seed).permutation
        )
        found.append(ratios(fp.TracePERTGraph().build(spans, metrics.assign(**shuffled)))[0])
    assert pd.DataFrame(found).mean().max() < 1.02


@pytest.mark.filterwarnings("ignore:The model has not seen the API")
@pytest.mark.parametrize(
    ("name", "deviance", "pinball"), [("boutique", 0.7, 0.7), ("trainticket", 0.85, 0.9)]
)
def test_real_data_beats_the_baselines_mean_and_tail(real_traces, name, deviance, pinball):
    ratio, errors = ratios(real_traces[name])
    assert ratio["deviance"] < deviance
    assert ratio["p95_pinball_ms"] < pinball
    assert ratio["p50_pinball_ms"] < 1
    assert 0.92 < errors["p95_coverage"] < 0.98


def test_weights_undo_tail_sampling(real_traces):
    whole = real_traces["boutique"]
    slow = whole.latency > 1000
    kept = slow | (np.random.default_rng(0).random(len(whole)) < 0.05)
    models = (
        fp.FastPERTRegressor().fit(whole),
        fp.FastPERTRegressor().fit(whole[kept], sample_weight=np.where(slow, 1, 20)[kept]),
    )
    full, sampled = (model.predict_quantiles(whole, [0.5, 0.95]) for model in models)
    assert np.median(whole.latency[kept]) > 5 * np.median(whole.latency)
    assert (np.median(np.abs(sampled / full - 1), axis=0) < 0.1).all()
    np.testing.assert_allclose(sampled.mean(axis=0), full.mean(axis=0), rtol=0.1)


def test_drift_is_reported_and_a_refresh_takes_it_in():
    model = fit(*two_services(CPU, 10 / (1 - CPU)))
    same = fp.TracePERTGraph().build(*two_services(CPU, 10 / (1 - CPU), seed=1))
    assert fp.drift_report(model, same)["status"].tolist() == ["ok"]
    spans, metrics = two_services(CPU, 20 / (1 - CPU), 200, seed=2)
    spans.loc[spans["trace_id"] % 10 == 0, "operation"] = "put"
    later = fp.TracePERTGraph().build(spans, metrics)
    report = fp.drift_report(model, later)
    assert report["status"].to_dict() == {"web get": "slower", "web put": "new API"}
    assert report["new_shapes"].tolist() == [0, 1]
    assert report.loc["web get", "bias"] == pytest.approx(1.9, abs=0.1)
    fresh = copy.copy(model).refresh(later)
    assert fp.drift_report(fresh, later)["status"].tolist() == ["ok", "ok"]
    assert fresh.what_if({"db": 0.5})["mean_ms"]["web get"] == pytest.approx(42, rel=0.05)
    assert model.apis_ == ["web get"]


def test_the_drift_report_shows_failures_that_its_errors_leave_out():
    spans, metrics = two_services(CPU, 10 / (1 - CPU), 10)
    model, request = fit(spans, metrics), spans["trace_id"] % 10
    spans.loc[request == 0, "operation"] = "put"
    later = fp.TracePERTGraph().build(spans.assign(error=request < 4), metrics)
    report = fp.drift_report(model, later)
    assert report["failed"].tolist() == pytest.approx([1 / 3, 1])
    assert report["requests"].tolist() == [600, 0]
    assert set(report["status"]) == {"failing"}
    outage = fp.drift_report(model, fp.TracePERTGraph().build(spans.assign(error=True), metrics))
    assert outage[["failed", "status"]].to_numpy().tolist() == [[1, "failing"]] * 2


def test_predictions_of_another_shape_are_refused(traces):
    with pytest.raises(fp.InputError, match=r"each of the 20,000 requests.*\(20000, 1\)"):
        fp.latency_errors(traces.frame, traces.latency[:, None])


def test_a_tail_that_has_gone_counts_as_faster():
    model = fit(*two_services(CPU, 10 / (1 - CPU), noise=0.4))
    steady = fp.TracePERTGraph().build(*two_services(CPU, 10 / (1 - CPU), noise=0.05))
    assert fp.drift_report(model, steady)["status"].tolist() == ["faster"]


def test_a_latency_that_never_varies_has_not_drifted():
    steady = fp.TracePERTGraph().build(*two_services(CPU, np.full(100, 10), noise=0))
    assert fp.drift_report(fp.FastPERTRegressor().fit(steady), steady)["status"].tolist() == ["ok"]
