import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scan_files import ORIENTATIONS, ORIGIN, SHAPE, SPACING, placed, reoriented, saved, voxels, whole

from habitome import InputError
from habitome.imaging import load_lesion
from habitome.imaging.alignment import TIE

IMAGE, MASK = voxels()


def test_a_mask_in_any_orientation_is_aligned_without_loss():
    for orientation in ORIENTATIONS:
        lesion = load_lesion(placed(IMAGE, turn=0.2), reoriented(placed(MASK, turn=0.2), *orientation))
        assert np.array_equal(whole(lesion), MASK)
        assert lesion.notes == ()


@pytest.mark.parametrize(
    "mask",
    [
        placed(MASK)[3:13, 2:10, 1:6],
        placed(MASK, origin=np.add(ORIGIN, 0.005)),
        sitk.ConstantPad(placed(MASK), [9] * 3),
    ],
    ids=["cropped", "rounded origin", "padded"],
)
def test_a_mask_on_the_same_lattice_is_aligned_without_loss(mask):
    lesion = load_lesion(placed(IMAGE), mask)
    assert np.array_equal(whole(lesion), MASK)
    assert lesion.notes == ()


@given(st.floats(0.4, 1.9), st.floats(-0.5, 0.5))
def test_a_mask_on_another_grid_is_resampled_as_itk_does_and_recorded(step, turn):
    image = sitk.ConstantPad(placed(IMAGE), [16] * 3, [16] * 3)
    mask = placed(MASK, spacing=(step + 0.0137, 1.1173, 2.1319), origin=np.add(ORIGIN, 0.0419), turn=turn / 3)
    tie = np.subtract(mask.TransformContinuousIndexToPhysicalPoint([TIE] * 3), mask.GetOrigin())
    expected = sitk.Resample(mask, image, sitk.TranslationTransform(3, tie), sitk.sitkNearestNeighbor)
    lesion = load_lesion(image, mask)
    assert np.array_equal(whole(lesion), sitk.GetArrayFromImage(expected))
    assert any("nearest neighbour" in note for note in lesion.notes)


def test_centres_between_two_mask_voxels_go_one_way_in_every_orientation():
    mask = placed(MASK, origin=np.add(ORIGIN, np.divide(SPACING, 2)))
    results = {whole(load_lesion(placed(IMAGE), reoriented(mask, *one))).tobytes() for one in ORIENTATIONS}
    assert len(results) == 1


def test_a_mask_outside_the_image_is_refused_with_both_extents():
    with pytest.raises(InputError, match=r"outside.*lesion spans x 502\.6 to 508\.6.*image x -20\.9 to -9\.6"):
        load_lesion(placed(IMAGE), placed(MASK, origin=(500, *ORIGIN[1:])))
    with pytest.raises(InputError, match=r"outside The image \(50%"):
        load_lesion(placed(IMAGE)[:, :, :3], placed(MASK))


def test_a_mask_that_lost_its_geometry_is_refused_though_it_overlaps_the_image():
    with pytest.raises(InputError, match="no place in the patient"):
        load_lesion(placed(IMAGE, spacing=(2, 2, 2), origin=(-3, -3, -3)), sitk.GetImageFromArray(MASK))
    flipped = sitk.Flip(sitk.GetImageFromArray(IMAGE), (True, False, False))
    assert load_lesion(flipped, sitk.GetImageFromArray(MASK)).mask.sum() == MASK.sum()


def test_a_slight_overhang_is_left_out_and_recorded():
    lesion = load_lesion(placed(IMAGE)[:11], placed(MASK))
    assert lesion.mask.sum() == MASK.sum() - 4
    assert lesion.notes == ("3.6% of the mask lies outside the image and was left out.",)


def test_an_empty_mask_is_refused_with_both_extents():
    with pytest.raises(InputError, match=r"empty.*x -20\.9 to -9\.6.*x -20\.9 to -9\.6"):
        load_lesion(placed(IMAGE), placed(MASK * 0))
    with pytest.raises(InputError, match="empty"):
        load_lesion(IMAGE, np.full(SHAPE, -1024))


@pytest.mark.parametrize(
    "mask",
    [
        MASK * 255,
        MASK * np.float32(0.00392),
        MASK * 1.0,
        MASK * -1.0,
        np.where(MASK, 1, np.nan),
        MASK * (1 + IMAGE * 1e-9),
    ],
)
def test_the_one_value_that_is_not_zero_is_the_lesion(tmp_path, mask):
    nib.save(nib.Nifti1Image(mask.T, np.eye(4)), tmp_path / "m.nii")
    assert np.array_equal(whole(load_lesion(IMAGE, tmp_path / "m.nii")), MASK)


def test_a_mask_of_all_ones_is_the_whole_image():
    assert load_lesion(IMAGE, np.ones(SHAPE)).mask.all()


def test_several_labels_need_a_choice():
    labels = np.where(MASK, 7, 0) + np.roll(MASK, 7, axis=1) * (1 - MASK) * 2
    with pytest.raises(InputError, match=r"several labels: 2 and 7\. Choose one with --label"):
        load_lesion(IMAGE, labels)
    for label in (7, "7", " 7.0", np.int64(7)):
        assert np.array_equal(whole(load_lesion(IMAGE, labels, label=label)), MASK)
    for label in (1, "liver"):
        with pytest.raises(InputError, match=r"no label .* holds 2 and 7"):
            load_lesion(IMAGE, labels, label=label)


def slicer_file(path, array, segments):
    image = placed(array)
    for index, fields in enumerate(segments):
        for name, value in zip(("Name", "LabelValue", "Layer"), fields, strict=False):
            image.SetMetaData(f"Segment{index}_{name}", str(value))
    path = saved(image, path)
    path.write_bytes(path.read_bytes().replace(b"kinds: vector", b"kinds: list"))
    return path


def test_slicer_segments_are_chosen_by_name_or_number(tmp_path):
    core = MASK * (IMAGE > 0)
    layers = np.stack([MASK + 2 * (1 - MASK), core], axis=-1)
    path = slicer_file(tmp_path / "a.seg.nrrd", layers, [("Tumour", 1, 0), ("Rest", 2, 0), ("Core", 1, 1)])
    with pytest.raises(InputError, match=r"1 \('Tumour'\), 2 \('Rest'\) and 3 \('Core'\)"):
        load_lesion(placed(IMAGE), path)
    for label, expected in {"tumour": MASK, "Rest": 1 - MASK, "Core": core, 3: core}.items():
        assert np.array_equal(whole(load_lesion(placed(IMAGE), path, label=label)), expected)
    old = slicer_file(tmp_path / "old.seg.nrrd", np.stack([MASK, core], axis=-1), [("Tumour",), ("Core",)])
    assert np.array_equal(whole(load_lesion(placed(IMAGE), old, label="Core")), core)


@pytest.mark.parametrize(
    ("segments", "label", "cause"),
    [
        ([("A", 1, 0), ("A", 2, 0)], "A", "several labels called 'A'"),
        ([("A", 1, 0), ("B", 2, 0)], "B", "empty"),
        ([("A", 1, 4)], None, "more layers"),
        ([("A", "x", 0)], None, "damaged"),
    ],
)
def test_unusable_slicer_segments_are_refused(tmp_path, segments, label, cause):
    with pytest.raises(InputError, match=cause):
        load_lesion(placed(IMAGE), slicer_file(tmp_path / "a.seg.nrrd", MASK, segments), label=label)


@pytest.mark.parametrize("label", [None, 1])
@pytest.mark.parametrize("scan", [IMAGE, np.abs(IMAGE) / 300, np.abs(IMAGE).astype(np.uint8), np.abs(IMAGE) % 30])
def test_swapped_files_are_refused(scan, label):
    with pytest.raises(InputError, match="this is not a mask"):
        load_lesion(MASK, scan, label=label)


def test_a_map_of_many_organs_is_a_mask():
    organs = np.arange(125).reshape(5, 5, 5).repeat(3, 0).repeat(3, 1).repeat(3, 2)
    assert load_lesion(organs, organs, label=99).mask.sum() == 27


def leaning(folder, lean):
    affine = np.diag([1.0, 1, 3, 1])
    affine[1, 2] = 3 * lean
    for name, array in {"image": IMAGE, "mask": MASK}.items():
        nib.save(nib.Nifti1Image(array.T, affine), folder / f"{name}.nii")
    return folder / "image.nii", folder / "mask.nii"


def test_axes_that_are_nearly_square_are_repaired(tmp_path):
    lesion = load_lesion(*leaning(tmp_path, 0.001))
    axes = np.reshape(lesion.scan_grid.direction, (3, 3))
    np.testing.assert_allclose(axes @ axes.T, np.eye(3), atol=1e-12)
    assert np.array_equal(whole(lesion), MASK)
    assert "repaired" in lesion.notes[0]


def test_nan_and_infinity_are_left_out_and_counted(tmp_path):
    image = IMAGE.astype(np.float32)
    image[2, 4, 4:7] = np.nan, np.inf, -np.inf
    image[0, 0, 0] = np.nan
    nib.save(nib.Nifti1Image(image.T, np.eye(4)), tmp_path / "a.nii.gz")
    for source in (tmp_path / "a.nii.gz", image):
        lesion = load_lesion(source, MASK)
        assert np.array_equal(whole(lesion), MASK & np.isfinite(image))
        assert np.isfinite(lesion.image.array).all()
        assert lesion.notes == ("Left out 3 voxels of the lesion with NaN, infinity or DICOM padding.",)
    assert np.isnan(image[0, 0, 0])
    with pytest.raises(InputError, match="only NaN"):
        load_lesion(image * np.nan, MASK)


def test_a_lesion_between_the_images_voxels_is_too_small():
    speck = placed(np.ones((1, 1, 1), np.uint8), spacing=(0.1, 0.1, 0.1), origin=np.add(ORIGIN, 0.3))
    with pytest.raises(InputError, match="too small"):
        load_lesion(placed(IMAGE), speck)


def test_a_box_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("habitome.imaging.stored.MAX_BOX_VOXELS", 100)
    with pytest.raises(InputError, match="too large: 15 x 13 x 7 voxels"):
        load_lesion(IMAGE, MASK)


@pytest.mark.parametrize(("background", "lesion"), [(-1024, 1), (-1024, -1023), (-1, 1), (-1000, 0), (1, 2), (255, 1)])
@pytest.mark.parametrize("cut", [np.s_[:, :, :], np.s_[3:13, 2:10, 1:5]], ids=["whole", "cropped"])
def test_a_background_that_is_not_zero(background, lesion, cut):
    mask = placed(np.where(MASK, lesion, background).astype(np.int16))[cut]
    result = load_lesion(placed(IMAGE), mask)
    assert np.array_equal(whole(result), MASK)
    assert f"hold {background}, which was taken as its background" in result.notes[0]


def test_padding_round_a_mask_is_not_a_label():
    padded = sitk.ConstantPad(placed(MASK.astype(np.int16)), [2, 2, 0], [2, 2, 0], -1024)
    assert np.array_equal(whole(load_lesion(placed(IMAGE), padded)), MASK)


def test_a_mask_that_may_be_inverted_needs_a_choice():
    inverted = placed(255 * (1 - MASK))
    with pytest.raises(InputError, match=r"inverted.*--label 0.*--label 255"):
        load_lesion(placed(IMAGE), inverted)
    for label, expected in {0: MASK, 255: 1 - MASK}.items():
        assert np.array_equal(whole(load_lesion(placed(IMAGE), inverted, label=label)), expected)


def test_one_means_true_even_round_the_edges():
    lesion = load_lesion(IMAGE, 1 - MASK)
    assert np.array_equal(whole(lesion), 1 - MASK)
    assert "may be inverted" in lesion.notes[0]
    assert np.array_equal(whole(load_lesion(IMAGE, 1 - MASK, label=0)), MASK)


def test_a_lesion_that_fills_most_of_its_cropped_mask_is_not_the_background():
    notched = np.zeros(SHAPE, np.uint8)
    notched[1:5, 3:9, 4:8] = MASK[1:5, 3:9, 4:8]
    assert np.array_equal(whole(load_lesion(placed(IMAGE), placed(notched)[4:8, 3:9, 1:5])), notched)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize("highest", [2, 7, 117])
def test_labels_that_were_stored_with_a_slope(tmp_path, dtype, highest):
    labels = MASK.astype(float)
    labels[6, 5, 5] = highest + 1e-9
    nib.save(nib.Nifti1Image(labels.T, np.eye(4), dtype=dtype), path := tmp_path / "m.nii")
    assert 1 not in nib.load(path).get_fdata()
    assert np.array_equal(whole(load_lesion(IMAGE, path, label=1)), MASK)
    with pytest.raises(InputError, match=f"several labels: 1 and {highest}"):
        load_lesion(IMAGE, path)


@pytest.mark.parametrize("mask", [MASK + 2e-5, MASK + IMAGE * 1e-12, MASK * 0.5 - 1e-4, MASK / 65535])
def test_a_background_that_is_not_quite_zero(mask):
    lesion = load_lesion(IMAGE, mask)
    assert np.array_equal(whole(lesion), MASK)
    assert lesion.notes == ()


def test_an_empty_slicer_segment_never_yields_to_another(tmp_path):
    path = slicer_file(tmp_path / "a.seg.nrrd", MASK, [("Liver", 1, 0), ("Tumour", 2, 0)])
    with pytest.raises(InputError, match="several labels"):
        load_lesion(placed(IMAGE), path)
    with pytest.raises(InputError, match=r"2 \('Tumour'\) is empty"):
        load_lesion(placed(IMAGE), path, label="Tumour")
