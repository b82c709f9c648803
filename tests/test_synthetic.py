import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from scipy.stats import mannwhitneyu

from habitome import InputError
from habitome.synthetic import synthetic_lesion, write_cohort


def test_two_habitats_differ_only_in_texture():
    image, mask, truth = synthetic_lesion(1, fractions=(1, 2, 2), spacing=(2, 1, 1))
    dark, even, mottled = (image.array[truth == label] for label in (1, 2, 3))
    assert np.array_equal(truth > 0, mask)
    assert [part.size / mask.sum() for part in (dark, even)] == pytest.approx([0.2, 0.4], abs=0.001)
    assert mask.sum() * image.grid.voxel_volume == pytest.approx(np.pi / 6 * 36**3, rel=0.001)
    assert even.mean() - dark.mean() > 40
    assert abs(even.mean() - mottled.mean()) < 4
    assert mottled.std() > 2 * even.std()


def test_recurrence_follows_composition_and_not_volume(tmp_path):
    manifest = pd.read_csv(write_cohort(tmp_path, 40, diameter=10))
    event = pd.read_csv(tmp_path / "outcomes.csv").recurrence == 1
    truths = [sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / name / "truth.nii.gz")) for name in manifest.subject]
    volume, mottled = (np.array([np.sum(truth >= least) for truth in truths]) for least in (1, 3))
    assert mannwhitneyu((mottled / volume)[event], (mottled / volume)[~event]).pvalue < 0.001
    assert mannwhitneyu(volume[event], volume[~event]).pvalue > 0.05


def test_an_empty_cohort_is_refused(tmp_path):
    with pytest.raises(InputError, match="at least 1 patient"):
        write_cohort(tmp_path, 0)
