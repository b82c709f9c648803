import io

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate, get_frame
from scan_files import placed, saved_series, slices, voxels

from habitome import InputError
from habitome.imaging import load_lesion

IMAGE, MASK = voxels()
WIDE = np.pad(IMAGE, [(0, 0), (0, 40), (0, 40)])  # JPEG 2000 needs 32 pixels a side
BY_ITK = {uid.JPEGLosslessSV1: "JPEG", uid.JPEG2000Lossless: "JPEG2000"}


def compressed(headers, syntax, scratch):
    for header in headers:
        if syntax in BY_ITK:
            plane = sitk.GetImageFromArray(header.pixel_array)
            sitk.WriteImage(plane, scratch / "a.dcm", True, -1, compressor=BY_ITK[syntax])
            packed = pydicom.dcmread(scratch / "a.dcm")
            assert packed.file_meta.TransferSyntaxUID == syntax
            header["PixelData"] = packed["PixelData"]
        elif syntax.is_compressed:
            header.compress(syntax)
        header.file_meta.TransferSyntaxUID = syntax
    return headers


def read(headers, folder):
    return load_lesion(saved_series(headers, folder / "series"), placed(MASK), margin=100)


@pytest.mark.parametrize(
    "syntax",
    [*BY_ITK, uid.RLELossless, uid.JPEGLSLossless, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian],
)
def test_lossless_syntaxes(tmp_path, capfd, syntax):
    lesion = read(compressed(slices(WIDE), syntax, tmp_path), tmp_path)
    assert np.array_equal(lesion.image.array, WIDE)
    assert lesion.image.array.dtype.kind == "i"
    assert (lesion.notes, capfd.readouterr().err) == ((), "")


@pytest.mark.parametrize(("dtype", "bits"), [("i2", 16), ("i2", 12), ("u2", 12), ("u2", 8), ("u1", 8), ("i1", 8)])
def test_jpeg_ls_of_any_depth_and_sign(tmp_path, capfd, dtype, bits):
    low = -(2 ** (bits - 1)) if dtype[0] == "i" else 0
    stored = np.random.default_rng(0).integers(low, low + 2**bits, WIDE.shape).astype(dtype)
    stored[:, 20:] = 0
    headers = slices(WIDE, RescaleIntercept=0)
    for header, plane in zip(headers, stored, strict=True):
        header.set_pixel_data(plane, "MONOCHROME2", bits)
    lesion = read(compressed(headers, uid.JPEGLSLossless, tmp_path), tmp_path)
    assert np.array_equal(lesion.image.array, stored)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kept", [0.02, 0.5, 0.97])
@pytest.mark.parametrize("syntax", [*BY_ITK, uid.JPEGLSLossless, uid.RLELossless])
def test_a_stream_cut_short_within_a_whole_file_is_refused(tmp_path, capfd, syntax, kept):
    headers = compressed(slices(WIDE), syntax, tmp_path)
    stream = get_frame(headers[2].PixelData, 0, number_of_frames=1)
    headers[2].PixelData = encapsulate([stream[: int(kept * len(stream))]])
    with pytest.raises(InputError, match="truncated"):
        read(headers, tmp_path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("syntax", [*BY_ITK, uid.JPEGLSLossless])
def test_a_stream_that_was_cut_short_and_closed_again_is_refused(tmp_path, syntax):
    headers = compressed(slices(WIDE), syntax, tmp_path)
    stream = get_frame(headers[2].PixelData, 0, number_of_frames=1)
    headers[2].PixelData = encapsulate([stream[: len(stream) // 2] + b"\xff\xd9"])
    with pytest.raises(InputError, match=r"truncated|cut short"):
        read(headers, tmp_path)


def test_a_jpeg_that_really_ends_in_mid_grey_is_whole(tmp_path):
    image = WIDE.astype(int)
    image[2, 30:] = 2**15 - 1002
    lesion = read(compressed(slices(image), uid.JPEGLosslessSV1, tmp_path), tmp_path)
    assert np.array_equal(lesion.image.array, image)


def test_a_stream_in_fragments_and_with_padding_is_whole(tmp_path):
    headers = compressed(slices(WIDE), uid.JPEGLosslessSV1, tmp_path)
    for header in headers:
        stream = get_frame(header.PixelData, 0, number_of_frames=1)
        header.PixelData = encapsulate([stream + bytes(6)], fragments_per_frame=3, has_bot=False)
    assert np.array_equal(read(headers, tmp_path).image.array, WIDE)


def test_too_few_uncompressed_pixels_are_refused(tmp_path):
    headers = slices(IMAGE)
    headers[2].PixelData = headers[2].PixelData[:100]
    with pytest.raises(InputError, match="truncated"):
        read(headers, tmp_path)


def test_a_header_without_its_pixels_is_not_called_damaged(tmp_path):
    headers = slices(IMAGE)
    del headers[2].PixelData
    with pytest.raises(InputError, match="only a header"):
        read(headers, tmp_path)


def test_a_video_is_refused_by_name(tmp_path):
    headers = compressed(slices(IMAGE), uid.RLELossless, tmp_path)
    headers[2].file_meta.TransferSyntaxUID = uid.MPEG2MPML
    with pytest.raises(InputError, match=r"unusual way \(MPEG2"):
        read(headers, tmp_path)


def test_lossy_jpeg_is_read_and_mentioned(tmp_path):
    headers, decoded = slices(IMAGE, RescaleIntercept=0), []
    for header, plane in zip(headers, IMAGE.astype(np.uint8), strict=True):
        header.set_pixel_data(plane, "MONOCHROME2", 8)
        Image.fromarray(plane).save(stream := io.BytesIO(), "JPEG")
        header.PixelData = encapsulate([stream.getvalue()])
        header.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        decoded.append(np.array(Image.open(stream)))
    lesion = read(headers, tmp_path)
    np.testing.assert_allclose(lesion.image.array, decoded, atol=1)
    assert "lossy" in lesion.notes[0]


def test_near_lossless_jpeg_ls_is_read_and_mentioned(tmp_path):
    headers = slices(WIDE)
    for header in headers:
        header.compress(uid.JPEGLSNearLossless, jls_error=2)
    lesion = read(headers, tmp_path)
    assert np.abs(lesion.image.array - WIDE).max() == 2
    assert "lossy" in lesion.notes[0]


def test_lossy_compression_that_was_since_undone_is_mentioned(tmp_path):
    assert "lossy" in read(slices(IMAGE, LossyImageCompression="01"), tmp_path).notes[0]
