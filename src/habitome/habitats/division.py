"""A lesion divided into supervoxels, from its scans alone."""

from functools import partial

import numpy as np
from scipy.ndimage import gaussian_filter, minimum_filter

from habitome.arrays import Array
from habitome.habitats.supervoxels import supervoxels
from habitome.preparation import Scans

SUPERVOXEL_MM = 4.0
_SIDES = (2, 8)  # least and most voxels along a supervoxel
_STEP_IN_NOISE = 4.0  # an intensity step of this many times the noise counts as much as a supervoxel's side
_BLENDED_LAYERS = (1.4, 1.0, 0.5)  # in stored voxels; a thin lesion gives up a thinner layer
_LEAST_INTERIOR = 0.25


def divide(scans: Scans) -> Array:
    """Each voxel's supervoxel, from 1."""
    guides = [_guide(scans, modality) for modality in range(len(scans.images))]
    sides = np.clip(np.rint(SUPERVOXEL_MM / np.array(scans.mosaic.spacing)), *_SIDES).astype(int)
    return supervoxels(guides, scans.mask, sides.tolist(), scans.mosaic.places(scans.mask))


def interior_of(scans: Scans, modality: int) -> Array:
    """The mask less its outer layer, where scanner and interpolation blend the lesion with its surroundings."""
    stored = scans.prepared[modality].foci[0].image.grid
    stored_in_analysed = np.linalg.solve(scans.mosaic.tiles[0].affine, stored.affine)[:3, :3]
    stored_voxel = np.abs(stored_in_analysed).max(axis=1)
    for layer in _BLENDED_LAYERS:
        depths = np.maximum(np.rint(stored_voxel * layer), 1).astype(int)
        interior = scans.mosaic.filtered(partial(minimum_filter, size=2 * depths + 1, mode="nearest"), scans.mask)
        if interior.sum() >= _LEAST_INTERIOR * scans.mask.sum():
            return interior
    return scans.mask


def _guide(scans: Scans, modality: int) -> Array:
    """The smoothed interior, continued a little way outwards, in units of its own noise."""
    image, interior = scans.images[modality], interior_of(scans, modality)
    blurred = partial(scans.mosaic.filtered, partial(gaussian_filter, sigma=1))
    centred = np.where(interior, image - np.median(image[interior]), 0)
    smooth = blurred(centred) / (blurred(interior.astype(np.float32)) + 1e-9)
    both_inside = interior[..., 2:] & interior[..., :-2]
    steps = np.abs(smooth[..., 2:] - smooth[..., :-2])[both_inside]
    noise = max(np.median(steps), 0.02 * smooth[interior].std()) if steps.size else 0
    guide: Array = smooth / (_STEP_IN_NOISE * noise or np.inf)
    return guide
