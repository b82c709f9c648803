"""`habitome maps` as a whole process: on a real tumour, on a small lesion in a huge scan, and on a 2-litre lesion."""

import tempfile
from pathlib import Path

import numpy as np
from measure import SHARED, Row, command_row, whole_process

from habitome.imaging import Grid, write_planes


def write_ball(folder, shape, radius):
    """A noisy scan with 1 mm voxels and a ball in its middle, written without being held."""
    rng, grid = np.random.default_rng(0), Grid(shape)
    y, x = np.ogrid[: shape[1], : shape[2]]
    in_plane = (y - shape[1] / 2) ** 2 + (x - shape[2] / 2) ** 2
    image, mask = folder / "image.nii.gz", folder / "mask.nii.gz"
    write_planes((rng.normal(40, 25, shape[1:]) for _ in range(shape[0])), grid, np.dtype("i2"), image)
    write_planes((in_plane + (z - shape[0] / 2) ** 2 < radius**2 for z in range(shape[0])), grid, np.dtype("u1"), mask)
    return image, mask


def run():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        options = ("--radius", 3, "--bin-width", 12, "-o", folder / "maps")
        lung = [SHARED / "voxel-maps" / "ibsi_lung_ct_1mm" / f"{name}.nii.gz" for name in ("image", "mask")]
        whole_process("-m", "habitome", "maps", *lung, *options)  # compiles
        yield command_row("92 maps of a lung tumour, R3B12", "maps", *lung, *options)

        files = write_ball(folder, (600, 512, 512), radius=10)
        row = command_row("92 maps of a 4 ml lesion in a 512 x 512 x 600 scan", "maps", *files, *options)
        reading, _ = whole_process("-c", "import sys, SimpleITK; [*map(SimpleITK.ReadImage, sys.argv[1:])]", *files)
        yield Row(row.task, row.seconds, "SimpleITK, only reading the two files", reading, row.peak_mb)

        files = write_ball(folder, (170, 170, 170), radius=78.2)
        yield command_row("92 maps of a 2-litre lesion, R3B12", "maps", *files, *options)
