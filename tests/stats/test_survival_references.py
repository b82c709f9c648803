"""Time to event against R's survival, riskRegression and glmnet, on synthetic tables."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from habitome import stats

FOLDER = Path(__file__).with_name("survival")
CASES = json.loads((FOLDER / "expected.json").read_text())["cases"]


def paired(comparisons):
    (pair,) = comparisons
    return pair._asdict() | {"se": pair.difference / pair.z}


def scaled_brier(time, event, risks, horizon, **options):
    observed = stats.cumulative_incidence(time, event, competing=options.get("competing")).at(horizon).incidence[0]
    null = stats.brier_score_at(time, event, np.full(len(time), observed), horizon, **options).value
    return stats.scaled_brier_score_at(time, event, risks, horizon, **options)._asdict() | {"null_brier": null}


def observed_expected(time, event, risks, **options):
    ratio = stats.observed_expected_at(time, event, risks, **options)
    return ratio._asdict() | {"observed": ratio.value * risks.mean(), "expected": risks.mean()}


def net_benefit(time, event, risks, horizon, threshold, **options):
    benefit = stats.net_benefit_at(time, event, risks, horizon, threshold, **options)
    model, treat_all = stats.decision_curve_at(
        time, event, risks, horizon, threshold, competing=options.get("competing")
    )
    np.testing.assert_array_equal(model, benefit.value)
    return benefit._asdict() | {"model": model, "treat_all": treat_all}


def calibration_curve(*columns, risks, **options):
    curve = stats.calibration_curve_at(*columns, at=risks, **options)
    return curve._asdict() | {"ici": curve.ici.value}


def cox(time, event, *predictors, times, **options):
    fit = stats.cox(time, event, np.column_stack(predictors), **options)
    ratios = dict(zip(("hazard_ratio", "lower", "upper", "p", "se"), np.transpose(fit.hazard_ratios), strict=True))
    return vars(fit) | ratios | {"baseline": fit.baseline(times)}


KINDS = {
    "kaplan_meier": lambda *columns, times, **options: stats.kaplan_meier(*columns, **options).at(times),
    "cumulative_incidence": lambda *columns, times, **options: stats.cumulative_incidence(*columns, **options).at(
        times
    ),
    "median_follow_up": lambda *columns: {"value": stats.median_follow_up(*columns)},
    "log_rank": stats.log_rank_test,
    "concordance": stats.concordance,
    "concordance_paired": lambda t, e, *scores, **options: paired(stats.compare_concordances(t, e, scores, **options)),
    "auc": stats.auc_at,
    "auc_paired": lambda t, e, *scores, **options: paired(stats.compare_aucs_at(t, e, scores, **options)),
    "brier": stats.brier_score_at,
    "scaled_brier": scaled_brier,
    "observed_expected": observed_expected,
    "net_benefit": net_benefit,
    "calibration_slope": stats.calibration_slope_at,
    "calibration_curve": calibration_curve,
    "cox": cox,
    "cox_penalised": cox,
    "proportional_hazards": lambda t, e, *terms: stats.proportional_hazards_test(t, e, np.column_stack(terms)),
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_reference_case(case):
    table = pd.read_csv(FOLDER / case["file"])
    time, event, *others = (table[name].to_numpy() for name in case["columns"])
    options = {"confidence" if name == "level" else name: value for name, value in case["params"].items()}
    if "clusters" in options:
        options["clusters"] = table[options["clusters"]].to_numpy()
    if case["file"].startswith("competing"):
        options["competing"] = event == 2
    result = KINDS[case["kind"].removeprefix("competing_")](time, event == 1, *others, **options)
    values = result if isinstance(result, dict) else result._asdict()
    for name, expected in case["expected"].items():
        slack = 1e-5 if options.get("lasso") else 0 if name.split("_")[-1] == "p" else 1e-12
        np.testing.assert_allclose(values[name], np.array(expected, float), rtol=1e-8, atol=slack, err_msg=name)
