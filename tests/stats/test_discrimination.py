import subprocess
import sys

import numpy as np
import pytest
from error_rates import cohort
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, norm, rankdata
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from habitome import stats

Y, A, B = [0, 0, 0, 1, 1, 1], [0.1, 0.4, 0.6, 0.35, 0.8, 0.9], [0.9, 0.6, 0.4, 0.65, 0.2, 0.1]
tied_samples = st.lists(st.tuples(st.booleans(), st.integers(0, 6), st.floats(-9, 9)), max_size=30).map(
    lambda rows: np.array([(0, 1, 0.5), (0, 4, -1), (1, 2, 0), (1, 4, 2), *rows]).T
)


def wins(y, scores):
    return (np.sign(scores[y == 1][:, None] - scores[y == 0]) + 1) / 2


@given(tied_samples)
def test_delong_equals_its_definition(sample):
    y, *models = sample
    pairs = np.array([wins(y, scores) for scores in models])
    expected = np.cov(pairs.mean(axis=2)) / pairs.shape[1] + np.cov(pairs.mean(axis=1)) / pairs.shape[2]
    areas, covariance = stats.fast_delong(np.array(models)[:, np.argsort(-y)], int(y.sum()))
    np.testing.assert_allclose(areas, pairs.mean(axis=(1, 2)))
    np.testing.assert_allclose(covariance, expected, atol=1e-14)
    np.testing.assert_array_equal(stats.compute_midrank(models[0]), rankdata(models[0]))


@given(tied_samples)
def test_curves_equal_scikit_learn(sample):
    y, scores, _ = sample
    false, true, thresholds = (part[1:] for part in roc_curve(y, scores, drop_intermediate=False))
    np.testing.assert_allclose(stats.operating_points(y, scores)[:3], [thresholds, true, false])
    assert stats.average_precision(y, scores).value == pytest.approx(average_precision_score(y, scores))
    assert (true - false)[thresholds == stats.youden_threshold(y, scores)] == pytest.approx(max(true - false))


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.float32, object])
def test_labels_of_any_type(dtype):
    assert stats.delong_roc_variance(np.array(Y, dtype=dtype), A)[0] == pytest.approx(7 / 9)


@pytest.mark.parametrize(
    ("labels", "scores", "cause"),
    [
        (Y, [np.nan, *A[1:]], "found nan"),
        (Y, [*A, 0.5], "6 scores"),
        (Y, [{}] * 6, "Expected numbers"),
        ([1, 2, 1, 2, 1, 2], A, "found 2"),
        ([np.nan, *Y[1:]], A, "found nan"),
        ([1] * 6, A, "Both classes"),
        (list("010101"), A, "0 and 1"),
    ],
)
def test_bad_input(labels, scores, cause):
    with pytest.raises(ValueError, match=cause):
        stats.delong_roc_variance(labels, scores)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: stats.delong_roc_ci(Y, A, alpha=0.05), r"confidence level.*error rate"),
        (lambda: stats.auc(Y, A, confidence=95), "not 95"),
        (lambda: stats.auc(Y, A, clusters=[1, 2]), "6 clusters"),
        (lambda: stats.holm([0.1, 2]), "between 0 and 1"),
        (lambda: stats.net_benefit(Y, A, 1), "below 1"),
        (lambda: stats.threshold_metrics(Y, A, np.nan), "not nan"),
        (lambda: stats.bootstrap(np.mean, Y, A[1:]), "one length"),
        (lambda: stats.bootstrap_aucs(Y, A, 0), "2 resamples"),
    ],
)
def test_bad_settings(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_identical_scores_do_not_differ():
    assert stats.delong_roc_test(Y, A, A) == stats.compare_aucs(Y, [A, np.exp(A)])[0].p_holm == 1


def test_nothing_is_added_to_a_small_standard_error():
    y, a = np.arange(2000) % 2, np.arange(2000.0)
    b = np.array([1, 0, *a[2:]])  # one pair changes places, which is one standard error in each class
    assert stats.delong_roc_test(y, a, b) == pytest.approx(2 * norm.sf(0.5**0.5), rel=1e-9)


def test_tiny_p_values_are_not_zero():
    data = cohort(np.random.default_rng(0), 3000)
    (pair,) = stats.compare_aucs(data["event"], [data["right"], data["chance"]])
    assert 0 < pair.p < 1e-40
    assert pair.p == pytest.approx(2 * norm.sf(pair.z), rel=1e-10, abs=0)


def test_limits_stay_within_0_and_1():
    assert stats.delong_roc_ci(Y, B)[1][0] == stats.auc(Y, B).lower == 0


def test_no_variance_gives_no_interval():
    with pytest.warns(UserWarning, match="not estimable"):
        assert stats.delong_roc_ci(Y, Y)[1].tolist() == [1, 1]
    with pytest.warns(UserWarning, match="overstates"):
        stats.delong_roc_test(Y, Y, [0] * 6)
    single = [0, 0, 0, 0, 1, 0]
    assert np.isnan([*stats.auc(Y, Y)[1:], *stats.auc(single, A)[1:], *stats.average_precision(single, A)[1:]]).all()
    assert np.isnan([stats.compare_aucs(Y, [Y, [0] * 6])[0].p, stats.delong_unpaired_test(Y, Y, Y, A).p]).all()


def test_holm_skips_what_was_not_tested():
    np.testing.assert_allclose(stats.holm([0.04, np.nan, 0.01, 0.6, 0.7]), [0.12, np.nan, 0.04, 1, 1])


def test_clustered_auc_is_obuchowskis():
    data = cohort(np.random.default_rng(1), 400, each=4)
    y, patient = data["event"], data["patient"]
    pairs = wins(y, data["a"])
    gaps = [
        np.bincount(patient[rows], pairs.mean(axis=axis) - pairs.mean(), 100) / rows.sum()
        for rows, axis in ((y, 1), (~y, 0))
    ]
    sizes = [len(set(patient[rows])) for rows in (y, ~y)]
    variance = (
        sum(gap @ gap * n / (n - 1) for gap, n in zip(gaps, sizes, strict=True)) + 2 * gaps[0] @ gaps[1] * 100 / 99
    )
    assert stats.auc(y, data["a"], clusters=patient.astype(str)).se == pytest.approx(variance**0.5, rel=1e-3)


def test_threshold_metrics_have_wilson_limits():
    counts = {"sensitivity": (2, 3), "specificity": (3, 3), "ppv": (2, 2), "npv": (3, 4)}
    for name, estimate in stats.threshold_metrics(Y, A, 0.8)._asdict().items():
        limits = binomtest(*counts[name]).proportion_ci(method="wilson")
        assert estimate[:3] == pytest.approx((np.divide(*counts[name]), *limits))
    assert np.isnan(stats.threshold_metrics(Y, A, 2, clusters=Y).ppv.value)
    copies = stats.threshold_metrics(Y * 3, A * 3, 0.8, clusters=list(range(6)) * 3)
    assert copies.specificity == stats.threshold_metrics(Y, A, 0.8).specificity


@pytest.mark.parametrize("digits", [0, 9])
def test_bootstrap_aucs_have_delongs_mean_and_spread(digits):
    data = cohort(np.random.default_rng(2))
    y, scores = data["event"], data["a"].round(digits)
    areas = stats.bootstrap_aucs(y, scores, 4000, seed=3)
    assert areas.mean() == pytest.approx(roc_auc_score(y, scores), abs=0.0015)
    assert areas.std() == pytest.approx(stats.auc(y, scores).se, rel=0.04)
    np.testing.assert_array_equal(areas, stats.bootstrap_aucs(y, scores, 4000, seed=3))
    assert not np.array_equal(areas, stats.bootstrap_aucs(y, scores, 4000, seed=4))


def test_importing_the_statistics_loads_nothing_heavy():
    heavy = "pandas", "numba", "matplotlib", "sklearn", "scipy.stats", "SimpleITK"
    code = f"import sys, habitome.stats; sys.exit(any(name in sys.modules for name in {heavy}))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
