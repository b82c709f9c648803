"""From a mask's voxels to the one region that is meant."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from habitome.arrays import Array
from habitome.errors import InputError, listed
from habitome.imaging.geometry import affine_of, bounding_box, extent
from habitome.imaging.stored import Region, Segment, Stored, require_small_box

MAX_LABELS = 1000
# Past this many values, a volume whose neighbouring voxels mostly differ is a scan.
_FEW_LABELS = 12

Label = int | float | str | None
Patch = tuple[tuple[int, ...], Array]  # the first index (z, y, x) of part of a slice, and its voxels


def choose(name: str, segments: Collection[Segment], label: Label) -> Segment:
    """The segment that `label` means: by its name, then by its name in any case, then by its number."""
    held = listed(segments, most=60)
    if label is None:
        if len(segments) > 1:
            raise InputError(f"{name} holds several labels: {held}. Choose one with --label, by number or name.")
        return next(iter(segments))
    text = str(label).strip()
    named = segments if isinstance(label, str) and text else ()
    matches = (
        [segment for segment in named if segment.name.strip() == text]
        or [segment for segment in named if segment.name.strip().casefold() == text.casefold()]
        or [segment for segment in segments if text.removesuffix(".0") == f"{segment.number:.0f}" != "0"]
    )
    if len(matches) != 1:
        count = "several labels called" if matches else "no label"
        raise InputError(f"{name} has {count} {text!r}; it holds {held}. Give --label one of these numbers.")
    return matches[0]


def read_region(mask: Stored, label: Label, scan: Stored) -> Region:
    if mask.segments:
        region = mask.segments[choose(mask.name, mask.segments, label)]()
    else:
        patches, values = _labelled_patches(mask)
        value = choose(mask.name, [Segment(value) for value in values], label).number if values else 1
        region = region_of(mask.name, [(corner, voxels == value) for corner, voxels in patches], mask.affine)
    if not region.voxels.size:
        raise InputError(
            f"{mask.name} is empty: it marks no voxel. It spans {extent(mask.shape, mask.affine)} and the image "
            f"{extent(scan.shape, scan.affine)}. Export the segmentation again."
        )
    return replace(region, notes=(*mask.notes, *region.notes))


def patches_of(planes: Iterable[Array]) -> Iterator[Patch]:
    """Only what is marked is kept, so a small lesion in a huge mask takes little memory. NaN marks nothing."""
    for index, plane in enumerate(planes):
        has_floats = plane.dtype.kind == "f"
        if (marked := np.abs(plane) > 0 if has_floats else plane).any():
            rows, columns = box = bounding_box(marked)
            yield (index, rows.start, columns.start), np.nan_to_num(plane[box]) if has_floats else plane[box].copy()


def _labelled_patches(mask: Stored) -> tuple[list[Patch], list[float]]:
    patches: list[Patch] = []
    values: set[float] = set()
    changes = marked = 0
    for corner, voxels in patches_of(mask.planes(range(mask.shape[0]))):
        if voxels.dtype.kind == "f":  # scaled storage gives 0.99999994 for 1
            whole = np.rint(voxels)
            voxels = np.where((whole != 0) & (np.abs(voxels - whole) < 1e-4), whole, voxels)
        starts = voxels[:, 1:] != voxels[:, :-1]  # every value begins a run
        values |= {*np.unique(voxels[:, 1:][starts]).tolist(), *voxels[:, 0].tolist()} - {0}
        changes, marked = changes + int(np.count_nonzero(starts)), marked + int(np.count_nonzero(voxels))
        if len(values) > MAX_LABELS or (len(values) > 1 and any(value < 0 or value % 1 for value in values)):
            raise _not_a_mask(mask.name, values)
        if len(values) > _FEW_LABELS and marked > 100_000 and changes > marked / 2:
            raise _not_a_mask(mask.name, values)
        patches.append((corner, voxels))
    if len(values) > _FEW_LABELS and changes > marked / 2:
        raise _not_a_mask(mask.name, values)
    return patches, sorted(values)


def _not_a_mask(name: str, values: Collection[float]) -> InputError:
    return InputError(
        f"{name}: this is not a mask. It holds {len(values):,} or more values, from {min(values):g} to "
        f"{max(values):g}. Give the image first and the mask second; if this is a probability map, threshold it."
    )


def region_of(name: str, patches: Iterable[Patch], affine: Array) -> Region:
    """Stack the marked parts of slices. Patches on one slice are joined."""
    cut = [(np.add(corner, within), part[None]) for corner, voxels in patches for within, part in patches_of([voxels])]
    if not cut:
        return Region(name, np.zeros((0, 0, 0), bool), affine)
    start = np.min([corner for corner, _ in cut], axis=0)
    shape = np.max([np.add(corner, voxels.shape) for corner, voxels in cut], axis=0) - start
    require_small_box(name, shape)
    stacked = np.zeros(shape, bool)
    for corner, voxels in cut:
        z, y, x = corner - start
        stacked[z : z + 1, y : y + voxels.shape[1], x : x + voxels.shape[2]] |= voxels
    return Region(name, stacked, affine @ affine_of(np.eye(3), start))
