"""A lesion divided into supervoxels, from its scans alone."""

from functools import partial

import numpy as np
from scipy.ndimage import gaussian_filter

from habitome.arrays import Array
from habitome.habitats.summaries import interior_of
from habitome.habitats.supervoxels import supervoxels
from habitome.preparation import Scans

SUPERVOXEL_MM = 4.0
_SIDES = (2, 8)  # least and most voxels along a supervoxel
# An intensity step of this many times the noise counts as much as a supervoxel's side.
_STEP_IN_NOISE = 4.0
BLENDED_LAYERS = (1.4, 1.0, 0.5)  # in stored voxels


def divide(scans: Scans) -> Array:
    """Each voxel's supervoxel, from 1."""
    guides = [_guide(scans, modality) for modality in range(len(scans.images))]
    sides = np.clip(np.rint(SUPERVOXEL_MM / np.array(scans.mosaic.spacing)), *_SIDES).astype(int)
    return supervoxels(guides, scans.mask, sides.tolist(), scans.mosaic.places(scans.mask))


def _guide(scans: Scans, modality: int) -> Array:
    """The smoothed interior, continued a little way outwards, in units of its own noise."""
    image, interior = scans.images[modality], interior_of(scans, modality, BLENDED_LAYERS)
    blurred = partial(scans.mosaic.filtered, partial(gaussian_filter, sigma=1))
    centred = np.where(interior, image - np.median(image[interior]), 0)
    smooth = blurred(centred) / (blurred(interior.astype(np.float32)) + 1e-9)
    both_inside = interior[..., 2:] & interior[..., :-2]
    steps = np.abs(smooth[..., 2:] - smooth[..., :-2])[both_inside]
    noise = max(np.median(steps), 0.02 * smooth[interior].std()) if steps.size else 0
    guide: Array = smooth / (_STEP_IN_NOISE * noise or np.inf)
    return guide
