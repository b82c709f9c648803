"""One lesion's experiments, reduced to a small summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from habitome.arrays import Array, Floats
from habitome.cohort import Preparation, Row, Summary, Task
from habitome.cohort.preparation import load
from habitome.errors import InputError, counted
from habitome.imaging import Lesion, resample
from habitome.screening.agreement import FEWEST_VOXELS, both_protocols, gather
from habitome.screening.contours import cut_close, dice, mask_on, rater_contours, simulated_contours
from habitome.screening.options import EXPERIMENTS, PROTOCOLS
from habitome.screening.retest import retest_image
from habitome.stats.voxel_limits import correlation
from habitome.texture import Extractor, TextureSettings, depends_on_bins


@dataclass(frozen=True)
class LesionSettings:
    """The larger radius and the finer bin width are the reference, against which everything else is compared."""

    features: tuple[str, ...]
    radii: tuple[int, int]
    bin_widths: tuple[float, float]
    preparation: Preparation
    simulate_contours: bool
    seed: int

    def extractor(self, lesion: Lesion, names: Sequence[str], **changes: float) -> Extractor:
        """At the reference settings, but for `changes`."""
        texture = replace(TextureSettings(radius=self.radii[1], bin_width=self.bin_widths[0]), **changes)  # type: ignore[arg-type]
        return Extractor(lesion.image.array, lesion.mask, texture, tuple(names), lesion.image.grid.voxel_volume)


def screen_lesion(task: Task[LesionSettings], jobs: int) -> Summary:
    """The ICCs of one lesion in one modality. Its first row is the reference scan and contour."""
    rows, settings = task.rows, task.settings
    native = load(rows[0], settings.preparation)
    whole = resample(native, settings.preparation.spacing)
    lesion = cut_close(whole)  # kernels hold only mask voxels, so no others need be interpolated
    _require_voxels(lesion.mask, "The lesion is too small to screen: it has", "Lower --spacing, or leave it out.")
    retests, alignments = retests_of(rows, native, lesion, settings)
    contours, simulated = _contours(rows, whole, settings)
    del native, whole
    iccs = np.full((len(EXPERIMENTS), len(PROTOCOLS), 3, len(settings.features)), np.nan)
    voxels = np.zeros((len(EXPERIMENTS), len(settings.features)), np.int32)
    found, edge = _against_retests_and_settings(lesion, retests, settings, jobs)
    found += [_between_contours(list(contours.values()), settings, jobs)] if contours else []
    iccs[: len(found)], voxels[: len(found)] = zip(*found, strict=True)
    pairs = list(combinations(contours, 2))
    return {
        "iccs": iccs,
        "voxels": voxels,
        "edge": edge,
        "scans": np.array(list(alignments), dtype=str),
        "alignments": np.array(list(alignments.values()), dtype=float),
        "raters": np.array(pairs, dtype=str),
        "dice": np.array([dice(contours[a], contours[b]) for a, b in pairs]),
        "simulated_contours": np.array(simulated),
    }


def retests_of(
    rows: Sequence[Row], native: Lesion, lesion: Lesion, settings: LesionSettings
) -> tuple[list[Lesion], Mapping[str, Sequence[float]]]:
    """The other scans, or else a simulated one, under the first scan's mask; and how each real one was aligned."""
    scans: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: row.rater != rows[0].rater):
        if row.scan != rows[0].scan:
            scans.setdefault(row.scan, row)
    if not scans:
        return [replace(lesion, image=retest_image(native, lesion.image.grid, settings.seed))], {}
    from habitome.screening.registration import aligned

    found = {name: aligned(native, load(row, settings.preparation), lesion, name) for name, row in scans.items()}
    return [replace(lesion, image=image) for image, _ in found.values()], {name: found[name][1] for name in found}


def _contours(rows: Sequence[Row], lesion: Lesion, settings: LesionSettings) -> tuple[dict[str, Lesion], bool]:
    """The contours to compare, if any, and whether they are simulated. Of several scans, the most outlined serves."""
    raters = max(([row for row in rows if row.scan == each.scan] for each in rows), key=len)
    if len(raters) > 1:
        return rater_contours(raters, settings.preparation), False
    return (simulated_contours(lesion, settings.seed), True) if settings.simulate_contours else ({}, False)


def _against_retests_and_settings(
    lesion: Lesion, retests: Sequence[Lesion], settings: LesionSettings, jobs: int
) -> tuple[list[tuple[Floats, Floats]], Floats]:
    """The first three experiments, and each feature's correlation with the number of voxels in the kernel."""
    names = settings.features
    binned = [number for number, name in enumerate(names) if depends_on_bins(name)]
    reference = settings.extractor(lesion, names)
    others = [settings.extractor(lesion, names, radius=settings.radii[0])]
    others += [settings.extractor(retest, names) for retest in retests]
    rebinned = [names[number] for number in binned]
    coarse = settings.extractor(lesion, rebinned, bin_width=settings.bin_widths[1]) if binned else None

    def maps(centres: Array) -> list[Floats]:
        values = reference.values(centres)
        coarser = values.copy()
        if coarse is not None:
            coarser[binned] = coarse.values(centres)
        sizes = reference.kernel_sizes(centres).astype(float)[None]
        return [values, sizes, coarser, *(extractor.values(centres) for extractor in others)]

    repeatability, radius, bin_width, edge = (0, *range(4, 4 + len(retests))), (0, 3), (0, 2), (0, 1)
    (*sums, edge_sums), layout = gather(maps, [repeatability, radius, bin_width, edge], lesion.mask, jobs)
    found = [both_protocols(experiment, each, layout) for experiment, each in zip(EXPERIMENTS, sums, strict=False)]
    return found, correlation(edge_sums)


def _between_contours(contours: Sequence[Lesion], settings: LesionSettings, jobs: int) -> tuple[Floats, Floats]:
    """Each contour gives its own maps, which are compared where all the contours overlap."""
    first = contours[0]
    shared = np.logical_and.reduce([mask_on(contour, first) for contour in contours])
    _require_voxels(shared, "The contours share", "Check that they outline the same lesion.")
    extractors = [settings.extractor(contour, settings.features) for contour in contours]
    corners = [[side.start for side in first.image.grid.box_of(contour.image.grid)] for contour in contours]

    def maps(centres: Array) -> list[Floats]:
        return [extractor.values(centres - corner) for extractor, corner in zip(extractors, corners, strict=True)]

    (sums,), layout = gather(maps, [range(len(contours))], shared, jobs)
    return both_protocols("delineation", sums, layout)


def _require_voxels(mask: Array, opening: str, remedy: str) -> None:
    if (count := np.count_nonzero(mask)) < FEWEST_VOXELS:
        raise InputError(f"{opening} {counted(int(count), 'voxel')}, and an ICC needs {FEWEST_VOXELS}. {remedy}")
