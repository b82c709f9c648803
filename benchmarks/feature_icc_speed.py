"""`feature_icc` beside a loop over pingouin, and `habitome icc` as a whole. Both sides give all six forms."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measure import Row, best_time, command_row

from habitome import feature_icc


def run(features=2000, subjects=200, raters=3):
    import pingouin

    random = np.random.default_rng(0)
    truth = random.normal(size=(subjects, features)).repeat(raters, axis=0)
    names = [f"feature_{number}" for number in range(features)]
    values = pd.DataFrame(truth + random.normal(size=truth.shape) * random.random(features), columns=names)
    keys = pd.DataFrame({"subject": np.arange(subjects).repeat(raters), "rater": np.tile(np.arange(raters), subjects)})
    table = pd.concat([keys, values], axis=1)

    def loop():
        for name in names:
            pingouin.intraclass_corr(table[["subject", "rater", name]], "subject", "rater", name)

    size = f"{features:,} features, {subjects} subjects and {raters} raters"
    yield Row(f"ICCs of {size}", best_time(lambda: feature_icc(table, rater="rater")), "pingouin", best_time(loop, 1))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "features.csv")
        table.to_csv(path, index=False)
        yield command_row(f"habitome icc, {size}", "icc", path, "--rater", "rater", "-o", folder)
