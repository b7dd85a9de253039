"""Which reading gets the effect, when several move together or a state leaves one out."""

import numpy as np
import pandas as pd
import pytest
from support import CPU, ERRATIC, T0, fit, two_services


def one_call(web, db, out_ms, back_ms):
    """Tables with each minute's CPU of both services, and the delays of a call and its answer."""
    minute = np.repeat(np.arange(200), 10)
    start = T0 + pd.to_timedelta(minute * 60 + 30, unit="s")
    out, back = (pd.to_timedelta(ms[minute], unit="ms") for ms in (out_ms, back_ms))
    work = pd.Timedelta(10, "us")
    call = {"start": start, "duration": out + work + back, "service": "web"}
    spans = pd.concat(
        pd.DataFrame({"trace_id": np.arange(2000), "operation": "get"} | span)
        for span in (
            call | {"span_id": 1, "parent_id": 0, "kind": "server", "operation": "page"},
            call | {"span_id": 2, "parent_id": 1, "kind": "client"},
            {"span_id": 3, "parent_id": 2, "kind": "server", "service": "db"}
            | {"start": start + out, "duration": work},
        )
    )
    spans["parent_id"] = spans["parent_id"].astype("Int64").replace(0, pd.NA)
    _, metrics = two_services(db, ERRATIC)
    metrics.loc[metrics["service"] == "web", "cpu"] = web
    return spans, metrics


@pytest.mark.parametrize("busy", ["db", "web"])
def test_scaling_the_wrong_end_of_a_call_promises_little(busy):
    idle, answers = {"db": "web", "web": "db"}[busy], []
    states = [{busy: a, idle: b} for a, b in [(0.85, 0.56), (0.85, 0.28), (0.42, 0.56)]]
    for rng in map(np.random.default_rng, range(1, 5)):
        cpu, other = 1.5 * CPU * rng.lognormal(0, 0.02, 200), CPU * rng.lognormal(0, 0.05, 200)
        slow, fast = 5 + 1000 * (cpu - 0.7).clip(0) * ERRATIC**0.5, np.ones(200)
        cpu = (cpu * rng.lognormal(0, 0.03, 200)).clip(max=0.94)
        ends = (other, cpu, slow, fast) if busy == "db" else (cpu, other, fast, slow)
        answers.append(fit(*one_call(*ends)).what_if(states)["mean_ms"])
    peak, wrong, right = np.mean(answers, axis=0)
    assert wrong > 0.7 * peak
    assert right < 0.07 * peak


def test_an_unnamed_service_s_incidents_raise_the_tail_but_not_the_median():
    busy = np.arange(200) % 10 == 5
    out = np.where(busy, 500, 10) * ERRATIC**0.2
    model = fit(*one_call(CPU[::-1], np.where(busy, 0.9, CPU), out, np.ones(200)))
    answer = model.what_if({"web": 0.35}, [0.5, 0.95])[["mean_ms", "p50_ms", "p95_ms"]]
    truth = 1 + np.array([out.mean(), *np.quantile(out, [0.5, 0.95])])
    assert answer.to_numpy()[0] == pytest.approx(truth, rel=0.15)


def test_of_two_ends_that_fit_exactly_the_one_nearer_its_limit_leads():
    busy = np.arange(200) % 12 == 5
    web = np.where(busy, 0.6, 0.3) * np.random.default_rng(0).lognormal(0, 0.1, 200)
    model = fit(*one_call(web, np.where(busy, 0.9, 0.3), np.where(busy, 128, 2), np.ones(200)))
    assert model.what_if({"db": 0.9, "web": 0.3})["mean_ms"].item() == pytest.approx(129, rel=0.2)


def test_a_call_queues_at_the_callee_and_its_answer_at_the_caller():
    delays = (ms * np.random.default_rng(ms).lognormal(0, 0.8, 200) for ms in (20, 1))
    spans, metrics = one_call(CPU[::-1] / 20, CPU / 20, *delays)
    quiet, callee, caller = fit(spans, metrics).what_if(
        [{"db": db, "web": web} for db, web in [(0.02, 0.02), (0.9, 0.02), (0.02, 0.9)]]
    )["mean_ms"]
    assert callee - quiet > 2 * (caller - quiet) > 0


def mean_at(model, cpu, node):
    return model.what_if({"db": {"cpu": cpu, "node_cpu": node}})["mean_ms"].item()


@pytest.mark.parametrize("seed", range(4))
def test_a_metric_that_rises_with_utilisation_does_not_take_its_effect(seed):
    rng = np.random.default_rng(seed + 1)
    busy = rng.random(200) < 0.08
    cpu, node = np.where(busy, rng.uniform(0.8, 0.94, 200), CPU), 0.2 * (busy + rng.random(200))
    delay = np.where(busy, 200, 10) * np.exp(5 * (node - 0.1)) * ERRATIC
    model = fit(*two_services(cpu, delay, node_cpu=node))
    assert mean_at(model, 0.87, 0.1) == pytest.approx(202, rel=0.4)
    assert mean_at(model, 0.3, 0.18) > 1.3 * mean_at(model, 0.3, 0.02)


def test_related_metrics_with_effects_of_their_own_keep_them():
    def delay(cpu, node):
        return 10 / (1 - cpu) * np.exp(2 * node)

    node = CPU / 2 + np.random.default_rng(1).uniform(0, 0.2, 200)
    model = fit(*two_services(CPU, delay(CPU, node), node_cpu=node))
    for state in [(0.2, 0.2), (0.55, 0.2), (0.2, 0.4), (0.55, 0.4)]:
        assert mean_at(model, *state) == pytest.approx(2 + delay(*state), rel=0.06)


def test_a_cleaner_copy_of_utilisation_does_not_take_its_effect():
    true = 1.3 * CPU
    read = true + np.random.default_rng(1).normal(0, 0.04, 200)
    model = fit(*two_services(read, 10 / (1 - true), rate=1000 * true))
    scaled_out = {"db": {"cpu": 0.2, "rate": 700}}
    answers = model.what_if([{"db": 0.7}, scaled_out])["mean_ms"]
    assert answers.tolist() == pytest.approx([2 + 10 / 0.3, 2 + 10 / 0.8], rel=0.12)


def test_a_metric_that_follows_utilisation_keeps_incidents_of_its_own():
    cpu, full = np.tile(CPU, 4), np.arange(800) % 200 < 2
    memory = np.where(full, 0.95, 0.2 + 0.8 * cpu)
    model = fit(*two_services(cpu, np.where(full, 60, 10), 10, memory=memory))
    assert np.corrcoef(cpu, memory)[0, 1] > 0.85
    answer = model.what_if({"db": {"cpu": 0.35, "memory": 0.95}})["mean_ms"].item()
    assert answer == pytest.approx(62, rel=0.3)
