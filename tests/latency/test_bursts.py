"""A throttled service, which holds up more of its requests as load rises."""

import copy

import numpy as np
import pandas as pd
import pytest
from support import fit, two_services

import fastpert as fp

CPU = np.random.default_rng(0).uniform(0.1, 0.85, 600)
LEVELS = [0.5, 0.95, 0.99]
COLUMNS = ["p50_ms", "p95_ms", "p99_ms"]


def waits(cpu, rng):
    return (rng.random(len(cpu)) < 0.6 * (cpu - 0.5)) * rng.uniform(20, 100, len(cpu))


def throttled(seed):
    spans, metrics = two_services(CPU, np.full(600, 10.0), 30, seed=seed)
    wait = waits(CPU.repeat(30), np.random.default_rng(seed + 1))
    spans["duration"] += pd.to_timedelta(np.tile(wait, 2), unit="ms")
    return spans, metrics


def truth(cpu):
    rng = np.random.default_rng(0)
    return 2 + 10 * rng.lognormal(-0.02, 0.2, 10**5) + waits(np.full(10**5, cpu), rng)


@pytest.fixture(scope="module")
def model():
    return fit(*throttled(0))


@pytest.mark.parametrize("refresh", [False, True])
@pytest.mark.parametrize("cpu", [0.15, 0.7, 0.8])
def test_the_tail_rises_and_the_median_stays(model, cpu, refresh):
    if refresh:
        model = copy.copy(model).refresh(fp.TracePERTGraph().build(*throttled(5)))
    answer = model.what_if({"db": cpu, "web": 0.3}, LEVELS, limit_ms=40).iloc[0]
    assert answer[COLUMNS].tolist() == pytest.approx(np.quantile(truth(cpu), LEVELS), rel=0.2)
    assert answer["exceedance"] == pytest.approx((truth(cpu) > 40).mean(), abs=0.04)


def test_quantiles_still_rise_with_load_and_scale_with_a_slowdown(model):
    states = [{"db": u, "web": 0.3} for u in np.linspace(0, 1.2, 40)]
    plain, halved = (
        model.what_if(states, LEVELS, slowdown={"db": x, "web": x})[COLUMNS].to_numpy()
        for x in (1, 0.5)
    )
    assert (plain[1:] >= plain[:-1] * (1 - 1e-5)).all()
    np.testing.assert_allclose(halved, plain / 2, rtol=1e-3)


def test_without_a_state_the_answer_is_the_recorded_one(model):
    spans, _ = throttled(0)
    recorded = spans["duration"][spans["service"] == "web"] / pd.Timedelta(1, "ms")
    answer = model.what_if(None, [0.5, 0.99]).iloc[0][["p50_ms", "p99_ms"]]
    assert answer.tolist() == pytest.approx(recorded.quantile([0.5, 0.99]).tolist(), rel=0.1)


def test_states_that_lack_a_service_are_answered_as_one_at_a_time():
    spans, metrics = throttled(0)
    web = spans["service"] == "web"
    spans.loc[web, "duration"] += pd.to_timedelta(
        200 * (spans["trace_id"][web] // 30 % 25 == 0), "ms"
    )
    model, states = fit(spans, metrics), [{"db": 0.3}, {"db": 0.8}, {"web": 0.3}]
    assert model.fitted_.calibration.reshapes and len(model.fitted_.traffic.bursts.kinds)
    singly = [model.what_if(state)["p95_ms"].item() for state in states]
    assert model.what_if(states)["p95_ms"].tolist() == pytest.approx(singly, rel=1e-4)


def test_a_more_variable_api_at_busy_times_leaves_another_s_tail_alone():
    (item, metrics), (search, _) = (
        two_services(CPU, 10 / (1 - CPU), 30, noise) for noise in (0.2, 1)
    )
    search.loc[search["service"] == "web", "operation"] = "search"
    searching = item["trace_id"] % 30 < 25 * CPU[item["trace_id"] // 30] ** 2
    model = fit(pd.concat([item[~searching], search[searching]]), metrics)
    p95 = model.what_if({"db": 0.75, "web": 0.3}).loc["web get", "p95_ms"]
    assert p95 == pytest.approx(2 + 40 * np.exp(-0.02 + 0.2 * 1.645), rel=0.1)
