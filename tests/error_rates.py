"""How often `evaluate` rejects a true null, and how often its intervals hold the truth.

`python tests/error_rates.py [TRIALS]` prints both, for independent rows and for patients with four rows each.
"""

import sys

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

from habitome import evaluate

ROWS = 500
THRESHOLD = 0.3
NULL_TESTS = [
    "hosmer_lemeshow",
    "spiegelhalter",
    "calibration_in_the_large",
    "calibration_intercept",
    "calibration_slope",
]


def cohort(random, rows=ROWS, each=1):
    """`right` holds the true risks, `a` and `b` are equally noisy versions, and `chance` knows nothing.

    A patient's `each` rows share half the variance of everything, the luck of the outcome included.
    """
    patient = np.arange(rows) // each
    signal, luck, a, b, chance = (random.normal(size=(5, rows))[:, patient] + random.normal(size=(5, rows))) / 2**0.5
    logit = 1.2 * signal - 1
    columns = {"right": expit(logit), "a": logit + a, "b": logit + b, "chance": chance}
    return {"patient": patient, "event": ndtr(luck) < columns["right"], **columns}


def simulate(trials, each, seed=0):
    random = np.random.default_rng(seed)
    huge = pd.DataFrame(cohort(random, 2_000_000))
    truth = evaluate(huge, "event", score="right", threshold=THRESHOLD).metrics.set_index("metric")["value"]
    truth.update({"calibration_intercept": 0, "calibration_slope": 1, "observed_expected": 1, "ici": 0})
    p_values, held = [], []
    for _ in range(trials):
        first, second = (pd.DataFrame(cohort(random, each=each)).assign(site=site) for site in "AB")
        table = pd.concat([first, second.assign(patient=second["patient"] + ROWS)])
        models = ["right", "a", "b", "chance"]
        result = evaluate(table, "event", score=models, split="site", subject="patient", threshold=THRESHOLD)
        metrics = result.metrics.set_index(["split", "model", "metric"]).sort_index()
        right = metrics.loc["A", "right"]
        p_values.append(
            right.loc[NULL_TESTS, "p"].to_dict()
            | {"auc against chance": metrics.at[("A", "chance", "auc"), "p"]}
            | {"paired DeLong": result.comparisons.query("model_a == 'a' and model_b == 'b'")["p"].iloc[0]}
            | {"unpaired DeLong": result.split_comparisons["p"].iloc[0]}
        )
        right = right.dropna(subset="lower")
        held.append(truth[right.index].between(right["lower"], right["upper"]))
    return (pd.DataFrame(p_values) < 0.05).mean(), pd.DataFrame(held).mean()


if __name__ == "__main__":
    rates = {f"{each} a patient": simulate(int(sys.argv[1]) if sys.argv[1:] else 2000, each) for each in (1, 4)}
    for part, title in enumerate(["True nulls rejected at 5%", "95% intervals that held the truth"]):
        print(title, (100 * pd.DataFrame({name: rate[part] for name, rate in rates.items()})).round(1), sep="\n")
