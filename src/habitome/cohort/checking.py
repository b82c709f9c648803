"""A quick look at a cohort, before hours are spent on it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.ndimage import binary_erosion, map_coordinates

from habitome.cohort.intensities import (
    Profile,
    Survey,
    bin_width_trouble,
    collect_survey,
    default_bin_widths,
    profile_summary,
    scale_problems,
)
from habitome.cohort.kept import Summary
from habitome.cohort.manifest import Manifest, ManifestSource, Row, bulleted, read_manifest
from habitome.cohort.preparation import Preparation, load
from habitome.cohort.runner import Failure, Runner, Task, failure_table
from habitome.errors import counted, listed
from habitome.imaging import Lesion
from habitome.results import Result, Run
from habitome.texture import TextureSettings

CONTOUR = 255  # in a thumbnail; the image takes the values below it
_THUMBNAIL_PIXELS = 128
_SMALL_VOXELS = 27  # one kernel of radius 1
_OUTLIER_SDS = 3.5
_FEWEST_FOR_OUTLIERS = 5
_SIZES = {"volume_ml": "volume (ml)", "spacing_z": "slice spacing (mm)", "spacing_x": "pixel size (mm)"}
_LEAST_LOG_SPREAD = 0.2  # in a uniform cohort, only a size that is halved or doubled stands out
_CORE_SECONDS_PER_VOXEL = 2e-5  # the screen's four extractions, on one core of a recent server
_CORE_SECONDS_PER_LESION = 0.1


@dataclass(frozen=True, repr=False, eq=False)
class CohortCheck(Result):
    """`lesions` has a row for each image and mask that loads, and `thumbnails` are in the same order."""

    page: ClassVar[str] = "check"
    lesions: pd.DataFrame
    thumbnails: tuple[NDArray[np.uint8], ...]
    problems: pd.DataFrame
    failures: pd.DataFrame
    screen_seconds: float
    jobs: int

    def verdict(self) -> str:
        usable, cautions = len(self.lesions), int((self.problems["kind"] == "caution").sum())
        return (
            f"{usable:,} of {counted(usable + int((self.problems['kind'] == 'failure').sum()), 'row')} can be used "
            f"({counted(self.lesions['subject'].nunique(), 'patient')}), with {counted(cautions, 'caution')}. "
            f"The screen should take about {duration(self.screen_seconds)} on {counted(self.jobs, 'core')}."
        )

    def summary(self) -> str:
        serious = self.problems[self.problems["kind"] != "note"]
        return self.verdict() + bulleted(serious["where"] + ": " + serious["problem"])

    def tables(self) -> Mapping[str, pd.DataFrame]:
        failures = {"failures.csv": self.failures} if len(self.failures) else {}
        return {"check.csv": self.lesions, "problems.csv": self.problems, **failures}


def check_cohort(
    manifest: ManifestSource,
    *,
    bin_width: float | None = None,
    spacing: float = 1.0,
    normalise: bool = False,
    label: str | int | None = None,
    encoding: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    keep: str | Path | None = None,
) -> CohortCheck:
    """Load every row of a manifest, and gather what is wrong or unusual. No texture is computed.

    Grey levels are counted at `bin_width`, by default the screen's finer width. The other options are the screen's.

    >>> from tempfile import TemporaryDirectory
    >>> from habitome.synthetic import write_cohort
    >>> with TemporaryDirectory() as folder:
    ...     check_cohort(write_cohort(folder, 2, diameter=12)).lesions["subject"].tolist()
    ['P001', 'P002']
    """
    if bin_width is not None:
        TextureSettings(bin_width=bin_width)  # refuses an impossible width
    preparation, runner = Preparation(spacing, normalise), Runner(jobs, scheduler, keep)
    cohort = read_manifest(manifest, encoding=encoding, label=label)
    tasks = [Task((row,), preparation) for row in cohort.rows]
    outcomes = [(task.rows[0], outcome) for task, outcome in runner.map(_look_at, tasks, "Reading scans")]
    found = collect_survey(outcomes, preparation)
    widths = {modality: bin_width or default_bin_widths(found, modality)[0] for modality in cohort.modalities}
    lesions = pd.DataFrame([_describe(row, profile, widths[row.modality]) for row, profile in found.profiles.items()])
    problems = [
        *(("failure", row.name, failure.cause) for row, failure in found.failures.items()),
        *(("caution", *caution) for caution in _cohort_cautions(cohort, found, widths)),
        *(("caution", *caution) for caution in _lesion_cautions(lesions)),
        *(("note", row.name, note) for row, profile in found.profiles.items() for note in profile.notes),
    ]
    voxels = 1000 * lesions["volume_ml"].sum() / spacing**3
    settings = {"bin_widths": widths, "spacing": spacing, "normalise": normalise, "label": label}
    return CohortCheck(
        run=Run("check", settings, cohort.inputs),
        lesions=lesions,
        thumbnails=tuple(outcome["thumbnail"] for _, outcome in outcomes if not isinstance(outcome, Failure)),
        problems=pd.DataFrame(problems, columns=["kind", "where", "problem"]),
        failures=failure_table(found.failures.values()),
        screen_seconds=(voxels * _CORE_SECONDS_PER_VOXEL + len(lesions) * _CORE_SECONDS_PER_LESION) / runner.jobs,
        jobs=runner.jobs,
    )


def duration(seconds: float) -> str:
    """A rough time in words.

    >>> duration(3), duration(400), duration(30_000)
    ('5 seconds', '7 minutes', '8 hours')
    """
    if seconds < 90:
        return counted(5 * max(1, round(seconds / 5)), "second")
    return counted(round(seconds / 60), "minute") if seconds < 7200 else counted(round(seconds / 3600), "hour")


def _look_at(task: Task[Preparation], jobs: int) -> Summary:
    lesion = load(task.rows[0], task.settings)
    return profile_summary(lesion) | {"thumbnail": thumbnail(lesion)}


def thumbnail(lesion: Lesion) -> NDArray[np.uint8]:
    """The lesion's largest slice in square pixels, with its outline."""
    axis = int(np.argmin(lesion.mask.shape)) if 1 in lesion.mask.shape else 0
    masks, images = np.moveaxis(lesion.mask, axis, 0), np.moveaxis(lesion.image.array, axis, 0)
    largest = masks.sum(axis=(1, 2)).argmax()
    mask, image = masks[largest], np.nan_to_num(images[largest].astype(float), posinf=0, neginf=0)
    steps, shape = np.delete(lesion.image.grid.spacing, axis), np.array(mask.shape)
    across = np.linspace(-0.5, 0.5, _THUMBNAIL_PIXELS) * (shape * steps).max()
    where = np.meshgrid(*(across / step + (n - 1) / 2 for step, n in zip(steps, shape, strict=True)), indexing="ij")
    low, high = np.percentile(image[mask], (1, 99))
    room = 0.5 * (high - low) or 1.0
    darkest, brightest = max(low - room, image.min()), min(high + room, image.max())
    grey = np.interp(image, (darkest, brightest), (0, CONTOUR - 1))
    inside = map_coordinates(mask, where, order=0, mode="grid-constant")
    outline = inside & ~binary_erosion(inside)
    return np.where(outline, CONTOUR, map_coordinates(grey, where, order=1, mode="grid-constant")).astype(np.uint8)


def _describe(row: Row, profile: Profile, bin_width: float) -> dict[str, object]:
    return {
        **{name: getattr(row, name) for name in ("subject", "lesion", "modality", "rater", "scan")},
        **dict(zip(("spacing_x", "spacing_y", "spacing_z"), reversed(profile.spacing), strict=True)),
        "volume_ml": profile.millilitres,
        **{name: getattr(profile, name) for name in ("voxels", "minimum", "median", "maximum", "units")},
        "bin_width": bin_width,
        "grey_levels": profile.grey_levels(bin_width),
        "name": row.name,
    }


def _cohort_cautions(cohort: Manifest, found: Survey, widths: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    for problem in scale_problems(found):
        yield "Cohort", problem
    for modality, width in widths.items():
        if trouble := bin_width_trouble(found, modality, width):
            yield modality or "Cohort", trouble
        present = {row.subject for row in cohort.rows if row.modality == modality}
        if absent := [subject for subject in cohort.subjects if subject not in present]:
            yield listed(absent), f"No {modality} is listed. Habitats need every modality of a lesion."
    for subjects in cohort.shared_images():
        yield listed(subjects), "They have the very same image. If they are one patient, give them one subject."


def _lesion_cautions(lesions: pd.DataFrame) -> Iterator[tuple[str, str]]:
    for lesion in lesions[lesions["voxels"] < _SMALL_VOXELS].itertuples():
        yield lesion.name, f"The lesion has only {counted(lesion.voxels, 'voxel')}, too few for a reliable texture."
    for _, alike in lesions.groupby("modality", sort=False):
        if len(alike) < _FEWEST_FOR_OUTLIERS:
            continue
        scales = {column: (np.log(alike[column]), _LEAST_LOG_SPREAD) for column in _SIZES}
        scales["median"] = (alike["median"], 0.2 * (alike["maximum"] - alike["minimum"]).median())
        for column, (values, least_spread) in scales.items():
            distance = (values - values.median()).abs()
            spread = max(1.4826 * distance.median(), least_spread)
            for name, value in alike.loc[distance > _OUTLIER_SDS * spread, ["name", column]].to_numpy():
                measure = _SIZES.get(column, "median intensity")
                yield name, f"Its {measure} is {value:.4g}; the cohort's median is {alike[column].median():.4g}."
