"""Replicas before and after a plan."""

from typing import Any, Self

import numpy as np

from fastpert.autoscale.plan import Plan
from fastpert.plotting.display import MAIN, MUTED, SECOND, Display, label_rows, legend_below


class PlanDisplay(Display):
    """Each service's present and planned replicas, the largest rise first."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @classmethod
    def from_plan(cls, plan: Plan, *, ax: Any = None) -> Self:
        """Draw a plan."""
        return cls(plan).plot(ax)

    def _rows(self) -> int:
        return len(self.plan.services)

    def _draw(self, ax: Any) -> None:
        services, latency = self.plan.services, self.plan.latency
        services = services.iloc[
            np.argsort(services["before"].to_numpy() - services["after"].to_numpy(), kind="stable")
        ]
        rows, noted = np.arange(len(services)), (services["note"] != "").to_numpy()
        ax.hlines(rows, services["before"], services["after"], color="#c9cdd3", zorder=0)
        ax.scatter(services["before"], rows, 55, "white", edgecolors=MUTED, label="now")
        for mine, colour, name in (
            (~noted, MAIN, "planned"),
            (noted, SECOND, "held, or limited by the evidence"),
        ):
            if mine.any():
                ax.scatter(services["after"][mine], rows[mine], 28, colour, label=name)
        label_rows(ax, list(services.index))
        before, after = (
            int((latency[name] <= latency["slo_ms"]).sum())
            for name in ("before_ms", "predicted_ms")
        )
        ax.set_title(
            f"{services['before'].sum():g} to {services['after'].sum():g} replicas; "
            f"{after} of {len(latency)} SLOs met at this load, {before} without the plan"
        )
        ax.set(xlabel="replicas", xlim=(0, None))
        ax.xaxis.get_major_locator().set_params(integer=True)
        legend_below(ax)
