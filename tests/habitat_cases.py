"""Lesions made in another way than habitome.synthetic: white or coarse noise in wedges of a ball."""

import numpy as np
import pandas as pd
import SimpleITK as sitk
from scipy.ndimage import gaussian_filter

from habitome.imaging import Grid, Volume, write_volume


def wedges(seed, tissues, radius=15, around=-100):
    """Each tissue is a mean, a standard deviation and a grain."""
    random = np.random.default_rng(seed)
    z, y, x = np.indices((2 * radius + 9,) * 3) - radius - 4
    turn = (np.arctan2(y, x) / (2 * np.pi) + random.random()) % 1
    truth = ((1 + turn * len(tissues)).astype(np.uint8)) * (z**2 + y**2 + x**2 <= radius**2)
    image = gaussian_filter(np.array([around, *(mean for mean, _, _ in tissues)], float)[truth], 0.6)
    for label, (_, deviation, grain) in enumerate([(around, 10, 0), *tissues]):
        noise = gaussian_filter(random.standard_normal(truth.shape), grain)
        image += (truth == label) * deviation * noise / noise.std()
    return image, truth


def write_case(folder, subject, image, mask, grid=None, **columns):
    """One row of a manifest."""
    grid = grid or Grid(image.shape)
    stem = f"{len(list(folder.iterdir()))}"
    paths = {name: folder / f"{stem}_{name}.nii" for name in ("image", "mask")}
    write_volume(Volume(np.asarray(image, np.float32), grid), paths["image"])
    write_volume(Volume(mask > 0, grid), paths["mask"])
    return {"subject": subject, "modality": "CT", **{name: str(path) for name, path in paths.items()}, **columns}


def write_cases(folder, cases):
    return pd.DataFrame([write_case(folder, f"S{number}", *case) for number, case in enumerate(cases)])


def label_maps(result, folder):
    """The result's maps by file name, as SimpleITK reads them."""
    for name, labels in result.maps.items():
        write_volume(labels, folder / f"map-{name}.nii.gz")
    return {name: sitk.ReadImage(folder / f"map-{name}.nii.gz") for name in result.maps}


def label_arrays(result, folder):
    return [sitk.GetArrayFromImage(image) for image in label_maps(result, folder).values()]
