"""Time to event: against the definitions written out pair by pair, against the binary functions, and at the edges."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.stats import binomtest

from habitome import stats

# Few distinct values, so that every kind of tie is common. A status of 2 is a competing event.
ROWS = st.lists(st.tuples(st.integers(0, 6), st.integers(0, 2), st.integers(1, 5)), min_size=3, max_size=30)


def cohort(seed=0, size=80):
    random = np.random.default_rng(seed)
    marker = random.normal(size=size)
    failure, censoring = random.exponential(5 * np.exp(-marker)), random.exponential(12, size)
    return np.minimum(failure, censoring), failure <= censoring, 1 - np.exp(-4 / 5 * np.exp(marker))


def uncensored_before(time, ended, moment):
    chance = 1.0
    for earlier in np.unique(time[time < moment]):
        chance *= 1 - np.sum((time == earlier) & ~ended) / max(
            np.sum(time >= earlier) - np.sum((time == earlier) & ended), 1
        )
    return chance


def share_in_order(pair_weights, scores):
    right = (np.sign(scores[:, None] - scores) + 1) / 2
    return np.sum(pair_weights * right) / pair_weights.sum()


@given(ROWS, st.sampled_from(["harrell", "uno"]))
def test_c_is_the_share_of_pairs_in_order(rows, method):
    time, status, scores = np.array(rows).T
    event = status == 1
    outlasts = (time > time[:, None]) | ((time == time[:, None]) & ~event)
    weights = [uncensored_before(time, event, moment) ** -2 if method == "uno" else 1 for moment in time]
    pairs = outlasts * (event * (time <= 4) * weights)[:, None]
    value = stats.concordance(time, event, scores, method=method, horizon=4).value
    assert value == pytest.approx(share_in_order(pairs, scores) if pairs.any() else np.nan, nan_ok=True)


@given(ROWS)
def test_the_auc_is_the_weighted_share_of_pairs_and_the_area_of_its_curve(rows):
    time, status, scores = np.array(rows).T
    case, followed = (status == 1) & (time <= 3), (time > 3) | ((time == 3) & (status == 0))
    assume(case.any() and followed.any())
    control = followed | ((status == 2) & (time <= 3))
    weights = np.array([1 / uncensored_before(time, status > 0, min(moment, 3)) for moment in time])
    area = stats.auc_at(time, status == 1, scores, 3, competing=status == 2).value
    assert area == pytest.approx(share_in_order(np.outer(weights * case, weights * control), scores))
    curve = stats.operating_points_at(time, status == 1, scores, 3, competing=status == 2)
    assert np.trapezoid(np.r_[0, curve.sensitivity], np.r_[0, curve.false_positive_rate]) == pytest.approx(area)


@given(ROWS)
def test_the_incidences_and_survival_add_up_to_one(rows):
    time, status, _ = np.array(rows).T
    first, second = (stats.cumulative_incidence(time, status == own, competing=status == 3 - own) for own in (1, 2))
    survival = stats.kaplan_meier(time, status > 0)
    np.testing.assert_allclose(first.incidence + second.incidence + survival.survival, 1)
    alive = survival.survival > 0
    np.testing.assert_allclose(stats.cumulative_incidence(time, status > 0).se[alive], survival.se[alive], atol=1e-8)


@pytest.mark.parametrize("name", ["brier_score", "scaled_brier_score", "observed_expected", "net_benefit"])
@pytest.mark.parametrize("clusters", [None, np.arange(80) // 3])
def test_without_censoring_the_binary_functions_agree_limits_included(name, clusters):
    time, _, risks = cohort()
    threshold = [0.3] if name == "net_benefit" else []
    timed = getattr(stats, f"{name}_at")(time, np.ones(80), risks, 4, *threshold, clusters=clusters)
    np.testing.assert_allclose(timed, getattr(stats, name)(time <= 4, risks, *threshold, clusters=clusters))


def test_order_and_the_unit_of_time_change_nothing():
    time, event, risks = cohort()
    order = np.random.default_rng(0).permutation(len(time))
    for function in (stats.auc_at, stats.brier_score_at, stats.calibration_slope_at):
        np.testing.assert_allclose(
            function(time, event, risks, 4), function(32 * time[order], event[order], risks[order], 128)
        )


def test_what_cannot_be_estimated_is_nan():
    assert np.isnan(stats.concordance([1, 1], [1, 1], [1, 2]).value)
    assert np.isnan(stats.concordance([1, 2, 3], [1, 0, 0], [2, 1, 3]).lower)
    assert np.isnan(stats.auc_at([1, 2, 3, 4], [1, 0, 0, 0], [3, 1, 2, 4], 2).lower)
    assert np.isnan(stats.kaplan_meier([1, 2], [1, 0]).at(3).survival).all()
    assert np.isnan(stats.net_benefit_at([1, 2, 5], [1, 0, 0], [0.9, 0.9, 0.1], 4, 0.5).value)
    assert stats.net_benefit_at([1, 2, 5], [1, 0, 0], [0.1] * 3, 4, 0.5).value == 0
    time, event, risks = cohort()
    assert stats.compare_concordances(time, event, [risks, risks])[0].p == 1
    assert stats.compare_aucs_at(time, event, [risks, 2 * risks], 4)[0].p == 1
    assert not len(stats.calibration_curve_at(time, event, np.full(80, 0.1), 4).risk)


@pytest.mark.parametrize("kind", ["constant", "collinear", "ordering", "a group without events"])
def test_a_cox_model_without_a_finite_maximum_is_nan_unless_penalised(kind):
    time, event, risks = cohort()
    second = {"constant": np.full(80, 0.1), "collinear": 3 * risks + 1, "ordering": -time}.get(
        kind, ~event & (risks > 0.5)
    )
    predictors = np.column_stack([risks, second])
    assert np.isnan(stats.cox(time, event, predictors).coefficients).all()
    assert np.isnan(stats.proportional_hazards_test(time, event, predictors).global_p)
    for penalty in ({"ridge": 1}, {"lasso": 1}):
        fit = stats.cox(time, event, predictors, **penalty)
        assert np.isfinite(fit.coefficients).all()
        assert np.isnan(fit.hazard_ratios[0].lower)


def test_cox_risks_do_not_depend_on_the_predictors_origin_or_unit():
    time, event, risks = cohort()
    plain, moved = (stats.cox(time, event, values).risk(values, 4) for values in (risks, 1e-4 * risks + 2000))
    np.testing.assert_allclose(plain, moved, rtol=1e-6)
    with pytest.raises(ValueError, match="beyond the follow-up"):
        stats.cox(time, event, risks).risk(risks, 1000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.kaplan_meier([1, -1], [1, 0]), "not negative"),
        (lambda: stats.kaplan_meier([1, np.nan], [1, 0]), "finite"),
        (lambda: stats.kaplan_meier([1, 2], [1, 2]), "0 or 1"),
        (lambda: stats.kaplan_meier([1, 2], [1]), "Expected 2"),
        (lambda: stats.cumulative_incidence([1], [1], competing=[1]), "both"),
        (lambda: stats.log_rank_test([1, 2], [1, 1], [0, 0]), "two groups"),
        (lambda: stats.concordance([1, 2], [1, 1], [1, 2], method="uno"), "needs a horizon"),
        (lambda: stats.auc_at([2, 3], [1, 0], [1, 2], 1), "Nobody has the event"),
        (lambda: stats.brier_score_at([2, 3], [1, 0], [0.1, 0.2], 4), "Nobody is followed"),
        (lambda: stats.brier_score_at([2, 3], [1, 0], [0.1, 2], 2), "between 0 and 1"),
        (lambda: stats.cox([1, 2], [0, 0], [1, 2]), "at least one event"),
        (lambda: stats.cox([1, 2], [1, 0], [1, np.nan]), "finite"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_lasso_path_passes_through_the_single_fits():
    random = np.random.default_rng(0)
    values = random.normal(size=(80, 30))
    times, events = random.exponential(np.exp(-values[:, 0])), random.random(80) < 0.7
    lassos = np.geomspace(30, 3, 25)
    expected = [stats.cox(times, events, values, lasso=lasso).coefficients for lasso in lassos]
    np.testing.assert_allclose(stats.cox_path(times, events, values, lassos), expected, atol=0.01)


def test_the_roc_band_is_wilson_s_where_the_curve_is_flat():
    # Ten of the twenty cases outrank every control, and the rest none.
    times, scores = [1] * 20 + [3] * 200, [2] * 10 + [-1] * 10 + list(np.linspace(0, 1, 200))
    (height,) = stats.sensitivities_at(times, [1] * 220, scores, 2, [0.5])
    assert height[:3] == pytest.approx([0.5, *binomtest(10, 20).proportion_ci(method="wilson")])


def test_transposed_predictors_and_missing_groups_are_refused():
    time, predictors = np.arange(6), np.array([[1, 0, 1, 1, 0, 0], [3, 1, 2, 5, 4, 1]])
    fit = stats.cox(time, [1] * 6, predictors.T, ridge=1)
    assert fit.risk(predictors[:, 0], 3) == pytest.approx(fit.risk(predictors.T, 3)[:1])
    with pytest.raises(ValueError, match="shape"):
        fit.risk(predictors, 3)
    with pytest.raises(ValueError, match="a group for every row"):
        stats.log_rank_test(time, [1] * 6, [0, 1, 0, 1, 0, np.nan])
