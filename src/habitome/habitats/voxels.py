"""A channel's feature maps, slab by slab."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from habitome.arrays import Array
from habitome.habitats.recipe import INTENSITY, Channel
from habitome.parallel import in_threads
from habitome.texture import Extractor, slabs

Reduced = TypeVar("Reduced")


def feature_slabs(
    image: Array,
    mask: Array,
    voxel_volume: float,
    channel: Channel,
    centres: Array,
    reduce: Callable[[slice, Array], Reduced],
    jobs: int,
) -> Iterator[Reduced]:
    """`reduce(slab, values)` for each slab of `centres`.

    The values have a row for each of the channel's features.
    """
    plain = np.equal(channel.features, INTENSITY)
    names = tuple(name for name in channel.features if name != INTENSITY)
    extractor = Extractor(image, mask, channel.texture, names, voxel_volume) if names else None

    def compute(slab: slice) -> Reduced:
        values = np.empty((len(plain), len(centres[slab])))
        values[plain] = image[tuple(centres[slab].T)]
        if extractor:
            values[~plain] = extractor.values(centres[slab])
        return reduce(slab, values)

    return in_threads(compute, slabs(centres), jobs)
