"""Grey level co-occurrence, one direction at a time.

A direction's pairs are listed in the order of the tape, so each window's pairs are one span of that list. Sums over
pairs are differences of running totals. Entropies follow the counts of each pair, each sum and each difference.
"""

from typing import NamedTuple

import numpy as np

from habitome.texture import glcm_formulas as formulas
from habitome.texture.compiler import kernel, signed, step, unsigned
from habitome.texture.entropy import GAIN, count_down, count_up
from habitome.texture.glcm_formulas import CENTRES, TERMS, glcm_features, pair_terms
from habitome.texture.glcm_marginals import Marginals, find_marginals, new_marginals
from habitome.texture.lanes import Array, load, spread, store
from habitome.texture.tape import (
    DIRECTIONS,
    STRETCH,
    Reader,
    Tape,
    aligned_zeros,
    between,
    entering_columns,
    stretches,
)


class _Pairs(NamedTuple):
    """A pair's code is its difference, shifted left by `shift`, plus its sum. Code 0 is no pair."""

    shift: int
    by_cell: Array
    listed: Array
    starts: Array  # by the column of the pair's later voxel


class _Counts(NamedTuple):
    by_code: Array
    by_sum: Array
    by_difference: Array


class _Totals(NamedTuple):
    terms_by_difference: Array
    terms_by_sum: Array
    running: Array  # two rows for each column: the totals of both kinds of term over all earlier columns


def reader(tape: Tape) -> Reader:
    cells, columns, shift = len(tape.levels), len(tape.cell_starts), (2 * tape.top_level).bit_length()
    pairs = _Pairs(shift, np.empty(cells, np.uint32), np.empty(cells, np.uint32), np.zeros(columns, np.uint32))
    counts = _Counts(*(np.zeros(size, np.uint16) for size in (tape.top_level << shift, 1 << shift, tape.top_level)))
    totals = _Totals(*pair_terms(tape.top_level), aligned_zeros((2 * columns, TERMS), np.int64))
    marginal_work, marginals = new_marginals(tape)
    sums = aligned_zeros((formulas.SUM_COUNT, CENTRES * (columns // CENTRES | 1)), np.int64)
    directions_found = np.empty(columns)
    is_flat = tape.section == 2 * tape.stride
    directions = np.flatnonzero((DIRECTIONS[:, 1] == 0) | (not is_flat))

    def read(out: Array) -> None:
        find_marginals(tape, marginal_work, marginals)
        _glcm(tape, directions, pairs, counts, totals, marginals, sums, directions_found, out)

    return read


@kernel
def _glcm(
    tape: Tape,
    directions: Array,
    pairs: _Pairs,
    counts: _Counts,
    totals: _Totals,
    marginals: Marginals,
    sums: Array,
    directions_found: Array,
    out: Array,
) -> None:
    for centre in range(0, tape.size[1], CENTRES):
        store(directions_found, centre, spread(0.0, CENTRES))
        for row in range(len(out)):
            store(out[row], centre, spread(0.0, CENTRES))
    for direction in directions:
        _list_pairs(tape, tape.offsets[direction], pairs)
        _slide(tape, direction, pairs, counts, totals, marginals, sums)
        _add_features(tape.size[1], sums, directions_found, out)
    for centre in range(0, tape.size[1], CENTRES):
        found = load(directions_found, centre, CENTRES)
        share = 1.0 / np.where(found > 0.0, found, np.nan)
        for row in range(len(out)):
            store(out[row], centre, load(out[row], centre, CENTRES) * share)


@step
def _list_pairs(tape: Tape, offset: int, pairs: _Pairs) -> None:
    for cell in stretches(tape):
        own, other = load(tape.levels, cell, STRETCH), load(tape.levels, cell - offset, STRETCH)
        low, high = np.minimum(own, other), np.maximum(own, other)
        code = (high - low) * spread(np.int32(1 << pairs.shift), STRETCH) + (high + low)
        store(pairs.by_cell, cell, np.where(low > 0, code, 0))
    count = unsigned(0)
    for column in entering_columns(tape):
        for entry in between(tape.cell_starts, column, column + 1):
            code = pairs.listed[count] = pairs.by_cell[tape.cells[entry]]
            count += unsigned(code != 0)
        pairs.starts[column + 1] = count


@step
def _slide(
    tape: Tape, direction: int, pairs: _Pairs, counts: _Counts, totals: _Totals, marginals: Marginals, sums: Array
) -> None:
    span = tape.width - DIRECTIONS[direction, 0]
    joint = of_sums = of_differences = clashes = peak_bound = signed(0)
    for column in entering_columns(tape):
        first = column - span + 1
        lost = _remove_column(first - 1, pairs, counts)
        gained = _add_column(column, pairs, counts, totals)
        joint, of_sums = joint + gained[0] - lost[0], of_sums + gained[1] - lost[1]
        of_differences, clashes = of_differences + gained[2] - lost[2], clashes + gained[3] - lost[3]
        peak_bound = max(peak_bound, gained[4])
        centre = tape.centre_at[column]
        if centre < 0:
            continue
        # Only a count that has just risen is known to be current; the window is searched if another may exceed it.
        peak = max(gained[4], 2 * signed(marginals.diagonal_peak[centre, direction]))
        if peak < peak_bound:
            peak_bound = _largest_count(first, column + 1, pairs, counts)
            peak = max(peak, peak_bound)
        _copy_totals(totals.running, first, column + 1, sums, centre)
        squares = 2 * clashes + sums[formulas.PAIRS, centre] + marginals.diagonal_squares[centre, direction]
        sums[formulas.JOINT_C_LOG_C, centre] = joint
        sums[formulas.SUM_C_LOG_C, centre] = of_sums
        sums[formulas.DIFFERENCE_C_LOG_C, centre] = of_differences
        sums[formulas.MARGINAL_C_LOG_C, centre] = marginals.sum_c_log_c[centre, direction]
        sums[formulas.SQUARED_COUNTS, centre] = 2 * squares
        sums[formulas.PEAK_COUNT, centre] = peak


@step
def _decode(code: int, shift: int) -> tuple[int, int]:
    return unsigned(code & ((1 << shift) - 1)), unsigned(code >> shift)


@step
def _add_column(column: int, pairs: _Pairs, counts: _Counts, totals: _Totals) -> tuple[int, ...]:
    """Count a column's pairs. Gives the gains of the three sums of c log c and of the pairs of pairs, and the peak."""
    joint = of_sums = of_differences = clashes = peak = signed(0)
    difference_terms, sum_terms = load(totals.running, 2 * column, TERMS), load(totals.running, 2 * column + 1, TERMS)
    for entry in between(pairs.starts, column, column + 1):
        code = pairs.listed[entry]
        s, d = _decode(code, pairs.shift)
        before = count_up(counts.by_code, code)
        joint, clashes, peak = joint + GAIN[before], clashes + before, max(peak, signed(before) + 1)
        of_sums += GAIN[count_up(counts.by_sum, s)]
        of_differences += GAIN[count_up(counts.by_difference, d)]
        difference_terms += load(totals.terms_by_difference, d, TERMS)
        sum_terms += load(totals.terms_by_sum, s, TERMS)
    store(totals.running, 2 * column + 2, difference_terms)
    store(totals.running, 2 * column + 3, sum_terms)
    return joint, of_sums, of_differences, clashes, peak


@step
def _remove_column(column: int, pairs: _Pairs, counts: _Counts) -> tuple[int, ...]:
    joint = of_sums = of_differences = clashes = signed(0)
    for entry in between(pairs.starts, column, column + 1):
        code = pairs.listed[entry]
        s, d = _decode(code, pairs.shift)
        after = count_down(counts.by_code, code)
        joint, clashes = joint + GAIN[after], clashes + after
        of_sums += GAIN[count_down(counts.by_sum, s)]
        of_differences += GAIN[count_down(counts.by_difference, d)]
    return joint, of_sums, of_differences, clashes


@step
def _largest_count(first_column: int, stop_column: int, pairs: _Pairs, counts: _Counts) -> int:
    largest = signed(0)
    for entry in between(pairs.starts, first_column, stop_column):
        largest = max(largest, signed(counts.by_code[pairs.listed[entry]]))
    return largest


@step
def _copy_totals(running: Array, first_column: int, stop_column: int, sums: Array, centre: int) -> None:
    for row in range(formulas.S_FOURTH + 1):
        half, term = row // TERMS, row % TERMS
        stop, first = unsigned(2 * stop_column + half), unsigned(2 * first_column + half)
        sums[row, centre] = running[stop, term] - running[first, term]


@step
def _add_features(centres: int, sums: Array, directions_found: Array, out: Array) -> None:
    for centre in range(0, centres, CENTRES):
        has_pairs = load(sums[formulas.PAIRS], centre, CENTRES) > 0
        store(directions_found, centre, load(directions_found, centre, CENTRES) + has_pairs)
        for row, values in enumerate(glcm_features(sums, centre)):
            store(out[row], centre, load(out[row], centre, CENTRES) + np.where(has_pairs, values, 0.0))
