"""What a lesion's habitats are like, from the labels of its supervoxels alone."""

from itertools import combinations_with_replacement

import numpy as np

from habitome.arrays import Array
from habitome.habitats.supervoxels import components, connected_pieces, shared_faces


def describe_layout(labels: Array, sizes: Array, faces: Array, count: int, voxel_ml: float) -> dict[str, float]:
    """Volumes, diversity, pieces, ITH score and MSI. Names that hold `habitat_<k>` or `msi_` depend on the numbering.

    `labels` (1 to `count`) and `sizes` belong to connected regions, and `faces` is their `shared_faces`.
    """
    voxels = np.bincount(labels, sizes, count + 1)[1:]
    fractions = voxels / voxels.sum()
    present = fractions[fractions > 0]
    pieces, largest = _pieces(labels, sizes, faces, count)
    row = {
        "volume_ml": voxels.sum() * voxel_ml,
        "habitats": len(present),
        "shannon": present @ np.log(1 / present),
        "simpson": 1 - present @ present,
        "pieces": int(pieces.sum()),
        "ith_score": 1 - (largest / np.maximum(pieces, 1)).sum() / voxels.sum(),
    }
    for name, values in (("fraction", fractions), ("volume_ml", voxels * voxel_ml), ("pieces", pieces)):
        row |= {f"habitat_{habitat}_{name}": value for habitat, value in enumerate(values.tolist(), 1)}
    return row | _msi(labels, voxels, faces)


def _pieces(labels: Array, sizes: Array, faces: Array, count: int) -> tuple[Array, Array]:
    """Each habitat's number of connected pieces, and the voxels in its largest."""
    low, high = faces[:2, faces[0] > 0] - 1
    same = labels[low] == labels[high]
    piece = components(len(labels), low[same], high[same])
    habitat = labels[np.unique(piece, return_index=True)[1]] - 1
    largest = np.zeros(count)
    np.maximum.at(largest, habitat, np.bincount(piece, sizes))
    return np.bincount(habitat, minlength=count), largest


def _msi(labels: Array, voxels: Array, faces: Array) -> dict[str, float]:
    """Multiregional spatial interaction (Wu et al. 2018, doi:10.1148/radiol.2018172462)."""
    levels = np.arange(len(voxels) + 1)
    counts = np.zeros((len(levels), len(levels)))
    np.add.at(counts, tuple(np.r_[0, labels][faces[:2]]), faces[2])
    counts += counts.T
    # Each voxel has six faces, so the rest of a habitat's faces lie within it. Outside to outside is not counted.
    counts[levels[1:], levels[1:]] += 6 * voxels - counts[1:].sum(axis=1)
    shares = counts / counts.sum()
    pairs = list(combinations_with_replacement(levels, 2))[1:]
    squared_gap, margin = np.subtract.outer(levels, levels) ** 2, shares.sum(axis=0)
    centred = levels - levels @ margin
    return {f"msi_{i}_{j}": shares[i, j] * (1 if i == j else 2) for i, j in pairs} | {
        "msi_contrast": (squared_gap * shares).sum(),
        "msi_homogeneity": (shares / (1 + squared_gap)).sum(),
        "msi_energy": (shares**2).sum(),
        "msi_correlation": centred @ shares @ centred / (margin @ centred**2),
    }


def describe_map(labels: Array, voxel_ml: float) -> dict[str, float]:
    """The volumes, diversity, pieces, ITH score and MSI of a 3-D array of labels, 0 outside the lesion.

    >>> describe_map(np.array([[[1, 1, 2, 1]]]), voxel_ml=0.001)["pieces"]
    3
    """
    pieces = connected_pieces(labels.astype(np.int32))
    sizes = np.bincount(pieces.ravel())[1:]
    habitat = np.zeros(len(sizes) + 1, int)
    habitat[pieces] = labels
    return describe_layout(habitat[1:], sizes, shared_faces(pieces), int(labels.max()), voxel_ml)
