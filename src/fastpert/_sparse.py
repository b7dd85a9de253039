"""Sums over groups, as sparse products."""

import numpy as np
from scipy import sparse

from fastpert._arrays import Floats, Ints, owners


def summing(group: Ints, groups: int, weights: Floats | None = None) -> sparse.csr_array:
    """Return the matrix that sums rows into their groups; a row of group -1 goes nowhere."""
    rows = np.flatnonzero(group >= 0).astype(np.int32)
    values = np.ones(len(rows)) if weights is None else weights[rows]
    return sparse.csr_array((values, (group[rows].astype(np.int32), rows)), (groups, len(group)))


def entry_rows(matrix: sparse.csr_array) -> Ints:
    """Return the row of each stored entry."""
    return owners(matrix.indptr)


def with_data(matrix: sparse.csr_array, data: Floats) -> sparse.csr_array:
    """Return a matrix with the same entries but other values."""
    # SciPy sorts indices in place. Shared, they would then no longer match the other's values.
    return sparse.csr_array((data, matrix.indices.copy(), matrix.indptr), matrix.shape)


def values_at(matrix: sparse.csr_array, rows: Ints, columns: Ints) -> Floats:
    """Return some entries of a matrix, 0 where it stores none."""
    if not len(rows):
        return np.zeros(0)
    matrix = matrix if matrix.has_sorted_indices else matrix.sorted_indices()  # To bisect in.
    return np.asarray(matrix[rows, columns]).ravel()


def renumbered(matrix: sparse.csr_array, columns: Ints, width: int) -> sparse.csr_array:
    """Return a matrix with each column moved to the place that `columns` gives."""
    indices = columns.astype(matrix.indices.dtype)[matrix.indices]
    return sparse.csr_array((matrix.data.copy(), indices, matrix.indptr), (matrix.shape[0], width))
