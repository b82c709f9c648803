import io
import zlib

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames
from scan_files import (
    ORIENTATIONS,
    ORIGIN,
    SHAPE,
    SPACING,
    dataset,
    placed,
    reoriented,
    saved_segments,
    saved_series,
    slices,
    voxels,
    whole,
)

from habitome import InputError
from habitome.imaging import canonical, load_lesion

IMAGE, MASK = voxels()


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_dicom_seg(tmp_path, kind):
    islands = np.zeros(SHAPE, np.uint8)
    islands[[0, 3, 6], 11, 2:5] = 1  # empty frames are left out of the file
    layers = {"Tumour": MASK, "Nodes": islands}
    stored = {name: layer * 0.6 + 0.2 for name, layer in layers.items()} if kind == "FRACTIONAL" else layers
    path = saved_segments(stored, slices(IMAGE), tmp_path / "seg.dcm", kind)
    with pytest.raises(InputError, match=r"labels: 1 \('Tumour'\) and 2 \('Nodes'\)\."):
        load_lesion(placed(IMAGE), path)
    for label, expected in {**layers, 2: islands}.items():
        lesion = load_lesion(placed(IMAGE), path, label=label)
        assert np.array_equal(whole(lesion), expected)
        assert any("fractional" in note for note in lesion.notes) == (kind == "FRACTIONAL")


def made(folder, layers, sources=None, kind="BINARY"):
    return pydicom.dcmread(saved_segments(layers, sources or slices(IMAGE), folder / "seg.dcm", kind))


def read(header, scan=None, label=None):
    header.save_as(header.filename)
    return whole(load_lesion(scan or placed(IMAGE), header.filename, label=label))


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_an_empty_tumour_never_yields_to_the_liver(tmp_path, kind):
    header = made(tmp_path, {"Liver": MASK, "Tumour": 0 * MASK}, kind=kind)
    with pytest.raises(InputError, match=r"1 \('Liver'\) and 2 \('Tumour'\)"):
        read(header)
    with pytest.raises(InputError, match=r"2 \('Tumour'\) is empty"):
        read(header, label="tumour")
    assert np.array_equal(read(header, label="liver"), MASK)


def test_a_label_maps_background_is_known_by_its_name_or_as_padding(tmp_path):
    header = made(tmp_path, {"Tumour": MASK}, kind="LABELMAP")
    header.PixelPaddingValue = 5
    assert np.array_equal(read(header), MASK)
    header.PixelData = (5 * (header.pixel_array == 0)).astype(np.uint8).tobytes()
    header.SegmentSequence[0].SegmentNumber, header.SegmentSequence[1].SegmentNumber = 5, 0
    for label in (None, 0):
        assert np.array_equal(read(header, label=label), MASK)


@pytest.mark.parametrize(
    ("drawn", "measures", "expected"),
    [
        ((3, 6), {"SliceThickness": 7.5}, range(2, 8)),
        ((3,), {"SliceThickness": 7.5}, range(2, 5)),
        ((2.5, 4.5), {"SliceThickness": 5}, range(2, 6)),
        ((2.5, 4.5), {"SliceThickness": 2, "SpacingBetweenSlices": 5}, range(2, 6)),
        ((3, 6, 9), {"SliceThickness": 7.5, "SpacingBetweenSlices": 2.5}, range(2, 11)),
        ((3, 6, 9), {}, range(2, 11)),
        ((2, 3, 5, 7, 9), {"SliceThickness": 2.5}, range(2, 10)),
        ((2, 3, 5, 6), {"SliceThickness": 2.5}, (2, 3, 5, 6)),
        ((1, 10), {"SliceThickness": 7.5}, (0, 1, 2, 9, 10, 11)),
    ],
)
def test_thick_frames_leave_no_stripes_and_foci_stay_separate(tmp_path, drawn, measures, expected):
    header = made(tmp_path, {"Tumour": MASK[[2] * len(drawn)]}, slices(IMAGE[: len(drawn)]))
    shared = header.SharedFunctionalGroupsSequence[0]
    shared.PixelMeasuresSequence = [dataset(PixelSpacing=[SPACING[1], SPACING[0]], **measures)]
    for frame, z in zip(header.PerFrameFunctionalGroupsSequence, drawn, strict=True):
        frame.PlanePositionSequence[0].ImagePositionPatient[2] = ORIGIN[2] + z * SPACING[2]
    mask = read(header, placed(np.zeros((14, *SHAPE[1:]))))
    assert np.array_equal(mask, [MASK[2] * (z in expected) for z in range(14)])


def test_frames_on_every_few_thin_slices_are_joined(tmp_path):
    sources = slices(np.zeros((12, *SHAPE[1:])), SliceThickness=1)
    for z, source in enumerate(sources):
        source.ImagePositionPatient[2] = ORIGIN[2] + z
    drawn = np.array([MASK[2] * (z in (1, 4, 8, 10)) for z in range(12)])
    mask = read(made(tmp_path, {"Tumour": drawn}, sources), saved_series(sources, tmp_path / "series"))
    assert np.array_equal(mask, [MASK[2] * (1 <= z <= 10) for z in range(12)])


def test_a_fractional_segment_below_one_half_is_refused_as_such(tmp_path):
    with pytest.raises(InputError, match="no voxel reaches half"):
        read(made(tmp_path, {"Tumour": MASK * 0.3}, kind="FRACTIONAL"))


def test_slices_that_the_file_shows_to_be_empty_stay_empty(tmp_path):
    stripes = MASK[[2] * 7] * np.array([1, 0, 1, 0, 1, 0, 0], np.uint8)[:, None, None]
    header = made(tmp_path, {"Tumour": stripes, "Rest": 1 - stripes})
    assert np.array_equal(read(header, label=1), stripes)


def test_frames_are_laid_on_a_scan_stored_in_any_orientation(tmp_path):
    path = made(tmp_path, {"Tumour": MASK}).filename
    for orientation in ORIENTATIONS[::5]:
        lesion = canonical(load_lesion(reoriented(placed(IMAGE), *orientation), path, margin=100))
        assert np.array_equal(lesion.mask, MASK)
        assert lesion.notes == ()


def test_frames_placed_only_by_their_source_images(tmp_path):
    sources = slices(IMAGE)
    header, series = made(tmp_path, {"Tumour": MASK}, sources), saved_series(sources, tmp_path / "series")
    header.SharedFunctionalGroupsSequence = [dataset()]
    for frame in header.PerFrameFunctionalGroupsSequence:
        del frame.PlanePositionSequence
    assert np.array_equal(read(header, series), MASK)
    for other in (placed(IMAGE), saved_series(slices(IMAGE), tmp_path / "other")):
        with pytest.raises(InputError, match=r"no position.*series that it was drawn on"):
            read(header, other)


def as_bits(plane):
    return np.packbits(plane, bitorder="little")


def run_lengths(values):
    carrier = slices(IMAGE)[0]
    carrier.set_pixel_data(values.reshape(1, -1), "MONOCHROME2", 8)
    carrier.compress(uid.RLELossless)
    return next(generate_frames(carrier.PixelData, number_of_frames=1))


def jpeg_2000(plane):
    Image.fromarray(plane).save(content := io.BytesIO(), "JPEG2000", no_jp2=True)
    return content.getvalue()


@pytest.mark.parametrize(
    ("syntax", "pack"),
    [
        (uid.RLELossless, lambda plane: run_lengths(as_bits(plane))),
        (uid.RLELossless, run_lengths),
        (uid.JPEG2000Lossless, jpeg_2000),
        ("1.2.840.10008.1.2.8.1", lambda plane: zlib.compress(as_bits(plane), wbits=-15)),
    ],
)
def test_compressed_bits(tmp_path, syntax, pack):
    header = made(tmp_path, {"Tumour": MASK})
    planes = header.pixel_array

    def read_packed(frames):
        header.PixelData = encapsulate(frames)
        header["PixelData"].is_undefined_length, header["PixelData"].VR = True, "OB"
        header.file_meta.TransferSyntaxUID = syntax
        pydicom.dcmwrite(header.filename, header, implicit_vr=False, little_endian=True, force_encoding=True)
        return whole(load_lesion(placed(IMAGE), header.filename))

    assert np.array_equal(read_packed([pack(plane) for plane in planes]), MASK)
    with pytest.raises(InputError):
        read_packed([pack(plane)[:-8] for plane in planes])


@pytest.mark.parametrize("drawn_on_tilt", [True, False])
def test_frames_on_a_tilted_scan_keep_their_place(tmp_path, drawn_on_tilt):
    tilted = slices(IMAGE)
    for z, header in enumerate(tilted):
        header.ImagePositionPatient[1] += 0.35 * z * SPACING[1]
    path = made(tmp_path, {"Tumour": MASK}, tilted if drawn_on_tilt else None).filename
    lesion = load_lesion(saved_series(tilted, tmp_path / "series"), path)
    z, y, x = np.argwhere(MASK).mean(axis=0)
    expected = np.multiply((x, y + 0.35 * z * drawn_on_tilt, z), SPACING) + ORIGIN
    assert lesion.mask.sum() == MASK.sum()
    centre = lesion.image.grid.points(np.argwhere(lesion.mask)).mean(axis=0)
    np.testing.assert_allclose(centre, expected, atol=SPACING[1] / 2)
