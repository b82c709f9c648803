"""The one costly step for a lesion: its supervoxels and their features. It depends on no other lesion."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import uniform_filter
from scipy.spatial import KDTree

from habitome.arrays import Array, Floats
from habitome.errors import InputError, listed
from habitome.habitats.division import interior_of
from habitome.habitats.recipe import INTENSITY, MEAN, Channel, is_average
from habitome.habitats.supervoxels import shared_faces
from habitome.habitats.voxels import feature_slabs
from habitome.preparation import Scans


@dataclass(frozen=True, eq=False)
class Summary:
    """A lesion's supervoxels: their `sizes`, the `faces` that they share, and `values` (column, supervoxel).

    For each modality, `means` has the supervoxels' mean intensities and `percentiles` the lesion's 1st, 50th and 99th.
    """

    sizes: Array
    faces: Array
    columns: tuple[str, ...]
    values: Array
    means: Array
    percentiles: Array
    voxel_ml: float
    notes: tuple[str, ...]

    def values_of(self, columns: Sequence[str]) -> Floats:
        """Supervoxels by `columns`."""
        if missing := [column for column in columns if column not in self.columns]:
            raise InputError(f"The lesions were summarised without {listed(missing)}.")
        return self.values[[self.columns.index(column) for column in columns]].T.astype(float)


def summarise(scans: Scans, regions: Array, channels: Sequence[Channel], jobs: int) -> Summary:
    """`regions` numbers the supervoxels. Each channel is summarised with its plain intensity too."""
    region = regions[scans.mask] - 1
    sizes = np.bincount(region)

    def means_of(voxel_values: Array) -> Array:
        return np.bincount(region, voxel_values) / sizes

    places = np.stack([means_of(axis) for axis in scans.mosaic.places(scans.mask).T], axis=1)
    columns: list[str] = []
    values: list[Array] = []
    for modality, channel in enumerate(channels):
        with_intensity = replace(channel, features=tuple(dict.fromkeys((INTENSITY, *channel.features))))
        columns += with_intensity.columns
        values += _filled_means(_feature_sums(scans, modality, with_intensity, regions, jobs), places)
    return Summary(
        sizes=sizes.astype(np.int32),
        faces=shared_faces(regions),
        columns=tuple(columns),
        values=np.array(values, np.float32),
        means=np.array([means_of(image[scans.mask]) for image in scans.images]),
        percentiles=np.array([np.percentile(image[scans.mask], (1, 50, 99)) for image in scans.images]),
        voxel_ml=scans.mosaic.voxel_volume / 1000,
        notes=scans.notes,
    )


def _feature_sums(scans: Scans, modality: int, channel: Channel, regions: Array, jobs: int) -> Array:
    """Each feature's sum and count in each supervoxel, over the kernels that can be trusted for it."""
    image, interior = scans.images[modality], interior_of(scans, modality)
    centres, region = np.argwhere(interior), regions[interior] - 1
    side = 2 * channel.texture.radius + 1
    kernel = np.rint(uniform_filter(interior.astype(np.float32), side, mode="constant")[interior] * side**3)
    whole = kernel == kernel.max()  # even a few voxels short, a feature that counts them would show the depth
    # A supervoxel is itself a window for the mean. A kernel around each of its voxels would only blur its borders.
    names = tuple(INTENSITY if name == MEAN else name for name in channel.features)

    def add_up(slab: slice, values: Array) -> tuple[Array, Array]:
        present, local = np.unique(region[slab], return_inverse=True)
        sums = np.empty((2, len(names), len(present)))
        for row, (name, value) in enumerate(zip(names, values, strict=True)):
            usable = np.isfinite(value) & (whole[slab] | is_average(name))
            sums[:, row] = np.bincount(local, np.where(usable, value, 0)), np.bincount(local, usable)
        return present, sums

    totals = np.zeros((2, len(names), regions.max()))
    voxel_volume, computed = scans.mosaic.voxel_volume, replace(channel, features=names)
    for present, sums in feature_slabs(image, interior, voxel_volume, computed, centres, add_up, jobs):
        totals[..., present] += sums
    return totals


def _filled_means(totals: Array, places: Array) -> list[Array]:
    """A supervoxel without a value takes that of the nearest one that has."""
    nearest: dict[bytes, Array] = {}
    means = []
    for total, count in zip(*totals, strict=True):
        known = np.flatnonzero(count)
        if known.size and known.tobytes() not in nearest:
            nearest[known.tobytes()] = known[KDTree(places[known]).query(places)[1]]
        source = nearest.get(known.tobytes())
        means.append(np.full(len(places), np.nan) if source is None else total[source] / count[source])
    return means
