"""The features' names, which are PyRadiomics' own, and how users ask for them."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import NamedTuple

from habitome.errors import InputError, listed


def _named(feature_class: str, names: str) -> tuple[str, ...]:
    return tuple("" if name == "-" else f"original_{feature_class}_{name}" for name in names.split())


# What each module of this package computes, in the order of its results. A dash marks a result with no name.
FEATURES_BY_MODULE = {
    "firstorder": _named(
        "firstorder",
        """Minimum Maximum Range Mean Variance Skewness Kurtosis MeanAbsoluteDeviation Energy TotalEnergy
        RootMeanSquared 10Percentile Median 90Percentile InterquartileRange RobustMeanAbsoluteDeviation""",
    ),
    "histogram": _named("firstorder", "Entropy Uniformity"),
    "glcm": _named(
        "glcm",
        """JointAverage SumAverage SumSquares Autocorrelation Correlation ClusterTendency ClusterShade
        ClusterProminence Contrast DifferenceAverage DifferenceVariance Id Idn Idm Idmn InverseVariance
        JointEntropy SumEntropy DifferenceEntropy Imc1 Imc2 JointEnergy MaximumProbability""",
    ),
    "mcc": _named("glcm", "MCC"),
    "glrlm": _named(
        "glrlm",
        """ShortRunEmphasis LongRunEmphasis LowGrayLevelRunEmphasis HighGrayLevelRunEmphasis
        ShortRunLowGrayLevelEmphasis ShortRunHighGrayLevelEmphasis LongRunLowGrayLevelEmphasis
        LongRunHighGrayLevelEmphasis GrayLevelNonUniformity GrayLevelNonUniformityNormalized RunLengthNonUniformity
        RunLengthNonUniformityNormalized GrayLevelVariance RunVariance RunEntropy RunPercentage""",
    ),
    "glszm": _named(
        "glszm",
        """SmallAreaEmphasis LargeAreaEmphasis LowGrayLevelZoneEmphasis HighGrayLevelZoneEmphasis
        SmallAreaLowGrayLevelEmphasis SmallAreaHighGrayLevelEmphasis LargeAreaLowGrayLevelEmphasis
        LargeAreaHighGrayLevelEmphasis GrayLevelNonUniformity GrayLevelNonUniformityNormalized SizeZoneNonUniformity
        SizeZoneNonUniformityNormalized GrayLevelVariance ZoneVariance ZoneEntropy ZonePercentage""",
    ),
    "gldm": _named(
        "gldm",
        """SmallDependenceEmphasis LargeDependenceEmphasis LowGrayLevelEmphasis HighGrayLevelEmphasis
        SmallDependenceLowGrayLevelEmphasis SmallDependenceHighGrayLevelEmphasis LargeDependenceLowGrayLevelEmphasis
        LargeDependenceHighGrayLevelEmphasis GrayLevelNonUniformity - DependenceNonUniformity
        DependenceNonUniformityNormalized GrayLevelVariance DependenceVariance DependenceEntropy -""",
    ),
    "ngtdm": _named("ngtdm", "Coarseness Contrast Busyness Complexity Strength"),
}
CLASSES = ("firstorder", "glcm", "glrlm", "glszm", "gldm", "ngtdm")


class Feature(NamedTuple):
    """A feature's full name in its parts: the image that it is read from, its class and its own name.

    >>> feature = Feature.named("original_ngtdm_Coarseness")
    >>> feature.feature_class, feature.counts_voxels, str(feature)
    ('ngtdm', True, 'original_ngtdm_Coarseness')
    """

    image: str
    feature_class: str
    name: str

    @classmethod
    def named(cls, full_name: str) -> "Feature":
        return cls(*full_name.rsplit("_", 2))

    def __str__(self) -> str:
        return "_".join(self)

    @property
    def is_average(self) -> bool:
        """An average over voxels or pairs, which a kernel that is cut short estimates without bias."""
        return self._is_among(_AVERAGES)

    @property
    def counts_voxels(self) -> bool:
        """It grows or shrinks with the number of voxels in the kernel."""
        return self._is_among(_COUNTING)

    @property
    def is_relative(self) -> bool:
        """It depends on the lesion's darkest voxel or number of grey levels, not only on the tissue."""
        return self._is_among(_RELATIVE)

    def _is_among(self, names_by_class: Mapping[str, str]) -> bool:
        return self.name in names_by_class.get(self.feature_class, "").split()


_AVERAGES = {
    "firstorder": "Mean Median RootMeanSquared",
    "glcm": "Contrast DifferenceAverage Id Idm InverseVariance",
}
_COUNTING = {
    "firstorder": "Energy TotalEnergy",
    "glrlm": "GrayLevelNonUniformity RunLengthNonUniformity",
    "glszm": "GrayLevelNonUniformity SizeZoneNonUniformity",
    "gldm": "GrayLevelNonUniformity DependenceNonUniformity",
    "ngtdm": "Coarseness",
}
_RELATIVE = {
    "glcm": "Autocorrelation Idmn Idn JointAverage SumAverage",
    "glrlm": """LowGrayLevelRunEmphasis HighGrayLevelRunEmphasis ShortRunLowGrayLevelEmphasis
        ShortRunHighGrayLevelEmphasis LongRunLowGrayLevelEmphasis LongRunHighGrayLevelEmphasis""",
    "glszm": """LowGrayLevelZoneEmphasis HighGrayLevelZoneEmphasis SmallAreaLowGrayLevelEmphasis
        SmallAreaHighGrayLevelEmphasis LargeAreaLowGrayLevelEmphasis LargeAreaHighGrayLevelEmphasis""",
    "gldm": """LowGrayLevelEmphasis HighGrayLevelEmphasis SmallDependenceLowGrayLevelEmphasis
        SmallDependenceHighGrayLevelEmphasis LargeDependenceLowGrayLevelEmphasis
        LargeDependenceHighGrayLevelEmphasis""",
    "ngtdm": "Busyness",
}


def feature_class(name: str) -> str:
    return Feature.named(name).feature_class


def short_name(name: str) -> str:
    """A name as reports show it.

    >>> short_name("original_glcm_Contrast")
    'glcm Contrast'
    """
    return name.removeprefix("original_").replace("_", " ")


def depends_on_bins(name: str) -> bool:
    return name not in FEATURES_BY_MODULE["firstorder"]


FEATURE_NAMES = tuple(
    sorted(
        (name for names in FEATURES_BY_MODULE.values() for name in names if name),
        key=lambda name: (CLASSES.index(feature_class(name)), name),
    )
)
# MCC costs more than the other 92 together, so it comes only by its own name or with "all".
_DEFAULT = tuple(name for name in FEATURE_NAMES if name not in FEATURES_BY_MODULE["mcc"])


def select_features(features: str | Iterable[str] | None) -> tuple[str, ...]:
    """The full names of the features asked for by name, by class or as "all", in any case.

    >>> select_features("glcm_contrast, Mean")
    ('original_glcm_Contrast', 'original_firstorder_Mean')
    """
    if features is None:
        return _DEFAULT
    requests = ",".join([features] if isinstance(features, str) else features).split(",")
    chosen = dict.fromkeys(name for request in requests if request.strip() for name in _matching(request.strip()))
    if not chosen:
        raise InputError(f"No feature was asked for. Name features, or classes among {listed(CLASSES)}.")
    return tuple(chosen)


@lru_cache(maxsize=512)
def _matching(request: str) -> tuple[str, ...]:
    word = request.lower().replace(" ", "_").removeprefix("original_")
    if word == "all":
        return FEATURE_NAMES
    if word in CLASSES:
        return tuple(name for name in _DEFAULT if feature_class(name) == word)
    matches = tuple(name for name in FEATURE_NAMES if name.lower().endswith(f"_{word}"))
    if len(matches) > 1:
        raise InputError(f"Several features are called {request!r}: {listed(matches)}. Give the full name.")
    if not matches:
        by_word = {name.lower().split("_", 1 if "_" in word else 2)[-1]: name for name in FEATURE_NAMES}
        hint = "".join(f" Did you mean {by_word[close]}?" for close in get_close_matches(word, by_word, n=1))
        raise InputError(f"There is no feature or class {request!r}.{hint} The classes are {listed(CLASSES)}.")
    return matches
