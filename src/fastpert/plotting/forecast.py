"""A series' history, and its forecast."""

from typing import Any, Self

import pandas as pd

from fastpert.forecast.forecaster import SLOForecaster
from fastpert.plotting.display import ALERT, MAIN, Display, chosen, label, legend_below, time_axis


class ForecastDisplay(Display):
    """`history` is the target by time, and `forecast` one series' rows of `predict`."""

    def __init__(
        self, history: pd.Series, forecast: pd.DataFrame, limit: float | None = None
    ) -> None:
        self.history, self.forecast, self.limit = history, forecast, limit

    @classmethod
    def from_estimator(
        cls,
        forecaster: SLOForecaster,
        frame: pd.DataFrame,
        series: Any = None,
        *,
        limit: float | None = None,
        steps: int = 48,
        ax: Any = None,
    ) -> Self:
        """Draw the last `steps` of one series, by default the first, with a 90% interval."""
        if "series" in frame.columns:
            frame = frame[
                frame["series"] == chosen("series", series, list(frame["series"].unique()))
            ]
        history = frame.groupby("time")[forecaster.target].mean().dropna().tail(steps)
        return cls(history, forecaster.predict(frame, quantiles=(0.05, 0.95)), limit).plot(ax)

    def _draw(self, ax: Any) -> None:
        forecast, last = self.forecast, self.history.tail(1).tolist()
        ax.plot(
            self.history.index,
            self.history,
            color="#333333",
            linewidth=1.2,
            marker=".",
            markersize=3,
            label="measured",
        )
        if last:
            time = [forecast["origin"].iloc[0], *forecast["time"]]
            ax.plot(
                time,
                [*last, *forecast["forecast"]],
                color=MAIN,
                marker="o",
                markersize=3,
                label="forecast",
            )
            ax.fill_between(
                time,
                [*last, *forecast["p5"]],
                [*last, *forecast["p95"]],
                color=MAIN,
                alpha=0.2,
                linewidth=0,
                label="90% interval",
            )
        if self.limit is not None:
            ax.axhline(self.limit, color=ALERT, linestyle="--", label="SLO")
        series, status = forecast[["series", "status"]].iloc[0]
        ax.set(
            ylabel=label(self.history.name),
            title=label(series, 60) + f" ({status})" * (status != "ok"),
        )
        time_axis(ax)
        legend_below(ax)
