import numpy as np
import pandas as pd
import pytest
from error_rates import NULL_TESTS, cohort

from habitome import evaluate, stats


def p_values(first, second):
    """Every test that `evaluate` makes of independent external predictions, without its slower estimates."""
    y, p = first["event"], first["right"]
    return [
        stats.hosmer_lemeshow(y, p, external=True).p,
        stats.spiegelhalter_z_test(y, p)[1],
        stats.calibration_in_the_large_test(y, p)[1],
        stats.calibration_intercept(y, p).p,
        stats.calibration_slope(y, p).p,
        stats.auc(y, first["chance"], scale="logit").p,
        stats.compare_aucs(y, [first["a"], first["b"]])[0].p,
        stats.delong_unpaired_test(y, p, second["event"], second["right"]).p,
    ]


def test_these_are_the_tests_that_evaluate_makes_by_default():
    first, second = (cohort(np.random.default_rng(seed)) for seed in (0, 1))
    table = pd.concat([pd.DataFrame(first).assign(site=1), pd.DataFrame(second).assign(site=2)]).drop(columns="patient")
    result = evaluate(table, "event", score=["a", "b", "right", "chance"], split="site")
    p = result.metrics.query("split == '1'").set_index(["model", "metric"])["p"]
    found = [*p["right"][NULL_TESTS], p["chance", "auc"], result.comparisons["p"][0], result.split_comparisons["p"][2]]
    assert found == pytest.approx(p_values(first, second), rel=1e-12)


def test_each_test_rejects_a_true_null_about_one_time_in_twenty():
    random = np.random.default_rng(0)
    rates = (np.array([p_values(cohort(random), cohort(random)) for _ in range(3000)]) < 0.05).mean(axis=0)
    assert ((rates >= 0.035) & (rates <= 0.065)).all(), rates
