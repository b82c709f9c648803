"""DICOM images: a series of slices, or one file of many frames.

Only geometry, scaling, modality and units are taken from a header. No free text, date or UID is ever shown or stored.
"""

import logging
import tempfile
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.encaps import encapsulate, get_frame
from pydicom.pixels.utils import pixel_array

from habitome.arrays import Array
from habitome.errors import InputError, counted, listed
from habitome.imaging.geometry import affine_of
from habitome.imaging.stored import Stored, damaged, is_dicom, itk_name, volume_shape

MAX_FILES = 20_000
# In slices. Positions rounded to 0.1 mm stray by up to 0.16 of a thin slice; a missing slice gives 0.33 or more.
MOST_JITTER = 0.2
_SAME_STEPS = 1e-3
_UNDEFINED_LENGTH = 0xFFFFFFFF
_MODALITIES = ("CT", "MR", "PT", "NM", "US", "MG", "CR", "DX", "XA", "RTDOSE", "OT")
_PET_UNITS = {"BQML": "Bq/ml", "GML": "g/ml", "CNTS": "counts", "CPS": "counts/s", "PROPCPS": "proportional counts/s"}
_DECODED_BY_PYDICOM = (
    *uid.UncompressedTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.RLELossless,
)
_UNSTATED_SYNTAX = {True: uid.ImplicitVRLittleEndian, False: uid.ExplicitVRLittleEndian}
_ONE_READER = threading.RLock()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Keep pydicom's warnings, log and errors from the user: they quote header fields, which may name the patient."""
    with _ONE_READER, warnings.catch_warnings():  # warning filters are shared between threads
        warnings.filterwarnings("ignore", module="pydicom")
        log = logging.getLogger("pydicom")
        propagate, log.propagate = log.propagate, False
        try:
            yield
        except (InputError, MemoryError, PermissionError):
            raise
        except Exception:  # a damaged file can fail in any way
            raise damaged(path) from None
        finally:
            log.propagate = propagate


@dataclass(frozen=True, eq=False, repr=False)
class Frame:
    """One slice: where its pixels are kept, where they lie, and how they scale."""

    path: Path
    header: Dataset
    index: int
    position: Array
    steps: Array  # to the next row and to the next column
    gap: float  # to the next slice, or 0 if the header does not say
    thickness: float
    slope: float
    intercept: float

    @property
    def normal(self) -> Array:
        across = np.cross(self.steps[1], self.steps[0])
        return np.asarray(across / np.linalg.norm(across))


def read_headers(path: Path) -> dict[Path, Dataset]:
    """The header of a DICOM file, or of each one in a folder and its subfolders."""
    files = []
    for count, file in enumerate(path.rglob("[!.]*") if path.is_dir() else [path]):
        if count == MAX_FILES:
            raise InputError(f"{path} holds more than {MAX_FILES:,} files. Give the folder of one DICOM series.")
        if file.is_file():
            with file.open("rb") as content:
                if is_dicom(content.read(132)):
                    files.append(file)
                elif file.suffix.lower() == ".dcm":
                    raise damaged(file)
    return {file: _read_header(file) for file in sorted(files)}


def _read_header(path: Path) -> Dataset:
    with reading(path):
        header = pydicom.dcmread(path, defer_size=4096, force=True)
        syntax = header.file_meta.setdefault(
            "TransferSyntaxUID", _UNSTATED_SYNTAX[header.original_encoding[0] is True]
        ).value
        last: Any = header.get_item(max(header.keys()), keep_deferred=True)
        measured = isinstance(last, RawDataElement) and last.length != _UNDEFINED_LENGTH
        if (
            measured
            and syntax != uid.DeflatedExplicitVRLittleEndian
            and last.value_tell + last.length > path.stat().st_size
        ):
            raise damaged(path)
        kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID") or uid.UID("")
        if ("Image Storage" in kind.name or "Rows" in header) and not has_pixels(header):
            raise damaged(path)
    return header


def has_pixels(header: Dataset) -> bool:
    return any(name in header for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData"))


def frame_value(header: Dataset, index: int, group: str, name: str) -> Any:
    """An attribute of one frame: its own, or the one that all frames share, or that of a one-frame file."""
    for owner, at in (("PerFrameFunctionalGroupsSequence", index), ("SharedFunctionalGroupsSequence", 0)):
        if (groups := header.get(owner)) and (items := groups[at].get(group)) and name in items[0]:
            return items[0].get(name)
    return header.get(name)


def frames_of(path: Path, header: Dataset) -> list[Frame]:
    with reading(path):
        count = int(header.get("NumberOfFrames") or 1)
        volume_shape(str(path), (header.Columns, header.Rows), _channels(header))
        if count > 1 and len(header.get("PerFrameFunctionalGroupsSequence") or ()) != count:
            raise InputError(f"{path} has {count:,} frames but no position for each. Convert it to NIfTI first.")
        return [_frame(path, header, index) for index in range(count)]


def _channels(header: Dataset) -> int:
    return (
        3
        if header.get("PhotometricInterpretation") == "PALETTE COLOR" and header.get("Modality") != "SEG"
        else int(header.get("SamplesPerPixel") or 1)
    )


def _frame(path: Path, header: Dataset, index: int) -> Frame:
    def value(group: str, name: str) -> Any:
        return frame_value(header, index, f"{group}Sequence", name)

    spacing = value("PixelMeasures", "PixelSpacing") or header.get("ImagerPixelSpacing")
    if not spacing:
        raise InputError(f"{path} gives no pixel spacing, as in a screen capture. Export the original series.")
    axes = np.reshape(np.array(value("PlaneOrientation", "ImageOrientationPatient") or np.eye(2, 3), float), (2, 3))
    if not np.cross(*axes).any() or not min(spacing) > 0:
        raise damaged(path)
    return Frame(
        path,
        header,
        index,
        np.array(value("PlanePosition", "ImagePositionPatient") or (0, 0, 0), float).reshape(3),
        (axes / np.linalg.norm(axes, axis=1, keepdims=True))[::-1] * np.array(spacing, float)[:, None],
        abs(float(value("PixelMeasures", "SpacingBetweenSlices") or 0)),
        float(value("PixelMeasures", "SliceThickness") or 1),
        float(value("PixelValueTransformation", "RescaleSlope") or 1),
        float(value("PixelValueTransformation", "RescaleIntercept") or 0),
    )


def open_series(path: Path, headers: dict[Path, Dataset]) -> Stored:
    with reading(path):
        headers = _only_series(path, headers)
        first = next(iter(headers.values()))
        frames = [frame for file, header in headers.items() for frame in frames_of(file, header)]
        if len({(header.Rows, header.Columns) for header in headers.values()}) > 1 or not parallel(frames):
            raise InputError(f"{path} mixes slices of different size or orientation. Remove any localiser from it.")
        normal = frames[0].normal
        slice_positions = defaultdict(list)
        for frame in frames:
            slice_positions[frame.header.get("SOPInstanceUID", "")].append(frame.position)
        frames.sort(key=lambda frame: frame.position @ normal)
        whole = all(frame.slope % 1 == frame.intercept % 1 == 0 for frame in frames) and "PixelData" in first
        return Stored(
            str(path),
            volume_shape(str(path), (first.Columns, first.Rows, len(frames))),
            affine_of(np.transpose([_slice_step(path, frames), *frames[0].steps]), frames[0].position),
            lambda wanted: _planes([frames[index] for index in wanted], whole),
            modality=_modality(first),
            units="HU" if _modality(first) == "CT" else _PET_UNITS.get(first.get("Units", "")),
            slice_positions=dict(slice_positions),
            frame_of_reference=first.get("FrameOfReferenceUID") or "",
        )


def _modality(header: Dataset) -> str | None:
    return str(header.Modality) if header.get("Modality") in _MODALITIES else None


def parallel(frames: Sequence[Frame]) -> bool:
    steps = np.array([frame.steps for frame in frames])
    return bool(np.abs(steps - steps[0]).max() <= _SAME_STEPS * np.abs(steps[0]).max())


def _only_series(path: Path, headers: dict[Path, Dataset]) -> dict[Path, Dataset]:
    series: dict[str, dict[Path, Dataset]] = defaultdict(dict)
    for file, header in headers.items():
        series[header.get("SeriesInstanceUID", "")][file] = header
    if len(series) > 1:
        described = sorted(_described(path, files) for files in series.values())
        raise InputError(
            f"{path} holds {len(series)} DICOM series: {listed(described, most=20)}. Give each its own folder."
        )
    return headers


def _described(folder: Path, files: dict[Path, Dataset]) -> str:
    file, header = next(iter(files.items()))
    number = int(header.get("SeriesNumber") or 0)
    kind, example = _modality(header) or "other", file.relative_to(folder)
    return f"series {number} ({kind}, {counted(len(files), 'file')}, such as {example})"


def _slice_step(path: Path, frames: Sequence[Frame]) -> Array:
    """The step from one slice to the next. A tilted gantry shows as a step that is not along the normal."""
    normal = frames[0].normal
    if len(frames) == 1:
        return normal * (frames[0].gap or frames[0].thickness)
    positions = np.array([frame.position for frame in frames])
    gaps = np.diff(positions @ normal)
    if repeats := int(np.count_nonzero(gaps < 1e-3)):
        raise InputError(
            f"{path} has {len(frames)} slices at only {counted(len(frames) - repeats, 'position')}: it is 4-D (phases, "
            "echoes or b-values), or holds copies. Put one volume in a folder of its own."
        )
    step: Array = (positions[-1] - positions[0]) / (len(frames) - 1)
    strays = np.linalg.norm(positions - positions[0] - np.outer(range(len(frames)), step), axis=1)
    if strays.max() > MOST_JITTER * np.linalg.norm(step):
        raise InputError(
            f"{path} has a missing slice or uneven spacing: slices are {gaps.min():.3g} mm apart, but "
            f"{gaps.max():.3g} mm after slice {gaps.argmax() + 1} of {len(frames)}. Export the whole series again."
        )
    return step


def _planes(frames: Sequence[Frame], whole: bool) -> Iterator[Array]:
    for frame in frames:
        values = pixels(frame) * np.float64(frame.slope) + frame.intercept
        yield values.astype(np.int32) if whole and np.abs(values).max() < 2**31 else values


def pixels(frame: Frame) -> Array:
    """A frame's stored values, before scaling."""
    with reading(frame.path):
        syntax = frame.header.file_meta.TransferSyntaxUID
        if syntax in uid.JPEGTransferSyntaxes:
            return _decoded_by_itk(frame)
        if syntax not in _DECODED_BY_PYDICOM:
            raise InputError(f"{frame.path} is compressed in an unusual way. Export it uncompressed.")
        if frame.header.BitsAllocated == 1 and not syntax.is_compressed:
            return _bits(frame)
        return pixel_array(frame.header, index=frame.index)


def _bits(frame: Frame) -> Array:
    """A frame of single bits may start within a byte, which pydicom 3.0 fails to unpack."""
    rows, columns = frame.header.Rows, frame.header.Columns
    first, skipped = divmod(frame.index * rows * columns, 8)
    packed = np.frombuffer(frame.header.PixelData, np.uint8)[first : first + rows * columns // 8 + 2]
    return np.unpackbits(packed, bitorder="little")[skipped:][: rows * columns].reshape(rows, columns)


def _decoded_by_itk(frame: Frame) -> Array:
    """pydicom has no decoder for lossless or 12-bit JPEG. ITK gets the bare frame, so that it scales nothing."""
    import SimpleITK as sitk

    header, bare = frame.header, Dataset()
    for name in ("Rows", "Columns", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation"):
        bare[name] = header[name]
    bare.SamplesPerPixel, bare.PhotometricInterpretation = 1, "MONOCHROME2"
    bare.SOPClassUID, bare.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2"
    count = int(header.get("NumberOfFrames") or 1)
    bare.PixelData = encapsulate([get_frame(header.PixelData, frame.index, number_of_frames=count)])
    bare.file_meta = FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = header.file_meta.TransferSyntaxUID
    with tempfile.TemporaryDirectory() as folder:
        bare.save_as(path := Path(folder, "frame.dcm"), enforce_file_format=True)
        return np.asarray(sitk.GetArrayFromImage(sitk.ReadImage(itk_name(path), imageIO="GDCMImageIO"))[0])
