"""The maximal correlation coefficient (MCC) of a region's co-occurrence matrices."""

from functools import lru_cache

import numpy as np

from habitome.arrays import Array, Floats
from habitome.compiler import kernel
from habitome.texture.lanes import store
from habitome.texture.mcc import Solver, new_solver, second_eigenvalues
from habitome.texture.tape import PER_DIRECTION

_MOST_LEVELS_IN_LANES = 200  # past this the lanes' matrices outgrow the cache, and LAPACK is faster


def maximal_correlations(matrices: Floats, present: Array, are_symmetric_counts: bool) -> Floats:
    """One value for each matrix, NaN for an empty one.

    `present` has the rows of the levels that occur.
    """
    holds_pairs = matrices.any(axis=(1, 2))
    if len(present) == 1:
        values = np.ones(len(matrices))  # by convention
    elif are_symmetric_counts and len(present) <= _MOST_LEVELS_IN_LANES:
        values = _in_lanes(matrices, present)
    else:
        values = np.array(
            [_second_singular_value(matrix[np.ix_(present, present)]) for matrix in matrices]
        )
    return np.where(holds_pairs, values, np.nan)


def _in_lanes(matrices: Floats, present: Array) -> Floats:
    solver, values = new_solver(len(present)), np.empty(PER_DIRECTION)
    rows, columns = present[_lower_triangle(len(present))]
    solver.matrix[:, : len(matrices)] = matrices[:, rows, columns].T
    _solve(solver, len(present), values)
    return values[: len(matrices)]


@lru_cache(maxsize=_MOST_LEVELS_IN_LANES)
def _lower_triangle(size: int) -> Array:
    return np.array(np.tril_indices(size), np.int16)


@kernel
def _solve(solver: Solver, size: int, values: Floats) -> None:
    store(values, 0, second_eigenvalues(solver, size)[0])


def _second_singular_value(matrix: Floats) -> float:
    scales = np.sqrt(np.outer(matrix.sum(axis=1), matrix.sum(axis=0)))
    scaled = np.divide(matrix, scales, out=np.zeros_like(matrix), where=scales > 0)
    return float(np.sqrt(max(np.linalg.eigvalsh(scaled @ scaled.T)[-2], 0.0)))
