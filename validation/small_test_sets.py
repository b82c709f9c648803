"""How often a small test set's AUC limits hold a true AUC of 0.85, on each scale. No limits count as a miss."""

import numpy as np
from scipy.special import ndtri

from habitome import stats

SAMPLES, TRUTH = 5000, 0.85

for patients in (24, 50):
    events = np.arange(patients) % 5 < 2
    samples = np.random.default_rng(0).normal(2**0.5 * ndtri(TRUTH) * events, size=(SAMPLES, patients))
    for scale in ("linear", "logit"):
        aucs = [stats.auc(events, scores, scale=scale) for scores in samples]
        print(f"{patients} patients, {scale}: {np.mean([auc.lower <= TRUTH <= auc.upper for auc in aucs]):.1%}")
