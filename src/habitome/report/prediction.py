"""The page of risks for new patients."""

import math

from habitome.cohort import failure_table
from habitome.report.page import Report
from habitome.study import Prediction


def build(result: Prediction) -> Report:
    risks = result.predictions.set_index("subject").select_dtypes("number")
    risks = risks.map(lambda risk: "" if math.isnan(risk) else f"{risk:.1%}")
    values = {
        "result": result,
        "risks": risks.reset_index().rename(columns=str.capitalize),
        "failures": failure_table(result.habitats.failures).rename(columns=str.capitalize),
    }
    return Report("prediction.html", values)
