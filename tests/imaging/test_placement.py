import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scan_files import ORIGIN, SPACING, placed, rectangle, saved, saved_structures, voxels, whole

from habitome import InputError
from habitome.imaging import Grid, load_lesion, scan_digest

IMAGE, MASK = voxels()
NEAR_ZERO = (-1.5, -2.5, -2.5)  # two voxels, two voxels and one slice


@pytest.mark.parametrize(
    ("image", "mask", "cause"),
    [
        (placed(IMAGE, origin=NEAR_ZERO), placed(MASK, origin=(0, 0, 0)), "mask has lost its origin"),
        (placed(IMAGE, origin=(0, 0, 0)), placed(MASK, origin=NEAR_ZERO), "image has lost its origin"),
        (placed(IMAGE, origin=(-1, -1, -1)), placed(MASK[:5, :10], origin=(0, 0, 0)), "lost its origin"),
        (placed(IMAGE), placed(MASK, spacing=(1, 1, 1)), "lost its voxel size"),
        (placed(IMAGE, turn=0.1), placed(MASK), "lost its orientation"),
    ],
)
def test_a_lost_part_of_the_geometry_is_refused(image, mask, cause):
    with pytest.raises(InputError, match=cause):
        load_lesion(image, mask)


def test_cropped_and_shifted_masks_are_not_taken_to_have_lost_their_origin():
    cropped = placed(MASK, origin=NEAR_ZERO)[2:, 2:, 1:]
    assert cropped.GetOrigin() == (0, 0, 0)
    assert np.array_equal(whole(load_lesion(placed(IMAGE, origin=NEAR_ZERO), cropped)), MASK)
    shifted = placed(np.roll(MASK, -1, axis=0), origin=np.add(ORIGIN, (0, 0, SPACING[2])))
    assert np.array_equal(whole(load_lesion(placed(IMAGE), shifted)), MASK)


def changed_nifti(path, array, **fields):
    """A file as ITK writes it, with header fields then set to anything."""
    content = saved(placed(array), path).read_bytes()
    header = nib.Nifti1Header(content[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + content[348:])
    return path


DISAGREEMENTS = {
    "shift": {"sform_code": 2, "srow_x": (-0.75, 0, 0, 22.3)},
    "flip": {"sform_code": 2, "srow_x": (0.75, 0, 0, 10)},
    "scale": {"qform_code": 0, "srow_z": (0, 0, 3.5, 100)},
    "stale qform": {"qoffset_x": 22.3},
}


def drawn_by_itk(image):
    mask = sitk.GetImageFromArray(MASK)
    mask.CopyInformation(sitk.ReadImage(image))
    return mask


@pytest.mark.parametrize("kind", DISAGREEMENTS)
def test_an_image_whose_forms_disagree_lines_up_with_masks_from_itk_and_nibabel(tmp_path, kind):
    image = changed_nifti(tmp_path / "a.nii", IMAGE, **DISAGREEMENTS[kind])
    by_itk = drawn_by_itk(image)
    finer = sitk.Expand(by_itk, (3, 3, 1), sitk.sitkNearestNeighbor)
    by_itk.SetMetaData("Segment0_Name", "Tumour")
    nib.save(nib.Nifti1Image(MASK.T, nib.load(image).affine), tmp_path / "nibabel.nii")
    same_header = changed_nifti(tmp_path / "same.nii", MASK, **DISAGREEMENTS[kind])
    masks = [saved(by_itk, tmp_path / name) for name in ("itk.nii", "itk.seg.nrrd")]
    masks += [tmp_path / "nibabel.nii", same_header]
    if kind != "flip":
        masks += [finer, by_itk[3:13, 2:10, 1:6]]
    for mask in masks:
        lesion = load_lesion(image, mask)
        assert np.array_equal(whole(lesion), MASK)
        assert "sform was used" in lesion.notes[0]
    assert np.array_equal(whole(load_lesion(sitk.ReadImage(image), same_header)), MASK)


def test_a_mask_that_does_not_settle_which_form_is_meant_is_refused(tmp_path):
    image = changed_nifti(tmp_path / "a.nii", IMAGE, **DISAGREEMENTS["flip"])
    contours = saved_structures({"a": [rectangle(2, 3, 9, 4, 8)]}, tmp_path / "rs.dcm")
    for mask in (drawn_by_itk(image)[3:13, 2:10, 1:6], contours):
        with pytest.raises(InputError, match="sform disagrees"):
            load_lesion(image, mask)


@pytest.mark.parametrize("fields", [{"quatern_d": 1.0000005}, {"quatern_d": 1.0005}, {"scl_inter": np.nan}])
@pytest.mark.parametrize("sform_code", [0, 1])
def test_sound_nifti_headers_that_nibabel_rejects(tmp_path, fields, sform_code):
    path = changed_nifti(tmp_path / "a.nii", IMAGE, sform_code=sform_code, **fields)
    lesion = load_lesion(path, placed(MASK), margin=100)
    np.testing.assert_allclose(lesion.scan_grid.affine, Grid.from_sitk(placed(IMAGE)).affine, atol=1e-5)
    assert np.array_equal(lesion.image.array, IMAGE)
    assert lesion.notes == ()


def test_a_quaternion_that_is_no_rotation_matters_only_without_an_sform(tmp_path):
    assert load_lesion(changed_nifti(tmp_path / "a.nii", IMAGE, quatern_d=3), placed(MASK)).notes == ()
    with pytest.raises(InputError, match="quaternion"):
        load_lesion(changed_nifti(tmp_path / "a.nii", IMAGE, quatern_d=3, sform_code=0), placed(MASK))


def with_lines(path, image, lines, compressed=False):
    before = b"DimSize" if path.suffix == ".mha" else b"encoding"
    path.write_bytes(saved(image, path, compressed).read_bytes().replace(before, lines.encode() + b"\n" + before, 1))
    return path


@pytest.mark.parametrize(
    ("name", "line", "millimetres"),
    [
        ("a.nrrd", 'space units: "cm" "cm" "cm"', 10),
        ("a.nrrd", 'space units: "m" "m" "m"', 1000),
        ("a.nrrd", 'space units: "microns" "µm" "um"', 0.001),
        ("a.nrrd", 'space units: "mm" "mm" "mm"', 1),
        ("a.mha", "DistanceUnits = cm", 10),
        ("a.mha", "DistanceUnits = um", 0.001),
        ("a.nii", "meter", 1000),
        ("a.nii", "micron", 0.001),
    ],
)
def test_lengths_in_other_units(tmp_path, name, line, millimetres):
    def in_units(array):
        return placed(array, np.divide(SPACING, millimetres), np.divide(ORIGIN, millimetres))

    path = tmp_path / name
    if name == "a.nii":
        image = nib.load(saved(in_units(IMAGE), tmp_path / "plain.nii"))
        image.header.set_xyzt_units(line)
        nib.save(image, path)
    else:
        with_lines(path, in_units(IMAGE), line)
    for mask in (placed(MASK), in_units(MASK), in_units(MASK)[3:13, 2:10, 1:6]):  # the last two have lost the unit
        lesion = load_lesion(path, mask)
        np.testing.assert_allclose(lesion.scan_grid.affine, Grid.from_sitk(placed(IMAGE)).affine, atol=1e-4)
        assert np.array_equal(whole(lesion), MASK)


def test_the_units_of_each_nrrd_axis_and_of_slicer_segments(tmp_path):
    header = 'NRRD0004\ntype: uchar\ndimension: 2\nsizes: 2 2\nspacings: 0.1 0.2\nunits: "cm" "cm"\nencoding: raw\n\n'
    (tmp_path / "a.nrrd").write_bytes(header.encode() + bytes(4))
    assert load_lesion(tmp_path / "a.nrrd", np.ones((2, 2))).scan_grid.spacing == (1, 2, 1)
    mask = placed(MASK, np.divide(SPACING, 10), np.divide(ORIGIN, 10))
    mask.SetMetaData("Segment0_Name", "Tumour")
    path = with_lines(tmp_path / "a.seg.nrrd", mask, 'space units: "cm" "cm" "cm"')
    assert np.array_equal(whole(load_lesion(placed(IMAGE), path)), MASK)


@pytest.mark.parametrize(
    ("unit", "cause"), [("furlong", "'furlong', which is not one known unit"), ("m", "voxel 2,500 mm long")]
)
def test_an_unknown_or_impossible_unit_is_refused(tmp_path, unit, cause):
    with pytest.raises(InputError, match=cause):
        load_lesion(with_lines(tmp_path / "a.mha", placed(IMAGE), f"DistanceUnits = {unit}"), MASK)


@pytest.mark.parametrize("names", [("A.HDR", "A.IMG"), ("a.hdr", "a.IMG"), ("a.HDR", "a.img.gz")])
def test_pairs_in_any_case_and_gzipped(tmp_path, names):
    paths = [tmp_path / name for name in names]
    saved(placed(IMAGE), tmp_path / "b.hdr", False).rename(paths[0])
    content = (tmp_path / "b.img").read_bytes()
    paths[1].write_bytes(gzip.compress(content) if names[1].endswith(".gz") else content)
    for path in paths:
        assert np.array_equal(load_lesion(path, placed(MASK), margin=100).image.array, IMAGE)
        assert scan_digest(path).count("+") == 1
    paths[0].unlink()
    with pytest.raises(InputError, match=r"lacks the \.hdr"):
        load_lesion(paths[1], MASK)


def test_a_metaimages_slope_and_offset_are_applied(tmp_path):
    lines = "ElementToIntensityFunctionSlope = 0.5\nElementToIntensityFunctionOffset = -1024"
    lesion = load_lesion(with_lines(tmp_path / "a.mha", placed(IMAGE), lines), MASK, margin=100)
    assert np.array_equal(lesion.image.array, IMAGE * 0.5 - 1024)


SOUND_BUT_UNREADABLE = {
    "compressed as bzip2": ("nrrd", lambda content: content.replace(b"encoding: gzip", b"encoding: bzip2")),
    "gzipped as a whole": ("nrrd", gzip.compress),
    "no CompressedDataSize": ("mha", lambda content: content.replace(b"CompressedDataSize", b"Comment")),
    "as text": ("mha", lambda content: content.replace(b"BinaryData = True", b"BinaryData = False")),
    "file of its own": ("mhd", lambda content: content.replace(b"= a.zraw", b"= a%03d.raw 1 7 1")),
    "Analyze": ("hdr", lambda content: content[:344] + bytes(4)),
    "voxel type 3": ("nii", lambda content: content[:70] + b"\3" + content[71:]),
}


@pytest.mark.parametrize("cause", SOUND_BUT_UNREADABLE)
def test_a_file_that_is_not_damaged_is_not_called_so(tmp_path, cause):
    suffix, change = SOUND_BUT_UNREADABLE[cause]
    path = saved(placed(IMAGE), tmp_path / f"a.{suffix}")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=cause) as refused:
        load_lesion(path, MASK)
    assert not {"truncated", "damaged."} & set(str(refused.value).split())


def test_a_line_end_after_compressed_metaimage_data_is_no_damage(tmp_path):
    path = saved(placed(IMAGE), tmp_path / "a.mha")
    path.write_bytes(path.read_bytes() + b"\n")
    assert np.array_equal(load_lesion(path, MASK, margin=100).image.array, IMAGE)
