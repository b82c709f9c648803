"""Efron's partial likelihood as a loss for the penalised solver, with a weight for each patient.

`_efron` has the same likelihood with its full second derivatives, which limits and tests need.
"""

import math

from habitome.arrays import Array, Floats
from habitome.compiler import fitting_loop

_LEAST_HAZARD = 1e-150  # relative to the highest; it keeps a runaway step finite until it is halved


@fitting_loop
def cox_loss(
    events: Floats,
    order: Array,
    starts: Array,
    weights: Floats,
    scores: Floats,
    pull: Floats,
    curvature: Floats,
) -> float:
    """Minus the log likelihood.

    `order` sorts the patients by time, and `starts` are the distinct times' places.

    A patient's `pull` is their event less the events expected of them, and their `curvature` that
    expectation.
    """
    highest, loss, at_risk = scores.max(), 0.0, 0.0
    hazards = pull  # until the second sweep, which needs each only once
    for time in range(len(starts) - 2, -1, -1):
        for patient in order[starts[time] : starts[time + 1]]:
            hazards[patient] = weights[patient] * max(
                math.exp(scores[patient] - highest), _LEAST_HAZARD
            )
            at_risk += hazards[patient]
        curvature[order[starts[time]]] = at_risk  # likewise

    cumulative = 0.0
    for time in range(len(starts) - 1):
        tied = order[starts[time] : starts[time + 1]]
        at_risk, count, weight, hazard = curvature[tied[0]], 0, 0.0, 0.0
        for patient in tied:
            if events[patient] and weights[patient]:
                count = count + 1
                weight = weight + weights[patient]
                hazard = hazard + hazards[patient]
                loss -= weights[patient] * (scores[patient] - highest)
        already_gone = 0.0
        for place in range(count):
            denominator = at_risk - place / count * hazard
            loss += weight / count * math.log(denominator)
            cumulative += weight / count / denominator
            already_gone += place / count * weight / count / denominator
        for patient in tied:
            curvature[patient] = hazards[patient] * (cumulative - events[patient] * already_gone)
            pull[patient] = weights[patient] * events[patient] - curvature[patient]
            curvature[patient] += weights[patient] * 1e-9  # a resample may hold no event
    return loss
