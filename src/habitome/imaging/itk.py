"""NRRD, MetaImage and images in memory, through SimpleITK."""

import math
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from isal import isal_zlib

from habitome.arrays import Array
from habitome.errors import InputError
from habitome.imaging.geometry import Grid, affine_of
from habitome.imaging.masks import patches_of, region_of
from habitome.imaging.stored import Region, Segment, Stored, damaged, itk_name, lost_voxels, volume_shape

# These formats are read whole.
MAX_FILE_BYTES = 1_250_000_000
_VECTORS = ("DimSize", "ElementSpacing", "ElementSize", "Offset", "Position", "Origin", "CenterOfRotation")
_MATRICES = ("TransformMatrix", "Rotation", "Orientation")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def open_image(name: str, image: sitk.Image) -> Stored:
    return _stored(name, image, lambda: image)


def grid_of(source: object) -> Grid | None:
    """The grid of a 3-D image, or of a NIfTI, NRRD or MetaImage file, exactly as ITK holds it."""
    if isinstance(source, str | os.PathLike):
        kind = sitk.ImageFileReader.GetImageIOFromFileName(itk_name(source))
        if kind not in ("NiftiImageIO", "NrrdImageIO", "MetaImageIO"):
            return None
        try:
            source = _reader(Path(source), kind)
        except InputError:
            return None
    usable = isinstance(source, sitk.Image | sitk.ImageFileReader) and source.GetDimension() == 3
    return Grid.from_sitk(source) if usable else None


def open_nrrd(path: Path) -> Stored:
    """ITK's reader stops short of the checksum of compressed data, so that is checked before it."""
    reader = _reader(path, "NrrdImageIO")
    header = _header(path, rb"(?s).*?\r?\n\r?\n(?=\x1f\x8b)")
    packed = header and re.search(rb"(?m)^encoding: *gz", header[0])
    return _stored_file(path, reader, lambda: not (header and packed) or _unpacked_length(path, header.end()) > 0)


def open_metaimage(path: Path) -> Stored:
    """ITK's reader prints its complaints, and returns noise for damaged data, so the file is checked before it."""
    header = _header(path, rb"(?s).*?ElementDataFile *= *[^\r\n]+\r?\n")
    fields = dict(re.findall(r"(?m)^ *(\w+) *= *([^\r\n]*)", header[0].decode(errors="replace"))) if header else {}
    if not header or not {"NDims", "DimSize", "ElementType"} <= fields.keys():
        raise damaged(path)
    _check_numbers(path, fields)
    if not re.fullmatch(r"MET_(U?(CHAR|SHORT|INT|LONG|LONG_LONG)|FLOAT|DOUBLE)(_ARRAY)?\s*", fields["ElementType"]):
        raise InputError(f"{path} has an unknown ElementType. Export it again.")
    reader = _reader(path, "MetaImageIO")
    where = fields["ElementDataFile"].strip()
    voxels, start = (path, header.end()) if where.upper() == "LOCAL" else (path.parent / where, 0)
    if not voxels.is_file():
        raise lost_voxels(path, voxels)
    packed = fields.get("CompressedData", "").lower().startswith(("t", "1"))
    skipped = fields.get("HeaderSize", "").strip()

    def is_whole() -> bool:
        length = voxels.stat().st_size - max(start, int(skipped) if skipped.isdecimal() else 0)
        if packed and fields.get("CompressedDataSize", "" if start else str(length)).strip() != str(length):
            return False
        return (_unpacked_length(voxels, start) if packed else length) >= _byte_count(reader)

    return _stored_file(path, reader, is_whole)


def _check_numbers(path: Path, fields: dict[str, str]) -> None:
    """Where a line is a number short, ITK reads on into the next one, and may lose the voxel size in silence."""
    if not re.fullmatch(r"[1-9]\s*", fields["NDims"]):
        raise InputError(f"{path} has a damaged header: NDims is not from 1 to 9. Export it again.")
    rank, order = int(fields["NDims"]), list(fields)
    for name, count in (dict.fromkeys(_VECTORS, rank) | dict.fromkeys(_MATRICES, rank**2)).items():
        if name in fields:
            numbers = fields[name].split()
            if (
                order.index(name) < order.index("NDims")
                or len(numbers) < count
                or not all(map(_NUMBER.fullmatch, numbers))
            ):
                raise InputError(
                    f"{path} has a damaged header: {name} needs {count} numbers, after NDims. Export it again."
                )


def _header(path: Path, pattern: bytes) -> re.Match[bytes] | None:
    with path.open("rb") as file:
        return re.match(pattern, file.read(1 << 20))


def _unpacked_length(path: Path, start: int) -> int:
    """0 if the data are damaged."""
    unpacker, length = isal_zlib.decompressobj(47), 0  # 47: with a zlib or a gzip header
    with path.open("rb") as file:
        file.seek(start)
        try:
            while not unpacker.eof and length <= MAX_FILE_BYTES and (piece := file.read(1 << 15)):
                length += len(unpacker.decompress(piece))
        except isal_zlib.error:  # type: ignore[misc]
            return 0
    return length if unpacker.eof else 0


def _reader(path: Path, kind: str) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(kind)
    reader.SetFileName(itk_name(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError:
        raise InputError(
            f"{path} has a damaged header, or lacks the data file that it names. Export it again."
        ) from None
    return reader


def _byte_count(reader: sitk.ImageFileReader) -> int:
    voxel = sitk.Image([1, 1], reader.GetPixelID())
    return int(math.prod(reader.GetSize()) * reader.GetNumberOfComponents() * voxel.GetSizeOfPixelComponent())


def _stored_file(path: Path, reader: sitk.ImageFileReader, is_whole: Callable[[], bool]) -> Stored:
    def load() -> sitk.Image:
        if not is_whole():
            raise damaged(path)
        try:
            return reader.Execute()
        except RuntimeError as error:
            if "alloc" in str(error):
                raise InputError(f"{path} does not fit in memory. Crop it, or save it as NIfTI.") from None
            raise damaged(path) from None

    stored = _stored(str(path), reader, load)
    if _byte_count(reader) > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is too large: {_byte_count(reader):,} bytes of voxels, and the limit for this format is "
            f"{MAX_FILE_BYTES:,}. Crop it, or save it as NIfTI."
        )
    return stored


def _stored(name: str, header: sitk.Image | sitk.ImageFileReader, load: Callable[[], sitk.Image]) -> Stored:
    is_image = isinstance(header, sitk.Image)
    channels = header.GetNumberOfComponentsPerPixel() if is_image else header.GetNumberOfComponents()
    segments = _slicer_segments(name, header, channels)
    if "complex" in sitk.GetPixelIDValueAsString(header.GetPixelID()):
        channels = 2
    shape = volume_shape(name, header.GetSize(), 1 if segments else channels)
    rank = header.GetDimension()
    kept = min(rank, 3)
    steps = np.eye(3)
    steps[:kept, :kept] = (np.reshape(header.GetDirection(), (rank, rank)) * header.GetSpacing())[:kept, :kept]
    affine = affine_of(steps[:, ::-1], (*header.GetOrigin(), 0)[:3])

    def region(layer: int, value: int) -> Region:
        return region_of(name, patches_of(plane == value for plane in _planes(load(), range(shape[0]), layer)), affine)

    regions = {segment: partial(region, *place) for segment, place in segments.items()}
    return Stored(name, shape, affine, lambda wanted: _planes(load(), wanted), segments=regions)


def _planes(image: sitk.Image, wanted: range, layer: int = 0) -> Iterator[Array]:
    width, height = image.GetSize()[:2]
    voxels = sitk.GetArrayViewFromImage(image).reshape(-1, height, width, image.GetNumberOfComponentsPerPixel())
    for index in wanted:
        yield voxels[index, :, :, layer].copy()  # the view dies with the image


def _slicer_segments(
    name: str, header: sitk.Image | sitk.ImageFileReader, layers: int
) -> dict[Segment, tuple[int, int]]:
    """Each segment of a .seg.nrrd with its layer and voxel value. Where layers reuse a value, segments count from 1."""

    def number(index: int, field: str, default: int) -> int:
        key = f"Segment{index}_{field}"
        text = header.GetMetaData(key).strip() if header.HasMetaDataKey(key) else str(default)
        if not text.isdecimal():
            raise damaged(name)
        return int(text)

    keys = header.GetMetaDataKeys()
    indices = sorted(int(found[1]) for key in keys if (found := re.fullmatch(r"Segment(\d+)_Name", key)))
    # Before Slicer 4.11 neither field was written, and each segment had a layer to itself.
    places = {
        index: (number(index, "Layer", index if layers > 1 else 0), number(index, "LabelValue", 1)) for index in indices
    }
    if any(layer >= layers for layer, _ in places.values()):
        raise InputError(f"{name} lists segments in more layers than it holds. Export it again.")
    distinct = len({value for _, value in places.values()}) == len(places)
    return {
        Segment(value if distinct else index + 1, header.GetMetaData(f"Segment{index}_Name")): (layer, value)
        for index, (layer, value) in places.items()
    }
