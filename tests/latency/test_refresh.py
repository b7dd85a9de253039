"""A refresh learns levels of delay, but only from conditions that the model knows."""

import copy

import numpy as np
import pandas as pd
import pytest
from support import CPU, as_apis, fit, two_services

import fastpert as fp

USUAL = {"db": 0.4, "web": 0.3}


def build(*tables):
    return fp.TracePERTGraph().build(*tables)


def in_percent(spans, metrics):
    return spans, metrics.assign(cpu=100 * metrics["cpu"])


def means(model, cpus):
    return model.what_if([{"db": u, "web": 0.3} for u in cpus])["mean_ms"].to_numpy()


@pytest.fixture(scope="module")
def fitted():
    return fit(*two_services(CPU, 10 / (1 - CPU)))


@pytest.fixture
def model(fitted):
    return copy.copy(fitted)


@pytest.mark.filterwarnings("ignore::fastpert.FastPERTWarning")
@pytest.mark.parametrize("name", ["boutique", "trainticket"])
def test_on_real_traces_a_refresh_does_about_as_well_as_a_fit(real_traces, name):
    seen, test = real_traces[name].split(0.8)
    first, more = seen.split(0.6)
    refreshed, refitted = (
        fp.evaluate(model, seen, test).iloc[-1]
        for model in (
            fp.FastPERTRegressor().fit(first).refresh(more),
            fp.FastPERTRegressor().fit(seen),
        )
    )
    for loss in ("p50_pinball_ms", "p95_pinball_ms"):
        assert refreshed[loss] < 1.4 * refitted[loss]


def test_a_new_level_of_delay_reaches_predictions_from_own_graphs(model):
    slower = build(*two_services(CPU, 30 / (1 - CPU), 200))
    predicted = model.refresh(slower).predict(slower, own_graph=True)
    assert predicted.mean() == pytest.approx(slower.latency.mean(), rel=0.03)


def test_requests_under_unseen_load_are_counted_and_teach_nothing(model):
    cpu = np.where(np.arange(200) < 40, 0.95, CPU)
    with pytest.warns(fp.FastPERTWarning, match="1,600 of 8,000 .* more load on 'db'"):
        model.refresh(build(*two_services(cpu, 10 / (1 - cpu.clip(max=0.6)))))
    assert means(model, [0.4]) == pytest.approx(2 + 10 / 0.6, rel=0.02)


def test_a_new_api_is_learned_even_under_unseen_load(model):
    spans, metrics = two_services(np.full(20, 0.95), np.full(20, 100))
    spans.loc[spans["trace_id"] % 2 == 0, "operation"] = "put"
    before = model.what_if(USUAL).loc["web get"]
    with pytest.warns(fp.FastPERTWarning, match="800 of 800 .* except 400 of new APIs"):
        model.refresh(build(spans, metrics))
    assert model.apis_ == ["web get", "web put"]
    assert model.what_if(USUAL).loc["web get", "p95_ms"] == pytest.approx(before["p95_ms"], 0.01)


def test_requests_in_a_gap_of_the_metrics_are_counted_and_teach_nothing(model):
    spans, metrics = two_services(np.full(200, 0.58), np.full(200, 10 / 0.42))
    before = model.what_if(USUAL)["p95_ms"].item()
    with pytest.warns(fp.FastPERTWarning, match="no fresh metrics for 'db'"):
        model.refresh(build(spans, metrics.drop(range(50, 200))))
    assert model.what_if(USUAL)["p95_ms"].item() == pytest.approx(before, rel=0.02)


def test_metrics_under_another_name_are_refused(model):
    spans, metrics = two_services(CPU, 10 / (1 - CPU), 3)
    with pytest.raises(fp.InputError, match="no metrics for 'db'"):
        model.refresh(build(spans, metrics.rename(columns={"cpu": "usage"})))


@pytest.mark.parametrize("call", ["refresh", "predict", "predict_quantiles"])
def test_percentages_are_refused_after_training_on_shares(model, call):
    with pytest.raises(fp.InputError, match="divide it by 100"):
        getattr(model, call)(build(*in_percent(*two_services(CPU, 10 / (1 - CPU), 3))))


def test_percentages_of_mostly_idle_services_are_refused_too(data):
    spans, metrics = (
        pd.read_parquet(data / f"trainticket/{n}.parquet") for n in ("spans", "metrics")
    )
    with pytest.raises(fp.InputError, match="divide it by 100"):
        fit(spans, metrics).predict(build(*in_percent(spans, metrics)))


def test_shares_after_training_on_percentages_are_not_learned_from():
    tables = two_services(CPU, 10 / (1 - CPU), 3)
    model = fit(*in_percent(*tables))
    with pytest.warns(fp.FastPERTWarning, match="multiply it by 100"):
        model.predict(build(*tables))
    with pytest.raises(fp.InputError, match="multiply it by 100"):
        model.refresh(build(*tables))


def test_a_gap_counts_though_each_of_many_services_matters_little():
    spans, metrics = fp.datasets.Simulator(60, 1, 60).simulate(3000)
    model = fit(spans, metrics)
    slight = model.fitted_.sensors.services[model.fitted_.sway.sum(axis=1) < 0.05]
    gap = metrics["service"].isin(slight) & (metrics["time"] > metrics["time"].median())
    with pytest.warns(fp.FastPERTWarning, match="no fresh metrics"):
        model.refresh(build(spans, metrics[~gap]))


def test_a_new_heavy_api_leaves_the_own_graphs_of_others_alone(model):
    light, heavy = (two_services(CPU, ms / (1 - CPU)) for ms in (10, 100))
    model.refresh(build(*as_apis(get=light, report=heavy)))
    assert model.predict(build(*light), own_graph=True) == pytest.approx(
        2 + 10 / (1 - CPU.repeat(40)), rel=0.06
    )


def test_one_spike_is_no_percentage(model):
    assert model.predict(build(*two_services([0.4, 40, 0.4], [10] * 3, 1)))[0] < 20


def test_a_state_for_a_service_that_came_with_a_refresh_is_flagged(model):
    tables = two_services(CPU, 10 / (1 - CPU))
    model.refresh(build(*(t.assign(service=t["service"].replace("db", "store")) for t in tables)))
    assert "no metrics for 'store'" in model.what_if(USUAL | {"store": 0.9})["reason"].item()


def test_stalls_in_a_quiet_refresh_leave_a_busy_service_slow():
    busy = np.arange(200) % 12 == 5
    model = fit(*two_services(np.where(busy, 0.9, CPU), np.where(busy, 400, 0.1)))
    stalled = np.where(np.arange(200) % 20 == 3, 4000, 0.1)
    model.refresh(build(*two_services(CPU, stalled)))
    quiet, saturated = means(model, [0.3, 0.9])
    assert saturated - quiet > 100


def test_a_quiet_refresh_s_stalls_add_the_same_at_any_load():
    busy = np.arange(200) % 12 == 5
    model = fit(*two_services(np.where(busy, 0.9, CPU), np.where(busy, 400, 10)))
    stalled = np.where(np.arange(200) % 20 == 3, 410, 10)
    model.refresh(build(*two_services(CPU, stalled)))
    added = 400 / 20 / (1 + np.exp(-1))  # The old requests fade by e.
    quiet, saturated = means(model, [0.3, 0.9])
    assert quiet == pytest.approx(12 + added, rel=0.2)
    assert saturated - quiet == pytest.approx(390, rel=0.05)


def test_a_refresh_without_metrics_is_refused():
    spans, metrics = two_services(CPU, 10 / (1 - CPU), 3)
    with pytest.raises(fp.InputError, match="'cpu', but these traces have no metrics"):
        fit(spans, metrics).refresh(build(spans))
