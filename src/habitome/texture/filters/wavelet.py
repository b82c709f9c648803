"""The undecimated wavelet transform: a low-pass (L) or high-pass (H) filter along x, then y, then z."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from habitome.arrays import Array
from habitome.compiler import kernel, unsigned

_BLOCK = 512  # values that stay in the fastest cache while every tap is added to them


@lru_cache
def taps(wavelet: str, precision: type) -> Array:
    """The filters L and H as PyWavelets rounds them, read from its response to a single 1."""
    import pywt

    length = pywt.Wavelet(wavelet).dec_len
    impulse: Array = np.zeros(2 * length, precision)
    impulse[length // 2] = 1
    return np.array(pywt.swt(impulse, wavelet, level=1)[0])[:, :length].copy()


def wavelet_images(
    scan: Array, box: tuple[slice, ...], wavelet: str, levels: range, plane: int | None, like_pyradiomics: bool
) -> Iterator[tuple[int, str, Array]]:
    """Each image's level (0 for the first that is kept), its letters, and its values within `box`.

    A level filters the smooth image of the level before, with the same taps.
    """
    precision = np.float32 if like_pyradiomics and scan.dtype == np.float32 else np.float64
    filters = dict(zip("LH", taps(wavelet, precision), strict=True))
    axes = [axis for axis in (2, 1, 0) if axis != plane]
    reach = [levels.stop * len(filters["L"]) // 2 if axis in axes else 0 for axis in range(3)]
    smooth = _extended(scan, box, reach, wraps=like_pyradiomics).astype(precision)
    inner = tuple(slice(more, size - more) for more, size in zip(reach, smooth.shape, strict=True))
    outputs = np.empty((len(axes), *smooth.shape), precision)

    def decompose(image: Array, letters: str) -> Iterator[tuple[str, Array]]:
        if len(letters) == len(axes):
            yield letters, image
            return
        for letter in "HL":  # the smooth image comes last, and stays in `outputs`
            out, stride = outputs[len(letters)], image.strides[axes[len(letters)]] // image.itemsize
            _convolve(image.ravel(), filters[letter], stride, out.ravel())
            yield from decompose(out, letters + letter)

    for level in range(levels.stop):
        if level:
            smooth[...] = outputs[-1]
        for letters, image in decompose(smooth, ""):
            if level in levels and ("H" in letters or level == levels[-1]):
                yield level - levels.start, letters, image[inner]


def _extended(scan: Array, box: tuple[slice, ...], reach: list[int], wraps: bool) -> Array:
    """The box and `reach` voxels more. PyRadiomics wraps around, after lengthening an odd axis by its first plane."""
    for axis, (side, more, size) in enumerate(zip(box, reach, scan.shape, strict=True)):
        if side.start >= more and side.stop + more <= size:
            scan = scan[(slice(None),) * axis + (slice(side.start - more, side.stop + more),)]
        else:
            planes = np.arange(side.start - more, side.stop + more)
            scan = scan.take(planes % (size + size % 2) % size if wraps else planes.clip(0, size - 1), axis)
    return np.ascontiguousarray(scan)


@kernel
def _convolve(image: Array, weights: Array, stride: int, out: Array) -> None:
    """Along the flat image, so values near a face of the box mean nothing. Products are rounded as in PyWavelets."""
    reach = len(weights) // 2 * stride
    for first in range(reach, len(image) - reach, _BLOCK):
        block = out[first : min(first + _BLOCK, len(image) - reach)]
        for place in range(len(block)):
            block[unsigned(place)] = 0
        for tap in range(len(weights)):
            weight, source = weights[tap], image[first + reach - tap * stride :]
            for place in range(len(block)):
                block[unsigned(place)] += weight * source[unsigned(place)]
