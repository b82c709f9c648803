"""How often the cross-validated intervals of `fit_models` hold the final model's true AUC, and what reports claim.

    python validation/model_coverage.py [COHORTS] [LEARNER...]

The truth is the saved model's AUC in 4,000 new patients. Features share one factor (r = 0.2), and
35% of patients have the event. With signal, three features and the clinical marker are 0.8 SD higher in them.
"""

import sys

import numpy as np
import pandas as pd

from habitome import fit_models, stats

FIRST_SEED = 500_000
EVENT_RATE, SHIFT = 0.35, 0.8


def cohort(random, patients, features, shift):
    events = random.random(patients) < EVENT_RATE
    values = (random.normal(size=(patients, features)) + 0.5 * random.normal(size=(patients, 1))) / 1.25**0.5
    values[:, :3] += shift * events[:, None]
    table = pd.DataFrame(values).add_prefix("x")
    return pd.concat([table, pd.DataFrame({"marker": random.normal(shift * events), "event": events * 1})], axis=1)


def trial(table, new_patients, learner, seed):
    result = fit_models(table, "event", clinical="marker", learner=learner, seed=seed, jobs=1)
    risks = result.model.predict(new_patients)
    truth = {model: stats.auc(new_patients["event"], risks[model]).value for model in risks}
    evaluation = result.evaluation
    auc = evaluation.assessments[0].metrics["auc"]
    row = {"AUC": auc.value, "true AUC": truth["features"], "width": auc.upper - auc.lower}
    row["covers AUC"] = auc.lower <= truth["features"] <= auc.upper
    for pair in evaluation.comparisons.itertuples():
        if "clinical" in (pair.model_a, pair.model_b):
            holds = pair.lower <= truth[pair.model_a] - truth[pair.model_b] <= pair.upper
            row[f"covers {pair.model_a} - {pair.model_b}"] = holds
    row["claims"] = any(evaluation.discriminates(one) or evaluation.benefits(one) for one in evaluation.assessments)
    return row


def cell(learner, patients, shift, cohorts, first_seed=FIRST_SEED):
    features = 250 if learner == "lasso" else 10
    new_patients = cohort(np.random.default_rng(first_seed - 1), 4000, features, shift)
    tables = (
        cohort(np.random.default_rng([first_seed, patients, seed]), patients, features, shift)
        for seed in range(cohorts)
    )
    return pd.DataFrame(trial(table, new_patients, learner, seed) for seed, table in enumerate(tables))


if __name__ == "__main__":
    cohorts = int(sys.argv[1]) if len(sys.argv) > 1 else 250
    print(
        f"{cohorts} cohorts a row; the SE of a coverage near 95% is {100 * (0.95 * 0.05 / cohorts) ** 0.5:.1f} points."
    )
    for learner in sys.argv[2:] or ("ridge", "lasso"):
        for patients in (50, 100, 200) if learner in ("ridge", "lasso") else (50,):
            for shift in (0, SHIFT):
                means = cell(learner, patients, shift, cohorts).mean()
                figures = "; ".join(f"{name} {value:.3f}" for name, value in means.items())
                print(f"{learner}, n = {patients}, {'signal' if shift else 'no signal'}: {figures}", flush=True)
