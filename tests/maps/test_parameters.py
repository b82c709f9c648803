import json
import runpy
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import yaml
from scan_files import placed, saved, voxels

from habitome import InputError, feature_maps

RECIPE = Path(__file__).parents[2] / "validation" / "pyradiomics_params.py"
with np.load(RECIPE.with_suffix(".npz")) as archive:
    EXPECTED = dict(archive)
CASES = json.loads(str(EXPECTED["cases"]))
IMAGE, MASK = voxels()


@pytest.fixture
def params(tmp_path):
    def write(text):
        (tmp_path / "params.yaml").write_text(text, encoding="utf-8")
        return tmp_path / "params.yaml"

    return write


@pytest.mark.parametrize("name", CASES)
def test_maps_are_those_of_pyradiomics(params, tmp_path, name):
    case = CASES[name]
    pair = runpy.run_path(str(RECIPE))["write_files"](EXPECTED["image"], EXPECTED["mask"], case, tmp_path)
    maps = feature_maps(*pair, params=params(yaml.dump(case["params"])))
    assert sorted(maps.names) == sorted(case["features"])
    assert len(maps.indices) == case["voxels"]
    values = maps.values[:, [maps.names.index(feature) for feature in case["features"]]]
    distances = np.abs(maps.grid.points(maps.indices)[:, None] - case["points"]).max(axis=2)
    assert distances.min(axis=0).max() < 1e-6
    # At some of these voxels PyRadiomics' eigenvalue step fails, and it leaves the starting value in MCC.
    known = EXPECTED[name] != -1e30
    np.testing.assert_allclose(values[distances.argmin(axis=0)].T[known], EXPECTED[name][known], rtol=1e-6, atol=1e-6)
    whole = EXPECTED[f"{name} means"] > -1e20
    assert np.count_nonzero(~whole) <= ("original_glcm_MCC" in maps.names)
    np.testing.assert_allclose(
        np.nanmean(values, axis=0)[whole], EXPECTED[f"{name} means"][whole], rtol=1e-6, atol=1e-6
    )


def test_a_file_as_users_keep_it(params, tmp_path, command):
    path = params(
        "\ufeff# CT\nimageType:\n  Original: {binWidth: 1e1}\nfeatureClass:\n  shape:\n"
        "  firstorder: [Mean]\n  ngtdm: []\n"
        "setting:\n  label: 2\n  weightingNorm:\n  resampledPixelSpacing:\n  correctMask: true\n  distances: [1]\n"
        "voxelSetting:\n  initValue: nan\n  voxelBatch: 10000\n"
    )
    files = saved(placed(IMAGE), tmp_path / "a.nii"), saved(placed(MASK + 1), tmp_path / "b.nii")
    maps = feature_maps(*files, params=path)
    assert np.array_equal(maps.values, feature_maps(IMAGE, MASK, bin_width=10, features="Mean, ngtdm").values)
    assert "shape has no voxel maps" in maps.notes[0]
    assert command("maps", *files, "--params", path, "-o", tmp_path / "out").returncode == 0
    assert np.isnan(nib.load(tmp_path / "out" / f"{maps.names[0]}.nii.gz").get_fdata()[0, 0, 0])


def test_keywords_overrule_the_file(params):
    path = params(
        '{\n\t"setting": {"binCount": 4, "resampledPixelSpacing": [3, 3, 3]}, "voxelSetting": {"kernelRadius": 3}}'
    )
    maps = feature_maps(IMAGE, MASK, params=path, bin_width=40, radius=1, spacing=1)
    assert np.array_equal(maps.values, feature_maps(IMAGE, MASK, bin_width=40, features="all").values)


def test_a_two_dimensional_image_takes_two_spacings(params):
    maps = feature_maps(
        sitk.GetImageFromArray(IMAGE[2]),
        MASK[2],
        params=params("setting: {resampledPixelSpacing: [0.5, 0.25]}"),
        features="Mean",
    )
    assert maps.grid.spacing == (1, 0.25, 0.5)


def test_nan_stays_out_of_a_resampled_and_normalised_lesion(params):
    image = np.where(IMAGE % 7, IMAGE, np.nan)
    path = params("setting: {resampledPixelSpacing: [0.5, 0.5, 0.5], normalize: true}")
    maps = feature_maps(image, MASK, params=path, features="Mean")
    assert len(maps.values) == 8 * np.count_nonzero(MASK * (IMAGE % 7))
    assert np.isfinite(maps.values).all()
    with pytest.raises(InputError, match="one value throughout"):
        feature_maps(IMAGE * 0, MASK, params=path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("imageType: {Original: {}, LBP2D: {}, LBP3D: {}}", "image type LBP2D and the image type LBP3D"),
        ("imageType: {LoG: {}}", "LoG has no sigma"),
        ("imageType: {LoG: {sigma: 2}}", "sigma cannot be 2"),
        ("imageType: {Wavelet: {wavelet: morl}}", "wavelet cannot be 'morl'"),
        ("setting: {distances: [1, 20]}", "distance must be"),
        ("setting: {weightingNorm: taxi}", "weightingNorm cannot be 'taxi'"),
        ("featureClass: {glcm: [Homogeneity1]}", "not implement original_glcm_Homogeneity1"),
        ("setting: {binwidth: 5}", "not implement binwidth"),
        ("settings: {binWidth: 5}", "the section settings"),
        ("imageType: {Original: {normalize: true}}", "normalize under Original"),
        ("setting: {binWidth: wide}", "binWidth cannot be 'wide'"),
        ("setting: {binWidth: -1}", "binWidth cannot be -1"),
        ("voxelSetting: {kernelRadius: 1.5}", "kernelRadius cannot be 1.5"),
        ("voxelSetting: {kernelRadius: 99}", "radius must be"),
        ("setting: {resampledPixelSpacing: 1}", "resampledPixelSpacing cannot be 1"),
        ("setting: {resampledPixelSpacing: [1, 1, 1], interpolator: }", "interpolator is empty"),
        ("setting: {interpolator: cubic}", "interpolator cannot be 'cubic'"),
        ("setting:\n  binWidth: 5\n  binWidth: 6", "binWidth twice"),
        ("setting:\n  binWidth:5", "setting must hold"),
        ("setting: [", "not valid YAML"),
        ("", "not a PyRadiomics parameter file"),
        ("featureClass: {glcn: }", "no feature class glcn"),
        ("featureClass: {glcm: Contrast}", "must be a list"),
        ("featureClass: {firstorder: [StandardDeviation]}", "original_firstorder_StandardDeviation"),
        ("featureClass: {shape: }", "no feature that has a map"),
        pytest.param("#" * 100_001, "over 100,000 bytes", id="long"),
    ],
)
def test_what_is_not_implemented_or_not_valid_is_refused_by_name(params, text, cause):
    with pytest.raises(InputError, match=rf"params\.yaml.*{cause}"):
        feature_maps(IMAGE, MASK, params=params(text))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("minimumROISize: 500", "too small"),
        ("resegmentRange: [900, 1000]", "0 voxels left"),
        ("minimumROIDimensions: 3", "too thin"),
        ("resampledPixelSpacing: [0.0001, 0.0001, 1]", "too large"),
    ],
)
def test_a_lesion_that_the_settings_rule_out_is_refused(params, setting, cause):
    with pytest.raises(InputError, match=cause):
        feature_maps(IMAGE[2:3], MASK[2:3], params=params(f"setting: {{{setting}}}"))
