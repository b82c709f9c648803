"""How models are fitted and judged."""

from dataclasses import dataclass
from typing import Any

from habitome.errors import InputError, listed
from habitome.evaluation import Endpoint
from habitome.learning.learners import COX_LEARNERS, Learner, learner_named, learners_from
from habitome.parallel import thread_count

MANY_PREDICTORS = 50  # beyond this, near copies are dropped and the lasso selects
CORRELATION_OF_COPIES = 0.9
GOOD_ICC = 0.75


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The `learner` and the filters serve imaging predictors.

    Clinical ones and baselines get a plain ridge.
    """

    learner: Any = None
    max_correlation: float | None = None
    min_icc: float | None = None
    threshold: float | None = None
    seed: int = 0
    jobs: int | None = None

    def __post_init__(self) -> None:
        learners_from(self.learner)
        thread_count(self.jobs)
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise InputError(
                f"The threshold is a risk between 0 and 1, not {self.threshold:g}. For 20%, give "
                "0.2."
            )
        if self.max_correlation is not None and not 0 < self.max_correlation <= 1:
            raise InputError(
                "--max-correlation lies above 0 and up to 1 (no filter), not "
                f"{self.max_correlation:g}."
            )
        if self.min_icc is not None and not 0 <= self.min_icc < 1:
            raise InputError(f"--min-icc lies from 0 (no filter) to below 1, not {self.min_icc:g}.")

    def require_suited_to(self, endpoint: Endpoint) -> None:
        unsuited = [
            each.name for each in learners_from(self.learner) if each.name not in COX_LEARNERS
        ]
        if endpoint.is_timed and unsuited:
            raise InputError(
                f"With --time the learners are {listed(COX_LEARNERS)}, not {listed(unsuited)}."
            )

    def learners_for(self, predictors: int) -> tuple[Learner, ...]:
        return learners_from(self.learner) or (
            learner_named("lasso" if predictors > MANY_PREDICTORS else "ridge"),
        )

    def correlation_for(self, predictors: int) -> float:
        return self.max_correlation or (
            CORRELATION_OF_COPIES if predictors > MANY_PREDICTORS else 1.0
        )

    @property
    def least_icc(self) -> float:
        return GOOD_ICC if self.min_icc is None else self.min_icc

    def to_json(self) -> dict[str, object]:
        names = [each.name for each in learners_from(self.learner)]
        filters = {"max_correlation": self.max_correlation, "min_icc": self.least_icc}
        return {"learner": names, **filters, "threshold": self.threshold, "seed": self.seed}
