"""A region's size and shape, in 3-D and for a single slice."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from habitome.arrays import Array, Floats
from habitome.texture.names import FLAT_SHAPE_NAMES, SHAPE_NAMES
from habitome.texture.region.diameters import diameters
from habitome.texture.region.layout import Layout
from habitome.texture.region.mesh import Surface, surface


class Part(NamedTuple):
    """A region is one part, unless it has foci that lie far apart."""

    layout: Layout  # with a reach of 1
    corner: Sequence[int] = (0, 0, 0)  # the index of its box's first voxel, which is never negative


def shape_features(
    parts: Sequence[Part], spacing: Floats, like_pyradiomics: bool = False
) -> dict[str, float]:
    """By name, in millimetres.

    >>> shape_features([Part(Layout(np.ones((2, 3, 4), bool)))], np.ones(3))["original_shape_VoxelVolume"]
    24.0
    """
    surfaces = [surface(part.layout, spacing, closed=not like_pyradiomics) for part in parts]
    area, volume = sum(one.area for one in surfaces), sum(one.volume for one in surfaces)
    least, minor, major = _axis_lengths(parts, spacing, like_pyradiomics)
    compactness = 36 * math.pi * volume**2 / area**3
    values = (
        volume,
        sum(part.layout.voxel_count for part in parts) * float(spacing.prod()),
        area,
        area / volume,
        compactness ** (1 / 3),
        *_diameters(parts, surfaces, spacing),
        major,
        minor,
        least,
        minor / major,
        least / major,
        volume / (math.sqrt(math.pi) * area**1.5),
        compactness,
        compactness ** (-1 / 3),
    )
    return dict(zip(SHAPE_NAMES, values, strict=True))


def flat_shape_features(
    parts: Sequence[Part], spacing: Floats, plane: int, like_pyradiomics: bool = False
) -> dict[str, float]:
    """The same for a region that is one voxel thick along the axis `plane`."""
    height, width = np.delete(spacing, plane).tolist()
    outlines = [_outline(part.layout.mask.squeeze(plane), height, width) for part in parts]
    area, perimeter = np.sum(outlines, axis=0).tolist()
    surfaces = [surface(part.layout, spacing, closed=True) for part in parts]
    _, minor, major = _axis_lengths(parts, spacing, like_pyradiomics)
    sphericity = 2 * math.sqrt(math.pi * area) / perimeter
    values = (
        area,
        sum(part.layout.voxel_count for part in parts) * height * width,
        perimeter,
        perimeter / area,
        sphericity,
        _diameters(parts, surfaces, spacing)[1 + plane],
        major,
        minor,
        minor / major,
        1 / sphericity,
    )
    return dict(zip(FLAT_SHAPE_NAMES, values, strict=True))


def _diameters(parts: Sequence[Part], surfaces: Sequence[Surface], spacing: Floats) -> list[float]:
    if len(parts) == 1:
        return diameters(surfaces[0].vertices, surfaces[0].ends, spacing)
    placed = [
        one.vertices + 2 * np.array(part.corner, np.int32)
        for one, part in zip(surfaces, parts, strict=True)
    ]
    return diameters(
        np.concatenate(placed), np.concatenate([one.ends for one in surfaces]), spacing
    )


def _outline(pixels: Array, height: float, width: float) -> tuple[float, float]:
    """The area and the perimeter by marching squares, in which diagonal neighbours stay apart."""
    padded = np.pad(pixels, 1).astype(np.uint8)
    patterns = padded[:-1, :-1] + 2 * padded[:-1, 1:] + 4 * padded[1:, :-1] + 8 * padded[1:, 1:]
    counts = np.bincount(patterns.ravel(), minlength=16)
    corners_alone = counts[[1, 2, 4, 8]].sum() + 2 * counts[[6, 9]].sum()
    corners_missing = counts[[7, 11, 13, 14]].sum()
    along_rows, along_columns = counts[[3, 12]].sum(), counts[[5, 10]].sum()
    squares = (
        counts[15] + (along_rows + along_columns) / 2 + (corners_alone + 7 * corners_missing) / 8
    )
    slanting = (corners_alone + corners_missing) * math.hypot(height, width) / 2
    return float(squares * height * width), float(
        slanting + along_rows * width + along_columns * height
    )


def _axis_lengths(parts: Sequence[Part], spacing: Floats, like_pyradiomics: bool) -> list[float]:
    """Rising. The covariance of the voxels' centres is summed over whole runs along x."""
    lengths = np.concatenate([layout.run_lengths for layout, _ in parts])
    starts = [
        np.array(np.unravel_index(layout.run_starts, layout.shape)).T + corner
        for layout, corner in parts
    ]
    middles, voxels = np.concatenate(starts, dtype=float).T, lengths.sum()
    middles[2] += (lengths - 1) / 2
    middles -= (middles @ lengths / voxels)[:, None]
    scatter = (middles * lengths) @ middles.T
    scatter[2, 2] += lengths @ (lengths * lengths - 1.0) / 12  # within the runs
    covariance = scatter * np.outer(spacing, spacing) / (voxels if like_pyradiomics else voxels - 1)
    variances = np.linalg.eigvalsh(covariance)
    is_rounding = variances < 1e-14 * variances[-1]  # of a flat region
    return [4 * math.sqrt(variance) for variance in np.where(is_rounding, 0.0, variances)]
