import itertools

import numpy as np
import pandas as pd
import pytest
from support import T0, fit, two_services

import fastpert as fp

CPU = np.random.default_rng(0).uniform(0.1, 0.7, 150)


@pytest.fixture(scope="module")
def db_model():
    """`web get` takes 2 + 10 / (1 - u) ms, with the database's u seen from 0.1 to 0.7."""
    return fit(*two_services(CPU, 10 / (1 - CPU), noise=0.05))


def plan(model, ms, load=1.0, cpu=0.5, replicas=None, **options):
    planner = fp.ReplicaPlanner(model, {"web get": fp.SLO(ms, 0.5)}, **options)
    return planner.plan({"db": cpu, "web": 0.15}, replicas or {"db": 10}, load)


@pytest.mark.parametrize("load", [0.7, 2.5])
def test_plans_hold_in_truth_and_beat_any_single_target(load):
    simulator = fp.datasets.Simulator(40, 12, random_state=77)
    model = fit(*simulator.simulate(60_000, "8h"))
    limits = simulator.true_latency()["p95_ms"] * np.linspace(1.1, 1.6, 12)
    planner = fp.ReplicaPlanner(model, {api: fp.SLO(ms) for api, ms in limits.items()})
    result = planner.plan(simulator.utilization, simulator.replicas, load)
    demand, replicas = simulator.utilization * simulator.replicas * load, pd.Series(result.replicas)
    assert result.feasible
    assert (simulator.true_latency(demand / replicas)["p95_ms"] / limits).max() < 1.02
    as_cheap = next(
        n
        for n in (np.ceil(demand / u) for u in np.arange(0.3, 1, 0.005))
        if n.sum() <= replicas.sum() * 1.1
    )
    assert (simulator.true_latency(demand / as_cheap)["p95_ms"] > limits).any()


@pytest.mark.parametrize("seed", range(4))
def test_small_plans_match_exhaustive_search(seed):
    simulator = fp.datasets.Simulator(4, 2, random_state=seed)
    model, rng = fit(*simulator.simulate(6000)), np.random.default_rng(seed)
    limits = model.what_if(simulator.utilization)["p95_ms"] * rng.uniform(0.9, 1.2, 2)
    costs = dict(zip(simulator.services, rng.uniform(1, 3, 4), strict=True))
    grid = pd.DataFrame(itertools.product(range(2, 8), repeat=4), columns=simulator.services)
    answers = model.what_if([3 * simulator.utilization / counts for _, counts in grid.iterrows()])
    holds = (answers["p95_ms"].unstack() <= limits).all(axis=1)
    planner = fp.ReplicaPlanner(
        model,
        {api: fp.SLO(ms) for api, ms in limits.items()},
        min_replicas=2,
        max_replicas=7,
        costs=costs,
        margin=None,
    )
    result = planner.plan(simulator.utilization, dict.fromkeys(simulator.services, 3))
    assert (
        pd.Series(result.replicas) @ pd.Series(costs)
        <= 1.05 * (grid[holds] @ pd.Series(costs)).min()
    )
    assert (result.latency["predicted_ms"] <= limits).all()


def test_utilisation_follows_load_over_replicas(db_model):
    result = plan(db_model, 19.5, load=2)  # Needs u below 0.43.
    assert (result.replicas, result.feasible, result.limited) == ({"db": 24}, True, [])
    assert result.latency["predicted_ms"].iloc[0] == pytest.approx(2 + 10 / (1 - 10 / 24), rel=0.02)
    assert (
        plan(db_model, 19.5, load={"web get": 2}).replicas
        == plan(db_model, 19.5, load={"db": 2}).replicas
        == {"db": 24}
    )


def test_a_shared_service_gets_its_apis_loads_by_their_calls(simulator, traces, model, usual):
    api = model.apis_[0]
    result = fp.ReplicaPlanner(model, {api: fp.SLO(1e6)}).plan(usual, simulator.replicas, {api: 2})
    row, share = result.services.loc["frontend"], (traces.frame["api"] == api).mean()
    assert row["utilization"] * row["after"] == pytest.approx(
        usual["frontend"] * row["before"] * (1 + share)
    )


def test_it_does_not_plan_beyond_the_evidence(db_model):
    result = plan(db_model, 1000)
    assert (result.replicas, result.limited) == ({"db": 8}, ["db"])


def test_bounds_and_damping(db_model):
    assert plan(db_model, 1000, load=0).replicas == {"db": 1}
    assert plan(db_model, 1000, load=0, min_replicas={"db": 3}).replicas == {"db": 3}
    assert plan(db_model, 1000, load=0.1, max_decrease=0.2).replicas == {"db": 8}
    capped = plan(db_model, 19.5, load=50)
    assert (capped.replicas, capped.feasible) == ({"db": 100}, False)


def test_an_impossible_slo_scales_with_load_and_names_the_cause():
    spans, metrics = two_services(CPU, np.full(150, 80))
    model = fit(spans, metrics[metrics["service"] == "db"].assign(service="web"))
    result = fp.ReplicaPlanner(model, {"web get": fp.SLO(50)}).plan({"web": 0.4}, {"web": 4}, 1.5)
    assert (result.feasible, result.replicas) == (False, {"web": 6})
    assert "largest part is in 'db', which replicas= leaves out" in result.reason
    with pytest.raises(fp.InputError, match="each service's present count"):
        fp.ReplicaPlanner(model, {"web get": fp.SLO(50)}).plan({"web": 0.4}, 4)


def test_more_callers_do_not_relieve_a_database():
    spans, metrics = two_services(CPU, 10 / (1 - CPU))
    model = fit(spans, metrics[metrics["service"] == "db"].assign(service="web"))
    result = fp.ReplicaPlanner(model, {"web get": fp.SLO(25)}).plan({"web": 0.6}, {"web": 4})
    assert (result.feasible, result.replicas) == (False, {"web": 4})


@pytest.mark.parametrize(
    ("load", "expected"),
    [(0.5, {"db": 10, "new": 2, "dark": 4}), (2, {"db": 20, "new": 8, "dark": 8})],
)
def test_services_that_cannot_be_planned_are_held(db_model, load, expected):
    state = pd.DataFrame({"time": T0, "service": ["web", "new", "db"], "cpu": [0.3, 0.5, np.nan]})
    result = fp.ReplicaPlanner(db_model, {"web get": fp.SLO(1000)}).plan(
        state, {"db": 10, "new": 4, "dark": 4}, load
    )
    assert (result.replicas, set(result.held)) == (expected, set(expected))


@pytest.mark.parametrize(("rate", "held"), [(CPU * 100, []), (CPU[::-1] * 100, ["db"])])
def test_cpu_that_does_not_follow_the_rate_is_held(rate, held):
    result = plan(fit(*two_services(CPU, 10 / (1 - CPU), rate=rate), features=["cpu"]), 1000)
    assert (list(result.held), result.replicas["db"]) == (held, 10 if held else 8)


def test_a_plan_escapes_names(db_model):
    assert "&lt;b&gt;" in plan(db_model, 50, replicas={"<b>": 1})._repr_html_()


def test_bad_requests_are_explained(db_model):
    with pytest.raises(fp.InputError, match=r"'pay'.*'web get'"):
        fp.ReplicaPlanner(db_model, {"pay": fp.SLO(5)})
    with pytest.raises(fp.InputError, match=r"p95 is 0\.95"):
        fp.SLO(200, 95)
    with pytest.raises(fp.InputError, match="load="):
        plan(db_model, 50, load={"nobody": 2})
    with pytest.raises(fp.InputError, match="max_replicas"):
        plan(db_model, 50, min_replicas=5, max_replicas=2)


def history(rate, replicas=10, **more):
    """The database needs 0.05 of a replica for each request a second."""
    time = T0 + pd.to_timedelta(np.arange(30), unit="min")
    return pd.DataFrame(
        {
            "time": time,
            "service": "db",
            "rate": rate,
            "replicas": replicas,
            "cpu": 0.05 * rate / replicas,
        }
        | more
    )


@pytest.fixture
def advisor(db_model):
    forecaster = fp.SLOForecaster("last", target="rate", features=[]).fit(
        history(100.0).rename(columns={"service": "series"})
    )
    return fp.Advisor(
        fp.ReplicaPlanner(db_model, {"web get": fp.SLO(19.5, 0.5)}), forecaster, calm="0s"
    )


def test_advice_does_not_chase_its_own_scaling(advisor):
    assert [advisor.advise(history(100.0, n)).desired["db"] for n in (10, 12, 40, 12)] == [12] * 4


@pytest.mark.parametrize("lag", [1, 2, 3, 6])
def test_one_blip_does_not_set_off_scaling_without_end(advisor, lag):
    advisor.forecaster.set_params(horizon=lag + 1).fit(history(100.0).drop(columns="service"))
    # Each minute's (ready, wanted): a new replica is pending for a minute.
    cluster, advised = [(12, 12)] * (lag + 1), []
    for minute in range(30):
        ready, wanted = cluster[-1 - lag]
        metrics = history(200.0 if minute == 2 else 100.0, ready, pending=wanted - ready)
        metrics["time"] += pd.Timedelta(minutes=minute)
        advised.append(advisor.advise(metrics).desired["db"])
        cluster.append((min(cluster[-1][1], advised[-1]), advised[-1]))
    assert (max(advised), advised[12:]) == (24, [12] * 18)


def follow(advisor, rates, service):
    """Return the advice for each minute's rate, in a cluster that follows it at once."""
    replicas, advised = 10, []
    for minute, rate in enumerate(rates):
        metrics = history(rate * (1 + 0.1 * (np.arange(30) % 2 == 0)), replicas, service=service)
        metrics = pd.concat([metrics, history(100.0, service="web")])
        metrics["time"] += pd.Timedelta(minutes=minute)
        advised.append(replicas := advisor.advise(metrics).desired[service])
    return advised


@pytest.mark.parametrize(("service", "ms"), [("unknown", 19.5), ("db", 1)])
def test_headroom_does_not_pile_up_on_a_service_that_only_follows_load(advisor, service, ms):
    advisor.planner = fp.ReplicaPlanner(advisor.planner.model, {"web get": fp.SLO(ms, 0.5)})
    advised = follow(advisor, [100] * 12 + [200] * 3 + [100] * 3, service=service)
    assert 10 < advised[0] == advised[11] == advised[-1] <= 13
    assert advised[14] == pytest.approx(2 * advised[0], abs=1)


def test_the_default_maximum_does_not_rise_with_the_advice(advisor):
    assert follow(advisor, [1] + [1e4] * 9, service="unknown")[-3:] == [100] * 3


def test_a_rollouts_surge_is_not_kept_up(advisor):
    advised = [advisor.advise(history(100.0, 12, pending=n)).desired["db"] for n in (0, 6, 0)]
    assert advised == [12, 18, 12]


def test_a_step_up_that_nothing_acts_on_is_given_up(advisor):
    assert advisor.advise(history(150.0)).desired == {"db": 18}
    later = [
        history(100.0).assign(time=lambda m, n=n: m["time"] + pd.Timedelta(minutes=n))
        for n in (1, 5)
    ]
    assert [advisor.advise(metrics).desired["db"] for metrics in later] == [18, 12]


def test_upward_steps_are_capped_and_the_breach_is_foreseen(advisor):
    advice = advisor.advise(history(400.0))
    assert (
        advice.plan.replicas["db"] > 40,
        advice.desired["db"],
        advice.breach_probability["web get"],
    ) == (True, 20, 1)


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("stale input", lambda m: {"metrics": m, "now": m["time"].max() + pd.Timedelta("10min")}),
        ("stale input", lambda m: {"metrics": m.assign(cpu=np.nan)}),
        ("rollout", lambda m: {"metrics": m.assign(replicas=9, pending=1)}),
        ("old model", lambda m: {"metrics": m.assign(time=m["time"] + pd.Timedelta("40D"))}),
        ("model disagrees", lambda m: {"metrics": m, "measured_ms": {"web get": 40}}),
    ],
)
def test_doubt_stops_scaling_down(advisor, reason, change):
    advice = advisor.advise(**change(history(40.0)))
    assert (advice.desired, advice.holds) == ({"db": 10}, {"db": reason})
    assert advisor.advise(history(40.0)).desired == {"db": 5}


def test_no_traffic_is_no_error(advisor):
    assert advisor.advise(history(0.0)).desired == {"db": 1}
