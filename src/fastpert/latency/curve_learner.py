"""How the default response is learned: slopes, then trees on top of them, then curves."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fastpert._arrays import Floats, Ints, offsets_of, owners, positions_in, ratio, spaced
from fastpert.latency.credit import caller_leads, echoes
from fastpert.latency.curves import Curves, locate
from fastpert.latency.extrapolation import rises, senders
from fastpert.latency.method import Method
from fastpert.latency.rows import Rows
from fastpert.latency.sensors import KNOTS, Sensors, queueing
from fastpert.latency.signal import has_signal
from fastpert.latency.slopes import fit_slopes, flattest, scaled_features

# Real services stall at a knee rather than along a queue's curve. Trees that may only rise can't
# take back a start that is too steep, so they get only part of utilisation's slope, unless it
# leaves little variance unexplained, and none of it where they are throttled.
_START_SHARE, _GOOD_FIT = 0.15, 0.15
_STRAIGHT = 0.7  # A line also starts lower where part of the range has less than this of its slope.
_THROTTLED = np.log(queueing(np.array(0.8)))
_LEAF_PENALTY = 0.002
# A metric that may go either way can also just tell one hour from another.
_FREE_METRIC_GAIN = 0.05
# Where two readings mark the same slow intervals, the leading service's utilisation gets the split.
_SECONDARY_GAIN = 0.2
_TOP_INTERVALS, _TOP_RANGE = 8, 0.05
_MOST_TABULATED, _MOST_CATEGORIES = 2**18, 250
_BINS = 120  # By rank, and as many by value: within LightGBM's 255.


class CurveLearner:
    """Sets LightGBM up to learn a sum of one-metric functions, and compiles the result."""

    def __init__(
        self, rows: Rows, kinds: pd.DataFrame, sensors: Sensors, usual: Floats, method: Method
    ) -> None:
        self.rows, self.sensors = rows, sensors
        sides, columns = rows.cell.shape[1], len(sensors.load)
        unusual = sensors.by_unusualness(rows)
        self.unusual = rows.times[unusual]
        self.signal = has_signal(rows, sensors, usual, unusual, method.random_state)
        self.used, self.echoes = np.tile(self.signal, sides), echoes(rows, method, self.signal)
        main = np.arange(columns) == sensors.main
        self.secondary = self.signal & ~main & self.signal[main].any()
        self.edges = [_edges(readings) for readings in rows.readings.T]
        self.top = _tops(rows, sensors)
        scaled = self._scaled(rows)
        known = ~np.isnan(scaled)
        self.centre = np.zeros((rows.kinds, sides * columns))
        for j in range(sides * columns):
            self.centre[:, j] = ratio(
                rows.mean_by_kind(np.nan_to_num(scaled[:, j])), rows.mean_by_kind(known[:, j])
            )
        self.slopes, noise = self.centre, np.zeros(rows.kinds)
        centred = self._centred(rows, scaled)
        # Kinds by features: where the trees see each. Of two services, the leading one comes last.
        swapped = caller_leads(rows, sensors, centred, usual)[:, None]
        self.place = (np.arange(sides * columns) + swapped * columns) % max(sides * columns, 1)
        if columns:
            self.slopes, noise = fit_slopes(rows, centred, sensors, usual, self.secondary)
        self.doubt = noise**2 / (noise**2 + _GOOD_FIT**2)
        self.senders = senders(kinds, rows.side_service)
        share = 0.95 + (_START_SHARE - 0.95) * self.doubt[:, None]
        self.share = np.where(np.tile(main, sides), share, 1) * self.used
        for feature in np.flatnonzero(np.tile(main, sides) & self.used):
            flat = flattest(rows, centred, self.slopes, usual, int(feature))
            self.share[:, feature] = np.minimum(self.share[:, feature], flat / _STRAIGHT)
        self.easing = self.doubt[:, None] * np.tile(main, sides)
        self.level = np.log(rows.mean_by_kind(np.exp(self._line(rows, scaled)), 1.0))
        role = kinds["stage"].to_numpy() + 3 * (kinds["callee"].to_numpy() != "")
        self.spent = np.bincount(rows.kind, rows.count * rows.delay, rows.kinds)
        self.static = np.column_stack([self._categories(), np.log(usual), role])

    def _categories(self) -> Ints:
        """Return kinds by sides: a number for each service that takes much time, or else 0."""
        sides = self.rows.side_service + 1
        spent = np.bincount(sides.ravel(), self.spent.repeat(sides.shape[1]))
        named = np.sort(np.argsort(-spent, kind="stable")[:_MOST_CATEGORIES])
        return positions_in(named, sides) + 1

    def _scaled(self, rows: Rows) -> Floats:
        return scaled_features(rows.without(self.echoes), self.sensors)

    def _centred(self, rows: Rows, scaled: Floats) -> Floats:
        return np.nan_to_num(scaled - self.centre[rows.kind]) * self.used

    def _line(self, rows: Rows, scaled: Floats) -> Floats:
        centred = self._centred(rows, _eased(scaled, self.easing[rows.kind]))
        return (centred * (self.slopes * self.share)[rows.kind]).sum(axis=1)

    def start(self, rows: Rows) -> Floats:
        """Return each row's start score."""
        return self._line(rows, self._scaled(rows)) - self.level[rows.kind]

    def features(self, rows: Rows) -> Floats:
        """Return what the trees see of each row."""
        service, readings = rows.cell_sensor, rows.without(self.echoes).readings
        binned = np.column_stack([self._binned(service, *x) for x in enumerate(readings.T)])
        features = replace(rows, readings=binned).features
        features = np.take_along_axis(features, self.place[:, self.used][rows.kind], 1)
        return np.hstack([self.static[rows.kind], features])

    def _binned(self, service: Ints, column: int, readings: Floats) -> Floats:
        readings = np.minimum(readings, self.top[service, column])
        return np.searchsorted(self.edges[column], readings) + 0 * readings

    def settings(self) -> dict[str, Any] | None:
        """Return LightGBM's parameters for these features; None if trees have nothing to add."""
        static, sides = self.static.shape[1], self.rows.cell.shape[1]
        load = np.tile(self.sensors.load, sides)[self.used]
        if not len(load):
            return None
        by_metric = np.select(
            [~self.sensors.load, self.secondary], [_FREE_METRIC_GAIN, _SECONDARY_GAIN], 1
        )
        # A kind with one service has it in the first place, where it competes with no other.
        gain = np.outer([_SECONDARY_GAIN, 1][-sides:], by_metric).ravel()[self.used]
        return {
            "categorical_feature": list(range(sides)),
            "monotone_constraints": [0] * static + load.astype(int).tolist(),
            "feature_contri": [1] * static + gain.tolist(),
            "interaction_constraints": [[*range(static), static + j] for j in range(len(load))],
            "lambda_l2": _LEAF_PENALTY,
            # In units of chance. Where delay follows a line closely, even small gains are real.
            "min_gain_to_split": float(ratio(self.spent @ self.doubt, self.spent.sum())),
            "min_data_in_leaf": 2,
            "cat_smooth": 0,
            "cat_l2": 0,
        }

    def compile(self, booster: Any, rounds: int, rows: Rows) -> tuple[Curves, Floats]:
        """Return the curves, with a mean of 1 over some rows, and each row's slowdown."""
        sensors, columns = self.sensors, len(self.sensors.load)
        service = np.repeat(rows.side_service, columns, axis=1)
        column = np.tile(np.arange(columns), rows.cell.shape[1])
        measured = (service >= 0) & ~(np.isnan(sensors.mean) | self.echoes)[service, column]
        seen = np.bincount(rows.kind, minlength=rows.kinds)[:, None] > 0
        kind, feature = np.nonzero(measured & seen & (self.used | (column == sensors.main)))
        service, column = service[kind, feature], column[feature]
        logs, knots = np.zeros((len(kind), KNOTS)), sensors.knots[service, column]
        for c in np.unique(column):
            at = column == c
            logs[at] = sensors.scaled(service[at, None], c, knots[at])
            knots[at] = self._binned(service[at, None], c, knots[at])
        logs = _eased(logs, self.easing[kind, feature, None])
        logs *= (self.slopes * self.share)[kind, feature, None]
        if booster is not None and rounds:
            logs += self._tabulate(booster, rounds, kind, feature, knots)
        values = np.exp(logs - logs[:, KNOTS // 2, None])
        first_curve = offsets_of(np.bincount(kind, minlength=rows.kinds))
        queue, knee = self._beyond(kind, feature, service, column) * values[:, 0]
        curves = Curves(first_curve, service, column, values, queue, np.ones(rows.kinds), knee)
        return self._normalised(curves, feature, rows)

    def _beyond(self, kind: Ints, feature: Ints, service: Ints, column: Ints) -> Floats:
        """Return each curve's `queue` and `knee`, which only utilisation has."""
        sensors, both = self.sensors, np.zeros((2, len(kind)))
        if len(at := np.flatnonzero(column == sensors.main)):
            kind, feature = kind[at], feature[at]
            both[:, at] = rises(
                sensors,
                service[at],
                self.slopes[kind, feature],
                self.doubt[kind],
                self.senders[kind, feature // len(sensors.load)],
                self.signal[sensors.main],
            )
        return both

    def _tabulate(
        self, booster: Any, rounds: int, kind: Ints, feature: Ints, knots: Floats
    ) -> Floats:
        """No branch reads two metrics, so moving one at a time finds each curve exactly."""
        logs, static = np.zeros(knots.shape), self.static.shape[1]
        place = (static + np.cumsum(self.used) - 1)[self.place[kind, feature]]
        curves = np.flatnonzero(self.used[feature])
        # Among very many kinds, those that take least of the time keep only their slopes.
        curves = curves[
            np.argsort(-self.spent[kind[curves]], kind="stable")[: _MOST_TABULATED // KNOTS]
        ]
        table = np.zeros((len(curves), KNOTS, static + self.used.sum()))
        table[:, :, :static] = self.static[kind[curves], None]
        table[np.arange(len(curves)), :, place[curves]] = knots[curves]
        if len(curves):
            scores = booster.predict(
                table.reshape(-1, table.shape[2]), num_iteration=rounds, num_threads=1
            )
            logs[curves] = scores.reshape(-1, KNOTS)
        return logs

    def _normalised(self, curves: Curves, feature: Ints, rows: Rows) -> tuple[Curves, Floats]:
        columns = len(self.sensors.load)
        slowdown, mean = np.ones(len(rows)), np.ones(len(feature))
        curve_of = np.full((rows.kinds, rows.cell.shape[1] * columns), -1)
        curve_of[owners(curves.first_curve), feature] = np.arange(len(feature))
        service = rows.cell_sensor
        known = np.zeros(len(rows), bool)
        for column in np.unique(curves.column):
            place = locate(
                self.sensors, service, np.full(len(service), column), rows.readings[:, column, None]
            )
            for side, cell in enumerate(rows.cell.T):
                curve = curve_of[rows.kind, side * columns + column]
                at = np.flatnonzero((curve >= 0) & ~np.isnan(rows.readings[cell, column]))
                curve, count = curve[at], rows.count[at]
                values = curves.at(curve, *(array[cell[at], 0] for array in place))
                means = ratio(
                    np.bincount(curve, count * values, len(mean)),
                    np.bincount(curve, count, len(mean)),
                    1.0,
                )
                mean *= means
                slowdown[at] *= values / means[curve]
                known[at] = True
        scale = ratio(rows.mean_by_kind(known), rows.mean_by_kind(slowdown * known), 1.0)
        curves = replace(
            curves,
            values=curves.values / mean[:, None],
            queue=curves.queue / mean,
            knee=curves.knee / mean,
            scale=scale,
        )
        return curves, np.where(known, slowdown * scale[rows.kind], 1)


def _eased(scaled: Floats, easing: Floats) -> Floats:
    return scaled - easing * (scaled - _THROTTLED).clip(0)


def _tops(rows: Rows, sensors: Sensors) -> Floats:
    """Return services by columns: the reading above which trees tell none apart.

    A stall that fell on the highest reading by chance would otherwise get a leaf to itself, and
    set the curve for everything beyond. An incident that is far from other readings still does.
    """
    low, high = sensors.knots[:, :, 0], sensors.knots[:, :, -1]
    top, service = high - _TOP_RANGE * (high - low), rows.cell_sensor
    for column, readings in enumerate(rows.readings.T):
        near = readings > top[service, column]
        falling = pd.Series(readings[near], service[near]).sort_values(ascending=False)
        last = falling.groupby(level=0).nth(_TOP_INTERVALS - 1)
        top[last.index, column] = last
    return top


def _edges(readings: Floats) -> Floats:
    """Return the edges of bins. LightGBM's go by rank alone, which hides rare extremes."""
    seen = np.sort(readings[~np.isnan(readings)])
    if not len(seen):
        return seen
    return np.union1d(seen[spaced(len(seen), _BINS)], np.linspace(seen[0], seen[-1], _BINS))
