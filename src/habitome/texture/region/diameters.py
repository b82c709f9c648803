"""The largest distances between a mesh's vertices, without comparing all pairs.

A vertex between two others on a line is no end of a diameter, and nor is one near the centre.
"""

import math
from typing import NamedTuple

import numpy as np

from habitome.arrays import Array, Floats
from habitome.compiler import kernel, step, unsigned


class _Search(NamedTuple):
    ends: Array
    last_in_plane: Array  # a chain through the candidates of each plane
    earlier: Array
    points: Floats  # one plane's candidates: z, y, x in mm, and the distance from their centre


def line_ends(vertices: Array, shape: tuple[int, ...]) -> Array:
    """For each vertex, a bit for each axis along which it is the first or last of its line."""
    ends = np.zeros(len(vertices), np.uint8)
    for axis, (row, column) in enumerate([(1, 2), (0, 2), (0, 1)]):
        seen = np.zeros((2 * shape[row], 2 * shape[column]), np.uint8)
        _mark_line_ends(vertices, axis, row, column, seen, ends)
    return ends


def diameters(vertices: Array, ends: Array, spacing: Floats) -> list[float]:
    """In 3-D, then within planes of one z, of one y and of one x. Vertices are in half voxels, from 0."""
    candidates = np.flatnonzero(ends & (ends - np.uint8(1)))  # those at the ends of two lines or more
    vertices, ends, count = vertices.take(candidates, axis=0), ends[candidates], len(candidates)
    search = _Search(ends, np.empty(vertices.max() + 1, int), np.empty(count, int), np.empty((count, 4)))
    return [_widest(vertices, axis, spacing / 2, search) for axis in range(-1, 3)]


@kernel
def _mark_line_ends(vertices: Array, axis: int, row: int, column: int, seen: Array, ends: Array) -> None:
    """Vertices are listed in the order of their cubes, which along any line is their own order."""
    for sweep in (1, 2):  # forwards, then backwards
        for place in range(len(vertices)):
            vertex = unsigned(place if sweep == 1 else len(vertices) - 1 - place)
            line = unsigned(vertices[vertex, row]), unsigned(vertices[vertex, column])
            ends[vertex] |= (seen[line] != sweep) << axis
            seen[line] = sweep


@kernel
def _widest(vertices: Array, flat_axis: int, half_spacing: Floats, search: _Search) -> float:
    """The largest distance between two vertices that share a plane across `flat_axis`, or any two if it is -1."""
    planes, ignored = len(search.last_in_plane), 1 << flat_axis if flat_axis >= 0 else 0
    for plane in range(planes):
        search.last_in_plane[plane] = -1
    for vertex in range(len(vertices)):
        if search.ends[vertex] | ignored == 7:
            plane = vertices[vertex, flat_axis] if ignored else 0
            search.earlier[vertex], search.last_in_plane[plane] = search.last_in_plane[plane], vertex
    best, middle = 0.0, vertices[len(vertices) // 2, flat_axis]
    for turn in range(planes):  # a wide plane comes first, so that most others are soon ruled out
        vertex, count = search.last_in_plane[(middle + turn) % planes], 0
        while vertex >= 0:
            for axis in range(3):
                search.points[count, axis] = vertices[vertex, axis] * half_spacing[axis]
            vertex, count = search.earlier[vertex], count + 1
        if count:
            best = _farthest_pair(search.points[:count], best)
    return best


@step
def _farthest_pair(points: Floats, best: float) -> float:
    """The largest distance between two points, or `best` if that is larger."""
    centre = _middle(points, 0), _middle(points, 1), _middle(points, 2)
    outermost = 0
    for point in range(len(points)):
        points[point, 3] = math.sqrt(_squared_distance(points, point, centre))
        outermost = point if points[point, 3] > points[outermost, 3] else outermost
    radius = points[outermost, 3]
    if 2 * radius <= best:
        return best
    best = max(best, _farthest_from(points, outermost, len(points)))
    kept = 0
    for point in range(len(points)):
        if points[point, 3] + radius > best:  # else no partner lies far enough from the centre
            for axis in range(3):
                points[kept, axis] = points[point, axis]
            best = max(best, _farthest_from(points, kept, kept))
            kept += 1
    return best


@step
def _middle(points: Floats, axis: int) -> float:
    low, high = np.inf, -np.inf
    for point in range(len(points)):
        low, high = min(low, points[point, axis]), max(high, points[point, axis])
    return (low + high) / 2


@step
def _farthest_from(points: Floats, point: int, among: int) -> float:
    start, farthest = (points[point, 0], points[point, 1], points[point, 2]), 0.0
    for other in range(among):
        farthest = max(farthest, _squared_distance(points, unsigned(other), start))
    return math.sqrt(farthest)


@step
def _squared_distance(points: Floats, point: int, to: tuple[float, ...]) -> float:
    z, y, x = points[point, 0] - to[0], points[point, 1] - to[1], points[point, 2] - to[2]
    return float(z * z + y * y + x * x)
