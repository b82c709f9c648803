import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from habitome.evaluation import Endpoint, Outcome
from habitome.learning.division import stratified_folds
from habitome.learning.encoding import Encoding, terms_of, values_of
from habitome.learning.linear import fit_ridge


def ridge(design, events, prevalence=None):
    return fit_ridge(design, Outcome(Endpoint("y"), events), 0, prevalence)


def test_coefficients_minimise_the_penalised_deviance():
    random = np.random.default_rng(0)
    design = random.normal(size=(60, 3))
    events = (design[:, 0] + random.normal(size=60) > 0.3).astype(float)
    scorer, intercept, penalty = ridge(design, events)

    def loss(b):
        log_odds = b[0] + design @ b[1:]
        return np.sum(np.logaddexp(0, log_odds) - events * log_odds) + penalty * b[1:] @ b[1:] / 2

    best = minimize(loss, np.zeros(4), method="BFGS", jac="3-point", tol=1e-9).x
    np.testing.assert_allclose([intercept, *scorer.coefficients], best, atol=1e-5)


def test_noise_is_penalised_more_than_signal():
    events = np.arange(200.0) % 2
    noise = np.random.default_rng(0).normal(size=(200, 4))
    assert ridge(noise, events)[2] > ridge(noise + np.outer(events, [2, 0, 0, 0]), events)[2]


def test_missing_values_take_what_the_training_patients_had():
    table = pd.DataFrame({"age": [1, 2, 9, np.nan], "stage": ["a", "b", "b", None], "same": 3.0, "empty": np.nan})
    terms = terms_of(table, {})
    encoding = Encoding.fit(terms, values_of(table, terms))
    assert [term.name for term in encoding.terms] == ["age", "stage = a", "stage = b"]
    assert encoding.fill == pytest.approx([2, 1 / 3, 2 / 3])


@pytest.mark.parametrize("design", [np.empty((6, 0)), np.array([[1.0, 1, -1, -1, 0, 0]]).T])
def test_weighting_gives_folds_one_event_rate(design):
    events = np.array([1.0, 0, 1, 0, 0, 0])
    assert ridge(design, events)[1] == pytest.approx(np.log(1 / 2), abs=1e-6)
    assert ridge(design, events, 0.4)[1] == pytest.approx(np.log(2 / 3), abs=1e-6)


@given(st.lists(st.sampled_from([0.0, 1.0]), min_size=10, max_size=80), st.integers(2, 10), st.integers(0, 99))
def test_folds_share_out_both_outcomes_evenly(outcome, count, seed):
    outcome = np.array(outcome)
    folds = stratified_folds(outcome, count, seed)
    for members in (folds, folds[outcome == 0], folds[outcome == 1]):
        assert np.ptp(np.bincount(members, minlength=count)) <= 1
