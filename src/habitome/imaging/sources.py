"""Which reader a source needs. A file's content decides, not its name, and each reader loads only when used."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from habitome.errors import InputError
from habitome.imaging import nifti
from habitome.imaging.geometry import Array, Volume
from habitome.imaging.stored import Stored, volume_shape

if TYPE_CHECKING:
    import SimpleITK as sitk

Source: TypeAlias = "str | os.PathLike[str] | sitk.Image | Volume | Array"


def open_source(source: Source, role: str) -> Stored:
    """The checked header of an image or a mask. `role` names a source that has no path."""
    if isinstance(source, str | os.PathLike):
        return _open_file(Path(source))
    if isinstance(source, Volume):
        return _open_array(role, source.array, source.grid.affine)
    if isinstance(source, np.ndarray):
        return _open_array(role, source, None)
    import SimpleITK as sitk

    from habitome.imaging import itk

    if not isinstance(source, sitk.Image):
        raise InputError(f"{role} is a {type(source).__name__}. Give a path, a SimpleITK image or a NumPy array.")
    return itk.open_image(role, source)


def _open_array(name: str, array: Array, affine: Array | None) -> Stored:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} holds values of type {array.dtype}. Give an array of real numbers.")
    size = array.shape[::-1]
    shape = volume_shape(name, size[1:] if array.ndim == 4 and size[0] == 1 and size[3] > 1 else size)
    voxels = array.reshape(shape)
    dtype = {"b1": np.uint8, "f2": np.float32}.get(array.dtype.str[1:], array.dtype.newbyteorder("="))
    return Stored(
        name,
        shape,
        np.eye(4)[:, [2, 1, 0, 3]] if affine is None else affine,
        lambda wanted, _: (voxels[index].astype(dtype, copy=False) for index in wanted),
        placed=affine is not None,
    )


def _open_file(path: Path) -> Stored:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if not path.is_file() or not path.stat().st_size:
        raise InputError(f"{path} is empty. Copy or export it again.")
    with nifti.unzipped(path) as file:
        start = file.read(1024)
    if (header := nifti.parse_header(start)) is not None:
        return nifti.open_nifti(path, header)
    if start.startswith(b"NRRD") or re.search(rb"(?m)^(ObjectType|NDims) *=", start):
        from habitome.imaging import itk

        return itk.open_nrrd(path) if start.startswith(b"NRRD") else itk.open_metaimage(path)
    raise InputError(
        f"{path} is not a NIfTI, NRRD, MetaImage or DICOM file, whatever its name says. Export it in one of these."
    )
