"""The default response: trees and slopes, compiled into one curve per kind of task and metric."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastpert._arrays import Floats, Ints, offsets_of, owners, ranges, ratio
from fastpert.latency.sensors import KNOTS, Sensors, queueing

_KNEE_FROM = 0.7  # The utilisation from which `Curves.knee` acts.


@dataclass(frozen=True)
class Curves:
    """A kind's slowdown is the product of its curves, each a line through values at the knots.

    Trees step halfway across a hole in the data and go flat at its end. Curves cross a hole in a
    straight line, and beyond the last knot rise at least as a queue does.

    Attributes:
        first_curve: Offsets: the curves of each kind.
        service, column: What each curve reads.
        values: At the knots, with a mean of 1 over training.
        queue: The least rise beyond the knots, per unit of 1 / (1 - u).
        scale: Each kind's factor that makes its mean slowdown over training 1.
        knee: Like `queue`, for the part of the way that is near saturation.
    """

    first_curve: Ints
    service: Ints
    column: Ints
    values: Floats
    queue: Floats
    scale: Floats
    knee: Floats = field(default_factory=lambda: np.zeros(0))

    def __post_init__(self) -> None:
        if not len(self.knee):  # Saved before format version 3.
            vars(self).update(knee=np.zeros_like(self.queue))

    def __setstate__(self, state: dict[str, Any]) -> None:
        Curves.__init__(self, **state)

    def slowdowns(self, sensors: Sensors, kinds: Ints, services: Ints, readings: Floats) -> Floats:
        """Return kinds by states. `readings` runs over sorted `services`, columns and states."""
        kinds = kinds.clip(max=len(self.scale))  # A kind met only after the fit has no curves.
        counts = np.append(np.diff(self.first_curve), 0)[kinds]
        curve = ranges(self.first_curve[kinds], counts)
        columns, states = readings.shape[1:]
        sensor = np.searchsorted(services, self.service[curve]) * columns + self.column[curve]
        used, sensor = np.unique(sensor, return_inverse=True)
        place = locate(
            sensors,
            services[used // max(columns, 1)],
            used % max(columns, 1),
            readings.reshape(-1, states)[used],
        )
        factors = self.at(curve[:, None], *(array[sensor] for array in place))
        result, has_curves = np.ones((len(kinds), states)), counts > 0
        if has_curves.any():
            starts = offsets_of(counts)[:-1][has_curves]
            unknown = np.logical_and.reduceat(np.isnan(place[1])[sensor], starts)
            product = np.multiply.reduceat(factors, starts) * self.scale[kinds[has_curves], None]
            result[has_curves] = np.where(unknown, 1, product)
        return result

    def reach(self, side_service: Ints) -> Floats:
        """Return kinds by sides: how far that service's readings move the kind."""
        kind, moves = owners(self.first_curve), np.ptp(self.values, axis=1)
        return np.column_stack(
            [
                np.bincount(kind, moves * (self.service == side[kind]), len(side))
                for side in side_service.T
            ]
        )

    def at(
        self, curve: Ints, knot: Ints, part: Floats, onward: Floats, queued: Floats, late: Floats
    ) -> Floats:
        """Return curves' values at places that `locate` found; 1 where there is no reading."""
        at = curve * KNOTS + knot
        values = self.values.take(at)
        values += part * (self.values.take(at + 1) - values)
        if onward.any() or queued.any():
            rise = (self.values[curve, -1] - self.values[curve, 0]).clip(0)
            waiting = np.maximum(self.queue[curve] * queued, self.knee[curve] * late)
            values += np.maximum(rise * onward, waiting)
        values[np.isnan(values)] = 1
        return values


def locate(
    sensors: Sensors, service: Ints, column: Ints, readings: Floats
) -> tuple[Ints, Floats, Floats, Floats, Floats]:
    """Place readings (sensors by states) among their sensors' knots.

    Return the knot to the left, the part of the way to the next, how many times the curve's rise
    so far lies beyond the last knot, and how far 1 / (1 - u) has grown beyond it: in all, and near
    saturation.
    """
    knots = sensors.knots[service, column]
    knot = np.zeros(readings.shape, np.int8)
    for inner in knots.T[1:-1]:
        knot += readings > inner[:, None]
    left, right = (np.take_along_axis(knots, knot + step, 1) for step in (0, 1))
    part = np.where(right > left, ratio(readings - left, right - left), readings > left).clip(0, 1)
    low, high = knots[:, :1], knots[:, -1:]
    if not (readings > high).any():
        none = np.zeros(readings.shape, np.float32)
        return knot, part + 0 * readings, none, none, none
    ranges_beyond = ratio(np.nan_to_num(readings - high).clip(0), high - low)
    main, capacity = (column == sensors.main)[:, None], sensors.capacity[service, None]
    reached = queueing(readings / capacity)
    queued, late = (
        np.nan_to_num(reached - queueing(start)).clip(0) * main
        for start in (high / capacity, np.maximum(high / capacity, _KNEE_FROM))
    )
    # A trend is trusted for as far again as it was seen. Load goes on rising, ever more slowly.
    onward = np.minimum(ranges_beyond, 1) + sensors.load[column, None] * np.log(
        np.maximum(ranges_beyond, 1)
    )
    return knot, part + 0 * readings, onward, queued, late
