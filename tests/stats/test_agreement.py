import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import f as f_distribution

from habitome.stats import agreement
from habitome.stats.agreement import FORMS, icc, icc2_1, icc2_1_estimate, icc3_1, icc3a_1, icc3c_1

SHROUT_FLEISS = np.array([[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]])
CLIPPED = [icc3c_1, icc3a_1, icc2_1_estimate]


def ratings(seed, *shape):
    random = np.random.default_rng(seed)
    return random.normal(size=(*shape[:-1], 1)) + random.normal(size=shape[-1]) + 0.6 * random.normal(size=shape)


def plain_mean_squares(table):
    n, k = table.shape
    rows, columns, grand = table.mean(1, keepdims=True), table.mean(0), table.mean()
    error = ((table - rows - columns + grand) ** 2).sum() / (n - 1) / (k - 1)
    return k * rows.var(ddof=1), n * columns.var(ddof=1), error, n, k


def test_every_reference_case(shared):
    folder = shared / "statistics"
    cases = [case for case in json.loads((folder / "expected.json").read_text())["cases"] if "icc" in case["kind"]]
    assert len(cases) > 50
    for case in cases:
        table = np.genfromtxt(folder / case["file"], delimiter=",", names=True)
        data, params = np.column_stack([table[name] for name in case["columns"]]), case["params"]
        if case["kind"] == "icc":
            result = icc(data, params["form"], params["level"])
        else:
            result = getattr(agreement, params["function"])(data, alpha=1 - params["level"])
        found = dict(zip(["value", "lower", "upper", "F", "p"], result, strict=False))
        for name, expected in case["expected"].items():
            assert found[name] == pytest.approx(expected, rel=1e-8, abs=0 if name == "p" else 1e-12), case["id"]


@given(st.integers(0, 999), st.sampled_from([2, 7, 300, 5000, 23_000]), st.sampled_from([2, 3, 9]))
def test_mean_squares_match_their_definition(seed, n, k):
    table = ratings(seed, n, k)
    assert agreement.two_way_mean_squares(table) == pytest.approx(plain_mean_squares(table), rel=1e-9)


@pytest.mark.parametrize("n", [20, 12_000])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0), (1, 2, 0)])
def test_a_batch_in_any_memory_layout_equals_its_tables(n, order):
    batch = ratings(0, 5, n, 2)
    batch[1] += 1e9
    batch[2] = 0.3
    batch[3, :, 1] = batch[3, :, 0]
    stored = np.ascontiguousarray(batch.transpose(order)).transpose(np.argsort(order))
    for form in FORMS:
        alone = np.transpose([icc(table, form) for table in batch])
        np.testing.assert_allclose(icc(stored, form), alone, rtol=1e-8)
    assert icc(stored[None, 2:4]).value.tolist() == [[0, 1]]


@pytest.mark.parametrize("n", [30, 12_000])
def test_an_offset_costs_no_accuracy(n):
    table = np.round(ratings(1, n, 3) * 1024) / 1024  # exact at 1e9 too
    assert agreement.two_way_mean_squares(table + 1e9) == pytest.approx(plain_mean_squares(table), rel=1e-11)


@given(st.integers(0, 999), st.integers(3, 40), st.integers(2, 5))
def test_satterthwaite_limits_come_from_the_unclipped_estimate(seed, n, k):
    table = np.random.default_rng(seed).normal(size=(n, k))  # about half of these ICCs are negative
    rows, columns, error, *_ = plain_mean_squares(table)
    value = (rows - error) / (rows + (k - 1) * error + k * (columns - error) / n)
    a, b = k * value / (n * (1 - value)), 1 + k * value * (n - 1) / (n * (1 - value))
    df = (a * columns + b * error) ** 2 / ((a * columns) ** 2 / (k - 1) + (b * error) ** 2 / ((n - 1) * (k - 1)))
    f = f_distribution.ppf(0.975, df, n - 1)
    upper = n * (f * rows - error) / (k * columns + (k * n - k - n) * error + n * f * rows)
    assert icc(table).upper == pytest.approx(upper)
    assert icc2_1_estimate(table).ucl == pytest.approx(max(upper, 0))


def test_a_shift_without_error_is_not_perfect_agreement():
    table = [[1, 11], [2, 12], [3, 13]]
    estimate = icc2_1_estimate(table)
    assert icc2_1(table) == estimate.value == pytest.approx(1 / 51)
    assert 0 < estimate.lcl < estimate.value < estimate.ucl < 1
    assert icc3_1(table) == 1


@pytest.mark.parametrize(
    "table", [np.full((10, 2), 0.3), np.zeros((4, 3)), [[0.3, 0.1 + 0.2], [0.1 + 0.2, 0.1 + 0.2]], [[0.3, 0.7]] * 9]
)
def test_a_table_whose_targets_do_not_differ_gives_zero(table):
    assert icc3_1(table) == icc2_1(table) == 0
    assert [function(table) for function in CLIPPED] == [(0, 0, 0)] * 3


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_identical_columns_that_vary_give_one(scale):
    table = np.repeat(ratings(2, 11, 1) * scale, 3, axis=1)
    assert [function(table) for function in CLIPPED] == [(1, 1, 1)] * 3
    assert icc(table) == (1, 1, 1, np.inf, 0)


def test_the_published_form_and_the_swapped_upper_limit():
    assert icc3a_1(SHROUT_FLEISS) == pytest.approx((0.593283, 0.342465, 0.945858), abs=1e-6)


def test_an_unbounded_lower_limit_does_not_wrap_round_to_above_one():
    result = icc([[1, 2], [2, 1], [3, 3.2]], "ICC2k")
    assert result.lower == -np.inf
    assert result.value < result.upper < 1


@pytest.mark.parametrize(
    ("name", "form"),
    [("ICC(1)", "ICC1"), ("ICC(k)", "ICC1k"), ("ICC(A,1)", "ICC2"), ("icc(c, k)", "ICC3k"), ("ICC(2,1)", "ICC2")],
)
def test_other_names_of_the_forms(name, form):
    assert icc(SHROUT_FLEISS, name) == icc(SHROUT_FLEISS, form)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: icc3c_1(SHROUT_FLEISS, alpha=0.95), "error rate.*confidence level"),
        (lambda: icc(SHROUT_FLEISS, confidence=0.05), "0.05"),
        (lambda: icc(SHROUT_FLEISS, "ICC4"), "'ICC4'.*ICC3k"),
        (lambda: icc([1, 2, 3]), r"\(3,\)"),
        (lambda: icc3_1([[1, 2]]), r"\(1, 2\)"),
        (lambda: icc2_1(np.ones((2, 3, 2))), "batches"),
        (lambda: icc2_1([[1, 2], [np.nan, 3]]), r"nan at \(1, 0\)"),
        (lambda: icc(np.vstack([ratings(0, 9000, 2), [1, np.inf]])), r"inf at \(9000, 1\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
