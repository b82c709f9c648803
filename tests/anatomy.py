"""A small head-like phantom with several tissues, as different sequences would show it."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from habitome import prepare_cohort
from habitome.imaging import Grid, Volume, write_volume
from habitome.imaging.geometry import affine_of

GRID = Grid((36, 40, 40), (2.5, 2.5, 2.5), origin=(-48.75, -48.75, -43.75))
POINTS = GRID.points(np.moveaxis(np.indices(GRID.shape), 0, -1))
MASK = Volume((np.linalg.norm((POINTS - (6, -4, 2)) / (15, 11, 12), axis=-1) < 1).astype(np.uint8), GRID)
INSIDE = MASK.array > 0
# Air, three tissues and the lesion.
CONTRASTS = {
    "MR_T1": (0, 300, 500, 900, 400),
    "MR_T2": (0, 800, 250, 500, 1200),
    "CT": (-1000, 40, 90, -100, 60),
    "PET": (0, 1, 0.5, 0.3, 8),
}


@cache
def tissues():
    blobs = gaussian_filter(np.random.default_rng(0).normal(size=GRID.shape), 2.5)
    body = np.linalg.norm(POINTS / (44, 46, 40), axis=-1) < 1
    return np.where(INSIDE, 4, body * (1 + np.digitize(blobs, np.quantile(blobs, (0.4, 0.75)))))


def scan(modality, seed=0):
    values = np.array(CONTRASTS[modality], float)
    noise = np.random.default_rng([seed, *modality.encode()]).normal(0, 0.015 * np.ptp(values[1:]), GRID.shape)
    array = gaussian_filter(values[tissues()], 0.5) + noise
    return Volume((array if modality == "CT" else np.abs(array)).astype(np.float32), GRID)


def times(volume, factor):
    return replace(volume, array=(volume.array * factor).astype(np.float32))


def motion_of(shift, degrees=0):
    return affine_of(Rotation.from_rotvec(np.array([1, 2, 2]) / 3 * degrees, degrees=True).as_matrix(), shift)


def moved(volume, motion):
    return replace(volume, grid=Grid.from_affine(volume.grid.shape, motion @ volume.grid.affine))


def row(folder, modality, image=None, mask=MASK, subject="A", **columns):
    """A manifest's row, with its files written."""
    stem = folder / str(len(list(folder.iterdir())))
    write_volume(image or scan(modality), f"{stem}.nii")
    if mask is not None:
        write_volume(mask, f"{stem}-mask.nii")
    files = {"image": f"{stem}.nii", "mask": "" if mask is None else f"{stem}-mask.nii"}
    return {"subject": subject, "modality": modality, **files, **columns}


def prepared(*rows, **options):
    """On the phantom's own voxels, and without the slow bias correction unless `skip` says otherwise."""
    return prepare_cohort(pd.DataFrame(rows), **{"spacing": 2.5, "skip": "bias", "jobs": 1} | options)


def in_lesion(result, name):
    whole = result.scans[name]
    return whole.image.array[whole.mask.array > 0]
