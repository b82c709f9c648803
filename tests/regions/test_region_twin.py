"""Random small regions, against the naive twin and against the voxel engine."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from naive_regions import naive_log, naive_mesh, naive_shape, naive_texture, naive_wavelet
from scipy import ndimage

from habitome import feature_maps, region_features
from habitome.imaging import Grid, Volume
from habitome.texture.filters import Filter


@st.composite
def regions(draw, sides=(5, 6, 7)):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = tuple(draw(st.integers(2, side)) for side in sides)
    mask = random.random(shape) < draw(st.sampled_from([0.15, 0.5, 0.9, 1]))
    assume(mask.any() and (np.ptp(np.argwhere(mask), axis=0) > 0).sum() >= 2)
    image = ndimage.gaussian_filter(random.normal(0, draw(st.sampled_from([0, 10, 60, 900])), shape), 0.6).round()
    return image, mask, tuple(random.choice([0.5, 1, 3.25], 3))


def measured(image, mask, spacing, **keywords):
    return region_features(Volume(image, Grid(image.shape, spacing)), mask, label=1, **keywords)


def assert_agree(features, expected, tolerance=1e-7):
    expected = [expected.get(name, np.nan) for name in features.index]
    np.testing.assert_allclose(features, expected, rtol=tolerance, atol=tolerance, err_msg=str(features.index))


@given(regions())
def test_all_107_features_are_those_of_the_twin(region):
    image, mask, spacing = region
    features = measured(*region)
    assert len(features) == 107
    assert_agree(features, naive_texture(image, mask, 25, np.prod(spacing)) | naive_shape(mask, spacing), 1e-6)


@settings(max_examples=6)
@given(regions(sides=(2, 3, 75)), st.sampled_from([3, 100]))
def test_runs_and_zones_longer_than_the_lanes(region, width):
    image, mask, spacing = region
    mask[0, 0] = True
    features = measured(image, mask, spacing, bin_width=width, features="glrlm, glszm, gldm, ngtdm, JointEnergy")
    assert_agree(features, naive_texture(image, mask, width, 1))


@given(regions())
def test_the_mesh_is_closed(region):
    edges = Counter()
    for triangle in naive_mesh(region[1]).tolist():
        edges.update((tuple(triangle[corner - 1]), tuple(triangle[corner])) for corner in range(3))
    assert all(count == edges[end, start] for (start, end), count in edges.items())


@settings(max_examples=15)
@given(regions(sides=(4, 4, 4)), st.sampled_from([None, 0, 2]), st.sampled_from([None, 5]))
def test_a_kernel_that_covers_the_region_has_its_features(region, plane, count):
    image, mask, _ = region
    if plane is not None:
        mask &= np.indices(mask.shape)[plane] == np.argwhere(mask)[0, plane]
        assume((np.ptp(np.argwhere(mask), axis=0) > 0).sum() == 2)
    maps = feature_maps(image, mask, radius=3, features="all", bin_count=count, plane=plane, label=1)
    features = region_features(image, mask, features=maps.names, bin_count=count, plane=plane, label=1)
    np.testing.assert_allclose(maps.values, np.tile(features, (len(maps.values), 1)), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("shape", [(5, 7, 40), (20, 3, 2), (1, 9, 17)])
def test_the_filters_are_their_convolutions(shape):
    image, spacing = np.random.default_rng(0).normal(100, 50, shape), np.array([3, 0.7, 1])
    whole = tuple(slice(0, size) for size in shape)
    ((_, log),) = Filter("log", "2.0").images(image, whole, spacing)
    np.testing.assert_allclose(log, naive_log(image, 2, spacing), atol=1e-4)
    wavelets = {name: array.copy() for name, array in Filter("wavelet").images(image, whole, spacing)}
    assert len(wavelets) == 8
    for name, array in wavelets.items():
        np.testing.assert_allclose(array, naive_wavelet(image, name[-3:]), atol=1e-9)
