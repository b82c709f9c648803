"""What a model predicts, and what happened to each patient."""

from dataclasses import dataclass, replace

import numpy as np

from habitome.arrays import Array, Floats
from habitome.tables import Table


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
