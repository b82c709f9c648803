"""NIfTI-1 and NIfTI-2. Headers are nibabel's; voxels are streamed a slice at a time.

ITK is not used because it turns NaN into 0, fills a truncated file with zeros and hides shear, all in silence.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from isal import igzip, isal_zlib
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError

from habitome.arrays import Array
from habitome.errors import InputError
from habitome.imaging.geometry import Grid, Volume
from habitome.imaging.stored import Stored, damaged, itk_name, lost_voxels, volume_shape

_UNUSUAL_TYPES = (0, 1, 255, 1536, 2048)  # none, bits, and floats of 128 bits
_CHANNELS = {32: 2, 128: 3, 1792: 2, 2304: 4}  # complex and colour
_MILLIMETRES = {1: 1000.0, 3: 0.001}
_RAS = np.array([[-1.0], [-1.0], [1.0], [1.0]])
_SWAP_X_AND_Z = [2, 1, 0, 3]
_BEST_DEFLATE_RATIO = 1040


@contextmanager
def unzipped(path: Path) -> Iterator[IO[bytes]]:
    """A file's content, whether or not it is gzipped."""
    with path.open("rb") as file:
        try:
            yield igzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file  # type: ignore[misc, no-untyped-call]
        except (EOFError, igzip.BadGzipFile, isal_zlib.error):  # type: ignore[misc]
            raise damaged(path) from None


def parse_header(start: bytes) -> Any:
    """The header that a file starts with, or None if it is not NIfTI."""
    for kind in (Nifti1Header, Nifti2Header):
        for order in ("<", ">"):
            header = kind(start.ljust(kind.sizeof_hdr, b"\0")[: kind.sizeof_hdr], order, check=False)
            if header["sizeof_hdr"] == kind.sizeof_hdr:
                return header
    return None


def renamed(path: Path, old: str, new: str) -> Path:
    return path.with_name(new.join(path.name.rsplit(old, 1)))


def open_nifti(path: Path, header: Any) -> Stored:
    magic, code = header["magic"].item(), int(header["datatype"])
    if not magic.startswith(b"n"):
        raise InputError(f"{path} is truncated, or in Analyze format, which has no orientation. Export it as NIfTI.")
    if not 0 < header["dim"][0] < 8 or not 0 <= header["vox_offset"] < 2**31:
        raise damaged(path)
    shape = volume_shape(str(path), header["dim"][1 : header["dim"][0] + 1].tolist(), _CHANNELS.get(code, 1))
    if code in _UNUSUAL_TYPES:
        raise InputError(f"{path} has the unusual NIfTI voxel type {code}. Save it as integers or floats.")
    try:
        dtype, scaling, (affine, notes) = header.get_data_dtype(), header.get_slope_inter(), _placement(header)
    except (HeaderDataError, KeyError, ValueError):
        raise damaged(path) from None
    paired = magic == header.pair_magic
    voxels = renamed(path, ".hdr", ".img") if paired else path
    if not voxels.is_file():
        raise lost_voxels(path, voxels)
    offset = header.get_data_offset() or (0 if paired else header.single_vox_offset)
    with unzipped(voxels) as file:
        most = voxels.stat().st_size * (_BEST_DEFLATE_RATIO if isinstance(file, igzip.GzipFile) else 1)
    if most < offset + math.prod(shape) * dtype.itemsize:
        raise damaged(voxels)
    return Stored(str(path), shape, affine, partial(_planes, voxels, offset, shape, dtype, scaling), notes=notes)


def _planes(
    path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], scaling: tuple[Any, Any], wanted: range
) -> Iterator[Array]:
    slope, intercept = scaling
    unscaled = scaling in ((None, None), (1, 0))
    length = shape[1] * shape[2] * dtype.itemsize
    with unzipped(path) as file:
        file.read(offset)
        for index in range(shape[0]):  # to the end, where damage shows in the checksum
            if len(content := file.read(length)) < length:
                raise damaged(path)
            if index in wanted:
                plane = np.frombuffer(content, dtype).reshape(shape[1:]).astype(dtype.newbyteorder("="), copy=False)
                yield (
                    plane
                    if unscaled
                    else (plane * np.float64(slope) + intercept).astype("f8" if dtype.itemsize == 8 else "f4")
                )
        file.read(1)


@np.errstate(all="ignore")  # Stored refuses an affine that is not finite
def _placement(header: Any) -> tuple[Array, tuple[str, ...]]:
    spacing = np.abs(header["pixdim"][1:4]).astype(float)
    if header["dim"][0] < 3 or header["dim"][3] == 1:
        spacing[2] = spacing[2] or 1.0
    header["pixdim"][:4] = [-1 if header["pixdim"][0] < 0 else 1, *spacing]  # as the standard says to read them
    (affine, _), (qform, _) = header.get_sform(coded=True), header.get_qform(coded=True)
    notes: tuple[str, ...] = ()
    if affine is not None:
        lengths = np.linalg.norm(affine[:3, :3], axis=0)
        if np.allclose(lengths, spacing, rtol=1e-6, atol=0):  # pixdim is the less rounded of the two
            affine[:3, :3] = affine[:3, :3] / lengths * spacing
        if qform is not None and not np.allclose(affine, qform, atol=0.01):
            notes = ("A NIfTI header's sform and qform disagree; the sform was used.",)
    elif (affine := qform) is None:
        affine = np.diag([*spacing, 1.0]) * _RAS
        notes = ("A NIfTI header gives no orientation; its axes were taken to run to left, posterior and superior.",)
    affine[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1.0)
    return (affine * _RAS)[:, _SWAP_X_AND_Z], notes


@lru_cache(maxsize=4)  # a lesion's maps all have the same header
def _header_for(grid: Grid, dtype: np.dtype[Any]) -> bytes:
    header, affine = Nifti1Header(), grid.affine[:, _SWAP_X_AND_Z] * _RAS
    header.set_data_shape(grid.shape[::-1])
    header.set_data_dtype(dtype)
    header.set_data_offset(header.single_vox_offset)
    header.set_xyzt_units("mm")
    header.set_qform(affine, code="scanner")
    header.set_sform(affine, code="scanner")
    return bytes(header.binaryblock).ljust(header.single_vox_offset, b"\0")


def write_planes(planes: Iterable[Array], grid: Grid, dtype: np.dtype[Any], path: Path) -> None:
    """Write a volume that is given a slice at a time. The same voxels always give the same bytes."""
    packer = isal_zlib.compressobj(1, wbits=31) if path.suffix == ".gz" else None
    pack = packer.compress if packer else bytes
    with path.open("wb") as file:
        file.write(pack(_header_for(grid, dtype)))
        for plane in planes:
            file.write(pack(np.ascontiguousarray(plane, dtype).data))
        file.write(packer.flush() if packer else b"")


def write_volume(volume: Volume, path: str | Path) -> None:
    """Write a volume in the format that the name of `path` ends in: NIfTI, or any other that SimpleITK knows."""
    if str(path).endswith((".nii", ".nii.gz")):
        dtype = np.dtype(np.uint8) if volume.array.dtype == bool else volume.array.dtype
        write_planes(volume.array, volume.grid, dtype, Path(path))
    else:
        import SimpleITK as sitk

        sitk.WriteImage(volume.to_sitk(), itk_name(path), useCompression=True)
