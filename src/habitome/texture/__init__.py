"""Voxel-wise radiomics features: arrays in, arrays out.

Numba is imported only when something is computed.
"""

from habitome.texture.extractor import Extractor, slabs
from habitome.texture.names import (
    FEATURE_NAMES,
    Feature,
    depends_on_bins,
    feature_class,
    select_features,
    short_name,
)
from habitome.texture.settings import MAX_LEVELS, MAX_RADIUS, TextureSettings, level_count

__all__ = [
    "FEATURE_NAMES",
    "MAX_LEVELS",
    "MAX_RADIUS",
    "Extractor",
    "Feature",
    "TextureSettings",
    "depends_on_bins",
    "feature_class",
    "level_count",
    "select_features",
    "short_name",
    "slabs",
]
