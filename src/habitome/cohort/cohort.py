"""A manifest's lesions, each read and prepared once, and any function run over them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from tempfile import TemporaryDirectory
from typing import TypeVar

from habitome.cohort.failures import Failure
from habitome.cohort.manifest import Manifest, ManifestSource, bulleted
from habitome.cohort.options import CohortOptions
from habitome.cohort.plans import choose_preparation
from habitome.cohort.pooling import seen_in, thickness_cautions, unlike_units
from habitome.cohort.preparing import Preparer
from habitome.cohort.profile import Profile, profile_of
from habitome.cohort.rows import Row, beside, first_rows, grouped, later_scans
from habitome.cohort.runner import Runner
from habitome.cohort.tasks import Task
from habitome.errors import InputError
from habitome.preparation import Preparation, Prepared, Rescan, Scans, on_one_grid
from habitome.preparation.foci import MARGIN_MM

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Cohort:
    """`profiles` describes each row that loads, and `unusable` says why each other does not.

    The manifest holds the analysed modalities, derived ones too. `cautions` say how a scan differs
    from those that a saved preparation came from. `failures` gathers the lesions that fail in this
    cohort's `map` and `run`, which give only the others.
    """

    manifest: Manifest
    preparer: Preparer
    runner: Runner
    profiles: Mapping[Row, Profile] = field(default_factory=dict)
    unusable: Mapping[Row, Failure] = field(default_factory=dict)
    cautions: Mapping[Row, str] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)

    @cached_property
    def preparation(self) -> Preparation:
        """The steps, with what these patients' scans are like."""
        return self.preparer.preparation.with_seen(seen_in(self.profiles, self.preparer))

    @property
    def modalities(self) -> list[str]:
        """The one that gives the mask and the grid comes first."""
        preparation = self.preparer.preparation
        return sorted(
            self.manifest.modalities,
            key=lambda name: preparation.analysed.index(preparation.name_of(name)),
        )

    def only(self, subjects: Iterable[str]) -> "Cohort":
        """These patients, with no failures yet."""
        wanted = set(subjects)
        profiles = {row: profile for row, profile in self.profiles.items() if row.subject in wanted}
        unusable = {row: failure for row, failure in self.unusable.items() if row.subject in wanted}
        return replace(
            self,
            manifest=self.manifest.only(wanted),
            profiles=profiles,
            unusable=unusable,
            failures=[],
        )

    def afresh(self) -> "Cohort":
        """The same patients, for a stage that reports only its own failures."""
        return replace(self, failures=[])

    def profiles_of(self, modality: str) -> dict[Row, Profile]:
        return {row: profile for row, profile in self.profiles.items() if row.modality == modality}

    def say_once(self, message: str) -> None:
        self.runner.say_once(message)

    def prepared(self, row: Row) -> Task[Prepared]:
        if row in self.unusable:
            row = replace(row, problem=self.unusable[row].cause)
        return self.preparer.prepared(row)

    def analysed_reference(self, row: Row) -> Row:
        """The usable row of the same visit whose grid and outline this one is analysed under."""
        lesion = [
            other for other in self._usable_rows[row.subject, row.lesion] if other.scan == row.scan
        ]
        if (reference := self.preparer.reference(row)) in lesion:
            return reference
        return next(
            filter(None, (beside(row, lesion, name) for name in self.preparation.analysed)), row
        )

    @cached_property
    def _usable_rows(self) -> Mapping[tuple[str, str], Sequence[Row]]:
        return {_lesion_of(rows[0]): rows for rows in grouped(self.profiles, _lesion_of)}

    def cautions_of(self, lesion: Row) -> list[str]:
        """The cautions on any row of a lesion."""
        return [
            self.cautions[row]
            for row in self._usable_rows.get(_lesion_of(lesion), ())
            if row in self.cautions
        ]

    def scans(self, lesion: Sequence[Row], modalities: Sequence[str]) -> Task[Scans]:
        """A lesion's `modalities` on one grid, from the rater and scan listed first."""
        rows = first_rows(lesion, modalities)
        spacing = self.preparer.preparation.spacing_of(modalities)
        return Task(rows[0], on_one_grid, (tuple(map(self.prepared, rows)), spacing))

    def rescans(self, lesion: Sequence[Row], first: Row) -> tuple[Task[Rescan], ...]:
        """The lesion's other scans in the modality of the row `first`."""
        return tuple(
            Task(row, Rescan, (row.scan, self.prepared(row))) for row in later_scans(lesion, first)
        )

    def map(
        self,
        function: Callable[..., Value],
        settings: object,
        description: str,
        modalities: Sequence[str] = (),
    ) -> Iterator[tuple[Row, Value]]:
        """`function(scans, settings)` for each lesion, with its first row.

        By default `scans` has every modality.
        """
        each_scans = (
            self.scans(lesion, modalities or self.modalities) for lesion in self.manifest.lesions()
        )
        tasks = [Task(scans.row, function, (scans, settings)) for scans in each_scans]
        return ((task.row, value) for task, value in self.run(tasks, description))

    def run(
        self, tasks: Sequence[Task[Value]], description: str
    ) -> Iterator[tuple[Task[Value], Value]]:
        """The tasks that succeed, in order, with their results."""
        volumes = [
            self.profiles[task.row].millilitres if task.row in self.profiles else 1.0
            for task in tasks
        ]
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


def _lesion_of(row: Row) -> tuple[str, str]:
    return row.subject, row.lesion


@contextmanager
def open_cohort(
    source: ManifestSource,
    saved: Preparation | None,
    options: CohortOptions,
    *,
    announce_failures: bool = True,
    margin_mm: float = MARGIN_MM,
    load: bool = True,
) -> Iterator[Cohort]:
    """Prepare every row, so that all problems are known before the long work.

    The steps are those that were `saved`, or else those that suit the manifest. Later steps read
    the prepared scans from the folder `options.keep`, or else from a temporary one. `margin_mm` of
    tissue is kept around each lesion. Without `load` no row is prepared, for tasks that read the
    files in a way of their own.
    """
    preparer = Preparer(
        *choose_preparation(options.read_manifest(source), saved, options), margin_mm
    )
    with (
        TemporaryDirectory(ignore_cleanup_errors=True)
        if options.keep is None
        else nullcontext(options.keep) as keep
    ):
        runner = Runner(keep, options.jobs, options.scheduler)
        runner.kept.prune(preparer.listed.lesions())
        cohort = Cohort(preparer.analysed(), preparer, runner)
        if load:
            cohort = _surveyed(cohort)
            replace(cohort, failures=list(cohort.unusable.values())).require_some(
                len(cohort.profiles)
            )
        for failure in cohort.unusable.values() if announce_failures else ():
            cohort.say_once(f"Left out: {failure}")
        yield cohort


def _surveyed(cohort: Cohort) -> Cohort:
    rows, preparation = cohort.manifest.rows, cohort.preparer.preparation
    tasks = [Task(row, profile_of, (cohort.prepared(row),)) for row in rows]
    outcomes = dict(
        zip(rows, cohort.runner.run(tasks, [1.0] * len(tasks), "Preparing scans"), strict=True)
    )
    loaded = {row: outcome for row, outcome in outcomes.items() if isinstance(outcome, Profile)}
    outcomes |= {
        row: Failure(row.subject, row.lesion, cause)
        for row, cause in unlike_units(loaded, preparation)
    }
    profiles = {row: outcome for row, outcome in outcomes.items() if isinstance(outcome, Profile)}
    unusable = {row: outcome for row, outcome in outcomes.items() if isinstance(outcome, Failure)}
    return replace(
        cohort,
        profiles=profiles,
        unusable=unusable,
        cautions=dict(thickness_cautions(profiles, preparation)),
    )
