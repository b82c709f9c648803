"""A small picture of each lesion, for looking over a cohort."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import binary_erosion, map_coordinates

from habitome.preparation import Prepared

CONTOUR = 255  # the image takes the values below it
_THUMBNAIL_PIXELS = 128


def thumbnail(prepared: Prepared) -> NDArray[np.uint8]:
    """The lesion's largest slice in square pixels, with its outline."""
    lesion = prepared.largest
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
