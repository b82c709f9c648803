"""Made-up patients for the tests of models."""

import numpy as np
import pandas as pd


def patients(count=60, features=6, *, shift=1.2, seed=0):
    """x0, x1 and age are higher with the event. The other features, the stage and the site say nothing."""
    random, events = np.random.default_rng(seed), (np.arange(count) % 5 < 2) * 1
    values = random.normal(size=(count, features))
    values[:, :2] += shift * events[:, None]
    others = {
        "subject": [f"P{number:03}" for number in range(count)],
        "relapse": events,
        "age": 60 + 10 * random.normal(shift / 2 * events),
        "stage": random.choice(["I", "II", "III"], count),
        "site": np.resize(["North", "South", "West"], count),
    }
    return pd.concat([pd.DataFrame(others), pd.DataFrame(values).add_prefix("x")], axis=1)


def aucs(result):
    return result.evaluation.metrics.query("metric == 'auc'").set_index("model")


def followed_patients(count=90, features=6, *, effect=0.8, seed=0):
    """The hazard rises with x0, x1 and age. About two thirds relapse while they are followed."""
    random = np.random.default_rng(seed)
    table = patients(count, features, shift=0, seed=seed + 1)
    log_hazards = effect * (table["x0"] + table["x1"] + (table["age"] - 60) / 20)
    until_relapse, followed = random.exponential(24 / np.exp(log_hazards)), random.uniform(10, 70, count)
    return table.assign(relapse=(until_relapse <= followed) * 1, months=np.minimum(until_relapse, followed))
