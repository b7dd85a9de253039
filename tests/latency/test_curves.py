"""What a fit makes of thin evidence: a few requests, a weak metric, a load that it never saw."""

import numpy as np
import pandas as pd
import pytest
from support import CPU, ERRATIC, fit, two_services

import fastpert as fp
from fastpert.latency import incidents, training


def means(model, cpus):
    return model.what_if([{"db": u, "web": 0.3} for u in cpus])["mean_ms"].to_numpy()


def test_a_few_slow_requests_do_not_tilt_the_curve_below_them():
    cpu, delay = CPU.copy(), np.full(200, 10.0)
    cpu[50:55], delay[50:55], cpu[120:122] = [0.7, 1, 1, 1, 1], 1000, [0.65, 0.68]
    spans, metrics = two_services(cpu, delay, per_interval=200)
    edge = (spans["trace_id"] // 200 == 50) & (spans["trace_id"] % 200 >= 10)
    model = fit(spans[~edge], metrics)
    below, saturated = means(model, [0.68, 1])
    assert below < 25
    assert saturated == pytest.approx(1002, rel=0.1)


@pytest.mark.parametrize("share", [0.2, 0.6])
def test_a_service_that_partly_queues_goes_on_doing_so(share):
    def delay(u):
        return 10 * (1 + share * u / (1 - u))

    cpus = np.array([0.75, 0.85])
    assert means(fit(*two_services(CPU, delay(CPU))), cpus) == pytest.approx(
        2 + delay(cpus), rel=0.06
    )


def test_an_erratic_service_is_expected_to_stall_only_near_its_limit():
    model = fit(*two_services(CPU, 10 * ERRATIC * np.where(CPU > 0.3, 1.6, 1)))
    seen, near, saturated = means(model, [0.6, 0.7, 1])
    assert near < 1.4 * seen
    assert saturated > 5 * seen


def test_trees_do_not_fit_noise():
    assert fit(*two_services(CPU, 10 / (1 - CPU), 3, noise=1)).n_estimators_ < 12


def test_an_episode_that_only_the_latest_data_has_is_learned():
    cpu, delay = CPU.copy(), np.full(200, 10.0)
    cpu[185:191], delay[185:191] = 0.95, 500
    model = fit(*two_services(cpu, delay))
    assert means(model, [0.3, 0.95]) == pytest.approx([12, 502], rel=0.25)


@pytest.mark.parametrize(
    ("entries", "tree_entries"), [(2**21, 2**16), (2**21, 2**9), (2**10, 2**16), (2**11, 2**9)]
)
def test_one_incident_in_a_long_recording_is_learned(monkeypatch, entries, tree_entries):
    monkeypatch.setattr(incidents, "SLOPE_ENTRIES", entries)
    monkeypatch.setitem(training._TREE_ENTRIES, "deviance", tree_entries)
    cpu, delay = np.tile(CPU, 25), 10 * np.tile(ERRATIC, 25) ** 0.5
    cpu[252:258], delay[252:258] = 0.93, 500
    spans, metrics = two_services(cpu, delay, 5)
    web, bursts = metrics[metrics["service"] == "web"], np.arange(5000) % 100
    untraced = [web.assign(service=f"job{i}", cpu=4.0 * (bursts == i)) for i in range(15)]
    model = fit(spans, pd.concat([metrics, *untraced]))
    assert means(model, [0.3, 0.58, 0.93]) == pytest.approx([12, 12, 502], rel=0.2)
    overall = model.what_if(None, [0.99]).iloc[0]
    assert overall["mean_ms"] == pytest.approx(2 + delay.mean(), rel=0.03)
    assert overall["p99_ms"] < 40


def test_the_tail_widens_only_where_few_intervals_were_as_busy():
    cpu, delay = CPU.copy(), 10 / (1 - CPU) * ERRATIC**0.5
    cpu[50:53], delay[50:53] = 0.94, 3000
    answers = fit(*two_services(cpu, delay)).what_if([{"db": 0.5}, {"db": 0.94}], [0.5, 0.95])
    common, rare = answers["p95_ms"] / answers["p50_ms"]
    assert common == pytest.approx(np.exp(1.645 * np.hypot(0.3, 0.2)), rel=0.15)
    assert rare > 1.4 * common


@pytest.mark.filterwarnings("ignore::fastpert.FastPERTWarning")
@pytest.mark.parametrize("seed", range(12))
def test_answers_are_finite_and_rise_with_load_whatever_the_readings(seed):
    rng = np.random.default_rng(seed)
    simulator = fp.datasets.Simulator(5, 2, random_state=seed)
    spans, metrics = simulator.simulate(int(rng.choice([7, 60, 1500])), rng.choice(["3min", "12h"]))
    unit, lost = rng.choice([1, 100, 1e9]), rng.random(len(metrics)) < rng.choice([0, 0.8])
    metrics = metrics.assign(
        cpu=(metrics["cpu"] * unit).mask(lost), node_cpu=rng.standard_cauchy(len(metrics))
    )
    model = fit(spans, metrics, paths=rng.choice(["critical", "all"]).item())
    states = [{model.services_[0]: u * unit} for u in np.linspace(0, 2, 9)]
    answers = model.what_if(states, [0.1, 0.95])[["mean_ms", "p10_ms", "p95_ms"]]
    values = answers.to_numpy().reshape(9, -1)
    assert np.isfinite(values).all()
    assert (values[1:] >= values[:-1] * (1 - 1e-5)).all()


@pytest.mark.parametrize("seed", range(5))
def test_idle_services_do_not_hide_one_incident_in_a_short_recording(seed):
    rng = np.random.default_rng(seed)
    cpu, delay = CPU[:40].copy(), 10 * rng.lognormal(0, 0.5, 40)
    cpu[[9, 10, 25]], delay[[9, 10, 25, 17, 33]] = 0.9, 200
    tables = [two_services(cpu, delay, 5)]
    for i in range(1, 25):
        blips = np.where(rng.random((2, 40)) < 0.03, 5, 1) * rng.lognormal(0, 0.1, (2, 40))
        spans, metrics = two_services(0.01 * blips[0], 10 * blips[1], 5)
        spans["trace_id"] += 1000 * i
        tables.append([t.assign(service=t["service"] + str(i)) for t in (spans, metrics)])
    model = fit(*(pd.concat(parts, ignore_index=True) for parts in zip(*tables, strict=True)))
    quiet, busy = (model.what_if({"db": u}).loc["web get", "mean_ms"] for u in (0.3, 0.9))
    assert busy > 4 * quiet


@pytest.mark.parametrize(
    "delay", [lambda u: 20 + 160 * (u - 0.4).clip(0), lambda u: 20 + 600 * u**6 / (1 - u)]
)
def test_delay_that_is_flat_up_to_a_knee_is_predicted_flat(delay):
    cpus = np.array([0.12, 0.25, 0.35, 0.55])
    assert means(fit(*two_services(CPU, delay(CPU))), cpus) == pytest.approx(
        2 + delay(cpus), rel=0.06
    )


def test_another_metric_is_flagged_outside_its_range_if_it_moves_delays():
    free = np.random.default_rng(1).uniform(2, 8, 200)
    states = [{"db": {"cpu": 0.3, "memory": x}, "web": 0.3} for x in (0.5, 5, 12)]
    moving, idle = (
        fit(*two_services(CPU, 10 / (1 - CPU) * by, memory=free)).what_if(states)
        for by in (5 / free, 1)
    )
    assert moving["reason"].str.contains("db memory").tolist() == [True, False, True]
    assert not idle["extrapolated"].any()


@pytest.mark.parametrize("refresh", [False, True])
def test_quantiles_follow_the_mean_where_a_tiny_task_waits_long(refresh):
    busy = np.arange(200) % 12 == 5
    model = fit(*two_services(np.where(busy, 0.9, CPU), np.where(busy, 400, 0.1)))
    if refresh:  # With quiet traffic, which must not unlearn the busy.
        model.refresh(fp.TracePERTGraph().build(*two_services(CPU, np.full(200, 0.1))))
    answers = model.what_if([{"db": 0.3}, {"db": 0.9}], [0.5, 0.95])
    truth = 2 + np.outer([0.1, 400], np.exp(-0.02 + 0.2 * np.array([0, 1.645])))
    assert answers[["p50_ms", "p95_ms"]].to_numpy() == pytest.approx(truth, rel=0.2)


def test_a_nightly_job_s_harmless_peak_does_not_hide_the_effect_of_load():
    minute = np.arange(4320)
    load = 0.4 - 0.3 * np.cos(minute * np.pi / 720)
    model = fit(*two_services(np.where(minute % 1440 < 30, 1, load), 10 / (1 - load), 5))
    assert means(model, [0.15, 0.6]) == pytest.approx([13.8, 27], rel=0.1)


@pytest.mark.parametrize(("full", "spike"), [(1, 3.1), (100, 160)])
def test_one_spike_does_not_change_the_unit_of_utilisation(full, spike):
    spans, metrics = two_services(full * CPU, 10 / (1 - CPU))
    metrics.loc[300, "cpu"] = spike
    answer = fit(spans, metrics).what_if({"db": 0.85 * full, "web": 0.3}).iloc[0]
    assert answer["mean_ms"] == pytest.approx(2 + 10 / 0.15, rel=0.08)
    assert answer["extrapolated"]


def test_one_spike_is_no_evidence_for_the_loads_below_it():
    model = fit(*two_services(np.where(np.arange(200) == 50, 1.5, CPU), 10 / (1 - CPU)))
    flags = model.what_if([{"db": u, "web": 0.3} for u in (0.58, 0.7)])["extrapolated"]
    assert flags.tolist() == [False, True]


@pytest.mark.parametrize("fine", [range(60), range(140, 200)])
def test_a_step_of_the_metrics_that_changes_is_followed(fine):
    spans, metrics = two_services(CPU, 10 / (1 - CPU))
    often = metrics[(metrics.index % 200).isin(fine)]
    more = [often.assign(time=often["time"] - pd.Timedelta(seconds=s)) for s in range(10, 60, 10)]
    cpus = np.array([0.15, 0.55])
    assert means(fit(spans, pd.concat([metrics, *more])), cpus) == pytest.approx(
        2 + 10 / (1 - cpus), rel=0.03
    )
