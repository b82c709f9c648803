"""NIfTI-1 and NIfTI-2, a slice at a time.

ITK turns NaN into 0, fills a truncated file with zeros and hides shear, all in silence; nibabel loads pydicom and SciPy
at import. So the few header fields that matter are read here, and the tests hold this module to both libraries.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from isal import igzip, isal_zlib

from habitome.errors import InputError
from habitome.imaging.geometry import Array, Grid, Volume, affine_of
from habitome.imaging.stored import Stored, damaged, lost_voxels, volume_shape

# Each field's type and offset in NIfTI-1, then in NIfTI-2.
_FIELDS = {
    "length": ("i4", 0, "i4", 0),
    "dim": ("8i2", 40, "8i8", 16),
    "datatype": ("i2", 70, "i2", 12),
    "bitpix": ("i2", 72, "i2", 14),
    "pixdim": ("8f4", 76, "8f8", 104),
    "offset": ("f4", 108, "i8", 168),
    "scaling": ("2f4", 112, "2f8", 176),
    "units": ("u1", 123, "i4", 500),
    "qform_code": ("i2", 252, "i4", 344),
    "sform_code": ("i2", 254, "i4", 348),
    "quaternion": ("3f4", 256, "3f8", 352),
    "qoffset": ("3f4", 268, "3f8", 376),
    "sform": ("(3,4)f4", 280, "(3,4)f8", 400),
    "magic": ("S4", 344, "S3", 4),
}
_COLUMNS = list(zip(*_FIELDS.values(), strict=True))
_NIFTI_1 = np.dtype({"names": list(_FIELDS), "formats": _COLUMNS[0], "offsets": _COLUMNS[1]})
_NIFTI_2 = np.dtype({"names": list(_FIELDS), "formats": _COLUMNS[2], "offsets": _COLUMNS[3]})
_TYPES = {2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4", 1024: "i8", 1280: "u8"}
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
    for layout, length in ((_NIFTI_1, 348), (_NIFTI_2, 540)):
        for order in ("<", ">"):
            header = np.frombuffer(start.ljust(540, b"\0"), layout.newbyteorder(order), 1)[0]
            if header["length"] == length:
                return header
    return None


def renamed(path: Path, old: str, new: str) -> Path:
    return path.with_name(new.join(path.name.rsplit(old, 1)))


def open_nifti(path: Path, header: Any) -> Stored:
    if not header["magic"].startswith(b"n"):
        raise InputError(f"{path} is truncated, or in Analyze format, which has no orientation. Export it as NIfTI.")
    if not 0 < header["dim"][0] < 8 or not 0 <= header["offset"] < 2**31:
        raise damaged(path)
    code = int(header["datatype"])
    shape = volume_shape(str(path), header["dim"][1 : header["dim"][0] + 1].tolist(), _CHANNELS.get(code, 1))
    if code not in _TYPES:
        raise InputError(f"{path} has the unusual NIfTI voxel type {code}. Save it as integers or floats.")
    dtype = np.dtype(_TYPES[code]).newbyteorder(header.dtype["length"].byteorder)
    paired = header["magic"].startswith(b"ni")
    voxels = renamed(path, ".hdr", ".img") if paired else path
    if not voxels.is_file():
        raise lost_voxels(path, voxels)
    offset = int(header["offset"]) or (0 if paired else int(header["length"]) + 4)
    with unzipped(voxels) as file:
        most = voxels.stat().st_size * (_BEST_DEFLATE_RATIO if isinstance(file, igzip.GzipFile) else 1)
    if most < offset + math.prod(shape) * dtype.itemsize:
        raise damaged(voxels)
    affine, notes = _placement(header)
    planes = partial(_planes, voxels, offset, shape, dtype, header["scaling"].tolist())
    return Stored(str(path), shape, affine, planes, notes=notes)


def _planes(
    path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], scaling: list[float], wanted: range
) -> Iterator[Array]:
    slope, intercept = np.nan_to_num(scaling, posinf=0, neginf=0)
    unscaled = slope == 0 or (slope, intercept) == (1, 0)
    length = shape[1] * shape[2] * dtype.itemsize
    with unzipped(path) as file:
        file.read(offset)
        for index in range(shape[0]):  # to the end, where damage shows in the checksum
            if len(content := file.read(length)) < length:
                raise damaged(path)
            if index in wanted:
                plane = np.frombuffer(content, dtype).reshape(shape[1:]).astype(dtype.newbyteorder("="), copy=False)
                yield plane if unscaled else (plane * slope + intercept).astype("f8" if dtype.itemsize == 8 else "f4")
        file.read(1)


@np.errstate(all="ignore")  # Stored refuses an affine that is not finite
def _placement(header: Any) -> tuple[Array, tuple[str, ...]]:
    pixdim = header["pixdim"].astype(float)
    spacing = np.abs(pixdim[1:4])
    if header["dim"][0] < 3 or header["dim"][3] == 1:
        spacing[2] = spacing[2] or 1.0
    steps = _rotation(header["quaternion"].astype(float)) * spacing * [1, 1, -1 if pixdim[0] < 0 else 1]
    affine = qform = affine_of(steps, header["qoffset"])
    notes: tuple[str, ...] = ()
    if header["sform_code"] > 0:
        affine = np.vstack([header["sform"], [0.0, 0.0, 0.0, 1.0]])
        lengths = np.linalg.norm(affine[:3, :3], axis=0)
        if np.allclose(lengths, spacing, rtol=1e-6, atol=0):  # pixdim is the less rounded of the two
            affine[:3, :3] = affine[:3, :3] / lengths * spacing
        if header["qform_code"] > 0 and not np.allclose(affine, qform, atol=0.01):
            notes = ("A NIfTI header's sform and qform disagree; the sform was used.",)
    elif header["qform_code"] <= 0:
        affine = np.diag([*spacing, 1.0]) * _RAS
        notes = ("A NIfTI header gives no orientation; its axes were taken to run to left, posterior and superior.",)
    affine[:3] *= _MILLIMETRES.get(int(header["units"]) & 7, 1.0)
    return (affine * _RAS)[:, _SWAP_X_AND_Z], notes


def _rotation(vector: Array) -> Array:
    """The rotation of a unit quaternion, given without its real part."""
    rest = 1 - vector @ vector
    real = math.sqrt(rest) if rest > 1e-7 else 0.0
    cross = np.cross(np.eye(3), vector)
    rotation: Array = np.eye(3) + 2 * (real * cross + cross @ cross) / (real**2 + vector @ vector)
    return rotation


def _quaternion(rotation: Array) -> Array:
    """The inverse of `_rotation`: the leading eigenvector of a symmetric matrix, which no angle makes unstable."""
    trace, turn = np.trace(rotation), (rotation - rotation.T)[[2, 0, 1], [1, 2, 0]]
    matrix = np.block([[rotation + rotation.T - trace * np.eye(3), turn[:, None]], [turn, trace]])
    quaternion = np.linalg.eigh(matrix)[1][:, -1]
    return np.asarray(quaternion[:3] * (-1 if quaternion[3] < 0 else 1))


def _header_for(grid: Grid, dtype: np.dtype[Any]) -> bytes:
    affine = grid.affine[:, _SWAP_X_AND_Z] * _RAS
    axes = affine[:3, :3] / grid.spacing[::-1]
    handedness = np.sign(np.linalg.det(axes))
    header = np.zeros((), _NIFTI_1)
    for name, value in {
        "length": 348,
        "dim": [3, *grid.shape[::-1], 1, 1, 1, 1],
        "datatype": {np.dtype(kind): code for code, kind in _TYPES.items()}[dtype],
        "bitpix": 8 * dtype.itemsize,
        "pixdim": [handedness, *grid.spacing[::-1], 0, 0, 0, 0],
        "offset": 352,
        "scaling": [1, 0],
        "units": 2,
        "qform_code": 1,
        "sform_code": 1,
        "quaternion": _quaternion(axes * [1, 1, handedness]),
        "qoffset": affine[:3, 3],
        "sform": affine[:3],
        "magic": b"n+1",
    }.items():
        header[name] = value
    return header.tobytes() + bytes(4)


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

        sitk.WriteImage(volume.to_sitk(), str(path), useCompression=True)
