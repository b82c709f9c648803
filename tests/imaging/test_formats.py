import gzip
import locale
import struct
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scan_files import (
    ORIENTATIONS,
    ORIGIN,
    SHAPE,
    SPACING,
    placed,
    reoriented,
    saved,
    saved_series,
    slices,
    voxels,
    whole,
)

from habitome import InputError
from habitome.imaging import Grid, Volume, load_lesion, scan_digest, write_volume
from habitome.imaging.lesion import open_pair

IMAGE, MASK = voxels()
FORMATS = ["nii", "nii.gz", "hdr", "img", "nrrd", "nhdr", "mha", "mhd"]


def same_grid(grid, image):
    np.testing.assert_allclose(grid.affine, Grid.from_sitk(image).affine, atol=1e-4)
    return grid.shape == image.GetSize()[::-1]


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_gives_the_same_values_and_geometry(tmp_path, suffix, compressed):
    folder = tmp_path / "肿瘤 é 1"
    folder.mkdir()
    image = placed(IMAGE, turn=0.4)
    files = saved(image, folder / f"影像 à.{suffix}", compressed), saved(placed(MASK, turn=0.4), folder / f"m.{suffix}")
    lesion = load_lesion(*files, margin=100)
    assert np.array_equal(lesion.image.array, IMAGE)
    assert np.array_equal(lesion.mask, MASK)
    assert same_grid(lesion.scan_grid, image)
    assert lesion.notes == ()


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image, nib.Nifti1Pair])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("form", ["sform", "qform"])
def test_nifti_is_read_as_nibabel_reads_it(tmp_path, kind, order, form):
    affine = nib.load(
        saved(reoriented(placed(IMAGE, turn=2.0), (2, 0, 1), (True, False, False)), tmp_path / "a.nii")
    ).affine
    image = kind(IMAGE.T * 0.37 + 5, None, kind.header_class(endianness=order), dtype=np.int16)
    getattr(image, f"set_{form}")(affine, code=1)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"between header and voxels"))
    path = tmp_path / ("b.hdr" if kind is nib.Nifti1Pair else "b.nii.gz")
    nib.save(image, path)
    lesion = load_lesion(path, MASK, margin=100)
    np.testing.assert_allclose(lesion.image.array, nib.load(path).get_fdata().T, rtol=1e-6)
    np.testing.assert_allclose(np.diag([-1, -1, 1, 1]) @ lesion.scan_grid.affine[:, [2, 1, 0, 3]], affine, atol=1e-4)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"])
def test_every_voxel_type_is_kept(tmp_path, dtype):
    array = (np.abs(IMAGE) % 100).astype(dtype)
    read = load_lesion(saved(placed(array), tmp_path / "a.nii"), MASK, margin=100).image.array
    assert read.dtype == dtype
    assert np.array_equal(read, array)


def test_nifti_in_metres_without_orientation_or_with_two(tmp_path):
    image = nib.Nifti1Image(IMAGE.T, np.diag([0.001, 0.002, 0.003, 1]))
    image.header.set_xyzt_units("meter")
    nib.save(image, path := tmp_path / "a.nii")
    assert load_lesion(path, MASK).scan_grid.spacing == pytest.approx((3, 2, 1))
    nib.save(nib.Nifti1Image(IMAGE.T, None), path)
    lesion = load_lesion(path, MASK)
    assert same_grid(lesion.scan_grid, sitk.ReadImage(path))
    assert "no orientation" in lesion.notes[0]
    image = nib.Nifti1Image(IMAGE.T, np.diag([-1, 1, 1, 1]))
    image.set_qform(np.eye(4), code=1)
    image.set_sform(np.diag([-1, 1, 1, 1]), code=2)
    nib.save(image, path)
    lesion = load_lesion(path, MASK)
    assert lesion.scan_grid.direction[0] == 1
    assert "sform was used" in lesion.notes[0]


@given(st.sampled_from(ORIENTATIONS), st.sampled_from([0.0, 0.3, 1.5, np.pi]))
def test_written_nifti_lies_in_the_same_place_for_itk_and_nibabel(tmp_path_factory, orientation, turn):
    image = reoriented(placed(IMAGE, turn=turn), *orientation)
    write_volume(Volume.from_sitk(image), path := tmp_path_factory.getbasetemp() / "written.nii.gz")
    assert same_grid(Grid.from_sitk(sitk.ReadImage(path)), image)
    read = nib.load(path)
    assert np.array_equal(read.get_fdata().T, sitk.GetArrayFromImage(image))
    np.testing.assert_allclose(read.get_qform(), read.get_sform(), atol=5e-3)


@pytest.mark.parametrize("suffix", ["nii", "nrrd"])
def test_a_boolean_volume_is_written_as_bytes(tmp_path, suffix):
    write_volume(Volume(MASK > 0, Grid(SHAPE)), path := tmp_path / f"a.{suffix}")
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)), MASK)


def test_content_decides_the_format(tmp_path):
    nifti = saved(placed(IMAGE), tmp_path / "a.nii").rename(tmp_path / "plain.nii.gz")
    nrrd = saved(placed(MASK), tmp_path / "a.nrrd").rename(tmp_path / "nrrd.nii")
    assert np.array_equal(whole(load_lesion(nifti, nrrd)), MASK)


def test_arrays_take_the_geometry_of_the_other_source():
    for pair in [(IMAGE, placed(MASK)), (placed(IMAGE), MASK > 0), (Volume.from_sitk(placed(IMAGE)), MASK)]:
        grid = load_lesion(*pair).scan_grid
        assert (grid.spacing, grid.origin) == (SPACING[::-1], ORIGIN)
    with pytest.raises(InputError, match="shapes must be equal"):
        load_lesion(IMAGE, MASK.T)
    with pytest.raises(InputError, match="real numbers"):
        load_lesion(IMAGE * 1j, MASK)
    with pytest.raises(InputError, match="is a list"):
        load_lesion([1], MASK)


def test_a_fourth_axis_of_length_one_is_accepted(tmp_path):
    nib.save(nib.Nifti1Image(IMAGE.T[..., None], np.eye(4)), tmp_path / "a.nii")
    joined = sitk.JoinSeries([placed(IMAGE)])
    for source in (tmp_path / "a.nii", joined, saved(joined, tmp_path / "a.nrrd"), IMAGE[None], IMAGE[..., None]):
        assert np.array_equal(load_lesion(source, MASK, margin=100).image.array, IMAGE)


@pytest.mark.parametrize("suffix", ["nii.gz", "nrrd", "mha"])
def test_four_dimensions_and_colour_are_refused_with_their_shape(tmp_path, suffix):
    with pytest.raises(InputError, match="4-D, with shape 15 x 13 x 7 x 2"):
        load_lesion(saved(sitk.JoinSeries([placed(IMAGE)] * 2), tmp_path / f"a.{suffix}"), MASK)
    with pytest.raises(InputError, match=r"15 x 13 x 7 x .*3"):
        load_lesion(saved(placed(np.stack([MASK] * 3, axis=-1)), tmp_path / f"a.{suffix}"), MASK)


@pytest.mark.parametrize("suffix", ["nii.gz", "nrrd", "mha"])
def test_a_two_dimensional_image_is_one_slice(tmp_path, suffix):
    files = [saved(placed(array)[:, :, 2], tmp_path / f"{n}.{suffix}") for n, array in enumerate((IMAGE, MASK))]
    lesion = load_lesion(*files, margin=100)
    assert np.array_equal(lesion.image.array, IMAGE[2:3])
    assert lesion.image.grid.spacing == (1, SPACING[1], SPACING[0])


@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.999])
@pytest.mark.parametrize(
    ("suffix", "compressed"), [("nii", 0), ("nii.gz", 1), ("nrrd", 0), ("nrrd", 1), ("mha", 0), ("mha", 1)]
)
def test_a_truncated_file_gets_one_line_and_no_noise(tmp_path, capfd, suffix, compressed, kept):
    path = saved(placed(IMAGE), tmp_path / f"cut.{suffix}", bool(compressed))
    content = path.read_bytes()
    path.write_bytes(content[: min(int(len(content) * kept), len(content) - 12)])
    with pytest.raises(InputError, match=r"cut\..*(truncated|incomplete|empty)") as refused:
        load_lesion(path, MASK, margin=0)
    assert "\n" not in str(refused.value)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("suffix", ["nii.gz", "nrrd", "mha"])
def test_a_changed_byte_in_compressed_data_is_found(tmp_path, capfd, suffix):
    path = saved(placed(IMAGE), tmp_path / f"a.{suffix}")
    content = bytearray(path.read_bytes())
    content[-100] ^= 0x10
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        load_lesion(path, MASK, margin=0)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("suffix", ["hdr", "nhdr", "mhd"])
def test_detached_voxels_count_in_the_digest_and_are_missed(tmp_path, capfd, suffix):
    path = saved(placed(IMAGE), tmp_path / f"a.{suffix}", False)
    before = scan_digest(path)
    assert scan_digest(saved(placed(IMAGE + 1), path, False)) != before
    next(file for file in tmp_path.iterdir() if file != path).unlink()
    with pytest.raises(InputError, match=r"missing|lacks"):
        open_pair(path, MASK)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("suffix", ["nhdr", "mhd"])
def test_detached_voxels_count_whatever_the_files_are_called(tmp_path, suffix):
    path = saved(placed(IMAGE), tmp_path / f"患者.{suffix}", False).rename(tmp_path / "scan.header")
    before = scan_digest(path)
    saved(placed(IMAGE + 1), tmp_path / f"患者.{suffix}", False)
    assert np.array_equal(load_lesion(path, MASK, margin=100).image.array, IMAGE + 1)
    assert scan_digest(path) != before


@pytest.mark.parametrize(
    ("line", "damaged"),
    [
        ("Offset = 0 0 0", "Offset = 0 0"),  # ITK alone would go on with 1 mm voxels
        ("Spacing = 1 1 2", "Spacing = 1,5 1,5 2"),
        ("NDims = 3", "NDims = x"),
        ("NDims = 3", "NDims = 40"),
        ("NDims = 3", "DimSize = 2 2 2\nNDims = 3"),
        ("NDims = 3", "NDims = 3\nHeaderSize = 900"),
        ("2 2 2", "2 2"),
    ],
)
def test_a_damaged_metaimage_header_gets_one_line_and_no_noise(tmp_path, capfd, line, damaged):
    header = "NDims = 3\nOffset = 0 0 0\nElementSpacing = 1 1 2\nDimSize = 2 2 2\nElementType = MET_SHORT\n"
    content = f"{header}BinaryData = True\nElementDataFile = LOCAL\n".encode() + bytes(16)
    (path := tmp_path / "a.mha").write_bytes(content)
    assert load_lesion(path, np.ones((2, 2, 2))).image.grid.spacing == (2, 1, 1)
    path.write_bytes(content.replace(line.encode(), damaged.encode()))
    with pytest.raises(InputError, match="damaged"):
        load_lesion(path, np.ones((2, 2, 2)))
    assert capfd.readouterr() == ("", "")


def test_windows_is_told_that_names_are_utf8(tmp_path, monkeypatch):
    path, told = saved(placed(IMAGE), tmp_path / "Müller.nrrd"), []
    monkeypatch.setattr("habitome.imaging.stored.sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(locale, "setlocale", lambda *arguments: told.append(arguments))
    open_pair(path, MASK)
    assert told == [(locale.LC_CTYPE, ".UTF-8")]


def patched_nifti(folder, offset, layout, *values):
    content = bytearray(saved(placed(IMAGE), folder / "a.nii").read_bytes())
    struct.pack_into(layout, content, offset, *values)
    return bytes(content)


def text_header(kind, size, voxel):
    if kind == "nrrd":
        return f"NRRD0004\ntype: {voxel}\ndimension: 3\nsizes: {size}\nencoding: gzip\nendian: little\n\n".encode()
    return f"NDims = 3\nDimSize = {size}\nElementType = MET_{voxel.upper()}\nElementDataFile = LOCAL\n".encode()


BAD_FILES = {
    "does not exist": None,
    "is not a NIfTI": lambda _: b"<html>Please log in</html>",
    "not a NIfTI, NRRD": lambda _: gzip.compress(b"subject,image\n"),
    "too large: 30000 x 30000 x 30000": lambda folder: gzip.compress(patched_nifti(folder, 42, "3h", *[30000] * 3)),
    "too large: 5000 x 5000 x 5000": lambda _: text_header("nrrd", "5000 5000 5000", "short"),
    "too large: 4,000,000,000 bytes": lambda _: text_header("mha", "1000 1000 500", "double"),
    "truncated": lambda folder: gzip.compress(patched_nifti(folder, 42, "3h", 800, 800, 800)),
    "damaged": lambda folder: patched_nifti(folder, 40, "h", 9),
    "not an image": lambda folder: patched_nifti(folder, 42, "h", -3),
    "Analyze": lambda folder: patched_nifti(folder, 344, "i", 0),
    "voxel type 1536": lambda folder: patched_nifti(folder, 70, "h", 1536),
    "no usable voxel size": lambda folder: patched_nifti(folder, 280, "f", np.nan),
    "ElementType": lambda _: text_header("mha", "2 2 2", "odd") + bytes(64),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_the_command_refuses_a_bad_file_in_one_line(tmp_path, command, cause):
    path = tmp_path / "scan.nii.gz"
    if make := BAD_FILES[cause]:
        path.write_bytes(make(tmp_path))
    done = command("maps", path, saved(placed(MASK), tmp_path / "mask.nii"), "-o", tmp_path / "out")
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert cause in line
    assert "scan.nii.gz" in line
    assert not (tmp_path / "out").exists()


def test_a_small_lesion_in_a_large_scan_takes_little_memory(tmp_path):
    mask = np.zeros((150, 256, 256), np.uint8)
    mask[100:104, 30:34, 200:204] = 1
    for name, array in {"image": mask * np.int16(7), "mask": mask}.items():
        write_volume(Volume(array, Grid(mask.shape)), tmp_path / f"{name}.nii.gz")
    tracemalloc.start()
    lesion = load_lesion(tmp_path / "image.nii.gz", tmp_path / "mask.nii.gz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lesion.image.array.sum() == 7 * 64
    assert peak < mask.size / 2


def test_threads_may_share_the_gate(tmp_path):
    images = [saved(placed(IMAGE), tmp_path / f"a.{suffix}") for suffix in ("nii.gz", "nrrd", "mha")]
    images.append(saved_series(slices(IMAGE), tmp_path / "series"))
    with ThreadPoolExecutor(8) as pool:
        lesions = list(pool.map(lambda image: load_lesion(image, MASK, margin=100), images * 6))
    assert all(np.array_equal(lesion.image.array, IMAGE) for lesion in lesions)


def test_reading_and_resampling_nifti_loads_no_heavy_library(tmp_path):
    files = saved(placed(IMAGE), tmp_path / "a.nii.gz"), saved(placed(MASK), tmp_path / "b.nii.gz")
    script = (
        "import sys, habitome.maps; from habitome.imaging import *; resample(load_lesion(*sys.argv[1:]), 1);"
        "print(*{'SimpleITK', 'matplotlib', 'pandas', 'scipy.ndimage', 'yaml'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, *files]).strip() == b""
