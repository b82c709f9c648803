"""A prepared scan as one volume on the analysis grid, with the tissue around its lesion, for
writing to a file.
"""

from dataclasses import dataclass

import numpy as np

from habitome.arrays import Array
from habitome.imaging import Grid, Lesion, Volume, sample
from habitome.imaging.stored import require_small_box
from habitome.preparation.mosaic import Mosaic
from habitome.preparation.prepared import Prepared
from habitome.preparation.scans import require_lined_up, resampled_foci


@dataclass(frozen=True, eq=False)
class WholeScan:
    image: Volume
    mask: Volume


def whole_scan(
    prepared: Prepared, reference: Prepared, spacing: float, own_mask: bool
) -> WholeScan:
    """On the grid of `reference`, and under its mask unless `own_mask`.

    What was not measured holds a constant.
    """
    foci = resampled_foci(reference, spacing)
    if not prepared.placement.is_reference:
        require_lined_up(foci, reference, prepared)
    bounds = Mosaic(tuple(focus.image.grid for focus in foci)).bounds
    require_small_box(
        foci[0].name, bounds.shape, "Choose a larger --spacing, or list far-apart foci as lesions."
    )
    fill = prepared.effects and prepared.effects.fill
    if fill is None:
        fill = min(float(focus.image.array.min()) for focus in prepared.foci)
    image, mask = np.full(bounds.shape, fill, np.float32), np.zeros(bounds.shape, np.uint8)
    same_scan = prepared.modality == reference.modality and not own_mask
    for focus in foci:
        grid = focus.image.grid
        source = prepared.focus_under(grid)
        inside = _on(grid, source, source.mask) if own_mask else focus.mask
        measured = np.ones(source.mask.shape, bool) if source.missing is None else ~source.missing
        values = focus.image.array if same_scan else sample(source.image, grid).array
        box = bounds.box_of(grid)
        np.copyto(image[box], values, casting="unsafe", where=inside | _on(grid, source, measured))
        mask[box] |= inside
    return WholeScan(Volume(image, bounds), Volume(mask, bounds))


def _on(grid: Grid, lesion: Lesion, flags: Array) -> Array:
    return sample(Volume(flags, lesion.image.grid), grid, interpolator="nearest").array
