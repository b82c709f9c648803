"""The defaults against known habitats."""

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from habitat_cases import label_arrays, wedges, write_case, write_cases
from scipy.ndimage import distance_transform_edt

from habitome import fit_habitats
from habitome.habitats import mean_dice
from habitome.screening import FeatureSet, PreciseFeatures
from habitome.synthetic import write_cohort
from habitome.texture import select_features


def dice_with(truths, result, folder):
    return [
        mean_dice(truth, found, match=True) for truth, found in zip(truths, label_arrays(result, folder), strict=True)
    ]


@pytest.mark.parametrize("seed", [11, 12])
def test_the_defaults_find_the_three_synthetic_habitats(tmp_path, seed):
    result = fit_habitats(write_cohort(tmp_path, 2, seed, diameter=32))
    truths = [sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / name / "truth.nii.gz")) for name in ("P001", "P002")]
    assert result.model.count == 3
    assert min(dice_with(truths, result, tmp_path)) >= 0.8
    assert set(result.model.recipe.channels[0].features) <= set(result.screen.precise.features)
    assert (result.features.habitat_1_CT_intensity < 45).all()
    assert result.stability.dice.between(0.75, 0.999).all()


@pytest.mark.parametrize(
    ("tissues", "method"),
    [
        ([(60, 8, 0), (60, 25, 0)], "kmeans"),
        ([(20, 12, 0), (70, 12, 0), (120, 12, 0)], "kmeans"),
        ([(120, 10, 0.7), (50, 25, 0), (50, 25, 2)], "kmeans"),
        ([(30, 8, 0), (90, 8, 0), (90, 30, 0)], "gmm"),
        ([(30, 8, 0), (30, 28, 0), (100, 8, 0), (100, 28, 0)], "kmeans"),
    ],
)
def test_other_lesions_give_their_own_number_of_habitats(tmp_path, tissues, method):
    cases = [wedges(seed, tissues, radius=17) for seed in range(2)]
    result = fit_habitats(write_cases(tmp_path, cases), features="firstorder,glcm", method=method, stability=False)
    assert result.model.count == len(tissues)
    assert min(dice_with([truth for _, truth in cases], result, tmp_path)) >= 0.8


@pytest.mark.parametrize("grain", [0, 1])
def test_uniform_texture_gives_one_habitat_and_never_a_rim(tmp_path, grain):
    cases = [wedges(seed, [(60, 20, grain)]) for seed in range(2)]
    manifest, keep = write_cases(tmp_path, cases), tmp_path / "kept"
    everything = PreciseFeatures({"CT": FeatureSet(select_features(None))})
    result = fit_habitats(manifest, precise=everything, stability=False, keep=keep)
    assert result.model.count == 1
    assert "no division" in result.summary()
    for choice in ({"precise": everything}, {"features": "RunLengthNonUniformity,Coarseness,JointEntropy"}):
        forced = fit_habitats(manifest, habitats=2, stability=False, keep=keep, **choice)
        for labels in label_arrays(forced, tmp_path):
            depth = distance_transform_edt(labels > 0)
            assert abs(np.corrcoef(depth[labels > 0], labels[labels > 0])[0, 1]) < 0.3


def test_a_large_lesion_or_a_patient_with_many_weighs_no_more_than_another(tmp_path):
    small = [wedges(seed, [(mean, 5, 0)], radius=6, around=mean) for seed, mean in enumerate((10, 12, 14))]
    rows = [write_case(tmp_path, f"S{number}", *case) for number, case in enumerate(small)]
    large = wedges(9, [(200, 5, 0)], radius=14)
    rows += [write_case(tmp_path, "L", *large, lesion=str(lesion)) for lesion in range(4)]
    model = fit_habitats(pd.DataFrame(rows), intensity=True, habitats=2, stability=False).model
    assert 11 < model.medians[0] < 15


def test_the_published_method_clusters_each_lesion_alone(tmp_path):
    cases = [wedges(seed, [(20 + 300 * seed, 8, 0), (90 + 300 * seed, 8, 0)], 9, 50 + 300 * seed) for seed in range(2)]
    manifest = write_cases(tmp_path, cases)
    result = fit_habitats(manifest, features="Median", radius=1, per_lesion=True, habitats=2, compare_all=True)
    for (_, truth), found in zip(cases, label_arrays(result, tmp_path), strict=True):
        assert mean_dice(truth, found) > 0.9
    assert result.model is None
    assert not result.features.filter(regex=r"habitat_\d|msi_(\d|contrast|homogeneity|correlation)").shape[1]
    assert (result.stability.dice > 0.85).all()
    assert result.stability.dice_all.between(0, 1).all()
