"""`region_features` without a parameter file."""

import itertools

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from habitome import InputError, feature_maps, region_features
from habitome.imaging import Grid, Volume, alignment, bounding_box, load_lesion, masks
from habitome.texture.region.layout import Layout
from habitome.texture.region.shape import Part, shape_features

SPACING = (2.5, 1.25, 1.0)
RANDOM = np.random.default_rng(0)
IMAGE = (ndimage.gaussian_filter(RANDOM.normal(0, 400, (30, 56, 66)), 1) + 40).astype(np.int16)
IMAGE[0, 0, 0] = 3000
MASK = np.zeros(IMAGE.shape, np.uint8)
MASK[13:18, 24:33, 28:39] = RANDOM.random((5, 9, 11)) < 0.6  # ragged, so that many cubes are ambiguous


def pair(image=IMAGE, mask=MASK, spacing=SPACING):
    return [Volume(array, Grid(array.shape, spacing, (-31.5, 7.25, 100.0))) for array in (image, mask)]


def orientations():
    for order in itertools.permutations(["LR", "PA", "SI"]):
        yield from map("".join, itertools.product(*order))


@pytest.mark.parametrize("spacing", [None, 1.5])
def test_48_stored_orientations_agree(spacing):
    images = [volume.to_sitk() for volume in pair()]
    results = [
        region_features(*(sitk.DICOMOrient(image, code) for image in images), filters="all", spacing=spacing, jobs=1)
        for code in list(orientations())[:: 5 if spacing else 1]
    ]
    assert len(results[0]) == 14 + 93 * 17
    assert all(result.index.equals(results[0].index) for result in results)
    np.testing.assert_allclose(results, [results[0]] * len(results), rtol=1e-9, atol=1e-9, equal_nan=False)


@pytest.mark.parametrize("spacing", [None, 1.5])
def test_neither_the_crop_nor_the_pixel_type_matters(spacing):
    settings = {"filters": "all", "spacing": spacing, "resegment": (-2, 2), "resegment_mode": "sigma"}
    whole = region_features(*pair(), **settings)
    box = bounding_box(MASK, (9, 15, 17))
    assert region_features(*(volume.cut(box) for volume in pair()), **settings).equals(whole)
    for dtype in (np.float32, np.float64, np.int32):
        assert region_features(*pair(IMAGE.astype(dtype)), **settings).equals(whole)


def test_threads_change_nothing():
    assert region_features(*pair(), filters="wavelet", jobs=3).equals(
        region_features(*pair(), filters="wavelet", jobs=1)
    )


def test_a_flat_area_is_one_level_under_every_filter():
    features = region_features(*pair(np.full(IMAGE.shape, 73.1)), filters="all", features="Entropy, Skewness")
    assert (len(features), features.any()) == (34, False)
    steps = np.where(np.indices(IMAGE.shape)[2] < 33, 1000.0, 1100.0)  # flat along y and z
    assert not region_features(*pair(steps), filters="wavelet", features="Entropy").filter(regex="-.(H.|.H)").any()


def test_bins_count_from_a_resegmentation_limit_and_shape_keeps_the_outline():
    plain, limited = region_features(*pair(IMAGE + 500)), region_features(*pair(IMAGE + 500), resegment=(-1000, np.inf))
    levels_below = (IMAGE[MASK > 0].min() + 1500) // 25
    assert limited["original_glcm_JointAverage"] == pytest.approx(plain["original_glcm_JointAverage"] + levels_below)
    cut = region_features(*pair(IMAGE + 500), resegment=[540])
    assert cut["original_firstorder_Minimum"] >= 540
    assert cut.filter(like="shape").equals(plain.filter(like="shape"))


def test_foci_far_apart_are_one_region():
    far, near = np.zeros((2, 90, 100, 110), bool)
    for mask, start in ((far, 80), (near, 10)):
        mask[2:7, 2:8, 2:9] = MASK[13:18, 24:30, 28:35]
        mask[start : start + 5, start : start + 3, start : start + 4] = True
    values = RANDOM.normal(0, 50, far.sum())
    images = np.zeros((2, *far.shape))
    images[0][far], images[1][near] = values, values
    features = region_features(*pair(images[0], far))
    textures = region_features(*pair(images[1], near), features="firstorder, glcm, glszm, gldm, ngtdm")
    np.testing.assert_allclose(features[textures.index], textures)
    shape = shape_features([Part(Layout(far[bounding_box(far)]))], np.array(SPACING))
    np.testing.assert_allclose(features[:14], [shape[name] for name in features.index[:14]])


def test_a_2d_image_has_2d_shape():
    y, x = np.indices((90, 140))
    ellipse = ((y - 45) * 0.5 / 20) ** 2 + ((x - 70) * 0.5 / 30) ** 2 < 1
    features = region_features(*pair(IMAGE[:1, :1, :1] + x[None], ellipse[None], (1, 0.5, 0.5)), filters="wavelet")
    assert len(features) == 9 + 93 * 5
    expected = {"MeshSurface": np.pi * 600, "MaximumDiameter": 60, "MinorAxisLength": 40, "Elongation": 2 / 3}
    assert {name: features[f"original_shape2D_{name}"] for name in expected} == pytest.approx(expected, rel=0.01)


def test_the_pet_measures():
    suv, mask = np.ones((15, 15, 15), np.float32), np.zeros((15, 15, 15), bool)
    mask[5:10, 5:10, 5:10] = True
    suv[mask], suv[7, 7, 6:9] = 3, (8, 10, 8)
    features = region_features(*pair(suv, mask, (4, 4, 4)), modality="PET", spacing=2)
    total = 122 * 3 + 26
    expected = {"SUVmax": 10, "SUVpeak": (26 + 16 * 3) / 19, "SUVmean": total / 125, "MTV": 8, "TLG": total * 0.064}
    expected |= {"MTV40": 0.192, "TLG40": 26 * 0.064}
    assert features.filter(like="_pet_").rename(lambda name: name[13:]).to_dict() == pytest.approx(expected)
    levels = region_features(*pair(suv, mask, (4, 4, 4)), modality="PET", features="gldm_HighGrayLevelEmphasis")
    assert levels.item() == pytest.approx((122 + 2 * 21**2 + 29**2) / 125)  # bins of a quarter


def test_mr_is_binned_by_count_so_that_gain_does_not_matter():
    one, other = (region_features(*pair(IMAGE * gain), modality="MR T2", features="glcm") for gain in (1.0, 0.37))
    np.testing.assert_allclose(one, other)


def test_useless_bins_are_noted():
    assert "--bin-width 0.00" in region_features(*pair(IMAGE / 1000 + 3)).attrs["notes"][0]


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"filters": "sobel"}, "no filter 'sobel'"),
        ({"filters": "log:0"}, "needs a sigma"),
        ({"filters": "wavelet:morl"}, "no discrete wavelet"),
        ({"filters": "wavelet wavelet:haar"}, "one wavelet"),
        ({"features": "Sphericity"}, "Several features"),
        ({"features": "pet"}, "needs a PET scan"),
        ({"bin_width": 0.01}, "limit is 4,096"),
        ({"resegment": (1, 2, 3)}, "lower limit"),
        ({"resegment_mode": "sigma"}, "without limits"),
        ({"resegment": [5000]}, "0 voxels left"),
        ({"spacing": -1}, "positive"),
    ],
)
def test_refusals_name_their_cause(keywords, cause):
    with pytest.raises(InputError, match=cause):
        region_features(*pair(), **keywords)


@pytest.mark.parametrize(("voxels", "cause"), [(np.s_[3, 3, 3], "single voxel"), (np.s_[3, 3, 3:9], "single line")])
def test_a_voxel_or_a_line_is_refused(voxels, cause):
    mask = np.zeros_like(MASK)
    mask[voxels] = 1
    with pytest.raises(InputError, match=cause):
        region_features(IMAGE, mask)


def test_filtered_maps_are_the_region_s_images_in_any_orientation():
    features = region_features(*pair(), filters="all", features="Mean")
    small = np.zeros_like(MASK)
    small[14:17, 26:29, 30:33] = 1
    expected = region_features(*pair(mask=small), filters="all", features="Mean")
    for code in ("LPS", "IRA"):
        turned = (sitk.DICOMOrient(volume.to_sitk(), code) for volume in pair(mask=small))
        maps = feature_maps(*turned, radius=2, filters="all", features="Mean")
        assert maps.names == tuple(features.index)
        np.testing.assert_allclose(maps.values[13], expected, rtol=1e-9)


def test_the_shortcuts_for_plain_masks_give_what_the_general_way_does(monkeypatch):
    sources = [pair()[0], pair()[1].cut(np.s_[3:25, 1:50, 9:66])]
    quick = load_lesion(*sources)
    monkeypatch.setattr(masks, "_SMALL_MASK", 0)
    monkeypatch.setattr(alignment, "_box_if_only_shifted", lambda *_: None)
    general = load_lesion(*sources)
    assert (quick.image.grid, quick.notes, quick.mask.tolist()) == (general.image.grid, (), general.mask.tolist())
