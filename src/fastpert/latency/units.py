"""The check that later metrics give CPU in the unit that training had."""

import numpy as np
import pandas as pd

from fastpert._arrays import ratio
from fastpert.errors import InputError, warn
from fastpert.latency.fitted import Fitted
from fastpert.latency.sensors import HIGHEST_SHARE
from fastpert.tables.metrics import Metrics

_SPIKES = 0.01  # Of the readings.
_OTHER_UNIT = 20  # The factor on the typical service's median.


def check_unit(fitted: Fitted, metrics: Metrics, learning: bool = False) -> None:
    """Refuse percentages after training on shares of 1.

    The reverse can also be an idle system, so it is refused only for `learning`.
    """
    sensors, cpu = fitted.sensors, metrics.values.get("cpu")
    if fitted.method.utilization != "cpu" or cpu is None or not len(cpu):
        return
    percent = (cpu > HIGHEST_SHARE).mean() > _SPIKES
    if (sensors.capacity != (1 if percent else 100)).any():
        return
    now = pd.Series(cpu).groupby(metrics.services[metrics.sample_service]).median()
    factors = ratio(
        now.reindex(sensors.services).to_numpy(), sensors.median[:, sensors.main], np.nan
    )
    factor = pd.Series(factors).dropna().median()
    if percent and factor > _OTHER_UNIT:
        raise InputError(
            f"Training had 'cpu' in shares of 1, but it is now about {factor:.0f} times as high. "
            "If it is a percentage, divide it by 100."
        )
    if not percent and factor < 1 / _OTHER_UNIT:
        message = (
            f"Training had 'cpu' in percent, but it is now about {factor:.2g} of that. Unless the "
            "services are idle, it is a share of 1: multiply it by 100."
        )
        if learning:
            raise InputError(message)
        warn(message)
