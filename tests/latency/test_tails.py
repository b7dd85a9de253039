"""A busy state's quantiles, against a known spread between intervals."""

import numpy as np
import pytest
from support import fit, two_services

BUSY = {"db": 0.86, "web": 0.3}


def incidents(seed, minutes, count):
    """A generator, and a quiet CPU with some incidents of two minutes."""
    rng = np.random.default_rng(seed)
    cpu = rng.uniform(0.15, 0.5, minutes)
    cpu.reshape(-1, 2)[rng.choice(minutes // 2, count, replace=False)] = rng.uniform(
        0.84, 0.88, (count, 2)
    )
    return rng, cpu


def spread_of(cpu, delay):
    p50, p90 = (
        fit(*two_services(cpu, delay, 20)).what_if(BUSY, [0.5, 0.9]).iloc[0][["p50_ms", "p90_ms"]]
    )
    return np.log(p90 / p50) / 1.2816


@pytest.mark.parametrize("minutes", [400, 4000])
def test_incidents_that_differ_widen_a_busy_tail_though_quiet_times_are_steady(minutes):
    spreads = []
    for seed in range(4):
        rng, cpu = incidents(seed, minutes, 12)
        severity = rng.lognormal(0, 0.5, minutes // 2).repeat(2)
        spreads.append(spread_of(cpu, 10 + 300 * severity * (cpu > 0.8)))
    assert np.mean(spreads) == pytest.approx(np.hypot(0.5, 0.2), rel=0.25)


@pytest.mark.parametrize("count", [4, 12])
def test_stalls_in_quiet_times_do_not_widen_the_tail_of_incidents_that_are_alike(count):
    spreads = []
    for seed in range(4):
        rng, cpu = incidents(seed, 400, count)
        stalled = (rng.random(400) < 0.03) & (cpu < 0.8)
        spreads.append(spread_of(cpu, 10 + 3000 * (cpu > 0.8) + 500 * stalled))
    assert np.mean(spreads) < 0.35  # Requests alone differ by 0.2.


def test_stalls_do_not_lower_a_busy_median():
    rng, cpu = incidents(0, 400, 12)
    stalled = (rng.random(400) < 0.03) & (cpu < 0.8)
    model = fit(*two_services(cpu, 10 + 300 * (cpu > 0.8) + 500 * stalled, 20))
    median = 2 + 310 * np.exp(-0.02)
    assert model.what_if(BUSY, [0.5])["p50_ms"].item() == pytest.approx(median, rel=0.08)


def test_a_stall_that_falls_on_the_highest_reading_does_not_set_the_curve_beyond():
    cpu = np.random.default_rng(0).uniform(0.1, 0.5, 400)
    cpu[100] = 0.505
    stalled = np.isin(np.arange(400), [30, 31, 100, 220, 221, 300])
    model = fit(*two_services(cpu, 10 / (1 - cpu) + 500 * stalled, 20))
    assert model.what_if({"db": 0.6, "web": 0.3}, [0.5])["p50_ms"].item() < 2 * 27


@pytest.mark.parametrize(("steps", "minutes"), [(5, 4), (10, 2), (10, 4), (10, 10)])
def test_a_load_test_that_is_slow_only_at_its_last_step_is_learned(steps, minutes):
    cpu = np.linspace(0.15, 0.94, steps).repeat(minutes)
    cpu += np.random.default_rng(0).normal(0, 0.003, len(cpu))
    model = fit(*two_services(cpu, np.where(cpu > 0.9, 300, 10), 100))
    answers = model.what_if([{"db": u, "web": 0.3} for u in (0.5, 0.94)])
    truth = 2 + np.outer([10, 300], [1, np.exp(-0.02 + 0.2 * 1.645)])
    assert answers[["mean_ms", "p95_ms"]].to_numpy() == pytest.approx(truth, rel=0.2)


def test_a_throttled_service_is_no_slower_for_reading_a_little_higher():
    rng, cpu = incidents(0, 200, 6)
    cpu[cpu > 0.8] = np.tile([0.81, 0.84, 1.0], 4)
    model = fit(*two_services(cpu, np.where(cpu > 0.8, 1000, 10) * rng.lognormal(0, 0.05, 200)))
    answers = model.what_if([{"db": u, "web": 0.3} for u in (0.81, 1.0)])
    assert answers["mean_ms"].tolist() == pytest.approx([1002, 1002], rel=0.2)


def test_the_worst_incidents_go_with_load_and_are_no_stalls_of_quiet_times():
    _, cpu = incidents(0, 400, 10)
    busy = np.flatnonzero(cpu > 0.8)
    cpu[busy], delay = 0.86, np.full(400, 10.0)
    delay[busy] = np.where(np.arange(20) % 10 == 3, 6000, 300)
    model = fit(*two_services(cpu, delay, 100))
    answers = model.what_if([{"db": 0.3, "web": 0.3}, BUSY])["mean_ms"]
    assert answers.iloc[0] < 25
    assert answers.iloc[1] == pytest.approx(2 + delay[busy].mean(), rel=0.2)


def test_the_quantiles_of_intervals_that_differ_average_to_the_mean():
    ratios = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        cpu = rng.uniform(0.1, 0.85, 1000)
        delay = 1 + 20 * cpu**2 / (1 - cpu) * rng.lognormal(0, 0.6, 1000)
        model = fit(*two_services(cpu, delay, 20))
        answer = model.what_if({"db": 0.75, "web": 0.3}, (np.arange(100) + 0.5) / 100).iloc[0]
        ratios.append(answer.iloc[1:101].mean() / answer["mean_ms"])
    assert np.mean(ratios) == pytest.approx(1, abs=0.03)
