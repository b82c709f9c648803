"""C, AUC(t) and the lasso Cox path beside R's survival, riskRegression and glmnet. RSCRIPT names R's Rscript."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from measure import Row, best_time

from habitome import stats

HORIZON = 1.0
PEERS = Path(__file__).with_name("survival_peers.R")


def follow_up(random, log_hazards):
    until_event, followed = random.exponential(np.exp(-log_hazards)), random.exponential(size=len(log_hazards))
    return np.minimum(until_event, followed), (until_event <= followed) * 1.0


def in_r(task, table):
    """R's best time for the task, reading aside, and the numbers that it gave."""
    with tempfile.TemporaryDirectory() as folder:
        table.T.tofile(path := Path(folder, "columns"))
        command = [os.environ.get("RSCRIPT", "Rscript"), PEERS, task, path, *map(str, table.shape)]
        seconds, *numbers = map(float, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split())
    return seconds, np.array(numbers)


def discrimination(rows):
    random = np.random.default_rng(0)
    scores = random.normal(size=rows)
    times, events = follow_up(random, scores)
    tasks = {
        "concordancefit": ("Harrell's C with its SE", lambda: stats.concordance(times, events, scores)),
        "Score": ("AUC(t) with limits", lambda: stats.auc_at(times, events, scores, HORIZON)),
    }
    for peer, (name, ours) in tasks.items():
        seconds, numbers = in_r(peer, np.column_stack([times, events, scores]))
        # riskRegression's SE equals ours at 40,000 rows, but from 60,000 it is far below the AUC's real spread.
        compared = 1 if peer == "Score" else 2
        np.testing.assert_allclose([ours().value, ours().se][:compared], numbers[:compared], rtol=1e-6)
        yield Row(f"{name}, n = {rows:,}", best_time(ours, 5), peer, seconds)


def lasso_path(patients=200, terms=1000):
    """100 penalties down to 0.05 of the largest. Our objective may nowhere be more than 0.01 above glmnet's."""
    random = np.random.default_rng(0)
    values = random.normal(size=(patients, terms)) + 0.5 * random.normal(size=(patients, 1))
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    times, events = follow_up(random, 0.4 * values[:, :5].sum(axis=1))
    seconds, numbers = in_r("glmnet", np.column_stack([times, events, values]))
    lassos, theirs = patients * numbers[:100], numbers[100:].reshape(100, terms)

    def ours():
        return stats.cox_path(times, events, values, lassos)

    def objective(path):
        in_order = np.argsort(-times)
        scores = path @ values[in_order].T
        return (np.logaddexp.accumulate(scores, axis=1) - scores) @ events[in_order] + lassos * abs(path).sum(axis=1)

    assert (excess := (objective(ours()) - objective(theirs)).max()) < 0.01, excess
    return Row(f"Lasso Cox path, {patients} by {terms:,}", best_time(ours, 5), "glmnet", seconds)


def run():
    for rows in (100_000, 1_000_000):
        yield from discrimination(rows)
    yield lasso_path()
