import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scan_files import placed, saved, voxels

from habitome import InputError
from habitome.imaging.sources import count_volumes, open_source

IMAGE, _ = voxels()
PHASES = [placed(IMAGE + np.int16(100 * number), turn=0.3) for number in range(3)]


@pytest.mark.parametrize("suffix", [None, ".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize("join", [sitk.JoinSeries, sitk.Compose])
def test_each_volume_has_its_own_values_on_the_common_grid(tmp_path, join, suffix):
    source = saved(join(PHASES), tmp_path / f"phases{suffix}") if suffix else join(PHASES)
    assert count_volumes(source) == 3
    for number in range(3):
        scan = open_source(source, volume=number + 1)
        assert np.array_equal(list(scan.planes(range(2, 6))), IMAGE[2:6] + 100 * number)
        np.testing.assert_allclose(scan.affine, open_source(PHASES[0]).affine, atol=1e-5)
    with pytest.raises(InputError, match=r"4-D|5-D|3 values in each voxel"):
        open_source(source)
    for number in (0, 4):
        with pytest.raises(InputError, match=f"no volume {number}: it holds 3 volumes"):
            open_source(source, volume=number)


def test_a_3d_image_is_one_volume(tmp_path):
    for source in (IMAGE, PHASES[0], saved(PHASES[0], tmp_path / "a.nii")):
        assert count_volumes(source) == 1
        with pytest.raises(InputError, match="no volume 2"):
            open_source(source, volume=2)


def test_colours_and_two_further_axes_are_not_volumes(tmp_path):
    with pytest.raises(InputError, match="colour"):
        count_volumes(saved(placed(np.zeros((4, 5, 6, 3), np.uint8)), tmp_path / "a.nrrd"))
    nib.save(nib.Nifti1Image(np.zeros((4, 5, 6, 2, 3), np.int16), np.eye(4)), tmp_path / "a.nii")
    with pytest.raises(InputError, match="5-D"):
        count_volumes(tmp_path / "a.nii")
