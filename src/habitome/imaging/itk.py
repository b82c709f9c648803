"""NRRD, MetaImage and images in memory, through SimpleITK."""

import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from isal import isal_zlib

from habitome.errors import InputError
from habitome.imaging.geometry import Array, affine_of
from habitome.imaging.stored import Planes, Segment, Stored, damaged, volume_shape

# These formats are read whole.
MAX_FILE_BYTES = 1_250_000_000


def open_image(name: str, image: sitk.Image) -> Stored:
    return _stored(name, image, partial(_planes, image))


def open_nrrd(path: Path) -> Stored:
    reader = _reader(path, "NrrdImageIO")
    return _stored_file(path, reader)


def open_metaimage(path: Path) -> Stored:
    """ITK's reader prints its complaints, and returns noise for damaged data, so the file is checked around it."""
    with path.open("rb") as file:
        header = re.match(rb"(?s).*?ElementDataFile *= *([^\r\n]+)\r?\n", file.read(1 << 20))
    fields = dict(re.findall(r"(\w+) *= *([^\r\n]*)", header[0].decode(errors="replace"))) if header else {}
    if not header or not {"NDims", "DimSize", "ElementType"} <= fields.keys():
        raise damaged(path)
    reader = _reader(path, "MetaImageIO")
    stored = _stored_file(path, reader)
    where = fields["ElementDataFile"].strip()
    voxels, start = (path, header.end()) if where.upper() == "LOCAL" else (path.parent / where, 0)
    if not voxels.is_file():
        raise InputError(f"{path} keeps its voxels in {voxels}, which is missing. Copy the two files together.")
    packed = fields.get("CompressedData", "").lower().startswith(("t", "1"))
    if (_unpacked_length(voxels, start) if packed else voxels.stat().st_size - start) < _byte_count(reader):
        raise damaged(voxels)
    return stored


def _unpacked_length(path: Path, start: int) -> int:
    unpacker, length = isal_zlib.decompressobj(47), 0  # 47: with a zlib or a gzip header
    with path.open("rb") as file:
        file.seek(start)
        try:
            while not unpacker.eof and length <= MAX_FILE_BYTES and (piece := file.read(1 << 15)):
                length += len(unpacker.decompress(piece))
        except isal_zlib.error:
            return 0
    return length if unpacker.eof else 0


def _reader(path: Path, kind: str) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(kind)
    reader.SetFileName(str(path))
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


def _stored_file(path: Path, reader: sitk.ImageFileReader) -> Stored:
    def planes(wanted: range, layer: int) -> Iterator[Array]:
        try:
            image = reader.Execute()
        except RuntimeError as error:
            if "alloc" in str(error):
                raise InputError(f"{path} does not fit in memory. Crop it, or save it as NIfTI.") from None
            raise damaged(path) from None
        return _planes(image, wanted, layer)

    stored = _stored(str(path), reader, planes)
    if _byte_count(reader) > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is too large: {_byte_count(reader):,} bytes of voxels, and the limit for this format is "
            f"{MAX_FILE_BYTES:,}. Crop it, or save it as NIfTI."
        )
    return stored


def _stored(name: str, header: sitk.Image | sitk.ImageFileReader, planes: Planes) -> Stored:
    segments = _slicer_segments(header)
    is_image = isinstance(header, sitk.Image)
    channels = header.GetNumberOfComponentsPerPixel() if is_image else header.GetNumberOfComponents()
    if "complex" in sitk.GetPixelIDValueAsString(header.GetPixelID()):
        channels = 2
    shape = volume_shape(name, header.GetSize(), 1 if segments else channels)
    if any(segment.layer >= channels for segment in segments):
        raise damaged(name)
    rank = header.GetDimension()
    kept = min(rank, 3)
    steps = np.eye(3)
    steps[:kept, :kept] = (np.reshape(header.GetDirection(), (rank, rank)) * header.GetSpacing())[:kept, :kept]
    return Stored(name, shape, affine_of(steps[:, ::-1], (*header.GetOrigin(), 0)[:3]), planes, segments=segments)


def _planes(image: sitk.Image, wanted: range, layer: int) -> Iterator[Array]:
    width, height = image.GetSize()[:2]
    voxels = sitk.GetArrayViewFromImage(image).reshape(-1, height, width, image.GetNumberOfComponentsPerPixel())
    for index in wanted:
        yield voxels[index, :, :, layer].copy()  # the view dies with the image


def _slicer_segments(header: sitk.Image | sitk.ImageFileReader) -> dict[Segment, int]:
    """The segments of a .seg.nrrd with their voxel values. Layers may reuse a value; then they count from 1."""

    def field(index: int, key: str, default: object) -> str:
        name = f"Segment{index}_{key}"
        return str(header.GetMetaData(name) if header.HasMetaDataKey(name) else default)

    keys = header.GetMetaDataKeys()
    indices = sorted(int(found[1]) for key in keys if (found := re.fullmatch(r"Segment(\d+)_Name", key)))
    values = [int(field(index, "LabelValue", 1)) for index in indices]
    numbers = values if len(set(values)) == len(values) else [index + 1 for index in indices]
    return {
        Segment(number, field(index, "Name", ""), int(field(index, "Layer", index * (numbers != values)))): value
        for index, number, value in zip(indices, numbers, values, strict=True)
    }
