"""APIs that share a task, meet different conditions, or are very many."""

import numpy as np
import pandas as pd
import pytest
from support import CPU, as_apis, fit, two_services

import fastpert as fp
from fastpert.latency import traffic


def wait(cpu):
    return 20 * cpu / (1 - cpu)


@pytest.fixture(scope="module")
def mixed():
    """A lookup of 1 ms and a report of 100 ms wait in one queue, under one operation's name."""
    lookup, report = (two_services(CPU, ms + wait(CPU), 20, seed=ms) for ms in (1, 100))
    return fp.TracePERTGraph().build(*as_apis(lookup=lookup, report=report))


@pytest.mark.parametrize("then", ["nothing", "load", "refresh"])
def test_a_shared_wait_multiplies_a_short_task_and_not_a_long_one(mixed, then, tmp_path):
    model = fp.FastPERTRegressor().fit(mixed)
    if then != "nothing":
        model.save(tmp_path / "m")
        model = fp.load(tmp_path / "m")
    if then == "refresh":
        model.refresh(mixed)
    for cpu in (0.15, 0.55):
        answer = model.what_if({"db": cpu, "web": 0.3}, 0.5)[["mean_ms", "p50_ms"]]
        truth = np.array([[3], [102]]) + wait(cpu) + np.zeros(2)
        assert answer.to_numpy() == pytest.approx(truth, rel=0.07)
    np.testing.assert_allclose(model.predict(mixed, own_graph=True), model.predict(mixed), 0.01)
    assert model.explain(by="operation").columns.is_unique
    assert fp.drift_report(model, mixed)[["new_shapes", "new_calls"]].eq(0).all(axis=None)


def test_a_batch_may_lack_the_apis_that_have_their_own_kinds():
    apis = {f"api{ms}": two_services(CPU, ms + wait(CPU) / 9, 5) for ms in (1, 2, 100)}
    model, batch = fit(*as_apis(**apis)), fp.TracePERTGraph().build(*as_apis(api100=apis["api100"]))
    assert len(model.fitted_.variants) == 2
    predicted = model.refresh(batch).predict(batch, own_graph=True)
    assert predicted.mean() == pytest.approx(batch.latency.mean(), rel=0.01)


def test_a_heavy_api_that_avoided_busy_times_shares_the_knee_that_others_met():
    cpu = np.random.default_rng(0).uniform(0.1, 0.88, 400)
    slowdown = 1 + 20 * (cpu - 0.6).clip(0)
    light, (heavy, _) = (two_services(cpu, ms * slowdown, n) for ms, n in ((40, 30), (100, 3)))
    model = fit(*as_apis(get=light, report=(heavy[cpu[heavy["trace_id"] // 3] < 0.5], None)))
    busy = model.what_if({"db": 0.85, "web": 0.3})
    assert busy.loc["web report", "mean_ms"] == pytest.approx(602, rel=0.12)


def test_without_a_state_an_api_that_runs_only_at_night_has_its_own_mean():
    day, night = (two_services(CPU, 1 + wait(CPU), 10, seed=seed) for seed in (0, 1))
    quiet = night[0][CPU[night[0]["trace_id"] // 10] < 0.2]
    traces = fp.TracePERTGraph().build(*as_apis(day=day, night=(quiet, None)))
    model = fp.FastPERTRegressor().fit(traces)
    measured = traces.frame.groupby("api")["latency_ms"].mean().to_numpy()
    np.testing.assert_allclose(model.what_if()["mean_ms"], measured, rtol=1e-3)
    np.testing.assert_allclose(model.explain().sum(axis=1), measured, rtol=1e-3)
    busy = model.what_if({"db": 0.55, "web": 0.3})["mean_ms"]
    np.testing.assert_allclose(busy, 3 + wait(0.55), rtol=0.05)


def test_each_of_many_apis_keeps_its_rare_slow_requests():
    spans, _ = two_services([0.3] * 900, [10] * 900, 150)
    spans.loc[spans["trace_id"] // 150 % 300 == 7, "duration"] += pd.Timedelta("1s")
    model = fit(spans.assign(api=(spans["trace_id"] % 150).astype(str)))
    answers = model.what_if(quantiles=0.999, limit_ms=500)
    assert (answers["p99.9_ms"] > 900).mean() > 0.95
    assert answers["exceedance"].median() == pytest.approx(1 / 300, rel=0.3)
    assert answers["effective_n"].max() < 900  # Only so many are sampled.


def test_few_replayed_traces_have_the_tail_of_all_whichever_service_slows(monkeypatch, simulator):
    traces = fp.TracePERTGraph().build(simulator.simulate(12_000)[0])

    def p95s(draws):
        monkeypatch.setattr(traffic, "_draws", lambda *_: draws)
        model = fp.FastPERTRegressor().fit(traces)
        return np.array([model.what_if(slowdown={s: 5})["p95_ms"] for s in model.services_])

    assert np.abs(p95s(768) / p95s(16_384) - 1).mean() < 0.008
