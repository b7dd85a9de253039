"""A lasting change of speed in the training data, and what only looks like one."""

import numpy as np
import pandas as pd
import pytest
from support import T0, fit, two_services

import fastpert as fp

MINUTE = np.arange(720)
NOISE = np.random.default_rng(0).normal(0, 0.02, 720)
DAILY, GROWING = 0.45 - 0.3 * np.cos(MINUTE * np.pi / 180) + NOISE, 0.2 + MINUTE / 1800 + NOISE


def assert_true_at(model, factor, cpus=(0.25, 0.55)):
    answers = model.what_if([{"db": u, "web": 0.3} for u in cpus])[["mean_ms", "p95_ms"]]
    truth = 2 + np.outer(10 * factor / (1 - np.array(cpus)), [1, np.exp(-0.02 + 0.2 * 1.645)])
    np.testing.assert_allclose(answers, truth, rtol=0.07)


@pytest.mark.parametrize("factor", [0.5, 2])
@pytest.mark.parametrize(("cpu", "at"), [(DAILY, 540), (DAILY, 470), (GROWING, 360)])
def test_answers_are_for_the_latest_release(cpu, at, factor):
    memory = np.where(at <= MINUTE, 0.5, 0.4) + NOISE[::-1] / 2
    delay = 10 / (1 - cpu) * np.where(at <= MINUTE, factor, 1)
    model = fit(*two_services(cpu, delay, 15, memory=memory))
    assert_true_at(model, factor)
    service, _, time, found = model.releases_.squeeze()
    assert (service, found) == ("db", pytest.approx(factor, rel=0.05))
    assert time == T0 + pd.Timedelta(minutes=at + 1)


def test_several_releases_are_listed_and_saved(tmp_path):
    delay = 10 / (1 - DAILY) * np.select([MINUTE < 200, MINUTE < 470], [1, 3], 1.5)
    model = fit(*two_services(DAILY, delay, 15))
    assert_true_at(model, 1.5)
    model.save(tmp_path / "m")
    pd.testing.assert_frame_equal(fp.load(tmp_path / "m").releases_, model.releases_)


def test_an_incident_from_before_a_release_is_still_known_and_as_long():
    cpu, delay = DAILY.clip(max=0.6), np.where(MINUTE < 400, 0.1, 0.3)
    cpu[100:106], delay[100:106] = 0.93, 400
    model = fit(*two_services(cpu, delay, 15))
    answers = model.what_if([{"db": u, "web": 0.3} for u in (0.3, 0.93)])["mean_ms"]
    assert len(model.releases_) == 1
    assert answers.iloc[1] == pytest.approx(402, rel=0.15)


@pytest.mark.parametrize(
    ("cpu", "slow"),
    [
        (np.linspace(0.1, 0.6, 6).repeat(120) + NOISE / 10, MINUTE >= 480),  # A load test's cliff.
        (GROWING + 0.35, GROWING > 0.5),
        (DAILY, (MINUTE >= 450) & (MINUTE < 640)),
        (DAILY, MINUTE >= 700),
        (DAILY, MINUTE >= 610),  # Only quiet times follow, as at night.
        (0.3 + NOISE, MINUTE % 360 >= 240),
    ],
)
def test_a_cliff_or_a_slow_stretch_is_no_release(cpu, slow):
    assert fit(*two_services(cpu, np.where(slow, 50, 10), 15)).releases_.empty


def test_a_slow_drift_is_no_release():
    assert fit(*two_services(DAILY, 10 * 30 ** (MINUTE / 720), 15)).releases_.empty


def test_a_new_cache_is_not_taken_for_a_faster_query():
    spans, metrics = two_services(DAILY, 10 / (1 - DAILY), 30)
    hit = (spans["trace_id"] >= 30 * 360) & (spans["trace_id"] % 10 < 7)
    spans.loc[hit, "duration"] = pd.to_timedelta(
        np.where(spans["service"] == "db", 1, 3)[hit], "ms"
    )
    assert fit(spans, metrics).releases_.empty


def test_a_new_mix_of_apis_is_no_release():
    heavy, light = (two_services(DAILY, np.full(720, ms), 20)[0] for ms in (100, 10))
    heavy.loc[heavy["service"] == "web", "operation"] = "report"
    is_heavy = heavy["trace_id"] % 20 < np.where(heavy["trace_id"] < 20 * 400, 2, 12)
    model = fit(pd.concat([heavy[is_heavy], light[~is_heavy]]))
    assert model.releases_.empty
    np.testing.assert_allclose(model.what_if()["mean_ms"], [12, 102], rtol=0.03)


def test_without_a_half_life_all_requests_count_as_they_were():
    model = fit(two_services(DAILY, np.where(MINUTE < 360, 10, 30), 5)[0], half_life=None)
    assert model.what_if()["mean_ms"].item() == pytest.approx(22, rel=0.03)
