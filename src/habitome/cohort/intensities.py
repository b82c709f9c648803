"""A first, quick pass over a cohort, and what follows from its intensities: bin widths and a common scale."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

import numpy as np

from habitome.cohort.kept import Summary
from habitome.cohort.manifest import Manifest, Row, bulleted
from habitome.cohort.modality import modality_family
from habitome.cohort.preparation import Preparation, load
from habitome.cohort.runner import Failure, Runner, Task, require_some
from habitome.errors import InputError, counted, listed
from habitome.imaging import Lesion
from habitome.texture import MAX_LEVELS

CT_BIN_WIDTHS = (12.0, 25.0)
_LADDER = ((1.2, 2.5), (4, 8), (12, 25))  # times a power of ten; coarse, so that folds agree
_AIMED_LEVELS = 24
# How many times above or below the cohort's median a scan's level may lie. CT and SUV vary for real reasons.
_SCALE_LIMITS = {"CT": 50.0, "PET": 50.0, "MR": 3.0, "": 6.0}
_FAT_HU = -50


@dataclass(frozen=True)
class Profile:
    """One row's lesion before resampling. `low` and `high` are its 1st and 99th percentiles.

    `level` (mean absolute intensity) and `darkest` include the tissue around it. Spacing is z, y, x in mm.
    """

    voxels: int
    millilitres: float
    spacing: tuple[float, float, float]
    minimum: float
    low: float
    median: float
    high: float
    maximum: float
    level: float
    darkest: float
    units: str
    notes: tuple[str, ...]

    @classmethod
    def from_summary(cls, summary: Summary) -> "Profile":
        values = (summary[field.name].tolist() for field in fields(cls))
        return cls(*(tuple(value) if isinstance(value, list) else value for value in values))  # type: ignore[arg-type]

    def grey_levels(self, bin_width: float) -> int:
        return math.floor(self.maximum / bin_width) - math.floor(self.minimum / bin_width) + 1


@dataclass(frozen=True, eq=False)
class Survey:
    """The profile of each row that loads, and the failure of each that does not."""

    profiles: Mapping[Row, Profile]
    failures: Mapping[Row, Failure]
    preparation: Preparation

    def only(self, subjects: Iterable[str]) -> "Survey":
        wanted = set(subjects)
        profiles = {row: profile for row, profile in self.profiles.items() if row.subject in wanted}
        failures = {row: failure for row, failure in self.failures.items() if row.subject in wanted}
        return Survey(profiles, failures, self.preparation)

    def of(self, modality: str) -> dict[Row, Profile]:
        return {row: profile for row, profile in self.profiles.items() if row.modality == modality}


def survey(manifest: Manifest, runner: Runner, preparation: Preparation) -> Survey:
    """Load every row once, so that all problems are announced together before the long work."""
    outcomes = runner.map(_survey_row, [Task((row,), preparation) for row in manifest.rows], "Reading scans")
    found = collect_survey(((task.rows[0], outcome) for task, outcome in outcomes), preparation)
    runner.millilitres |= {row.digest: profile.millilitres for row, profile in found.profiles.items()}
    for failure in found.failures.values():
        runner.say_once(f"Left out: {failure}")
    return found


def collect_survey(outcomes: Iterable[tuple[Row, Summary | Failure]], preparation: Preparation) -> Survey:
    profiles, failures = {}, {}
    for row, outcome in outcomes:
        if isinstance(outcome, Failure):
            failures[row] = outcome
        else:
            profiles[row] = Profile.from_summary(outcome)
    require_some(len(profiles), failures.values())
    return Survey(profiles, failures, preparation)


def _survey_row(task: Task[Preparation], jobs: int) -> Summary:
    return profile_summary(load(task.rows[0], task.settings))


def profile_summary(lesion: Lesion) -> Summary:
    array, grid = lesion.image.array, lesion.image.grid
    inside, around = array[lesion.mask].astype(float), array[np.isfinite(array)].astype(float)
    values = (
        *(inside.size, inside.size * grid.voxel_volume / 1000, grid.spacing),
        *np.percentile(inside, (0, 1, 50, 99, 100)),
        *(np.abs(around).mean(), around.min(), lesion.units or "", np.array(lesion.notes, dtype=str)),
    )
    return {field.name: np.asarray(value) for field, value in zip(fields(Profile), values, strict=True)}


def default_bin_widths(found: Survey, modality: str) -> tuple[float, float]:
    """A fine and a coarse bin width: 12 and 25 for CT, and otherwise what suits the cohort's intensities."""
    return CT_BIN_WIDTHS if modality_family(modality) == "CT" else suitable_bin_widths(found, modality)


def suitable_bin_widths(found: Survey, modality: str) -> tuple[float, float]:
    """The pair on the ladder whose finer width gives the median lesion nearest to 24 grey levels."""
    profiles = found.of(modality).values()
    spans = [span for profile in profiles if (span := profile.high - profile.low or profile.maximum - profile.minimum)]
    if not spans:
        return CT_BIN_WIDTHS  # every lesion is constant, so any width gives one level
    exponent, position = divmod(math.log10(statistics.median(spans) / _AIMED_LEVELS), 1)
    fine, coarse = min(_LADDER, key=lambda pair: abs(math.log10(pair[0]) - position))
    return float(f"{fine}e{exponent:.0f}"), float(f"{coarse}e{exponent:.0f}")


def check_bin_width(found: Survey, modality: str, bin_width: float) -> str:
    """Refuse a width that suits no lesion. Returns a sentence on those that it does not suit, or nothing."""
    trouble = bin_width_trouble(found, modality, bin_width)
    if trouble and not any(1 < each.grey_levels(bin_width) <= MAX_LEVELS for each in found.of(modality).values()):
        raise InputError(trouble)
    return trouble


def bin_width_trouble(found: Survey, modality: str, bin_width: float) -> str:
    levels = {row: profile.grey_levels(bin_width) for row, profile in found.of(modality).items()}
    flat = [row.name for row, count in levels.items() if count == 1]
    crowded = [row.name for row, count in levels.items() if count > MAX_LEVELS]
    groups = {"one grey level": flat, f"more than {MAX_LEVELS:,} grey levels": crowded}
    effects = [
        f"{effect} in {counted(len(names), 'lesion')} ({listed(names, 3)})" for effect, names in groups.items() if names
    ]
    if not effects:
        return ""
    message = f"A bin width of {bin_width:g} leaves {listed(effects)}."
    fine, coarse = suitable_bin_widths(found, modality)
    if bin_width not in (fine, coarse):
        message += f" Widths of {fine:g} and {coarse:g} would suit this cohort."
    return message


def require_one_scale(found: Survey) -> None:
    """Refuse scans whose intensities cannot be pooled in one model."""
    if problems := scale_problems(found):
        raise InputError(f"One model cannot be fitted to scans on different scales:{bulleted(problems)}")


def scale_problems(found: Survey) -> list[str]:
    """A sentence for each modality whose scans are plainly on different scales."""
    problems = []
    for modality in dict.fromkeys(row.modality for row in found.profiles):
        if found.preparation.normalises(modality):
            continue
        profiles, family = found.of(modality), modality_family(modality)
        typical = statistics.median_low(profile.level for profile in profiles.values())
        if unlike := _unlike_the_rest(profiles, family, typical):
            remedy = {"CT": "Convert all to Hounsfield units.", "PET": "Convert all to SUV, or use --normalise."}
            unstated = "Use --normalise for MR. If these are CT, or PET in SUV, say so in a modality column."
            problems.append(
                f"The {modality or 'typical'} scans have a mean intensity near {typical:.3g} around the lesion, unlike "
                f"{listed((f'{row.name} ({profiles[row].level:.3g})' for row in unlike), 5)}. "
                + remedy.get(family, "Use --normalise." if modality else unstated)
            )
    return problems


def _unlike_the_rest(profiles: Mapping[Row, Profile], family: str, typical: float) -> list[Row]:
    hounsfield = family == "CT" or (not family and any(profile.darkest < _FAT_HU for profile in profiles.values()))
    limit = _SCALE_LIMITS["CT" if hounsfield else family]
    unlike = [row for row, profile in profiles.items() if not typical / limit <= profile.level <= typical * limit]
    # CT saved without its rescale intercept has water near 1,000 and nothing below zero.
    raised = [row for row, profile in profiles.items() if hounsfield and profile.darkest >= 0 and profile.median > 800]
    return unlike or (raised if len(raised) < len(profiles) else [])
