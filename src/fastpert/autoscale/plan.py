"""What a planner is asked for, and what it answers."""

import html
from dataclasses import dataclass

import pandas as pd

from fastpert.errors import InputError, check_range, listed


@dataclass(frozen=True)
class SLO:
    """A promise that a `quantile` of an API's requests takes at most `ms` milliseconds."""

    ms: float
    quantile: float = 0.95

    def __post_init__(self) -> None:
        check_range("ms", self.ms, 1e-9)
        if not 0 < self.quantile < 1:
            raise InputError(f"quantile={self.quantile!r} must lie between 0 and 1; p95 is 0.95.")


@dataclass(frozen=True, repr=False)
class Plan:
    """Replica counts, and what they are expected to give.

    Attributes:
        replicas: For every service that was passed in.
        feasible: Whether every SLO can be met. If not, `reason` says why.
        latency: By API with an SLO: `slo_ms`, its `quantile`, that quantile at the planned load
            with the present replicas (`before_ms`) and the planned ones (`predicted_ms`), and
            whether the latter is `extrapolated`.
        services: By service: replicas `before` and `after`, planned `utilization`, and a `note`.
        held: Services that were scaled with their load instead of planned, and why.
        limited: Services that can't be given fewer replicas only because training has no evidence
            at that utilisation.
    """

    replicas: dict[str, int]
    feasible: bool
    reason: str
    latency: pd.DataFrame
    services: pd.DataFrame
    held: dict[str, str]
    limited: list[str]

    def _lines(self) -> list[str]:
        before, after = self.services["before"].sum(), self.services["after"].sum()
        verdict = "every SLO holds" if self.feasible else f"not feasible: {self.reason}"
        limits = [f"Limited by the evidence: {listed(self.limited)}"] * bool(self.limited)
        return [f"Plan: {before} -> {after} replicas; {verdict}", *limits]

    def __repr__(self) -> str:
        tables = (table.round(2).to_string(max_rows=60) for table in (self.latency, self.services))
        return "\n\n".join(["\n".join(self._lines()), *tables])

    def _repr_html_(self) -> str:
        tables = (table.round(2).to_html(max_rows=60) for table in (self.latency, self.services))
        return f"<p>{'<br>'.join(map(html.escape, self._lines()))}</p>{''.join(tables)}"
