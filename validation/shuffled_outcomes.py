"""The pooled cross-validated AUC of predictors that say nothing, with and without weighting to one event rate."""

import numpy as np

from habitome import stats
from habitome.evaluation import Endpoint, Outcome
from habitome.learning.division import stratified_folds
from habitome.learning.linear import fit_ridge

COHORTS, PATIENTS, EVENTS, PREDICTORS = 200, 24, 6, 16


def pooled_auc(seed, prevalence):
    random = np.random.default_rng(seed)
    shared = random.normal(size=(PATIENTS, 4)) @ random.normal(size=(4, PREDICTORS))
    table = shared + 0.5 * random.normal(size=shared.shape)
    outcome = (np.arange(PATIENTS) < EVENTS).astype(float)
    folds, risks = stratified_folds(outcome, 5, seed), np.empty(PATIENTS)
    for held in (folds == fold for fold in range(5)):
        design = (table - table[~held].mean(axis=0)) / table[~held].std(axis=0)
        scorer, intercept, _ = fit_ridge(design[~held], Outcome(Endpoint("y"), outcome[~held]), seed, prevalence)
        risks[held] = intercept + scorer.scores(design[held])
    return stats.auc(outcome, risks)[:3]


for name, prevalence in (("weighted", EVENTS / PATIENTS), ("unweighted", None)):
    value, lower, upper = np.array([pooled_auc(seed, prevalence) for seed in range(COHORTS)]).T
    print(
        f"{name}: mean AUC {value.mean():.3f} (SE {value.std() / COHORTS**0.5:.3f}); "
        f"the interval lies above 0.5 in {np.mean(lower > 0.5):.1%} and below it in {np.mean(upper < 0.5):.1%}"
    )
