"""How often the intervals for a time to an event hold the truth, in test sets and in cross-validation.

    python validation/survival_coverage.py test [COHORTS]
    python validation/survival_coverage.py ridge|lasso [COHORTS] [PATIENTS...]

Times to the event are exponential with a median near 24 months, follow-up is uniform from 6 to 72
months, and both are rounded up to whole months. The horizon is 24 months.
"""

import sys

import numpy as np
import pandas as pd

from habitome import evaluate, fit_models, stats

FIRST_SEED = 400_000
HORIZON, BASELINE, COMPETING_HAZARD = 24, 1 / 35, 1 / 90


def follow_up(random, log_hazards, competing_hazard=1e-12):
    count = len(log_hazards)
    ends = random.uniform(6, 72, count), random.exponential(1 / (BASELINE * np.exp(log_hazards)))
    ends = np.array([*ends, random.exponential(1 / competing_hazard, count)])
    return {"months": np.ceil(ends.min(axis=0)), "status": ends.argmin(axis=0)}


def test_set(random, patients, competing):
    """Two sets of risks, neither of them the true ones."""
    marker, noise = random.normal(size=(2, patients))
    risks = {
        name: -np.expm1(-HORIZON * BASELINE * np.exp(score))
        for name, score in {"good": 0.9 * marker - 0.1, "poor": 0.4 * marker + 0.4 * noise}.items()
    }
    return pd.DataFrame(risks | follow_up(random, 0.8 * marker, COMPETING_HAZARD if competing else 1e-12))


def intervals(table):
    result = evaluate(table, "status", time="months", horizon=HORIZON, score=["good", "poor"], threshold=0.4)
    own = result.metrics.query("model == 'good' and metric != 'ici'").set_index("metric")
    pairs = result.comparisons.set_index("metric").rename(columns={"difference": "value"})
    given = table["months"], table["status"] == 1, table["good"], HORIZON, [0.2]
    roc = pd.DataFrame(stats.sensitivities_at(*given, competing=table["status"] == 2), ["ROC at 0.2"])
    return pd.concat([own, roc, pairs.add_suffix(" difference", axis=0)])[["value", "lower", "upper"]].dropna()


def test_set_coverage(patients, competing, cohorts):
    """The truth is each measure in 400,000 patients."""
    truth = intervals(test_set(np.random.default_rng(FIRST_SEED - 1), 400_000, competing))["value"]
    covered = []
    for seed in range(cohorts):
        limits = intervals(test_set(np.random.default_rng([FIRST_SEED, patients, seed]), patients, competing))
        limits = limits.reindex(truth.index)
        covered.append((limits["lower"] <= truth) & (truth <= limits["upper"]))
    return pd.DataFrame(covered).mean()


def cohort(random, patients, features, effect):
    """Features share one factor (r = 0.2). The log hazard rises by `effect` with each of the first three."""
    values = (random.normal(size=(patients, features)) + 0.5 * random.normal(size=(patients, 1))) / 1.25**0.5
    return pd.DataFrame(values).add_prefix("x").assign(**follow_up(random, effect * values[:, :3].sum(axis=1)))


def cross_validated(table, new_patients, learner, seed):
    """The truth is the saved model's C in new patients."""
    result = fit_models(table, "status", time="months", horizon=HORIZON, learner=learner, seed=seed, jobs=1)
    risks = result.model.predict(new_patients)["features"]
    truth = stats.concordance(new_patients["months"], new_patients["status"], risks, horizon=HORIZON).value
    (one,) = result.evaluation.assessments
    c_index = one.metrics["c_index"]
    claims = result.evaluation.discriminates(one) or result.evaluation.benefits(one)
    return {"C": c_index.value, "true C": truth, "covers": c_index.lower <= truth <= c_index.upper, "claims": claims}


def cross_validation_coverage(learner, patients, effect, cohorts):
    features = 100 if learner == "lasso" else 10
    new_patients = cohort(np.random.default_rng(FIRST_SEED - 1), 5000, features, effect)
    tables = (
        cohort(np.random.default_rng([FIRST_SEED, patients, seed]), patients, features, effect)
        for seed in range(cohorts)
    )
    return pd.DataFrame(cross_validated(table, new_patients, learner, seed) for seed, table in enumerate(tables)).mean()


def show(setting, means):
    print(f"{setting}:", "; ".join(f"{name} {value:.3f}" for name, value in means.items()), flush=True)


if __name__ == "__main__":
    kind, cohorts, *sizes = sys.argv[1], *map(int, sys.argv[2:] or [1000])
    print(f"{cohorts} cohorts a row; the SE of a coverage is {100 * (0.95 * 0.05 / cohorts) ** 0.5:.1f} points.")
    if kind == "test":
        for patients, competing in ((100, False), (300, False), (200, True)):
            show(f"n = {patients}{', competing' * competing}", test_set_coverage(patients, competing, cohorts))
    else:
        for patients in sizes or (60, 150):
            for effect in (0, 0.4):
                show(f"n = {patients}, effect {effect}", cross_validation_coverage(kind, patients, effect, cohorts))
