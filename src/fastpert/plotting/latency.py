"""Plots of the latency model: over time, against utilisation, and by service."""

from typing import Any, Self

import numpy as np
import pandas as pd

from fastpert._quantiles import quantile_name
from fastpert.errors import InputError
from fastpert.graph.traces import Traces
from fastpert.latency.regressor import FastPERTRegressor
from fastpert.latency.states import Slowdown, State, read_state
from fastpert.plotting.display import (
    ALERT,
    MAIN,
    MUTED,
    SECOND,
    Display,
    chosen,
    label,
    label_rows,
    legend_below,
    time_axis,
)

_MOST_POINTS = 5000
_MOST_SERVICES = 25


class LatencyDisplay(Display):
    """Measured and predicted latency over time. `requests` is a frame with quantiles."""

    def __init__(self, requests: pd.DataFrame, api: str) -> None:
        self.requests, self.api = requests, api

    @classmethod
    def from_estimator(
        cls, model: FastPERTRegressor, traces: Traces, api: str | None = None, *, ax: Any = None
    ) -> Self:
        """Draw one API; by default, the busiest."""
        api = chosen("API", api, traces.frame["api"].astype(object).value_counts().index)
        mine = traces[traces.frame["api"] == api]
        levels = (0.05, 0.25, 0.5, 0.75, 0.95)
        quantiles = dict(
            zip(map(quantile_name, levels), model.predict_quantiles(mine, levels).T, strict=True)
        )
        return cls(mine.frame.assign(**quantiles), api).plot(ax)

    def _draw(self, ax: Any) -> None:
        rows = self.requests.iloc[:: len(self.requests) // _MOST_POINTS + 1]
        # Bands break where nothing was traced. If that is most of the time, it is left out.
        gaps = rows["start"].diff().dt.total_seconds().fillna(0)
        joined = gaps <= max(200 * gaps.median(), gaps.sum() / 100)
        bursts = gaps[~joined].sum() > gaps.sum() / 2
        x = np.arange(len(rows)) if bursts else rows["start"]
        dots = {"alpha": 0.45 if len(rows) < 1000 else 0.25, "linewidths": 0, "zorder": 3}
        ax.scatter(x, rows["latency_ms"], 4, "#333333", label="measured", **dots)
        for low, high, alpha in (("p5", "p95", 0.2), ("p25", "p75", 0.35)):
            band = {"color": MAIN, "alpha": alpha, "linewidth": 0, "where": joined}
            ax.fill_between(x, rows[low], rows[high], label=f"predicted {low} to {high}", **band)
        ax.plot(x, rows["p50"].where(joined), color=MAIN, linewidth=1.2, label="predicted median")
        wide = rows["latency_ms"].max() > 20 * rows["latency_ms"].median() > 0
        ax.set(ylabel="latency (ms)", title=label(self.api, 70), yscale="log" if wide else "linear")
        if bursts:
            ticks = np.linspace(0, len(rows) - 1, 5).astype(int)
            ax.set_xticks(ticks, rows["start"].iloc[ticks].dt.strftime("%b %d %H:%M:%S"))
            ax.set_xlabel("requests in order (UTC); idle time is left out")
        else:
            time_axis(ax)
        legend_below(ax)


class ResponseDisplay(Display):
    """An API's latency against one service's utilisation.

    `answers` is indexed by utilisation, with `mean_ms`, a quantile, its bound and `extrapolated`.
    """

    def __init__(
        self, answers: pd.DataFrame, api: str, service: str, slo_ms: float | None = None
    ) -> None:
        self.answers, self.api, self.service, self.slo_ms = answers, api, service, slo_ms

    @classmethod
    def from_estimator(
        cls,
        model: FastPERTRegressor,
        service: str,
        api: str | None = None,
        *,
        state: State = None,
        quantile: float = 0.95,
        slo_ms: float | None = None,
        ax: Any = None,
    ) -> Self:
        """Vary one service, with the others as in `state`. The default API is the most affected."""
        fitted = model._fitted()
        sensors, metric = fitted.sensors, fitted.method.utilization
        if metric is None:
            raise InputError(
                "The model has no utilisation metric. Plot ContributionDisplay instead."
            )
        measured = ~np.isnan(sensors.mean[:, sensors.main]) & ~sensors.borrowed
        place = sensors.services.get_loc(
            chosen("service with metrics", service, sensors.services[measured])
        )
        low, high = sensors.knots[place, sensors.main, [0, -1]]
        levels = np.linspace(
            low * 0.8, high + max(0.25 * (high - low), 0.1 * sensors.capacity[place]), 60
        )
        others = read_state(fitted, state)[:, :: len(fitted.method.summaries)]
        table = pd.DataFrame(others, columns=fitted.method.features).assign(
            service=sensors.services
        )
        states = [
            table.assign(**{metric: table[metric].mask(table.index == place, u)}) for u in levels
        ]
        answers = model.what_if(states, [quantile])
        rise = answers.loc[len(levels) - 1, "mean_ms"] - answers.loc[0, "mean_ms"]
        api = chosen("API", api, rise.sort_values(ascending=False).index)
        answers = answers.xs(api, level="api").set_axis(pd.Index(levels, name=metric))
        return cls(
            answers.assign(extrapolated=answers["reason"].str.contains("little evidence")),
            api,
            service,
            slo_ms,
        ).plot(ax)

    def _draw(self, ax: Any) -> None:
        answers = self.answers
        name, x = answers.columns[1].removesuffix("_ms"), answers.index.to_numpy()
        ax.plot(x, answers[f"{name}_ms"], color=MAIN, label=name)
        ax.plot(x, answers["mean_ms"], color=SECOND, label="mean")
        top = 1.25 * max(answers[f"{name}_ms"].max(), self.slo_ms or 0)
        ax.fill_between(
            x,
            answers[f"{name}_ms"],
            answers[f"{name}_upper_ms"],
            color=MAIN,
            alpha=0.15,
            linewidth=0,
            label="upper bound",
        )
        if answers["extrapolated"].any():
            thin = np.convolve(answers["extrapolated"], [1, 1], "same") > 0
            ax.fill_between(
                x,
                0,
                top,
                where=thin,
                facecolor="none",
                edgecolor="#c9cdd3",
                hatch="//",
                linewidth=0,
                zorder=0,
                label="extrapolated",
            )
        if self.slo_ms is not None:
            ax.axhline(self.slo_ms, color=ALERT, linestyle="--", label="SLO")
        ax.set(
            xlabel=f"{label(answers.index.name)} of {label(self.service)}",
            ylabel="latency (ms)",
            title=label(self.api, 70),
        )
        ax.set(xlim=(x[0], x[-1]), ylim=(0, top or None))
        legend_below(ax, 5)


class ContributionDisplay(Display):
    """The milliseconds that each service adds to an API's mean."""

    def __init__(self, contributions: pd.Series, api: str) -> None:
        self.contributions, self.api = contributions, api

    @classmethod
    def from_estimator(
        cls,
        model: FastPERTRegressor,
        api: str | None = None,
        *,
        state: State = None,
        slowdown: Slowdown = None,
        by: str = "service",
        ax: Any = None,
    ) -> Self:
        """Draw one row of `explain`; by default, the slowest API's."""
        parts = model.explain(state, slowdown, by=by)
        api = chosen("API", api, parts.sum(axis=1).sort_values(ascending=False).index)
        mine = parts.loc[api].set_axis(
            [": ".join(n) if isinstance(n, tuple) else n for n in parts.columns]
        )
        return cls(mine[mine != 0].sort_values(ascending=False), api).plot(ax)

    def _rows(self) -> int:
        return min(len(self.contributions), _MOST_SERVICES + 1)

    def _draw(self, ax: Any) -> None:
        shown, rest = (
            self.contributions.iloc[:_MOST_SERVICES],
            self.contributions.iloc[_MOST_SERVICES:],
        )
        names, ms = (
            [*shown.index, *[f"{len(rest)} others"] * bool(len(rest))],
            [*shown, *[rest.sum()] * bool(len(rest))],
        )
        bars = ax.barh(range(len(ms)), ms, color=[MAIN] * len(shown) + [MUTED])
        ax.bar_label(
            bars, [f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in ms], padding=3, fontsize=8
        )
        label_rows(ax, names)
        ax.set(
            xlabel="ms of the mean",
            title=f"{label(self.api, 50)}: {self.contributions.sum():.4g} ms",
        )
