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
