"""From an image and a mask to feature maps."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from habitome.errors import InputError
from habitome.imaging import Lesion, Source, bounding_box, canonical, load_lesion, resample, scan_digest
from habitome.imaging.masks import Label
from habitome.imaging.resampling import checked_spacing
from habitome.maps import result
from habitome.maps.parameters import Parameters, read_parameters
from habitome.maps.result import FeatureMaps
from habitome.parallel import thread_count
from habitome.preparation.pyradiomics import load_preprocessed
from habitome.preparation.units import SUV_UNITS, read_in_suv
from habitome.results import Run
from habitome.texture import MAX_LEVELS, TextureSettings, depends_on_bins, level_count, select_features

MAX_LESION_VOXELS = 25_000_000
MANY_LEVELS = 1000
SUV_BIN_WIDTH = 0.25
_SUITABLE_LEVELS = 64
# Voxels further than this from a kernel move a cubic spline by less than single precision shows.
_SPLINE_MARGIN = 16

log = logging.getLogger(__name__)


def feature_maps(
    image: Source,
    mask: Source,
    *,
    radius: int | None = None,
    bin_width: float | None = None,
    bin_count: int | None = None,
    features: str | Iterable[str] | None = None,
    masked_kernel: bool | None = None,
    plane: int | None = None,
    intensity_shift: float | None = None,
    spacing: float | Sequence[float] | None = None,
    label: Label = None,
    suv: bool = True,
    params: str | Path | None = None,
    jobs: int | None = None,
) -> FeatureMaps:
    """Radiomics features in a kernel around each voxel of a lesion, as defined by PyRadiomics.

    Parameters
    ----------
    image, mask
        Paths, SimpleITK images or arrays (z, y, x). The mask is aligned to the image by position in the patient.
    radius
        The kernel is a cube of 2 * radius + 1 voxels a side. Default 1.
    bin_width, bin_count
        The width of a grey level or, in its place, how many levels span the lesion. Default: a width of 25,
        or of 0.25 for a DICOM PET in SUV.
    features
        Names, classes or "all". Default: all but MCC.
    masked_kernel
        Whether kernels hold only the lesion's voxels. Default True.
    plane
        The axis of the image's array that a 2-D kernel is flat along.
    intensity_shift
        Added to intensities for Energy, TotalEnergy and RootMeanSquared. Default 0.
    spacing
        Resample first, to this many millimetres: one number, or one for each axis of the image's array.
    label
        The lesion's number or name, where the mask holds several.
    suv
        Whether a DICOM PET is converted to SUV. Default True.
    params
        A PyRadiomics parameter file. Keywords that are given overrule it.
    jobs
        Threads. Default: one for each core.

    Returns
    -------
    FeatureMaps
        With `names`, `values` (voxels, features), `indices` (voxels, 3) and `save(directory)`.

    References
    ----------
    van Griethuysen et al. 2017, doi:10.1158/0008-5472.CAN-17-0339

    Examples
    --------
    >>> image = np.arange(27).reshape(3, 3, 3)
    >>> maps = feature_maps(image, image % 13 == 0, features="Mean", masked_kernel=False)
    >>> maps.names, maps.indices[1].tolist(), maps.values[1].tolist()
    (('original_firstorder_Mean',), [1, 1, 1], [13.0])
    """
    thread_count(jobs)
    file = Parameters() if params is None else read_parameters(Path(params))
    given = {"radius": radius, "bin_width": bin_width, "bin_count": bin_count, "masked_kernel": masked_kernel}
    settings = _overruled(file.texture, given | {"plane": plane, "intensity_shift": intensity_shift})
    names = select_features(file.features if features is None else features)
    label = file.label if label is None else label
    record = asdict(settings) | {"features": names, "spacing": None, "label": label, "background": file.background}
    if spacing is not None:
        record["spacing"] = checked_spacing(spacing).tolist()
    scan = read_in_suv(image) if suv else image
    if steps := file.preprocessing:
        steps = steps if spacing is None else replace(steps, spacing=tuple(checked_spacing(spacing).tolist()))
        record["preprocessing"] = asdict(steps)
        lesion = load_preprocessed(scan, mask, label, steps, settings.radius)
    elif spacing is None:
        lesion = load_lesion(scan, mask, label=label, margin=0, margin_voxels=settings.radius)
    else:
        lesion, settings = _load_resampled(scan, mask, label, settings, checked_spacing(spacing))
    if lesion.units == SUV_UNITS and (params, bin_width, bin_count) == (None, None, None):
        settings, record["bin_width"] = replace(settings, bin_width=SUV_BIN_WIDTH), SUV_BIN_WIDTH
    lesion = replace(lesion, notes=(*file.notes, *lesion.notes, *_check_size(lesion, settings, names)))
    for note in lesion.notes:
        log.warning(note)
    paths = [os.fspath(source) for source in (image, mask, params) if isinstance(source, str | os.PathLike)]
    record |= {"modality": lesion.modality, "units": lesion.units}
    run = Run("maps", record, {path: scan_digest(path) for path in paths})
    grid = lesion.image.grid.covering(lesion.scan_grid)
    maps = FeatureMaps(run, names, grid, lesion, settings, file.background, jobs)
    if 8 * len(names) * len(maps.indices) <= result.HELD_BYTES:
        _ = maps.values
    return maps


def _overruled(settings: TextureSettings, keywords: dict[str, Any]) -> TextureSettings:
    given = {name: value for name, value in keywords.items() if value is not None}
    return replace(settings, **({"bin_count": None, **given} if "bin_width" in given else given))


def _load_resampled(
    image: Source, mask: Source, label: Label, settings: TextureSettings, spacing: Any
) -> tuple[Lesion, TextureSettings]:
    """Resampled along LPS axes, so that storage order cannot matter; `plane` and `spacing` follow their axes."""
    reach = (settings.radius + 1) * float(spacing.max())
    stored = load_lesion(image, mask, label=label, margin=reach, margin_voxels=_SPLINE_MARGIN)
    lesion = canonical(stored)
    stored_axis = np.abs(np.linalg.solve(stored.image.grid.affine, lesion.image.grid.affine))[:3, :3].argmax(axis=0)
    plane = None if settings.plane is None else stored_axis.tolist().index(settings.plane)
    return resample(lesion, spacing[stored_axis]), replace(settings, plane=plane)


def _check_size(lesion: Lesion, settings: TextureSettings, names: Sequence[str]) -> list[str]:
    """Refuse too many voxels or grey levels, and say if the levels are useless, before the long work."""
    if (count := np.count_nonzero(lesion.mask)) > MAX_LESION_VOXELS:
        raise InputError(
            f"{lesion.name}: the lesion is too large: {count:,} voxels, and the limit is {MAX_LESION_VOXELS:,}. "
            "Check the mask, or choose a larger --spacing."
        )
    if settings.bin_count is not None or not any(map(depends_on_bins, names)):
        return []
    values = lesion.image.array[lesion.mask if settings.masked_kernel else bounding_box(lesion.mask, settings.radius)]
    levels, low, high = level_count(values, settings), float(values.min()), float(values.max())
    if low == high:
        return [f"Every voxel has the value {low:g}, so there is one grey level and no texture."]
    if 2 < levels < MANY_LEVELS or (levels == 2 and high - low >= settings.bin_width):
        return []
    found = {1: "one grey level", 2: "barely more than one grey level"}.get(levels, f"{levels:,} grey levels")
    finding = f"A bin width of {settings.bin_width:g} gives {found} (intensities run from {low:.4g} to {high:.4g})"
    remedy = f"--bin-width {float(f'{(high - low) / _SUITABLE_LEVELS:.2g}'):g} would give about {_SUITABLE_LEVELS}."
    if levels > MAX_LEVELS:
        raise InputError(f"{finding}, and the limit is {MAX_LEVELS:,}. {remedy}")
    return [f"{finding}, so the texture maps will say little. {remedy}"]
