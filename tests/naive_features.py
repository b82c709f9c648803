"""The slow, obvious twin of `habitome.texture`: each kernel is cut out, and each matrix is built from nothing."""

import itertools
from collections import Counter

import numpy as np
from scipy import ndimage

SHIFTS = [shift for shift in itertools.product((-1, 0, 1), repeat=3) if any(shift)]
DIRECTIONS = [shift for shift in SHIFTS if shift > (0, 0, 0)]
EMPHASIS_NAMES = {
    "glrlm": ("ShortRun", "LongRun", "Run", "RunLength", "Run"),
    "glszm": ("SmallArea", "LargeArea", "Zone", "SizeZone", "Zone"),
    "gldm": ("SmallDependence", "LargeDependence", "", "Dependence", "Dependence"),
}


def naive_values(image, mask, settings, names, centres, voxel_volume=1.0):
    """Features by centres."""
    usable = mask
    if not settings.masked_kernel:
        low, high = np.argwhere(mask).min(axis=0), np.argwhere(mask).max(axis=0)
        usable = np.zeros_like(mask)
        usable[tuple(map(slice, np.maximum(low - settings.radius, 0), high + settings.radius + 1))] = True
    image = image.astype(float)
    if settings.bin_count:
        edges = np.linspace(image[usable].min(), image[usable].max(), settings.bin_count + 1)
        levels = np.digitize(image, edges[1:-1]) + 1 if edges[0] < edges[-1] else np.ones(image.shape, int)
    else:
        levels = (image // settings.bin_width - image[usable].min() // settings.bin_width + 1).astype(int)
    levels = np.where(usable, levels, 0)
    reach = np.array([0 if axis == settings.plane else settings.radius for axis in range(3)])
    columns = []
    for centre in centres:
        cut = tuple(map(slice, np.maximum(centre - reach, 0), centre + reach + 1))
        found = kernel_features(image[cut][usable[cut]], levels[cut], levels.max(), settings, voxel_volume)
        columns.append([found.get(name, np.nan) for name in names])
    return np.array(columns).T


def kernel_features(intensities, kernel, top_level, settings, voxel_volume):
    voxels = {tuple(place): int(kernel[tuple(place)]) for place in np.argwhere(kernel).tolist()}
    by_class = {
        "firstorder": first_order(intensities, kernel[kernel > 0], settings.intensity_shift, voxel_volume),
        "glcm": mean_over([glcm(pairs, top_level) for d in DIRECTIONS if (pairs := pairs_along(voxels, d))]),
        "glrlm": mean_over([emphasis("glrlm", runs(voxels, d)) for d in DIRECTIONS if shares_a_line(voxels, d)]),
        "glszm": emphasis("glszm", zones(kernel)),
        "gldm": emphasis("gldm", [(level, 1 + around(voxels, place).count(level)) for place, level in voxels.items()]),
        "ngtdm": ngtdm(voxels),
    }
    return {f"original_{kind}_{name}": value for kind, found in by_class.items() for name, value in found.items()}


def moved(place, shift, times=1):
    return (place[0] + times * shift[0], place[1] + times * shift[1], place[2] + times * shift[2])


def around(voxels, place):
    return [voxels[other] for shift in SHIFTS if (other := moved(place, shift)) in voxels]


def fractions(items):
    counts = np.array(list(Counter(items).values()))
    return counts / counts.sum()


def entropy(items):
    return -(fractions(items) * np.log2(fractions(items))).sum()


def mean_over(directions):
    return {name: np.mean([found[name] for found in directions]) for name in (directions[0] if directions else ())}


def first_order(x, levels, shift, voxel_volume):
    p10, p25, p50, p75, p90 = np.percentile(x, [10, 25, 50, 75, 90])
    robust, deviation, flat = x[(x >= p10) & (x <= p90)], x - x.mean(), x.min() == x.max()
    return {
        "10Percentile": p10,
        "90Percentile": p90,
        "Energy": ((x + shift) ** 2).sum(),
        "Entropy": entropy(levels),
        "InterquartileRange": p75 - p25,
        "Kurtosis": 0 if flat else (deviation**4).mean() / x.var() ** 2,
        "Maximum": x.max(),
        "Mean": x.mean(),
        "MeanAbsoluteDeviation": np.abs(deviation).mean(),
        "Median": p50,
        "Minimum": x.min(),
        "Range": np.ptp(x),
        "RobustMeanAbsoluteDeviation": np.abs(robust - robust.mean()).mean() if len(robust) else np.nan,
        "RootMeanSquared": np.sqrt(((x + shift) ** 2).mean()),
        "Skewness": 0 if flat else (deviation**3).mean() / x.std() ** 3,
        "TotalEnergy": ((x + shift) ** 2).sum() * voxel_volume,
        "Uniformity": (fractions(levels) ** 2).sum(),
        "Variance": x.var(),
    }


def pairs_along(voxels, direction):
    pairs = [(level, voxels[other]) for place, level in voxels.items() if (other := moved(place, direction)) in voxels]
    return pairs + [(j, i) for i, j in pairs]


def glcm(pairs, top_level):
    i, j = np.array(pairs, float).T
    d, centred = np.abs(i - j), i + j - 2 * i.mean()
    marginal, joint = entropy(i), entropy(pairs)
    levels = np.unique(i)
    matrix = np.zeros((len(levels), len(levels)))
    np.add.at(matrix, (np.searchsorted(levels, i), np.searchsorted(levels, j)), 1)
    conditional = matrix / matrix.sum(axis=1, keepdims=True)
    eigenvalues = np.sort(np.linalg.eigvals(conditional @ conditional).real)
    return {
        "Autocorrelation": (i * j).mean(),
        "ClusterProminence": (centred**4).mean(),
        "ClusterShade": (centred**3).mean(),
        "ClusterTendency": (centred**2).mean(),
        "Contrast": (d**2).mean(),
        "Correlation": ((i - i.mean()) * (j - j.mean())).mean() / i.var() if i.var() else 1,
        "DifferenceAverage": d.mean(),
        "DifferenceEntropy": entropy(d),
        "DifferenceVariance": d.var(),
        "Id": (1 / (1 + d)).mean(),
        "Idm": (1 / (1 + d**2)).mean(),
        "Idmn": (1 / (1 + (d / top_level) ** 2)).mean(),
        "Idn": (1 / (1 + d / top_level)).mean(),
        "Imc1": (joint - 2 * marginal) / marginal if marginal else 0,
        "Imc2": np.sqrt(max(1 - np.exp(-2 * (2 * marginal - joint)), 0)),
        "InverseVariance": (1 / d[d > 0] ** 2).sum() / len(d),
        "JointAverage": i.mean(),
        "JointEnergy": (fractions(pairs) ** 2).sum(),
        "JointEntropy": joint,
        "MCC": np.sqrt(max(eigenvalues[-2], 0)) if len(levels) > 1 else float(top_level == 1),
        "MaximumProbability": fractions(pairs).max(),
        "SumAverage": (i + j).mean(),
        "SumEntropy": entropy(i + j),
        "SumSquares": i.var(),
    }


def shares_a_line(voxels, direction):
    return any(moved(place, direction, times) in voxels for place in voxels for times in range(1, 21))


def runs(voxels, direction):
    return [
        (level, next(n for n in itertools.count(1) if voxels.get(moved(place, direction, n)) != level))
        for place, level in voxels.items()
        if voxels.get(moved(place, direction, -1)) != level
    ]


def zones(kernel):
    return [
        (level, size)
        for level in np.unique(kernel[kernel > 0])
        for size in np.bincount(ndimage.label(kernel == level, np.ones((3, 3, 3)))[0].ravel())[1:]
    ]


def emphasis(kind, items):
    small, large, item, size, noun = EMPHASIS_NAMES[kind]
    i, j = np.array(items, float).T
    return {
        f"{small}Emphasis": (1 / j**2).mean(),
        f"{large}Emphasis": (j**2).mean(),
        f"LowGrayLevel{item}Emphasis": (1 / i**2).mean(),
        f"HighGrayLevel{item}Emphasis": (i**2).mean(),
        f"{small}LowGrayLevelEmphasis": (1 / (i * j) ** 2).mean(),
        f"{small}HighGrayLevelEmphasis": ((i / j) ** 2).mean(),
        f"{large}LowGrayLevelEmphasis": ((j / i) ** 2).mean(),
        f"{large}HighGrayLevelEmphasis": ((i * j) ** 2).mean(),
        "GrayLevelNonUniformity": (fractions(i) ** 2).sum() * len(i),
        "GrayLevelNonUniformityNormalized": (fractions(i) ** 2).sum(),
        f"{size}NonUniformity": (fractions(j) ** 2).sum() * len(j),
        f"{size}NonUniformityNormalized": (fractions(j) ** 2).sum(),
        "GrayLevelVariance": i.var(),
        f"{noun}Variance": j.var(),
        f"{noun}Entropy": entropy(items),
        f"{noun}Percentage": len(j) / j.sum(),
    }


def ngtdm(voxels):
    counts, differences = Counter(voxels.values()), Counter()
    for place, level in voxels.items():
        differences[level] += abs(level - np.mean(around(voxels, place) or [level]))
    i, n, s = np.array([(level, count, differences[level]) for level, count in counts.items()]).T
    p, gap, distinct = n / n.sum(), np.abs(np.subtract.outer(i, i)), len(i)
    imbalance = np.abs(np.subtract.outer(i * n, i * n)).sum() / n.sum()
    return {
        "Coarseness": 1 / (p @ s) if s.any() else 1e6,
        "Contrast": p @ gap**2 @ p / (distinct * (distinct - 1)) * s.sum() / n.sum() if distinct > 1 else 0,
        "Busyness": p @ s / imbalance if imbalance else 0,
        "Complexity": (gap * np.add.outer(p * s, p * s) / np.add.outer(p, p)).sum() / n.sum(),
        "Strength": (np.add.outer(p, p) * gap**2).sum() / s.sum() if s.any() else 0,
    }
