import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scan_files import ORIENTATIONS, placed, reoriented, voxels

from habitome import InputError
from habitome.imaging import Volume, canonical, load_lesion, resample, sample

IMAGE, MASK = voxels()


def lesion_of(image=IMAGE, mask=MASK, margin=100, **place):
    return load_lesion(placed(image, **place), placed(mask, **place), margin=margin)


@given(st.floats(0.5, 2.4), st.floats(0, 0.6))
def test_resampling_is_itks_cubic_spline(spacing, turn):
    lesion = resample(lesion_of(turn=turn), spacing)
    expected = sitk.Resample(
        placed(IMAGE, turn=turn), lesion.image.to_sitk(), sitk.Transform(), sitk.sitkBSpline, np.nan, sitk.sitkFloat64
    )
    expected = sitk.GetArrayFromImage(expected)
    inside = np.isfinite(expected)  # ITK may drop a centre on the scan's very face
    assert inside.mean() > 0.6
    np.testing.assert_allclose(lesion.image.array[inside], expected[inside], atol=0.02)


def test_the_resampled_mask_is_itks_nearest_neighbour():
    lesion = resample(lesion_of(), 0.9)
    expected = sitk.Resample(placed(MASK), lesion.image.to_sitk(), interpolator=sitk.sitkNearestNeighbor)
    assert np.count_nonzero(lesion.mask != sitk.GetArrayFromImage(expected)) == 0


@pytest.mark.parametrize("turn", [0, 0.5])
def test_all_48_orientations_give_one_canonical_lesion(turn):
    pair = placed(IMAGE, turn=turn), placed(MASK, turn=turn)
    first, *others = (
        resample(canonical(load_lesion(*(reoriented(one, *orientation) for one in pair), margin=2)), 1.5)
        for orientation in ORIENTATIONS
    )
    for other in others:
        assert np.array_equal(other.image.array, first.image.array)
        assert np.array_equal(other.mask, first.mask)
        np.testing.assert_allclose(other.image.grid.affine, first.image.grid.affine, atol=1e-9)


def test_axes_at_45_degrees_have_one_canonical_order():
    image = placed(IMAGE)
    image.SetDirection(sitk.VersorTransform((0, 0, 1), np.pi / 4).GetMatrix())
    turned = (reoriented(image, *orientation) for orientation in ORIENTATIONS)
    assert len({canonical(load_lesion(one, one > 0, margin=100)).image.array.tobytes() for one in turned}) == 1


def test_every_mask_of_a_scan_lands_on_one_lattice():
    first, second = (
        resample(lesion_of(mask=mask, margin=1), 0.9) for mask in (MASK, np.roll(MASK, (1, 2, 3), (0, 1, 2)))
    )
    offset = first.image.grid.indices(second.image.grid.origin)
    np.testing.assert_allclose(offset, np.rint(offset), atol=1e-5)
    assert offset.any()


def test_a_lesion_at_the_spacing_and_a_single_slice_are_left_alone():
    lesion = lesion_of(spacing=(1, 1.00001, 1))
    assert resample(lesion, 1) is lesion
    assert resample(lesion_of(IMAGE[2:3], MASK[2:3]), 1).image.grid.spacing == (2.5, 1, 1)


@pytest.mark.parametrize("value", [0, 25])
def test_a_flat_region_stays_flat(value):
    image = np.full((2, 2, 80), value, np.int16)
    image[..., 0] = 1000
    lesion = resample(lesion_of(image, np.ones(image.shape, np.uint8)), 1)
    assert (lesion.image.array[..., 30:] == value).all()


@pytest.mark.parametrize(
    ("spacing", "cause"),
    [(0, "positive"), (np.nan, "positive"), ((1, 1), "three"), (0.001, "too large"), (40, "too small")],
)
def test_unusable_spacings_are_refused(spacing, cause):
    with pytest.raises(InputError, match=cause):
        resample(lesion_of(), spacing)


@pytest.mark.parametrize("interpolator", ["bspline", "linear", "nearest"])
def test_sampling_moves_each_point_by_the_transform(interpolator):
    volume = Volume.from_sitk(placed(IMAGE))
    moved = sample(volume, volume.grid, transform=sitk.TranslationTransform(3, (0.75, 0, 0)), interpolator=interpolator)
    np.testing.assert_allclose(moved.array[..., :-1], IMAGE[..., 1:], atol=1e-4)
    np.testing.assert_allclose(moved.array[..., -1], 0 if interpolator == "nearest" else IMAGE[..., -1])


def test_labels_are_sampled_onto_a_larger_grid():
    volume = Volume.from_sitk(placed(MASK * 3))
    part = volume.cut(np.s_[1:5, 3:9, 4:12])
    assert np.array_equal(sample(part, volume.grid, interpolator="nearest").array, volume.array)
