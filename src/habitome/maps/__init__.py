"""Voxel-wise feature maps of one lesion."""

from habitome.maps.compute import feature_maps
from habitome.maps.result import FeatureMaps

__all__ = ["FeatureMaps", "feature_maps"]
