"""Delay that no metric explains is kept in the answers, but a busy state doesn't multiply it."""

import numpy as np
import pytest
from support import fit, two_services

import fastpert as fp

CPU = np.random.default_rng(0).uniform(0.1, 0.85, 600)
STALLED = np.random.default_rng(1).random(600) < 0.03
STATES = [{"db": u, "web": 0.3} for u in (0.2, 0.5, 0.8)]
ORDINARY = np.array([14.5, 22, 52])


@pytest.fixture(scope="module")
def stalling():
    return fp.TracePERTGraph().build(*two_services(CPU, 10 / (1 - CPU) + 2000 * STALLED))


@pytest.fixture(scope="module")
def model(stalling):
    return fp.FastPERTRegressor().fit(stalling)


def test_stalls_neither_bend_the_median_nor_leave_the_mean_and_the_tail(model, stalling):
    answers = model.what_if(STATES, [0.5, 0.99])
    np.testing.assert_allclose(answers["p50_ms"], ORDINARY, rtol=0.15)
    np.testing.assert_allclose(answers["mean_ms"], ORDINARY + 2000 * STALLED.mean(), rtol=0.1)
    np.testing.assert_allclose(answers["p99_ms"], 2200, rtol=0.15)
    assert model.predict(stalling).mean() == pytest.approx(stalling.latency.mean(), rel=0.01)


@pytest.mark.parametrize("state", [None, STATES[2]])
def test_a_slowdown_scales_stalls_too(model, state):
    columns = ["mean_ms", "p50_ms", "p99_ms"]
    plain, halved = (
        model.what_if(state, [0.5, 0.99], slowdown={"db": x, "web": x})[columns] for x in (1, 0.5)
    )
    np.testing.assert_allclose(halved, plain / 2, rtol=1e-3)


def test_a_refresh_sets_new_stalls_apart(stalling):
    earlier, later = stalling.split(0.5)
    answers = fp.FastPERTRegressor().fit(earlier).refresh(later).what_if(STATES, [0.5, 0.99])
    np.testing.assert_allclose(answers["p50_ms"], ORDINARY, rtol=0.15)
    np.testing.assert_allclose(answers["p99_ms"], 2200, rtol=0.15)


def test_a_refresh_keeps_load_from_multiplying_the_first_stalls(stalling):
    clean = fit(*two_services(CPU, 10 / (1 - CPU)))
    rise = np.diff(clean.refresh(stalling).what_if(STATES)["mean_ms"])
    np.testing.assert_allclose(rise, np.diff(ORDINARY), rtol=0.05)


def test_a_stall_that_always_comes_at_a_high_cpu_is_learned():
    answers = fit(*two_services(CPU, np.where(CPU > 0.8, 1000, 10))).what_if(
        [{"db": u, "web": 0.3} for u in (0.5, 0.84)], [0.5]
    )
    np.testing.assert_allclose(answers["p50_ms"], [12, 1000], rtol=0.15)


def test_a_release_that_slows_a_service_for_good_is_no_stall():
    delay = 10 / (1 - CPU) * np.where(np.arange(600) < 480, 1, 8)
    answers = fit(*two_services(CPU, delay)).what_if(STATES, [0.5])
    np.testing.assert_allclose(answers["p50_ms"], 2 + 8 * (ORDINARY - 2), rtol=0.2)


def test_the_backlog_after_an_overload_is_counted_and_left_out():
    phase = np.arange(600) % 40
    cpu = np.select([phase == 10, (phase > 10) & (phase < 15)], [1, 0.4], CPU)
    delay = np.where((phase >= 10) & (phase < 15), 5000, 10 / (1 - CPU))
    with pytest.warns(fp.FastPERTWarning, match=r"3,\d\d0 of 24,000 requests met the backlog.*db"):
        answers = fit(*two_services(cpu, delay)).what_if(STATES)
    np.testing.assert_allclose(answers["mean_ms"], ORDINARY, rtol=0.05)
    assert (answers["p95_ms"] < 1.5 * ORDINARY).all()
    # Without the saturation before them, the same intervals are stalls that can come at any time.
    stalls = fit(*two_services(cpu.clip(max=0.85), delay)).what_if(STATES[0])
    assert stalls["p95_ms"].iloc[0] > 4000
