"""What a model predicts, and what happened to each patient."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit

from habitome.arrays import Array, Floats
from habitome.tables import Table

_RAREST = 1e-4  # the event rate of a resample that has no event
_MOST_STEPS = 30


@dataclass(frozen=True)
class Endpoint:
    """The outcome's column and, where the user named one, the value in it that is the event.

    >>> print(Endpoint("status", "alive"), Endpoint("relapse"), sep="; ")
    status = alive; relapse
    """

    name: str
    event: str | None = None

    def __str__(self) -> str:
        return self.name if self.event is None else f"{self.name} = {self.event}"


@dataclass(frozen=True, eq=False)
class Outcome:
    """An endpoint in some patients. `events` are 1, 0 and, where it is unknown, NaN."""

    endpoint: Endpoint
    events: Floats

    @classmethod
    def read(cls, table: Table, column: str, positive: object) -> "Outcome":
        events = table.outcomes(column, positive)
        event = None if positive is None else str(table.text(column)[events == 1].iloc[0])
        return cls(Endpoint(table.heading(column), event), events)

    def __len__(self) -> int:
        return len(self.events)

    def take(self, rows: Array) -> "Outcome":
        return replace(self, events=self.events[rows])

    @property
    def known(self) -> Array:
        return ~np.isnan(self.events)

    @property
    def event_count(self) -> int:
        return int(self.events.sum())

    @property
    def rarer_count(self) -> int:
        """The patients with the event or those without, whichever are fewer."""
        return min(self.event_count, len(self) - self.event_count)

    def columns(self) -> dict[str, Array]:
        """The outcome as a table of predictions shows it."""
        return {self.endpoint.name: self.events.astype(int)}

    def slopes(self, scores: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """The weighted log likelihood's slope in each patient's log odds, and minus its curvature."""
        risks = expit(scores)
        return weights * (self.events - risks), weights * risks * (1 - risks)

    def deviance(self, scores: Floats, weights: Array) -> float:
        """Of log odds, summed over all the rows of `scores`."""
        return 2 * float((weights * np.logaddexp(0, (1 - 2 * self.events) * scores)).sum())

    def baselines(self, scores: Floats, weights: Floats) -> Floats:
        """For each row, the intercept that makes the risks add up to the events."""
        rate = (weights @ self.events / weights.sum(axis=1)).clip(_RAREST, 1 - _RAREST)
        intercepts: Floats = logit(rate)
        for _ in range(_MOST_STEPS):
            risks = expit(scores + intercepts[:, None])
            shortfall = (weights * (rate[:, None] - risks)).sum(axis=1)
            step = shortfall / ((weights * risks * (1 - risks)).sum(axis=1) + 1e-12)
            intercepts += step.clip(-1, 1)
            if abs(step).max() < 1e-5:  # the error that is left is about its square
                break
        return intercepts

    def null_scores(self, weights: Floats) -> Floats:
        """For each row of weights, the log odds that a model without predictors gives each patient."""
        blank = np.zeros(weights.shape)
        return blank + self.baselines(blank, weights)[:, None]

    def risks(self, baselines: Floats, scores: Floats) -> Floats:
        """From each row's baseline and its patients' scores."""
        risks: Floats = expit(baselines[:, None] + scores)
        return risks
