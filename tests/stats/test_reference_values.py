"""Discrimination and calibration against R (pROC, rms, ResourceSelection, glm) and dcurves."""

import json

import numpy as np
import pandas as pd
import pytest

from habitome import stats


def auc(y, score, level):
    area, variance = stats.delong_roc_variance(y, score)
    lower, upper = stats.delong_roc_ci(y, score, level)[1]
    assert stats.auc(y, score, confidence=level)[:3] == (area, lower, upper)
    return {"auc": area, "variance": variance, "lower": lower, "upper": upper}


def delong_paired(y, a, b, level):
    (pair,) = stats.compare_aucs(y, [a, b], confidence=level)
    assert stats.delong_roc_test(y, a, b) == pair.p
    _, covariance = stats.fast_delong(np.array([a, b])[:, np.argsort(-y)], y.sum())
    return pair._asdict() | {"covariance": covariance[0, 1]}


def delong_unpaired(y, score, group):
    return stats.delong_unpaired_test(y[group == 0], score[group == 0], y[group == 1], score[group == 1])._asdict()


def hosmer_lemeshow(y, p, groups):
    statistic, fitted = stats.hosmer_lemeshow_test(y, p, groups)
    external = stats.hosmer_lemeshow(y, p, groups, external=True)
    return {"statistic": statistic, "groups_used": external.df, "p_df_g_minus_2": fitted, "p_df_g": external.p}


def calibration_slope(y, p, level):
    joint = {"joint_intercept": stats.calibration_line(y, p)[0].value}
    return stats.calibration_slope(y, p, confidence=level)._asdict() | joint


def net_benefit(y, p, threshold):
    model, treat_all = stats.decision_curve(y, p, threshold)
    assert stats.net_benefit(y, p, threshold).value == pytest.approx(model, abs=1e-14)
    return {"model": model, "treat_all": treat_all}


KINDS = {
    kind.__name__: kind
    for kind in (auc, delong_paired, delong_unpaired, hosmer_lemeshow, calibration_slope, net_benefit)
} | {
    "spiegelhalter": lambda y, p: dict(zip("zp", stats.spiegelhalter_z_test(y, p), strict=True)),
    "calibration_in_the_large": lambda y, p: {"z": stats.calibration_in_the_large_test(y, p)[0]},
    "brier": lambda y, p: {"brier": stats.brier_score(y, p).value},
    "calibration_intercept": lambda y, p, level: stats.calibration_intercept(y, p, confidence=level)._asdict(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_reference_case(shared, kind):
    folder = shared / "statistics"
    cases = json.loads((folder / "expected.json").read_text())["cases"]
    assert {case["kind"] for case in cases} == {*KINDS, "icc", "voxel_icc"}
    for case in (case for case in cases if case["kind"] == kind):
        table = pd.read_csv(folder / case["file"])
        found = KINDS[kind](*(table[name].to_numpy() for name in case["columns"]), **case["params"])
        for name, expected in case["expected"].items():
            slack = 0 if name.split("_")[0] == "p" else 1e-12
            assert found[name] == pytest.approx(expected, rel=1e-8, abs=slack), (case["id"], name)
