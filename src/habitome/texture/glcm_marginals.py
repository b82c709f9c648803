"""What the co-occurrence features need of each single level, for all directions at once.

A voxel adds to its level's row of the matrix once for each usable neighbour in the window, and to
the diagonal once for each equal neighbour behind it. Both are bit masks over the directions, so one
addition of lanes counts all 13.
"""

from typing import NamedTuple

import numpy as np

from habitome.arrays import Array
from habitome.compiler import kernel, step
from habitome.texture.entropy import C_LOG_C
from habitome.texture.lanes import from_bits, load, look_up, spread, store
from habitome.texture.tape import (
    PER_DIRECTION,
    STRETCH,
    WITHIN_COLUMN_COUNT,
    Tape,
    aligned_zeros,
    between,
    entering_columns,
    level_at,
    mark_equal_neighbours,
    stretches,
)

_WITHIN = (1 << WITHIN_COLUMN_COUNT) - 1
_ACROSS = ~_WITHIN


class Marginals(NamedTuple):
    """By centre and direction."""

    sum_c_log_c: Array  # over the rows' totals
    diagonal_squares: Array  # the sum of the squared numbers of equal pairs
    diagonal_peak: Array  # the largest of those numbers


class MarginalWork(NamedTuple):
    usable: Array  # by cell
    usable_behind: Array  # by cell: a bit for each direction
    usable_ahead: Array
    equal_behind: Array
    equal_ahead: Array
    totals: Array  # by level and direction
    diagonal: Array


def new_marginals(tape: Tape) -> tuple[MarginalWork, Marginals]:
    counts = aligned_zeros((2, tape.top_level + 1, PER_DIRECTION), np.int16)
    work = MarginalWork(*np.zeros((5, len(tape.levels)), np.int16), *counts)
    shape = (len(tape.window_starts), PER_DIRECTION)
    return work, Marginals(
        np.empty(shape, np.int64), np.empty(shape, np.int32), np.empty(shape, np.int16)
    )


@kernel
def find_marginals(tape: Tape, work: MarginalWork, marginals: Marginals) -> None:
    for cell in stretches(tape):
        store(work.usable, cell, load(tape.levels, cell, STRETCH) > 0)
    mark_equal_neighbours(tape, work.usable, -1, work.usable_behind)
    mark_equal_neighbours(tape, work.usable, 1, work.usable_ahead)
    mark_equal_neighbours(tape, tape.levels, -1, work.equal_behind)
    mark_equal_neighbours(tape, tape.levels, 1, work.equal_ahead)
    for column in entering_columns(tape):
        _count_end(
            tape,
            column - tape.width,
            work,
            work.usable_ahead,
            work.usable_behind,
            work.equal_ahead,
            -1,
        )
        _count_next_to_end(tape, column - tape.width + 1, work, work.usable_behind, -1)
        _count_next_to_end(tape, column - 1, work, work.usable_ahead, 1)
        _count_end(tape, column, work, work.usable_behind, work.usable_ahead, work.equal_behind, 1)
        if tape.centre_at[column] >= 0:
            _read_window(tape, tape.centre_at[column], work, marginals)


@step
def _count_end(
    tape: Tape,
    column: int,
    work: MarginalWork,
    inward: Array,
    outward: Array,
    equal: Array,
    sign: int,
) -> None:
    """Count a column that enters or leaves.

    Of its outward neighbours only those in the same column are in sight.
    """
    for entry in between(tape.cell_starts, column, column + 1):
        cell = tape.cells[entry]
        level = level_at(tape, cell)
        pairs = from_bits(inward[cell], PER_DIRECTION) + from_bits(
            outward[cell] & _WITHIN, PER_DIRECTION
        )
        store(work.totals, level, load(work.totals, level, PER_DIRECTION) + sign * pairs)
        equal_pairs = from_bits(equal[cell], PER_DIRECTION)
        store(work.diagonal, level, load(work.diagonal, level, PER_DIRECTION) + sign * equal_pairs)


@step
def _count_next_to_end(
    tape: Tape, column: int, work: MarginalWork, outward: Array, sign: int
) -> None:
    """Count the other halves of the pairs that reach into the column that enters or leaves."""
    for entry in between(tape.cell_starts, column, column + 1):
        cell = tape.cells[entry]
        level, pairs = level_at(tape, cell), from_bits(outward[cell] & _ACROSS, PER_DIRECTION)
        store(work.totals, level, load(work.totals, level, PER_DIRECTION) + sign * pairs)


@step
def _read_window(tape: Tape, centre: int, work: MarginalWork, marginals: Marginals) -> None:
    sum_c_log_c = spread(0, PER_DIRECTION)
    squares, peak = spread(np.int32(0), PER_DIRECTION), spread(np.int32(0), PER_DIRECTION)
    for entry in between(tape.window_starts, centre, centre + 1):
        level = tape.window_levels[entry]
        sum_c_log_c += look_up(C_LOG_C, load(work.totals, level, PER_DIRECTION))
        equal_pairs = load(work.diagonal, level, PER_DIRECTION) + spread(np.int32(0), PER_DIRECTION)
        squares += equal_pairs * equal_pairs
        peak = np.maximum(peak, equal_pairs)
    store(marginals.sum_c_log_c, centre, sum_c_log_c)
    store(marginals.diagonal_squares, centre, squares)
    store(marginals.diagonal_peak, centre, peak)
