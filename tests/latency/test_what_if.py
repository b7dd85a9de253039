import numpy as np
import pandas as pd
import pytest
from support import T0, fit, span_table, two_services

import fastpert as fp

CPU = np.random.default_rng(0).uniform(0.1, 0.7, 150)


def at(model, cpus, **more):
    return model.what_if(
        [{"db": {"cpu": u} | more, "web": 0.3} for u in cpus], [0.5, 0.95]
    ).droplevel("api")


def test_effects_and_tails_match_the_truth_on_40_services():
    simulator = fp.datasets.Simulator(40, 12, random_state=77)
    model = fit(*simulator.simulate(60_000, "8h"))
    usual = simulator.utilization.to_dict()
    states = [usual] + [
        usual | {name: min(0.85, 1.7 * usual[name])} for name in simulator.services[::4]
    ]
    ours = model.what_if(states)[["mean_ms", "p95_ms"]].to_numpy().reshape(len(states), 12, 2)
    truth = np.array([simulator.true_latency(state) for state in states])
    effects, true_effects = ours[1:] - ours[0], truth[1:] - truth[0]
    assert (
        np.abs(effects - true_effects).sum(axis=(0, 1)) < 0.1 * true_effects.sum(axis=(0, 1))
    ).all()
    assert np.abs(ours / truth - 1)[:, :, 1].mean() < 0.03


def test_slowdown_matches_the_truth(simulator, model, usual):
    slowdown = {"service-03": 3, "frontend": 0.5}
    ours = model.what_if(usual, slowdown=slowdown)[["mean_ms", "p95_ms"]]
    np.testing.assert_allclose(ours, simulator.true_latency(slowdown=slowdown), rtol=0.05)


def test_quantiles_cover_later_data_and_never_cross(simulator, model):
    test = fp.TracePERTGraph().build(*simulator.simulate(10_000, start="2024-02-01"))
    levels = [0.001, 0.1, 0.5, 0.9, 0.95, 0.99, 0.9999]
    quantiles = model.predict_quantiles(test, levels)
    assert (np.diff(quantiles) >= 0).all()
    np.testing.assert_allclose(
        (test.latency[:, None] <= quantiles).mean(axis=0), levels, atol=0.015
    )
    limit = float(np.quantile(test.latency, 0.9))
    assert model.predict_exceedance(test, limit).mean() == pytest.approx(0.1, abs=0.01)


def test_exceedance_is_the_inverse_of_a_quantile(model, usual):
    answer = model.what_if(usual, [0.9])
    np.testing.assert_allclose(
        model.what_if(usual, limit_ms=answer["p90_ms"])["exceedance"], 0.1, atol=0.002
    )
    assert model.what_if(usual, limit_ms={answer.index[0]: 0})["exceedance"].fillna(
        -1
    ).tolist() == [1, -1, -1]


def test_the_critical_path_moves_when_a_parallel_branch_slows():
    rows = [(1, None, "a", 0, 32), (2, 1, "slow", 1, 31), (3, 1, "fast", 1, 11)]
    model = fit(pd.concat([span_table(*rows, trace=i) for i in range(50)]))
    means = [model.what_if(slowdown={"fast": x})["mean_ms"].iloc[0] for x in (1, 2, 5)]
    assert means == pytest.approx([32, 32, 52])
    assert model.what_if(slowdown={("fast", "op"): 5})["p95_ms"].iloc[0] == pytest.approx(52)
    assert model.explain(slowdown={"fast": 5}).iloc[0].to_dict() == pytest.approx(
        {"a": 2, "fast": 50, "slow": 0}
    )
    assert model.relief(factor=0).loc["a op", "gain_ms"].to_dict() == pytest.approx(
        {"slow": 20, "a": 2, "fast": 0}
    )


def test_a_busier_service_never_makes_an_api_faster(real_traces):
    model = fp.FastPERTRegressor().fit(real_traces["boutique"])
    for service in model.services_:
        answers = model.what_if([{service: u} for u in np.linspace(0, 1.5, 16)], [0.1, 0.5, 0.99])
        values = answers[["mean_ms", "p10_ms", "p50_ms", "p99_ms"]].to_numpy().reshape(16, -1)
        assert (values[1:] >= values[:-1] * (1 - 1e-5)).all()


def test_only_load_is_forced_upwards():
    model = fit(*two_services(CPU, 10 / CPU))
    assert (np.diff(at(model, [0.1, 0.4, 0.7])["mean_ms"]) >= 0).all()
    free = fit(*two_services(np.full(150, 0.3), 10 / CPU, free=CPU), features=["cpu", "free"])
    assert [at(free, [0.3], free=x)["mean_ms"][0] for x in (0.2, 0.6)] == pytest.approx(
        [52, 18.7], rel=0.15
    )


@pytest.mark.parametrize("scale", [1, 100])
def test_beyond_the_range_latency_rises_as_a_queue_and_is_flagged(scale):
    answers = at(
        fit(*two_services(CPU * scale, 10 / (1 - CPU))), np.array([0.5, 0.8, 0.9, 1, 1.2]) * scale
    )
    assert answers["mean_ms"][:3].tolist() == pytest.approx([22, 52, 102], rel=0.1)
    assert (np.diff(answers[["mean_ms", "p95_ms"]], axis=0) > 0).all()
    assert answers["reason"].str.contains("db cpu").tolist() == [False, True, True, True, True]


def test_a_hole_in_the_range_is_flagged():
    cpu = np.append(CPU / 5, [0.85, 0.86, 0.87, 0.88, 0.9, 0.84, 0.5])
    answers = at(fit(*two_services(cpu, 10 / (1 - cpu))), [0.1, 0.5, 0.87])
    assert answers["extrapolated"].tolist() == [False, True, False]
    assert answers["effective_n"][0] > answers["effective_n"][2] > answers["effective_n"][1]


def test_the_upper_bound_holds_and_narrows_with_more_traces():
    true = 2 + 10 * np.exp(0.5 * 1.645 - 0.125)

    def answers(traces, seeds):
        return pd.concat(
            fit(two_services([0.5], [10], traces, 0.5, seed)[0]).what_if() for seed in range(seeds)
        )

    few, many = answers(50, 100), answers(3000, 1)
    assert (few["p95_upper_ms"] >= true).mean() >= 0.9
    assert few["effective_n"].tolist() == pytest.approx([50] * 100)
    assert true < many["p95_upper_ms"].iloc[0] < 1.1 * true < few["p95_upper_ms"].median()


def test_a_state_is_each_instances_newest_fresh_row():
    model = fit(*two_services(CPU, 10 / (1 - CPU)))
    rows = [
        (0, "db", "x", 0.7),
        (9, "db", "x", 0.1),
        (10, "db", "x", 0.2),
        (10, "db", "y", 0.6),
        (0, "db", "gone", 5),
        (10, "web", "w", 0.3),
        (10, "other", "o", 1),
    ]
    state = pd.DataFrame(rows, columns=["time", "service", "instance", "cpu"])
    state["time"] = T0 + pd.to_timedelta(state["time"], unit="min")
    assert model.what_if(state)["mean_ms"].iloc[0] == pytest.approx(at(model, [0.4])["mean_ms"][0])
    stale = model.what_if(state.iloc[[0, 5]]).iloc[0]
    assert (stale["extrapolated"], stale["reason"]) == (True, "no fresh metrics for 'db'")
    assert stale[["mean_ms", "p95_ms"]].tolist() == pytest.approx(
        model.what_if()[["mean_ms", "p95_ms"]].iloc[0].tolist(), rel=0.01
    )


def test_no_state_means_the_conditions_of_training(traces, model):
    by_api = traces.frame.groupby("api", observed=True)["latency_ms"]
    answer = model.what_if()
    np.testing.assert_allclose(answer["mean_ms"], by_api.mean(), rtol=0.02)
    np.testing.assert_allclose(answer["p95_ms"], by_api.quantile(0.95), rtol=0.05)
    assert not answer["extrapolated"].any()


def test_many_states_equal_one_at_a_time(tables, model):
    states = dict(list(tables[1].groupby("time"))[:4])
    together = model.what_if(states)
    for name, state in states.items():
        pd.testing.assert_frame_equal(together.loc[name], model.what_if(state), rtol=1e-5)


def test_explanations_add_up(model, usual):
    mean = model.what_if(usual)["mean_ms"]
    np.testing.assert_allclose(model.explain(usual).sum(axis=1), mean)
    by_operation = model.explain(usual, by="operation")
    np.testing.assert_allclose(by_operation.T.groupby("service").sum().T, model.explain(usual))
    relief = model.relief(usual).xs("frontend", level="service")
    np.testing.assert_allclose(
        relief["gain_ms"], mean - model.what_if(usual, slowdown={"frontend": 0.5})["mean_ms"]
    )
    np.testing.assert_allclose(
        relief["quiet_gain_ms"], mean - model.what_if(usual | {"frontend": 0})["mean_ms"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantiles": [95]}, "p95 is 0.95"),
        ({"slowdown": {"nobody": 2}}, "'nobody'.*'frontend'"),
        ({"slowdown": {"frontend": -1}}, "at least 0"),
        ({"state": {"nobody": 0.5}}, "no service 'nobody'"),
        ({"state": pd.DataFrame({"service": ["x"], "cpu": 1})}, "No service of the state"),
        (
            {"state": pd.DataFrame({"service": ["frontend"], "CPU": 1})},
            "none of the model's metrics",
        ),
    ],
)
def test_a_bad_question_is_explained(model, arguments, message):
    with pytest.raises(fp.InputError, match=message):
        model.what_if(**arguments)


def test_two_nearly_equal_intervals_teach_no_curve():
    answers = at(fit(*two_services(np.array([0.26, 0.29]), np.array([10, 30]))), [0.26, 0.29])
    assert answers["mean_ms"].iloc[1] < 1.05 * answers["mean_ms"].iloc[0]
    assert answers["extrapolated"].all()


def test_a_state_that_cannot_mean_what_it_says_is_flagged():
    spans, metrics = two_services(CPU, 10 / (1 - CPU))
    model = fit(spans, metrics[metrics["service"] == "db"].assign(service="web"))
    plain, unmeasured, percent = model.what_if(
        [{"web": 0.4}, {"web": 0.4, "db": 0.9}, {"web": 40}]
    )["reason"]
    assert plain == ""
    assert "no metrics for 'db'" in unmeasured
    assert "'web' looks like a percentage" in percent
    assert "db" not in percent


def test_named_states_may_be_dicts_and_slowdowns_a_series(model, usual):
    states, factor = {"usual": usual, "busy": usual | {"frontend": 0.7}}, {"frontend": 2.0}
    answers = model.what_if(states, slowdown=pd.Series(factor))
    for name, state in states.items():
        pd.testing.assert_frame_equal(answers.loc[name], model.what_if(state, slowdown=factor))


def test_a_slowdown_without_a_service_is_refused(model):
    with pytest.raises(fp.InputError, match="slowdown=2 must be a dict"):
        model.what_if(slowdown=2)
