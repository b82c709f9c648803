"""Efron's partial likelihood, its derivatives, and Newton's method on it.

Where d events share a time, the k-th of them is set against the risk set less k/d of those events.
So each event has its own denominator, and sums over times become sums over events.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from habitome.arrays import Floats
from habitome.stats._checks import Codes
from habitome.stats._timeline import Timeline, totals_from_here

_MOST_STEPS = 60
_WIDEST_LOG_HAZARDS = 500  # beyond this the fit is running away, and exponentials would underflow


@dataclass(frozen=True, eq=False)
class Efron:
    """The likelihood at `coefficients`. `predictors` is (rows, terms), in the timeline's order."""

    line: Timeline
    predictors: Floats
    coefficients: Floats

    @cached_property
    def log_hazards(self) -> Floats:
        return self.predictors @ self.coefficients

    @cached_property
    def hazards(self) -> Floats:
        """Relative to the highest, so that none overflows."""
        return np.asarray(np.exp(self.log_hazards - self.log_hazards.max()))

    @cached_property
    def event_steps(self) -> Codes:
        return self.line.step[self.line.event]

    @cached_property
    def tie_shares(self) -> Floats:
        """k/d for each event."""
        earlier_events = (np.cumsum(self.line.events) - self.line.events)[self.event_steps]
        place_among_ties = np.arange(len(self.event_steps)) - earlier_events
        return place_among_ties / self.line.events[self.event_steps]

    @cached_property
    def denominators(self) -> Floats:
        return self._over_risk_sets(self.hazards[:, None])[:, 0]

    @cached_property
    def risk_set_means(self) -> Floats:
        """(events, terms), weighted by hazard."""
        return (
            self._over_risk_sets(self.hazards[:, None] * self.predictors)
            / self.denominators[:, None]
        )

    @cached_property
    def log_likelihood(self) -> float:
        relative = self.log_hazards[self.line.event] - self.log_hazards.max()
        return float(np.sum(relative - np.log(self.denominators)))

    def score(self, weights: Floats | float = 1.0) -> Floats:
        """The gradient, with each event's part multiplied by its weight."""
        residuals = self.predictors[self.line.event] - self.risk_set_means
        return np.asarray(np.broadcast_to(weights, len(residuals)) @ residuals)

    def information(self, weights: Floats | float = 1.0) -> Floats:
        """The negative Hessian, with each event's part multiplied by its weight."""
        expected = self.hazards * self._while_at_risk((weights / self.denominators)[:, None])[:, 0]
        means = self.risk_set_means
        return (self.predictors.T * expected) @ self.predictors - (means.T * weights) @ means

    def score_residuals(self) -> Floats:
        """Each row's part of the gradient."""
        line, increments = self.line, 1 / self.denominators[:, None]
        exposure = self.predictors * self._while_at_risk(increments) - self._while_at_risk(
            self.risk_set_means * increments
        )
        residuals = -self.hazards[:, None] * exposure
        tied_means = (
            self._per_step(self.risk_set_means)[self.event_steps]
            / line.events[self.event_steps, None]
        )
        residuals[line.event] += self.predictors[line.event] - tied_means
        return residuals

    def _per_step(self, of_events: Floats) -> Floats:
        totals = np.zeros((len(self.line.times), of_events.shape[1]))
        np.add.at(totals, self.event_steps, of_events)
        return totals

    def _over_risk_sets(self, of_rows: Floats) -> Floats:
        """For each event, the sum over the rows that it is set against."""
        at_risk = totals_from_here(of_rows)[self.line.starts[self.event_steps]]
        tied = self._per_step(of_rows[self.line.event])[self.event_steps]
        return at_risk - self.tie_shares[:, None] * tied

    def _while_at_risk(self, of_events: Floats) -> Floats:
        """For each row, the sum over the events that are set against it."""
        line = self.line
        already_gone = (
            self._per_step(self.tie_shares[:, None] * of_events)[line.step] * line.event[:, None]
        )
        return np.cumsum(self._per_step(of_events), axis=0)[line.step] - already_gone


def maximised(line: Timeline, predictors: Floats, ridge: float = 0.0) -> Efron | None:
    """Newton's method with halved steps. None where there is no single finite maximum."""
    terms = predictors.shape[1]

    def objective(fit: Efron) -> float:
        if np.ptp(fit.log_hazards) > _WIDEST_LOG_HAZARDS:
            return -np.inf
        return fit.log_likelihood - ridge * float(fit.coefficients @ fit.coefficients) / 2

    fit = Efron(line, predictors, np.zeros(terms))
    spread = np.sqrt(np.mean(predictors**2, axis=0) * line.event.sum() + ridge)
    for _ in range(_MOST_STEPS):
        information = fit.information() + ridge * np.eye(terms)
        if not ridge and not (
            spread.min() > 0
            and np.linalg.eigvalsh(information / np.outer(spread, spread))[0] > 1e-11
        ):
            return None
        step = np.linalg.solve(information, fit.score() - ridge * fit.coefficients)
        change = np.abs(predictors @ step).max()
        if change < 1e-9 * (1 + np.abs(fit.log_hazards).max()):
            return Efron(line, predictors, fit.coefficients + step)
        while (
            objective(trial := Efron(line, predictors, fit.coefficients + step)) < objective(fit)
            and change > 1e-4
        ):
            step, change = step / 2, change / 2
        if objective(trial) == -np.inf:
            return None
        fit = trial
    return None
