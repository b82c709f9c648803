"""What a strong marker keeps of its AUC: alone in a model, and combined with 100 features of noise, at n = 60."""

import numpy as np
import pandas as pd

from habitome import fit_models, stats

COHORTS, PATIENTS, FEATURES, SHIFT = 60, 60, 100, 1.8

rows = []
for seed in range(COHORTS):
    random = np.random.default_rng(seed)
    events = (np.arange(PATIENTS) % 5 < 2) * 1
    table = pd.DataFrame(random.normal(size=(PATIENTS, FEATURES))).add_prefix("x")
    table = pd.concat([table, pd.DataFrame({"marker": random.normal(SHIFT * events), "event": events})], axis=1)
    metrics = fit_models(table, "event", clinical="marker", seed=seed, jobs=1).evaluation.metrics
    auc, raw = metrics.query("metric == 'auc'").set_index("model")["value"], stats.auc(events, table["marker"]).value
    rows.append({"raw": raw, "lost alone": raw - auc["clinical"], "lost to noise": raw - auc["combined"]})
print(pd.DataFrame(rows).agg(["mean", "sem", "max"]).round(4))
