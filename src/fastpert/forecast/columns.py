"""Which other columns of a series table help to forecast its target."""

import numpy as np

from fastpert._arrays import Ints, owners, ratio, spaced
from fastpert.tables.series import Series

_MOST_COLUMNS, _ROWS = 4, 100_000
_LEAST_CORRELATION, _SAME = 0.05, 0.98


def useful_columns(series: Series) -> Ints:
    """Return the few columns whose changes go most with the target's, now or a step later."""
    owner = owners(series.offsets)
    rows = np.flatnonzero(owner[2:] == owner[:-2]) + 1
    rows = rows[spaced(len(rows), _ROWS)]
    if not len(rows):
        return rows
    # Signs make every series count alike, whatever its units and outliers.
    change = np.sign(np.nan_to_num(series.values[rows] - series.values[rows - 1])).astype(
        np.float32
    )
    following = np.sign(series.values[rows + 1, :1] - series.values[rows, :1]).astype(np.float32)
    table = np.hstack([change, following])
    products = table.T @ table
    correlation = np.abs(
        ratio(products, np.sqrt(np.outer(products.diagonal(), products.diagonal())))
    )
    strength = np.maximum(correlation[0, :-1], correlation[-1, :-1] / 0.5)
    chosen = [0]
    for column in np.argsort(-strength, kind="stable"):
        enough = strength[column] > max(_LEAST_CORRELATION, 6 / len(rows) ** 0.5)
        if enough and correlation[column, chosen].max() < _SAME and len(chosen) <= _MOST_COLUMNS:
            chosen.append(int(column))
    return np.sort(np.array(chosen[1:], np.int64))
