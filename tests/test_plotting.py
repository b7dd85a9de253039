import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from support import T0, build

import fastpert as fp


@pytest.fixture
def ax():
    """Axes whose figure must render when the test is over."""
    figure = Figure(layout="constrained")
    yield figure.subplots()
    figure.savefig(io.BytesIO())


def texts(artists):
    return [artist.get_text() for artist in artists]


def test_a_graph_shows_its_critical_path_and_names_stay_text(ax):
    traces = build((1, None, r"$\a$", 0, 10), (2, 1, "b", 1, 4), (3, 1, "c" * 200, 3, 9))
    assert fp.GraphDisplay.from_traces(traces, ax=ax).ax_ is ax
    critical = next(bars for bars in ax.containers if bars.get_label() == "critical path")
    assert sum(bar.get_width() for bar in critical) == pytest.approx(10)
    assert texts(ax.get_yticklabels())[:2] == [r"\$\a\$: op", "b: op"]
    assert max(map(len, texts(ax.get_yticklabels()))) < 50
    assert "w=0.33" in texts(ax.texts)


def test_latency_over_time(model, traces, ax):
    api, part = model.apis_[1], traces[:900]
    fp.LatencyDisplay.from_estimator(model, part, api, ax=ax)
    np.testing.assert_allclose(
        ax.lines[0].get_ydata(), model.predict_quantiles(part[part.frame["api"] == api], 0.5)[:, 0]
    )


def test_the_response_marks_the_slo_and_the_extrapolated_part(model, usual, ax):
    display = fp.ResponseDisplay.from_estimator(model, "frontend", state=usual, slo_ms=99, ax=ax)
    u, p95 = ax.lines[0].get_xydata()[30]
    assert p95 == pytest.approx(
        model.what_if(usual | {"frontend": u}).loc[display.api, "p95_ms"], rel=1e-4
    )
    assert display.answers["extrapolated"].iloc[[20, -1]].tolist() == [False, True]
    assert {"SLO", "extrapolated"} <= set(texts(ax.get_legend().get_texts()))
    with pytest.raises(fp.InputError, match="'frontend'"):
        fp.ResponseDisplay.from_estimator(model, "nobody", ax=ax)


@pytest.mark.parametrize("by", ["service", "operation"])
def test_contributions_add_up(model, ax, by):
    display = fp.ContributionDisplay.from_estimator(model, by=by, ax=ax)
    assert sum(bar.get_width() for bar in ax.patches) == pytest.approx(
        model.what_if().loc[display.api, "mean_ms"]
    )


def test_a_forecast_continues_its_history(ax):
    frame = pd.DataFrame(
        {"time": pd.date_range(T0, periods=200, freq="min"), "efficiency": 2 + np.sin(range(200))}
    )
    forecaster = fp.SLOForecaster("linear").fit(frame)
    fp.ForecastDisplay.from_estimator(forecaster, frame, limit=3, ax=ax)
    assert ax.lines[1].get_ydata().tolist() == [
        frame["efficiency"].iloc[-1],
        *forecaster.predict(frame)["forecast"],
    ]


def test_a_plan_before_and_after(simulator, model, usual, ax):
    plan = fp.ReplicaPlanner(model, {model.apis_[0]: fp.SLO(1000)}).plan(
        usual, simulator.replicas, 2
    )
    fp.PlanDisplay.from_plan(plan, ax=ax)
    assert f"{simulator.replicas.sum()} to {sum(plan.replicas.values())} replicas" in ax.get_title()
    assert sorted(texts(ax.get_yticklabels())) == simulator.services


def test_idle_time_between_bursts_is_left_out(model, traces):
    bursts = traces[[*range(300), *range(len(traces) - 300, len(traces))]]
    assert "idle time" in fp.LatencyDisplay.from_estimator(model, bursts).ax_.get_xlabel()
    assert fp.LatencyDisplay.from_estimator(model, traces).ax_.get_xlabel() == "time (UTC)"
