"""DeLong's test and the bootstrap beside pauc, the batched ICC beside HABIT, and `habitome evaluate` as a whole."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measure import Row, best_time, command_row
from scipy.special import expit

from habitome import stats


def predictions(rows):
    random = np.random.default_rng(0)
    logit = random.normal(-1, 1.2, rows)
    events = (random.random(rows) < expit(logit)).astype(int)
    return events, [expit(logit + random.normal(0, noise, rows)) for noise in (0.3, 0.6, 1)]


def paired_delong(rows):
    import pauc

    y, (a, b, _) = predictions(rows)
    repeats = max(3, 100_000 // rows)
    ours = best_time(lambda: stats.delong_roc_test(y, a, b), repeats)
    theirs = best_time(lambda: pauc.compare(pauc.ROC(y, a, direction="<"), pauc.ROC(y, b, direction="<")), repeats)
    return Row(f"Paired DeLong test, n = {rows:,}", ours, "pauc", theirs)


def bootstrap(rows=5000):
    import pauc

    y, (a, *_) = predictions(rows)
    ours = best_time(lambda: np.quantile(stats.bootstrap_aucs(y, a, 2000), [0.025, 0.975]))
    theirs = best_time(lambda: pauc.ci_auc(pauc.ROC(y, a, direction="<"), method="bootstrap", n_boot=2000))
    return Row(f"2,000 bootstrap AUCs, n = {rows:,}", ours, "pauc", theirs)


def batched_icc(voxels=100_000):
    """Both sides get the same array, in each of the two ways that it may lie in memory."""
    from habit.kernels.voxel_icc import icc3c_1

    random = np.random.default_rng(0)
    maps = random.normal(size=(93, 1, voxels)) + random.normal(0, 0.5, (93, 2, voxels))
    for layout, data in (("map by map", maps.mT), ("voxel by voxel", np.ascontiguousarray(maps.mT))):
        ours = best_time(lambda data=data: stats.icc(data, "ICC3"), 5)
        theirs = best_time(lambda data=data: [icc3c_1(feature) for feature in data], 5)
        yield Row(f"ICC of 93 features by {voxels:,} voxels, stored {layout}", ours, "HABIT", theirs)


def whole_command(rows):
    y, risks = predictions(rows)
    table = pd.DataFrame(
        {"subject": [f"P{row:07}" for row in range(rows)], "event": y, **dict(zip("abc", risks, strict=True))}
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "predictions.csv")
        table.to_csv(path, index=False)
        arguments = ("evaluate", path, "--outcome", "event", "--threshold", 0.3, "-o", folder)
        return command_row(f"habitome evaluate, {rows:,} patients and 3 models", *arguments)


def run():
    yield from map(whole_command, (1000, 1_000_000))
    yield from map(paired_delong, (1000, 100_000, 1_000_000))
    yield bootstrap()
    yield from batched_icc()
