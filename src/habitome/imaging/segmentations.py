"""Masks in DICOM: the contours of an RTSTRUCT and the frames of a DICOM-SEG."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from pydicom import Dataset

from habitome.arrays import Array
from habitome.errors import InputError
from habitome.imaging import dicom
from habitome.imaging.geometry import affine_of, towards_lps, transformed
from habitome.imaging.masks import patches_of, region_of
from habitome.imaging.stored import Region, Segment, Stored, require_small_box, volume_shape

# In voxels: a centre on a contour always falls on the same side, however the scan's header was rounded.
_NUDGE = 5e-5


def is_segmentation(header: Dataset) -> bool:
    return header.get("Modality") in ("RTSTRUCT", "SEG")


def is_slice(header: Dataset) -> bool:
    return dicom.has_pixels(header) and not is_segmentation(header)


def open_segmentation(path: Path, header: Dataset, scan: Stored) -> Stored:
    if not scan.placed:
        raise InputError(f"{path} lies in patient coordinates, which an array lacks. Give the image's file instead.")
    with dicom.reading(path):
        if header.Modality == "SEG":
            regions = {key: partial(_from_frames, path, held, scan) for key, held in _frames(path, header).items()}
        else:
            regions = {key: partial(_from_contours, path, held, scan) for key, held in _contours(header).items()}
        spaces = {roi.get("ReferencedFrameOfReferenceUID") for roi in header.get("StructureSetROISequence", ())}
        spaces = {*spaces, header.get("FrameOfReferenceUID")} - {None, ""}
    mask = Stored(str(path), scan.shape, scan.affine, lambda _: (), segments=regions)
    if scan.frame_of_reference and spaces and scan.frame_of_reference not in spaces:
        return replace(mask, notes=("The mask names another frame of reference; check that it is of this scan.",))
    return mask


def _contours(header: Dataset) -> dict[Segment, list[Dataset]]:
    names = {int(roi.ROINumber): str(roi.get("ROIName") or "") for roi in header.StructureSetROISequence}
    contours = defaultdict(list)
    for roi in header.ROIContourSequence:
        number = int(roi.ReferencedROINumber)
        for item in roi.get("ContourSequence") or ():
            if item.ContourGeometricType.startswith("CLOSED"):
                contours[Segment(number, names.get(number, ""))].append(item)
    return contours


def _from_contours(path: Path, items: Sequence[Dataset], scan: Stored) -> Region:
    with dicom.reading(path):
        contours = [np.asarray_chkfinite(item.ContourData, float).reshape(-1, 3) for item in items]
    affine = _turned_to(contours, scan)
    contours = [transformed(np.linalg.inv(affine), contour) for contour in contours]
    if any(np.ptp(contour[:, 0]) > 2 * dicom.MOST_JITTER for contour in contours):
        raise InputError(
            f"{path}: the contours are oblique to the slices of {scan.name}. Give the scan that they were drawn on."
        )
    levels = np.array([contour[:, 0].mean() for contour in contours])
    first, step = (0.0, 1.0) if _on_steps(levels, 1.0) else (levels.min(), _step(path, levels, ()))
    slices = np.rint((levels - first) / step).astype(int)
    points = np.concatenate(contours)[:, 1:]
    start, stop = np.floor(points.min(axis=0)), np.ceil(points.max(axis=0)) + 1
    require_small_box(str(path), (np.ptp(slices) + 1, *map(int, stop - start)))
    planes: dict[int, Array] = defaultdict(lambda: np.zeros((stop - start).astype(int), bool))
    for index, contour in zip(slices, contours, strict=True):
        planes[index] ^= _inside(contour[:, 1:] - start, planes[index].shape)
    patches = [((index, *map(int, start)), plane) for index, plane in planes.items()]
    region = region_of(str(path), patches, affine @ affine_of(np.diag([step, 1, 1]), (first, 0, 0)))
    if len(planes) > 1 and np.diff(sorted(planes)).min() > 1:
        return replace(region, notes=("No two contours lie on neighbouring slices; those between were left empty.",))
    return region


def _turned_to(contours: Sequence[Array], scan: Stored) -> Array:
    """An affine of the scan's lattice whose first axis crosses the contours, however the scan was stored."""
    _, affine = towards_lps(np.broadcast_to(0, scan.shape), scan.affine)
    thickness = sum(np.ptp(transformed(np.linalg.inv(affine), contour), axis=0) for contour in contours)
    across = int(np.argmin(thickness))
    return affine[:, [across, *(axis for axis in range(4) if axis != across)]]


def _inside(polygon: Array, shape: tuple[int, ...]) -> Array:
    """The even-odd rule: a centre is inside if an odd number of edges cross its row before it."""
    (y0, x0), (y1, x1) = (polygon - _NUDGE).T, np.roll(polygon - _NUDGE, 1, axis=0).T
    top = np.ceil(np.minimum(y0, y1)).astype(int)
    spans = np.ceil(np.maximum(y0, y1)).astype(int) - top
    edge = np.repeat(np.arange(len(polygon)), spans)
    row = top[edge] + np.arange(len(edge)) - (np.cumsum(spans) - spans)[edge]
    column = x0[edge] + (row - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    crossings = np.zeros(shape, bool)
    np.logical_xor.at(crossings, (row, np.ceil(column).astype(int)), True)
    return np.logical_xor.accumulate(crossings, axis=1)


def _on_steps(levels: Array, step: float) -> bool:
    return bool(np.abs(levels / step - np.rint(levels / step)).max() <= dicom.MOST_JITTER)


def _step(path: Path, levels: Array, stated: Sequence[float]) -> float:
    """The distance between planes of which some may be left out: the first that fits, the smallest gap last."""
    levels = np.sort(levels - levels.min())
    gaps = np.diff(levels)[np.diff(levels) > 0.01]
    if not gaps.size:
        return stated[0] if stated else 1.0
    for step in (*stated, gaps.min()):
        count = np.rint(gaps / step)
        # The whole length gives the step more exactly than one rounded gap does.
        if count.all() and _on_steps(gaps, step) and _on_steps(levels, exact := levels[-1] / count.sum()):
            return float(exact)
    raise InputError(f"{path}: its planes are unevenly spaced, and not the image's. Give the scan it was drawn on.")


def _frames(path: Path, header: Dataset) -> dict[Segment, list[tuple[dicom.Frame, range]]]:
    """Each segment's frames, each with the pixel values that mark it."""
    frames = dicom.frames_of(path, header)
    names = {int(item.SegmentNumber): str(item.get("SegmentLabel") or "") for item in header.SegmentSequence}
    if header.SegmentationType == "LABELMAP":
        background = header.get("PixelPaddingValue", 0)
        numbers = [number for number in names if number != background]
        return {Segment(n, names[n]): [(frame, range(n, n + 1)) for frame in frames] for n in numbers}
    marking = range((int(header.get("MaximumFractionalValue") or 1) + 1) // 2, 256)
    held = defaultdict(list)
    for frame in frames:
        number = dicom.frame_value(header, frame.index, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
        held[Segment(int(number), names[number])].append((frame, marking))
    return held


def _from_frames(path: Path, held: Sequence[tuple[dicom.Frame, range]], scan: Stored) -> Region:
    frames, marking = [frame for frame, _ in held], held[0][1]
    first = frames[0]
    to_frames = np.linalg.inv(affine_of(np.transpose([first.normal, *first.steps]), first.position))
    offsets = transformed(to_frames, [frame.position for frame in frames])
    if not dicom.parallel(frames) or not _on_steps(offsets[:, 1:], 1.0):
        raise InputError(f"{path}: its frames do not lie on one grid. Export it as NIfTI or NRRD.")
    scan_step = float(np.abs(first.normal @ scan.affine[:3, :3]).max())
    step = _step(path, offsets[:, 0], (first.gap, scan_step) if first.gap else (scan_step,))
    corners = np.rint(offsets / [step, 1, 1]).astype(int)
    with dicom.reading(path):
        volume_shape(str(path), (first.header.Columns, first.header.Rows, len(frames)))
    marked = ((marking.start <= values) & (values < marking.stop) for values in map(dicom.pixels, frames))
    patches = [(tuple(corners[at] + (0, y, x)), part) for (at, y, x), part in patches_of(marked)]
    region = region_of(str(path), patches, affine_of(np.transpose([first.normal * step, *first.steps]), first.position))
    if first.header.SegmentationType == "FRACTIONAL":
        return replace(region, notes=("The segmentation is fractional; voxels at one half or more were taken.",))
    return region
