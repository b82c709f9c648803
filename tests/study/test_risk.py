import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from habitome.study.model import patient_predictors
from habitome.study.risk import RiskModel, fit_risk, stratified_folds


def test_coefficients_minimise_the_penalised_deviance():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(5, 3, (60, 3)), columns=list("abc"))
    outcome = (table["a"] + random.normal(0, 3, 60) > 6).to_numpy(float)
    model = fit_risk(table, outcome)
    design = ((table - table.mean()) / table.std(ddof=0)).to_numpy()

    def loss(b):
        log_odds = b[0] + design @ b[1:]
        return np.sum(np.logaddexp(0, log_odds) - outcome * log_odds) + model.penalty * b[1:] @ b[1:] / 2

    best = minimize(loss, np.zeros(4), method="BFGS", jac="3-point", tol=1e-9).x
    np.testing.assert_allclose([model.intercept, *(term.coefficient for term in model.terms)], best, atol=1e-5)
    np.testing.assert_allclose(model.risks(table), 1 / (1 + np.exp(-best[0] - design @ best[1:])), atol=1e-5)
    assert RiskModel.from_json(json.loads(json.dumps(asdict(model)))) == model


def test_noise_is_penalised_more_than_signal():
    random, outcome = np.random.default_rng(0), np.arange(200.0) % 2
    noise = pd.DataFrame(random.normal(size=(200, 4)), columns=list("abcd"))
    assert fit_risk(noise, outcome).penalty > fit_risk(noise.assign(a=noise["a"] + 4 * outcome), outcome).penalty


def test_missing_values_take_what_the_training_patients_had():
    table = pd.DataFrame({"age": [1, 2, 9, np.nan], "stage": ["a", "b", "b", None], "same": 3.0, "empty": np.nan})
    model = fit_risk(table, np.array([0.0, 0, 0, 1]))
    assert {term.name: term.fill for term in model.terms} == {"age": 2, "stage = a": 1 / 3, "stage = b": 2 / 3}
    first, second = model.risks(pd.DataFrame({"age": [np.nan, 2], "stage": "b"}))
    assert first == second


@pytest.mark.parametrize("values", [[1.0] * 6, [1.0, 1, -1, -1, 0, 0]])
def test_weighting_gives_folds_one_event_rate(values):
    table, outcome = pd.DataFrame({"useless": values}), np.array([1.0, 0, 1, 0, 0, 0])
    np.testing.assert_allclose(fit_risk(table, outcome).risks(table), 1 / 3, atol=1e-6)
    np.testing.assert_allclose(fit_risk(table, outcome, prevalence=0.4).risks(table), 0.4, atol=1e-6)


@given(st.lists(st.sampled_from([0.0, 1.0]), min_size=10, max_size=80), st.integers(2, 10), st.integers(0, 99))
def test_folds_share_out_both_outcomes_evenly(outcome, count, seed):
    outcome = np.array(outcome)
    folds = stratified_folds(outcome, count, seed)
    for members in (folds, folds[outcome == 0], folds[outcome == 1]):
        assert np.ptp(np.bincount(members, minlength=count)) <= 1


def test_lesions_combine_as_one_tumour():
    columns = {"subject": list("aab"), "volume_ml": [1.0, 3, 5], "pieces": [2, 5, 1], "msi_0_1": [0.8, 0.4, 0.1]}
    predictors = patient_predictors(pd.DataFrame(columns | {"msi_energy": 1}))
    np.testing.assert_allclose(predictors, [[np.log(4), np.log(7), 0.5], [np.log(5), 0, 0.1]])
