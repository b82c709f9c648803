"""What two masks of one lesion say about whether their scans line up."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from habitome.arrays import Array
from habitome.imaging.geometry import transformed
from habitome.imaging.stored import Region
from habitome.preparation.files import points_of

_COPY_WITHIN = 0.98  # of one mask's voxel centres lie in the other
_SAME_CENTRE_MM = 2.0
# Further apart, the patient lay differently, and a shift alone proves nothing.
_MOST_CENTRING_MM = 25.0
_WITHIN = 0.95  # of the smaller mask: it outlines a part, such as the uptake, of the larger
_LINED_UP = 0.7
_SAME_SHAPE_DICE, _APART_DICE, _WORTHWHILE_DICE = 0.8, 0.5, 0.03


@dataclass(frozen=True, eq=False)
class Outlines:
    """A motion takes points of the `first` mask to those of the `second`."""

    first: Region
    second: Region

    @cached_property
    def _points(self) -> tuple[Array, Array]:
        return points_of(self.first), points_of(self.second)

    @cached_property
    def _volumes(self) -> tuple[float, float]:
        return _volume(self.first), _volume(self.second)

    @cached_property
    def shift(self) -> Array:
        """From the centre of the first to that of the second."""
        shift: Array = _centre(self.second) - _centre(self.first)
        return shift

    def dice(self, motion: Array) -> float:
        return 2 * self._shared(motion) / sum(self._volumes)

    def line_up(self, motion: Array) -> bool:
        """Whether most of the smaller lies in the larger."""
        return self._shared(motion) >= _LINED_UP * min(self._volumes)

    @property
    def are_copies(self) -> bool:
        """Whether one is the other, perhaps resampled to another grid."""
        within = max(
            _share_inside(self._points[0], self.second), _share_inside(self._points[1], self.first)
        )
        return within >= _COPY_WITHIN and self.dice(np.eye(4)) >= _SAME_SHAPE_DICE

    @property
    def coincide(self) -> bool:
        """As well as their voxels allow, or with one inside the other."""
        coarsest = max(
            np.linalg.norm(region.affine[:3, :3], axis=0).max()
            for region in (self.first, self.second)
        )
        centred = np.linalg.norm(self.shift) <= max(_SAME_CENTRE_MM, coarsest / 2)
        nested = self._shared(np.eye(4)) >= _WITHIN * min(self._volumes) and not self.worth_centring
        return bool(nested or (centred and self.line_up(np.eye(4))))

    @property
    def worth_centring(self) -> bool:
        """Whether they are one shape in two places,
        and not two readings of a lesion in one place.
        """
        if np.linalg.norm(self.shift) > _MOST_CENTRING_MM:
            return False
        centring = np.eye(4)
        centring[:3, 3] = self.shift
        before, after = self.dice(np.eye(4)), self.dice(centring)
        if before < _APART_DICE:
            return after >= _LINED_UP
        return after >= max(_SAME_SHAPE_DICE, before + _WORTHWHILE_DICE)

    def _shared(self, motion: Array) -> float:
        """The volume that they share, in cubic mm, as seen from both."""
        inside_second = _share_inside(transformed(motion, self._points[0]), self.second)
        inside_first = _share_inside(
            transformed(np.linalg.inv(motion), self._points[1]), self.first
        )
        return (inside_second * self._volumes[0] + inside_first * self._volumes[1]) / 2


def _share_inside(points: Array, region: Region) -> float:
    indices = np.rint(transformed(np.linalg.inv(region.affine), points)).astype(int)
    within = ((indices >= 0) & (indices < region.voxels.shape)).all(axis=1)
    return np.count_nonzero(region.voxels[tuple(indices[within].T)]) / len(points)


def _volume(region: Region) -> float:
    return float(np.count_nonzero(region.voxels) * abs(np.linalg.det(region.affine)))


def _centre(region: Region) -> Array:
    return transformed(region.affine, [along.mean() for along in np.nonzero(region.voxels)])
