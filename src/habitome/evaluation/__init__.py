"""Discrimination, calibration and clinical use of prediction models, from a table of outcomes and risks."""

from habitome.evaluation.assessment import Assessment
from habitome.evaluation.result import Evaluation
from habitome.evaluation.stage import evaluate

__all__ = ["Assessment", "Evaluation", "evaluate"]
