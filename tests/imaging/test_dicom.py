import logging

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid
from scan_files import (
    ORIGIN,
    SECRETS,
    SHAPE,
    SPACING,
    enhanced,
    placed,
    rectangle,
    saved_series,
    saved_structures,
    slices,
    voxels,
)

from habitome import InputError
from habitome.imaging import Grid, canonical, load_lesion

IMAGE, MASK = voxels()
GRID = Grid(SHAPE, SPACING[::-1], ORIGIN)
BLOCK = [rectangle(z, 3, 9, 4, 8) for z in (1, 2, 3)]


def assert_is_the_scan(source):
    lesion = load_lesion(source, placed(MASK), margin=100)
    assert np.array_equal(lesion.image.array, IMAGE)
    assert np.array_equal(lesion.mask, MASK)
    np.testing.assert_allclose(lesion.scan_grid.affine, GRID.affine, atol=1e-9)
    assert (lesion.modality, lesion.units, lesion.notes) == ("CT", "HU", ())


def test_a_series_is_ordered_by_position_and_rescaled_per_slice(tmp_path):
    saved_series(slices(IMAGE), tmp_path / "患者 é" / "inner")
    (tmp_path / "患者 é" / "notes.txt").write_text("not DICOM")
    (tmp_path / "患者 é" / "._IM1.dcm").write_text("left by macOS")
    assert_is_the_scan(tmp_path / "患者 é")


def test_one_file_of_many_frames(tmp_path):
    header = enhanced(slices(IMAGE)[::-1])
    assert_is_the_scan(saved_series([header], tmp_path))
    del header.PerFrameFunctionalGroupsSequence
    with pytest.raises(InputError, match="7 frames but no position"):
        load_lesion(saved_series([header], tmp_path), MASK)


def test_an_oblique_series_lies_where_itk_puts_it(tmp_path):
    image = placed(IMAGE, turn=0.7)
    headers = slices(
        IMAGE, ImageOrientationPatient=np.reshape(image.GetDirection(), (3, 3)).T[:2].round(6).ravel().tolist()
    )
    for z, header in enumerate(headers):
        header.ImagePositionPatient = np.round(image.TransformIndexToPhysicalPoint((0, 0, z)), 5).tolist()
    by_itk = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(saved_series(headers, tmp_path))))
    np.testing.assert_allclose(load_lesion(tmp_path, MASK).scan_grid.affine, Grid.from_sitk(by_itk).affine, atol=1e-4)


def test_one_slice(tmp_path):
    lesion = load_lesion(saved_series(slices(IMAGE)[2:3], tmp_path), MASK[2], margin=100)
    assert np.array_equal(lesion.image.array, IMAGE[2:3])
    assert lesion.scan_grid.spacing[0] == 4


def test_jitter_is_ignored(tmp_path):
    headers = slices(IMAGE)
    headers[3].ImagePositionPatient[2] += 1e-12
    headers[2].PixelSpacing[0] += 1e-14
    assert_is_the_scan(saved_series(headers, tmp_path))


def test_pet_keeps_its_units_and_its_slope_for_each_slice(tmp_path):
    headers = slices(IMAGE, Modality="PT", Units="BQML", RescaleIntercept=0)
    for z, header in enumerate(headers):
        header.RescaleSlope = 0.25 + z
    lesion = load_lesion(saved_series(headers, tmp_path), MASK, margin=100)
    assert (lesion.modality, lesion.units) == ("PT", "Bq/ml")
    assert np.array_equal(lesion.image.array, [header.pixel_array * header.RescaleSlope for header in headers])


def changed(headers, **fields):
    headers[0].update(fields)
    return headers


def all_changed(headers, **fields):
    for header in headers:
        header.update(fields)
    return headers


SAGITTAL = [0, 1, 0, 0, 0, -1]
BAD_SERIES = {
    r"2 DICOM series: series 1 \(CT, 7 files.*series 4 \(CT, 3 files": lambda own: own + slices(IMAGE[:3], series=4),
    "missing slice.*5 mm after slice 3": lambda own: own[:3] + own[4:],
    "missing slice.*after slice 1": lambda own: own[:1] + own[2:],
    "repeated slice: slices 3 and 4": lambda own: own + slices(IMAGE)[2:3],
    "14 slices at only 7 positions": lambda own: own + slices(IMAGE),
    "different size or orientation": lambda own: own + slices(IMAGE, ImageOrientationPatient=SAGITTAL),
    "no pixel spacing": lambda own: changed(own, PixelSpacing=None),
    "pixel spacing of 0 mm": lambda own: changed(own, PixelSpacing=[0, 0]),
    "malformed pixel spacing": lambda own: changed(own, PixelSpacing=1),
    "malformed position": lambda own: changed(own, ImagePositionPatient=[1, 2]),
    "no usable orientation": lambda own: changed(own, ImageOrientationPatient=[0] * 6),
    "gives no position": lambda own: all_changed(own, ImagePositionPatient=None),
    "gives no orientation": lambda own: all_changed(own, ImageOrientationPatient=None),
    "lacks a DICOM field": lambda own: changed(own, Rows=None),
    "cannot be decoded": lambda own: changed(own, BitsAllocated=None),
    "mosaic": lambda own: all_changed(own, ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"]),
    "too large": lambda own: changed(own, Rows=60000, Columns=60000),
    "3 values in each voxel": lambda own: all_changed(own, SamplesPerPixel=3),
    "no DICOM image": lambda _: [],
}


@pytest.mark.parametrize("cause", BAD_SERIES)
def test_a_bad_series_is_refused_without_naming_the_patient(tmp_path, cause):
    with pytest.raises(InputError, match=cause) as refused:
        load_lesion(saved_series(BAD_SERIES[cause](slices(IMAGE)), tmp_path), placed(MASK))
    assert not any(secret in str(refused.value) for secret in (*SECRETS, "truncated", "damaged"))


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kept", [0, 60, 140, 200, 400, 700, -30])
def test_a_truncated_slice_is_refused_even_at_the_end_of_the_series(tmp_path, capfd, kept, compressed):
    *headers, last = slices(IMAGE)
    if compressed:
        last.compress(uid.RLELossless)
    last.save_as(path := saved_series(headers, tmp_path) / "last.dcm", enforce_file_format=True)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"last\.dcm is truncated"):
        load_lesion(tmp_path, placed(MASK), margin=0)
    assert capfd.readouterr().err == ""


def test_no_identifying_field_reaches_a_message_or_a_file(tmp_path, command, caplog):
    caplog.set_level(logging.INFO)
    series = saved_series(slices(IMAGE, SeriesInstanceUID="1.2.3.45678901"), tmp_path / "series")
    for file in series.iterdir():  # pydicom quotes an invalid UID in a warning and in its log
        file.write_bytes(file.read_bytes().replace(b"1.2.3.45678901", b"1.2.3.Zebulon1"))
    structures = saved_structures({"GTV": BLOCK}, series / "RS")
    done = command("maps", series, series, "-o", tmp_path / "out", "--features", "Mean")
    assert done.returncode == 0
    assert SECRETS[0].encode() in structures.read_bytes()
    said = done.stdout + done.stderr + caplog.text + (tmp_path / "out" / "run.json").read_text()
    assert not any(secret in said for secret in SECRETS)


@pytest.mark.parametrize(("modality", "count"), [("CT", 8862), ("MR_T1", 8862), ("PET", 388)])
def test_real_series_equal_their_published_conversions(shared, modality, count):
    folder = shared / "dicom" / modality
    lesion = canonical(load_lesion(folder / "image", folder / "mask" / "RS.dcm", margin=1000))
    image, mask = (sitk.DICOMOrient(sitk.ReadImage(folder / f"expected_{name}.nii.gz")) for name in ("image", "mask"))
    np.testing.assert_allclose(
        lesion.image.array, sitk.GetArrayFromImage(image), atol=1e-6 * (modality == "PET"), rtol=0
    )
    np.testing.assert_allclose(lesion.image.grid.affine, Grid.from_sitk(image).affine, atol=1e-4)
    assert np.array_equal(lesion.mask, sitk.GetArrayFromImage(mask))
    assert lesion.mask.sum() == count
