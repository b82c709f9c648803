"""Discrimination, calibration and clinical use of prediction models, from outcomes and risks."""

from habitome.evaluation.assessment import Assessment
from habitome.evaluation.follow_up import FollowUp, Timing, read_outcome
from habitome.evaluation.outcome import Endpoint, Outcome
from habitome.evaluation.predictions import Split
from habitome.evaluation.result import Evaluation
from habitome.evaluation.stage import evaluate, judge

__all__ = [
    "Assessment",
    "Endpoint",
    "Evaluation",
    "FollowUp",
    "Outcome",
    "Split",
    "Timing",
    "evaluate",
    "judge",
    "read_outcome",
]
