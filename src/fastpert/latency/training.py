"""One training on a summary: its start score, its trees, and the model that they make."""

from typing import Any

import numpy as np
import pandas as pd

from fastpert.latency.boosting import Boosting, Problem
from fastpert.latency.calibration import Calibration
from fastpert.latency.curve_learner import CurveLearner
from fastpert.latency.curves import Curves
from fastpert.latency.fitted import Fitted
from fastpert.latency.incidents import learned_part
from fastpert.latency.losses import make_loss
from fastpert.latency.method import Method
from fastpert.latency.recency import best_half_life, recency
from fastpert.latency.rows import make_rows, metric_sources, thinned
from fastpert.latency.sensors import Sensors
from fastpert.latency.summary import Summary
from fastpert.latency.traffic import MOST_REPLAYED, Met, describe
from fastpert.latency.trees import TreeLearner, Trees
from fastpert.latency.waits import with_waits
from fastpert.tables.metrics import STALE_STEPS, Metrics

# Entries of (group, kind) that trees are grown on.
_TREE_ENTRIES = {"deviance": 2**16, "squared": 2**17}


class Training:
    """Grows trees in stages. With `later` groups, it watches those and stops early."""

    def __init__(
        self, summary: Summary, later: Summary | None, metrics: Metrics, method: Method, bar: Any
    ) -> None:
        self.summary, self.metrics, self.method = summary, metrics, method
        self.learned, self.unfavoured = learned_part(summary, metrics, method)
        self.usual = summary.usual
        self.sources = metric_sources(summary, metrics, method)
        self.rows = make_rows(self.learned, metrics, method, self.sources)
        self.sensors = Sensors.of(self.rows, method, metrics.usual_step)
        kind = CurveLearner if method.loss == "deviance" else TreeLearner
        self.learner = kind(self.rows, summary.kinds, self.sensors, self.usual, method)
        self.boosting = None
        if method.n_estimators and (settings := self.learner.settings()) is not None:
            train = self._problem(self.learned)
            if train.can_split:
                valid = None if later is None else _known(later, summary)
                watched = None if valid is None else self._problem(valid)
                self.boosting = Boosting(train, watched, settings, method, bar)

    def _problem(self, part: Summary) -> Problem:
        part, rows = thinned(part, _TREE_ENTRIES[self.method.loss], self.learner.unusual), self.rows
        if part is not self.learned:
            rows = make_rows(part, self.metrics, self.method, self.sources)
        loss = make_loss(part, rows, self.usual, self.method)
        return Problem(self.learner.features(rows), self.learner.start(rows), loss)

    def grow(self, rounds: int) -> int:
        """Grow trees up to so many in all, and return how many to use."""
        return 0 if self.boosting is None else self.boosting.grow(rounds)

    def model(self, rounds: int, most_draws: int = MOST_REPLAYED) -> tuple[Fitted, bool]:
        """Return the uncalibrated model with so many of the trees, and whether it found drift."""
        summary, metrics, method, rows = self.summary, self.metrics, self.method, self.rows
        booster = None if self.boosting is None else self.boosting.booster
        compiled, response = self.learner.compile(booster, rounds, rows.weighted(self.unfavoured))

        def weighted(half_life: float | None) -> tuple[pd.Series, Met]:
            weight = recency(summary, half_life)
            fair = weight * self.unfavoured
            return weight, Met.of(self.learned, rows, response, self.usual, fair, method)

        weight, met = weighted(None if isinstance(method.half_life, str) else method.half_life)
        found = method.half_life == "auto" and best_half_life(self.learned, rows, met.slowdown)
        if found:
            weight, met = weighted(found)
        ages = metrics.max_age
        fitted = Fitted(
            method=method,
            sensors=self.sensors,
            curves=compiled if isinstance(compiled, Curves) else None,
            trees=compiled if isinstance(compiled, Trees) else None,
            usual=self.usual,
            traffic=with_waits(describe(summary, weight, met, most_draws)),
            calibration=Calibration(),
            rounds=rounds,
            max_age=int(np.median(ages)) if len(ages) else STALE_STEPS * metrics.usual_step,
            aliases=dict(metrics.aliases),
            until=int(summary.groups["interval"].max()),
            unloaded=[],
            queries=dict(metrics.queries),
        )
        return fitted, bool(found)


def _known(later: Summary, earlier: Summary) -> Summary | None:
    """Return, in order of time, the later groups whose APIs the earlier ones have."""
    known = np.flatnonzero(later.groups["api"].isin(earlier.groups["api"].unique()))
    order = np.argsort(later.groups["interval"].to_numpy()[known], kind="stable")
    return later.take(known[order]) if len(known) else None
