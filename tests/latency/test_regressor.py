import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit, cross_val_score
from support import build, fit, two_services

import fastpert as fp

CPU = np.random.default_rng(0).uniform(0.1, 0.8, 120)


def test_the_predicted_mean_is_within_2_percent_of_the_truth(simulator, model):
    spans, metrics = simulator.simulate(3000, "20min", start="2024-02-01")
    test = fp.TracePERTGraph().build(spans, metrics)
    truth = {
        time: simulator.true_latency(rows.set_index("service")["cpu"])["mean_ms"]
        for time, rows in metrics.groupby("time")
    }
    true = np.array(
        [
            truth[t][api]
            for t, api in zip(test.frame["start"].dt.ceil("min"), test.frame["api"], strict=True)
        ]
    )
    predicted = model.predict(test)
    assert predicted.mean() == pytest.approx(true.mean(), rel=0.02)
    assert np.abs(predicted / true - 1).mean() < 0.03


@pytest.mark.parametrize("paths", ["critical", "all", "entry", "longest"])
@pytest.mark.parametrize("make", [fp.FastPERTRegressor, fp.FastPERTRegressor.from_paper])
def test_every_scheme_learns_and_gives_one_mean(make, paths):
    spans, metrics = two_services(CPU, 10 / (1 - CPU))
    train, test = fp.TracePERTGraph().build(spans, metrics).split(0.75)
    model = make(paths=paths, join="containing", callee_metrics=True, n_estimators=150).fit(train)
    assert model.score(test) > 0.65
    assert r2_score(test.latency, model.predict(test, own_graph=True)) > 0.65
    state = metrics[metrics["time"] == test.frame["start"].iloc[-1].ceil("min")]
    assert model.what_if(state)["mean_ms"].iloc[0] == pytest.approx(model.predict(test)[-1])
    assert model.explain(state).sum(axis=1).iloc[0] == pytest.approx(model.predict(test)[-1])


def test_the_paper_uses_the_last_finished_interval():
    late = np.append(0.1, CPU[:-1])
    train, test = fp.TracePERTGraph().build(*two_services(CPU, 10 / (1 - late))).split(0.75)
    assert fp.FastPERTRegressor.from_paper().fit(train).score(test) > 0.2
    assert fp.FastPERTRegressor().fit(train).score(test) < 0.05


def test_a_requests_own_graph_tells_more(traces, model):
    assert (
        r2_score(traces.latency, model.predict(traces, own_graph=True))
        > model.score(traces) + 0.005
    )


def test_predictions_ignore_the_test_durations(tables, model):
    spans, metrics = tables
    scrambled = spans.assign(
        duration=np.random.default_rng(0).permutation(spans["duration"].to_numpy())
    )
    honest, blind = (fp.TracePERTGraph().build(table, metrics) for table in (spans, scrambled))
    np.testing.assert_array_equal(model.predict(blind), model.predict(honest))
    np.testing.assert_array_equal(model.predict_quantiles(blind), model.predict_quantiles(honest))


def test_traces_built_apart_with_names_in_another_order(tables, traces, model):
    spans, metrics = (
        table.sample(frac=1, random_state=0).astype({"service": str}) for table in tables
    )
    last = (traces.frame["api"] == traces.frame["api"].cat.categories[-1]).to_numpy()
    other = fp.TracePERTGraph().build(
        spans[spans["trace_id"].isin(traces.frame["trace_id"][last])], metrics
    )
    for own_graph in (False, True):
        np.testing.assert_allclose(
            model.predict(other, own_graph=own_graph),
            model.predict(traces, own_graph=own_graph)[last],
        )


def test_scikit_learns_model_selection(traces):
    traces, splits = traces[::4], TimeSeriesSplit(3)
    assert cross_val_score(fp.FastPERTRegressor(), traces, cv=splits).min() > 0.3
    search = GridSearchCV(
        fp.FastPERTRegressor(),
        {"features": [["memory"], ["cpu"]]},
        cv=splits,
        scoring="neg_mean_absolute_error",
    )
    assert search.fit(traces, traces.latency).best_params_ == {"features": ["cpu"]}


def test_a_fit_is_reproducible_and_silent(traces, model, capfd):
    np.testing.assert_array_equal(
        clone(model).fit(traces).predict_quantiles(traces), model.predict_quantiles(traces)
    )
    assert capfd.readouterr().out == ""


def test_early_stopping_watches_the_latest_time():
    delay = np.where(np.arange(120) < 96, 10 / (1 - CPU), 10 / (0.1 + CPU))
    rounds = [
        fit(*two_services(CPU, delay), loss="squared", validation_fraction=share).n_estimators_
        for share in (0.2, 0)
    ]
    assert rounds[0] < 20 < rounds[1]


def test_weights_count_as_repeats_in_fit_and_score():
    spans = two_services([0.5, 0.5], [10, 40], noise=0)[0]
    traces = fp.TracePERTGraph().build(
        spans.assign(sample_weight=np.where(spans["trace_id"] < 40, 9, 1))
    )
    model = fp.FastPERTRegressor().fit(traces)
    assert model.predict(traces) == pytest.approx(np.full(80, 15))
    assert model.score(traces) == pytest.approx(0)
    undone = fp.FastPERTRegressor().fit(traces, sample_weight=1 / traces.frame["sample_weight"])
    assert undone.predict(traces)[0] == pytest.approx(27)


def test_y_replaces_the_recorded_latency(traces, model):
    doubled = fp.FastPERTRegressor().fit(traces, 2 * traces.latency)
    assert np.abs(doubled.predict(traces) / model.predict(traces) / 2 - 1).mean() < 0.005


def test_fast_failures_do_not_flatter_latency():
    spans = two_services([0.5, 0.5], [100, 1], noise=0)[0]
    spans["error"] = spans["trace_id"] >= 40
    assert fit(spans).what_if()["mean_ms"].iloc[0] == pytest.approx(102)
    assert fit(spans, failed="include").what_if()["mean_ms"].iloc[0] == pytest.approx(52.5)
    with pytest.raises(fp.InputError, match="failed='include'"):
        fit(spans.assign(error=True))


def test_recent_requests_count_for_more_after_a_release():
    cpu = np.full(120, 0.5)
    assert (
        fit(*two_services(cpu, np.where(np.arange(120) < 70, 10, 30))).what_if()["mean_ms"].iloc[0]
        > 30
    )


@pytest.mark.parametrize("make", [fp.FastPERTRegressor, fp.FastPERTRegressor.from_paper])
def test_without_metrics_the_answer_is_each_apis_mean(tables, make):
    traces = fp.TracePERTGraph().build(tables[0])
    expected = traces.frame.groupby("api", observed=True)["latency_ms"].mean()
    np.testing.assert_allclose(make().fit(traces).what_if()["mean_ms"], expected, rtol=0.02)


@pytest.mark.parametrize("make", [fp.FastPERTRegressor, fp.FastPERTRegressor.from_paper])
def test_a_service_without_metrics_does_not_look_idle(make):
    spans, metrics = two_services(CPU, 10 / (1 - CPU))
    model = make(join="containing", callee_metrics=True).fit(
        fp.TracePERTGraph().build(spans, metrics)
    )
    blind = fp.TracePERTGraph().build(spans, metrics[metrics["service"] == "web"])
    with pytest.warns(fp.FastPERTWarning, match="no fresh metrics for 'db'"):
        assert model.predict(blind).mean() == pytest.approx(blind.latency.mean(), rel=0.15)


def test_a_database_without_metrics_borrows_its_callers():
    spans, metrics = two_services(CPU, 10 / (1 - CPU))
    model = fit(spans, metrics[metrics["service"] == "db"].assign(service="web", cpu=CPU / 10))
    assert model.explain({"web": 0.07})["db"].iloc[0] == pytest.approx(10 / 0.3, rel=0.1)


def test_a_response_time_column_is_used_only_if_asked_for():
    delay = np.random.default_rng(1).uniform(5, 50, 120)
    traces = fp.TracePERTGraph().build(*two_services(CPU, delay, p95=delay))
    assert fp.FastPERTRegressor().fit(traces).score(traces) < 0.05
    assert fp.FastPERTRegressor(features=["cpu", "p95"]).fit(traces).score(traces) > 0.7


def test_an_unseen_api_or_service_gets_a_stated_stand_in(traces, model):
    novel, renamed = build((1, None, "new", 0, 500)), traces[::20]
    renamed.frame["api"] = renamed.frame["api"].cat.rename_categories(lambda api: f"v2 {api}")
    with pytest.warns(fp.FastPERTWarning, match=r"not seen the API.*estimated from"):
        assert model.predict(novel) == pytest.approx([traces.latency.mean()])
        assert model.predict(renamed).mean() == pytest.approx(renamed.latency.mean(), rel=0.1)
        assert 0.85 < (renamed.latency <= model.predict_quantiles(renamed, 0.9)[:, 0]).mean() < 0.95
        assert model.predict_exceedance(
            novel, model.predict_quantiles(novel, 0.9).item()
        ) == pytest.approx([0.1], abs=0.01)
    with pytest.warns(fp.FastPERTWarning, match="'new op'.*typical delay"):
        assert model.predict(novel, own_graph=True)[0] > 0


@pytest.mark.parametrize("make", [fp.FastPERTRegressor, fp.FastPERTRegressor.from_paper])
def test_a_single_trace_and_no_traces(make):
    traces = fp.TracePERTGraph().build(*two_services([0.5], [10], per_interval=1, noise=0))
    model = make().fit(traces)
    answer = model.what_if().iloc[0]
    assert answer["mean_ms"] == pytest.approx(12, rel=0.01)
    assert (answer["extrapolated"], answer["reason"]) == (True, "only 1 training traces")
    assert (model.predict(traces[:0]).shape, model.predict_quantiles(traces[:0]).shape) == (
        (0,),
        (0, 2),
    )
    with pytest.raises(fp.InputError, match="no requests"):
        make().fit(traces[:0])


def test_latencies_of_zero_are_fine(data):
    traces = fp.TracePERTGraph().build(fp.read_alibaba(data / "alibaba/calls-2022.csv.gz"))
    model = fp.FastPERTRegressor().fit(traces)
    assert model.predict(traces).mean() == pytest.approx(traces.latency.mean(), rel=0.02)
    assert np.isfinite(model.what_if().select_dtypes("number")).all(axis=None)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"paths": "some"}, "'critical'"),
        ({"features": ["gpu"]}, "'cpu', 'memory'"),
        ({"load": ["x"]}, "load="),
        ({"task_weight": -1}, "at least 0"),
    ],
)
def test_bad_parameters_are_explained(traces, params, message):
    with pytest.raises(fp.InputError, match=message):
        fp.FastPERTRegressor(**params).fit(traces)


def test_wrong_input_is_explained(traces):
    with pytest.raises(fp.InputError, match="TracePERTGraph"):
        fp.FastPERTRegressor().fit(pd.DataFrame())
    with pytest.raises(fp.InputError, match="one per request"):
        fp.FastPERTRegressor().fit(traces, [1, 2])
    with pytest.raises(NotFittedError):
        fp.FastPERTRegressor().predict(traces)
