"""A manifest's lesions, each read and prepared once, and any function run over them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from tempfile import TemporaryDirectory
from typing import TypeVar

from habitome.cohort.failures import Failure
from habitome.cohort.manifest import Manifest, ManifestSource, Row, bulleted, first_rows, later_scans
from habitome.cohort.options import CohortOptions
from habitome.cohort.profile import Profile, profile_of
from habitome.cohort.runner import Runner
from habitome.cohort.tasks import Task
from habitome.errors import InputError
from habitome.preparation import Preparation, Prepared, Rescan, Scans, on_one_grid, prepare, reference_first

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Cohort:
    """`profiles` describes each row that loads, and `unusable` says why each other does not.

    `failures` gathers the lesions that fail in this cohort's `map` and `run`, which give only the others.
    """

    manifest: Manifest
    preparation: Preparation
    runner: Runner
    profiles: Mapping[Row, Profile] = field(default_factory=dict)
    unusable: Mapping[Row, Failure] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)

    @property
    def modalities(self) -> list[str]:
        """The one that gives the mask and the grid comes first."""
        return reference_first(self.manifest.modalities)

    def only(self, subjects: Iterable[str]) -> "Cohort":
        """These patients, with no failures yet."""
        wanted = set(subjects)
        profiles = {row: profile for row, profile in self.profiles.items() if row.subject in wanted}
        unusable = {row: failure for row, failure in self.unusable.items() if row.subject in wanted}
        return Cohort(self.manifest.only(wanted), self.preparation, self.runner, profiles, unusable)

    def afresh(self) -> "Cohort":
        """The same patients, for a stage that reports only its own failures."""
        return replace(self, failures=[])

    def profiles_of(self, modality: str) -> dict[Row, Profile]:
        return {row: profile for row, profile in self.profiles.items() if row.modality == modality}

    def say_once(self, message: str) -> None:
        self.runner.say_once(message)

    def prepared(self, row: Row) -> Task[Prepared]:
        return Task(row, prepare, (row.files, self.preparation))

    def scans(self, lesion: Sequence[Row], modalities: Sequence[str]) -> Task[Scans]:
        """A lesion's `modalities` on one grid, from the rater and scan listed first."""
        rows = first_rows(lesion, modalities)
        return Task(rows[0], on_one_grid, (tuple(map(self.prepared, rows)), self.preparation.spacing))

    def rescans(self, lesion: Sequence[Row], first: Row) -> tuple[Task[Rescan], ...]:
        """The lesion's other scans in the modality of the row `first`."""
        return tuple(Task(row, Rescan, (row.scan, self.prepared(row))) for row in later_scans(lesion, first))

    def map(
        self, function: Callable[..., Value], settings: object, description: str, modalities: Sequence[str] = ()
    ) -> Iterator[tuple[Row, Value]]:
        """`function(scans, settings)` for each lesion, with its first row. By default `scans` has every modality."""
        each_scans = (self.scans(lesion, modalities or self.modalities) for lesion in self.manifest.lesions())
        tasks = [Task(scans.row, function, (scans, settings)) for scans in each_scans]
        return ((task.row, value) for task, value in self.run(tasks, description))

    def run(self, tasks: Sequence[Task[Value]], description: str) -> Iterator[tuple[Task[Value], Value]]:
        """The tasks that succeed, in order, with their results."""
        volumes = [self.profiles[task.row].millilitres if task.row in self.profiles else 1.0 for task in tasks]
        for outcome, task in zip(self.runner.run(tasks, volumes, description), tasks, strict=True):
            if isinstance(outcome, Failure):
                self._record(outcome)
            else:
                yield task, outcome

    def fail(self, row: Row, cause: str) -> None:
        self._record(Failure(row.subject, row.lesion, cause))

    def require_some(self, finished: int) -> None:
        """Refuse, with every cause, if no lesion finished."""
        if not finished:
            raise InputError(f"No lesion can be used:{bulleted(map(str, self.failures))}")

    def _record(self, failure: Failure) -> None:
        if failure not in self.failures:
            self.failures.append(failure)


@contextmanager
def open_cohort(
    source: ManifestSource, preparation: Preparation, options: CohortOptions, *, announce_failures: bool = True
) -> Iterator[Cohort]:
    """Prepare every row, so that all problems are known before the long work.

    Later steps read the prepared scans from the folder `options.keep`, or else from a temporary one.
    """
    manifest = options.read_manifest(source)
    with TemporaryDirectory(ignore_cleanup_errors=True) if options.keep is None else nullcontext(options.keep) as keep:
        runner = Runner(keep, options.jobs, options.scheduler)
        runner.kept.prune(manifest.lesions())
        cohort = _surveyed(Cohort(manifest, preparation, runner))
        replace(cohort, failures=list(cohort.unusable.values())).require_some(len(cohort.profiles))
        for failure in cohort.unusable.values() if announce_failures else ():
            cohort.say_once(f"Left out: {failure}")
        yield cohort


def _surveyed(cohort: Cohort) -> Cohort:
    rows = cohort.manifest.rows
    tasks = [Task(row, profile_of, (cohort.prepared(row),)) for row in rows]
    outcomes = dict(zip(rows, cohort.runner.run(tasks, [1.0] * len(tasks), "Reading scans"), strict=True))
    profiles = {row: outcome for row, outcome in outcomes.items() if isinstance(outcome, Profile)}
    unusable = {row: outcome for row, outcome in outcomes.items() if isinstance(outcome, Failure)}
    return replace(cohort, profiles=profiles, unusable=unusable)
