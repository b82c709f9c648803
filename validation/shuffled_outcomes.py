"""The pooled cross-validated AUC of predictors that say nothing, with and without weighting to one event rate."""

import numpy as np
import pandas as pd

from habitome import stats
from habitome.study.risk import fit_risk, stratified_folds

COHORTS, PATIENTS, EVENTS, PREDICTORS = 200, 24, 6, 16


def pooled_auc(seed, prevalence):
    random = np.random.default_rng(seed)
    shared = random.normal(size=(PATIENTS, 4)) @ random.normal(size=(4, PREDICTORS))
    table = pd.DataFrame(shared + 0.5 * random.normal(size=shared.shape)).add_prefix("x")
    outcome = (np.arange(PATIENTS) < EVENTS).astype(float)
    folds, risks = stratified_folds(outcome, 5, seed), np.empty(PATIENTS)
    for held in (folds == fold for fold in range(5)):
        risks[held] = fit_risk(table[~held], outcome[~held], seed=seed, prevalence=prevalence).risks(table[held])
    return stats.auc(outcome, risks)[:3]


for name, prevalence in (("weighted", EVENTS / PATIENTS), ("unweighted", None)):
    value, lower, upper = np.array([pooled_auc(seed, prevalence) for seed in range(COHORTS)]).T
    print(
        f"{name}: mean AUC {value.mean():.3f} (SE {value.std() / COHORTS**0.5:.3f}); "
        f"the interval lies above 0.5 in {np.mean(lower > 0.5):.1%} and below it in {np.mean(upper < 0.5):.1%}"
    )
