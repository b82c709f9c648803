"""From tables to judged risk models: encode, select, fit and divide. It knows no image."""

from habitome.learning.analysis import ModelOptions, analyse
from habitome.learning.division import Division, Fold, Validation
from habitome.learning.fitting import Fit
from habitome.learning.model import Model
from habitome.learning.patients import Patients
from habitome.learning.predictors import PredictorSet
from habitome.learning.result import Models

__all__ = [
    "Division",
    "Fit",
    "Fold",
    "Model",
    "ModelOptions",
    "Models",
    "Patients",
    "PredictorSet",
    "Validation",
    "analyse",
]
