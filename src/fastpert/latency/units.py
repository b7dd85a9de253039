"""The check that later metrics give CPU in the unit that training had."""

import numpy as np
import pandas as pd

from fastpert.errors import InputError, listed
from fastpert.latency.fitted import Fitted
from fastpert.latency.sensors import NO_SHARE
from fastpert.tables.metrics import Metrics

_HIGHEST_SHARE = 1.5


def check_unit(fitted: Fitted, metrics: Metrics) -> None:
    """Refuse percentages after training on shares of 1, and the reverse."""
    sensors, cpu = fitted.sensors, metrics.values.get("cpu")
    if fitted.method.utilization != "cpu" or cpu is None:
        return
    top, lowest = np.nanmax(cpu, initial=0), sensors.knots[:, sensors.main, 0]
    known = sensors.services.isin(metrics.services) & ~np.isnan(lowest)
    if top > NO_SHARE:
        mostly = pd.Series(cpu > NO_SHARE).groupby(metrics.sample_service).mean() > 0.5
        high = sensors.services.isin(metrics.services[mostly.index[mostly]])
        if len(names := sensors.services[known & high & (sensors.capacity == 1)]):
            raise InputError(
                f"Training had 'cpu' in shares of 1, but for {listed(names)} it is now mostly "
                f"above {NO_SHARE}. If it is a percentage, divide it by 100."
            )
    if 0 < top <= _HIGHEST_SHARE and (known & (sensors.capacity == 100) & (lowest > 2 * top)).any():
        raise InputError(
            f"Training had 'cpu' in percent, but now it is at most {top:.2g}. If it is a share "
            "of 1, multiply it by 100."
        )
