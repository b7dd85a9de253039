"""How delay is taken to rise with utilisation beyond the highest that training saw."""

import numpy as np
import pandas as pd

from fastpert._arrays import Bools, Floats, Ints
from fastpert.graph.tasks import LAST
from fastpert.latency.sensors import Sensors, queueing

_LEAST_QUEUE = 0.1
_SENDER_SHARE = 0.3


def senders(kinds: pd.DataFrame, side_service: Ints) -> Bools:
    """Return kinds by sides: marks the service that a call or its answer is leaving.

    A message queues where it arrives: a call at the callee, and its answer at the caller.
    """
    answer = kinds["stage"].to_numpy() == LAST
    both_measured = (side_service[:, 1:] >= 0).any(axis=1, keepdims=True)
    return (np.column_stack([~answer, answer]) & both_measured)[:, : side_service.shape[1]]


def rises(
    sensors: Sensors, service: Ints, slope: Floats, doubt: Floats, sender: Bools, signal: bool
) -> tuple[Floats, Floats]:
    """Return `Curves.queue` and `Curves.knee` of utilisation curves, per unit of idle delay.

    `slope` is that of log delay on log 1 / (1 - u), and `doubt`, from 0 to 1, how poorly such a
    line fits. A service that fits poorly may show nothing until it nears its limit, and then stall.
    """
    low, high = (
        np.nan_to_num(queueing(sensors.knots[:, sensors.main, end] / sensors.capacity), nan=1)
        for end in (0, -1)
    )
    # The share of idle delay that, queueing, rises as far over the range seen as the slope does.
    growth = (high / low)[service] + 1e-6
    share = (growth ** slope.clip(0, 1) - 1) / (growth - 1)
    share *= 1 - (1 - _SENDER_SHARE) * doubt * sender
    if not signal:  # The wider the range without an effect, the less is likely.
        share, doubt = share * (low / high).min() ** 2, doubt / growth**2
    unit = ~sensors.borrowed[service] / low[service]
    return unit * np.maximum(share, _LEAST_QUEUE * ~sender), unit * doubt * ~sender
