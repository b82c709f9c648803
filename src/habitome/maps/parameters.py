"""PyRadiomics parameter files. A setting is either honoured or refused by name."""

import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from habitome.errors import InputError, listed
from habitome.preparation.pyradiomics import Preprocessing
from habitome.texture import FEATURE_NAMES, TextureSettings, feature_class

MAX_BYTES = 100_000
# In the order of SimpleITK's numbers for them, which a file may give in their place.
_INTERPOLATORS = (
    "sitkNearestNeighbor",
    "sitkLinear",
    "sitkBSpline",
    "sitkGaussian",
    "sitkLabelGaussian",
    "sitkHammingWindowedSinc",
    "sitkCosineWindowedSinc",
    "sitkWelchWindowedSinc",
    "sitkLanczosWindowedSinc",
    "sitkBlackmanWindowedSinc",
)


@dataclass(frozen=True)
class Parameters:
    """What a parameter file asks for. The defaults stand for no file at all."""

    texture: TextureSettings = field(default_factory=TextureSettings)
    features: tuple[str, ...] | None = None
    preprocessing: Preprocessing | None = None
    label: int | None = None
    background: float = 0.0
    notes: tuple[str, ...] = ()


def _one_of(*choices: object) -> Callable[[Any], Any]:
    return lambda value: choices[choices.index(value)]


def _number(value: Any, least: float = -math.inf, most: float = 1e30) -> float:
    # YAML 1.1 reads 1e-3 as text.
    if isinstance(value, bool) or not max(least, -most) <= float(value) <= most:
        raise ValueError
    return float(value)


def _positive(value: Any) -> float:
    return _number(value, least=1e-30)


def _whole(value: Any) -> int:
    if _number(value, least=0) % 1:
        raise ValueError
    return int(value)


def _numbers(value: Any, lengths: tuple[int, ...], least: float = -math.inf) -> tuple[float, ...]:
    if not isinstance(value, list) or len(value) not in lengths:
        raise ValueError
    return tuple(_number(item, least) for item in value)


def _spacing(value: Any) -> tuple[float, ...]:
    return (*_numbers(value, (2, 3), least=0), 0.0)[2::-1]


def _background(value: Any) -> float:
    return math.nan if math.isnan(float(value)) else _number(value)


_flag = _one_of(False, True)
_interpolator = {name: name for name in _INTERPOLATORS} | dict(enumerate(_INTERPOLATORS, 1))
# Each setting's name here, and the function that checks its value.
_TEXTURE: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "kernelRadius": ("radius", _whole),
    "binWidth": ("bin_width", _positive),
    "binCount": ("bin_count", _whole),
    "maskedKernel": ("masked_kernel", _flag),
    "voxelArrayShift": ("intensity_shift", _number),
    "force2D": ("flat", _flag),
    "force2Ddimension": ("plane", _one_of(0, 1, 2)),
}
_PREPROCESSING: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "normalize": ("normalise", _flag),
    "normalizeScale": ("scale", _positive),
    "removeOutliers": ("outliers", _positive),
    "resampledPixelSpacing": ("spacing", _spacing),
    "interpolator": ("interpolator", _interpolator.__getitem__),
    "padDistance": ("padding", _whole),
    "preCrop": ("crop", _flag),
    "resegmentRange": ("resegment_range", lambda value: _numbers(value, (1, 2))),
    "resegmentMode": ("resegment_mode", _one_of("absolute", "relative", "sigma")),
    "minimumROISize": ("least_voxels", _whole),
    "minimumROIDimensions": ("least_dimensions", _one_of(1, 2, 3)),
}
_OTHER: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "label": ("label", _whole),
    "initValue": ("background", _background),
}
# These cannot change a map: masks are always aligned, and no value depends on a batch.
_WITHOUT_EFFECT = {"additionalInfo", "correctMask", "geometryTolerance", "resegmentShape", "voxelBatch"}
_ONLY_VALUE = {"distances": [1], "symmetricalGLCM": True, "weightingNorm": None, "gldm_a": 0, "label_channel": 0}
_SECTIONS = ("setting", "voxelSetting", "imageType", "featureClass")


def read_parameters(path: Path) -> Parameters:
    content = _load(path)
    try:
        return _parameters(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _load(path: Path) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            if len(set(keys)) < len(keys):
                raise InputError(f"{path} gives {max(keys, key=keys.count)} twice. Keep one.")
            return super().construct_mapping(node, deep)

    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is missing or over {MAX_BYTES:,} bytes. Give a PyRadiomics parameter file.")
    try:
        return yaml.load(path.read_bytes().decode("utf-8-sig", "replace").expandtabs(), Loader)
    except (yaml.YAMLError, RecursionError) as error:
        line = f" (see line {mark.line + 1})" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(
            f"{path} is not valid YAML or JSON in UTF-8{line}. Give a PyRadiomics parameter file."
        ) from None


def _parameters(content: Any) -> Parameters:
    if not isinstance(content, dict) or not content:
        raise InputError(f"this is not a PyRadiomics parameter file, which has the sections {listed(_SECTIONS)}.")
    general, voxel, image_types, classes = (_section(content, name) for name in _SECTIONS)
    original = _section(image_types, "Original")
    settings = {**general, **voxel, **original}
    known = {*_TEXTURE, *_PREPROCESSING, *_OTHER, *_WITHOUT_EFFECT, *_ONLY_VALUE}
    refused = [
        *(f"the section {name}" for name in content if name not in _SECTIONS),
        *(f"the image type {name}" for name in image_types if name != "Original"),
        *(f"{name} under Original" for name in original if name in _PREPROCESSING or name == "label"),
        *(name for name, value in settings.items() if name not in known),
        *(f"{name} other than {only}" for name, only in _ONLY_VALUE.items() if settings.get(name) not in (only, None)),
    ]
    if refused:
        raise InputError(f"Habitome does not implement {listed(refused, most=30)}. Remove that from the file.")
    texture, steps = _values(settings, _TEXTURE), _values(settings, _PREPROCESSING)
    plane = texture.pop("plane", 0)
    if settings.get("interpolator", "") is None and "spacing" in steps:
        raise InputError("interpolator is empty, which turns resampledPixelSpacing off. Name one, or remove both.")
    shapes = [name for name in classes if name in ("shape", "shape2D")]
    return Parameters(
        TextureSettings(plane=plane if texture.pop("flat", False) else None, **texture),
        _features({name: chosen for name, chosen in classes.items() if name not in shapes})
        if classes
        else FEATURE_NAMES,
        Preprocessing(**steps),
        notes=tuple(f"The class {name} has no voxel maps and was skipped, as in PyRadiomics." for name in shapes),
        **_values(settings, _OTHER),
    )


def _section(content: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(section := content.get(name) or {}, dict):
        raise InputError(f"{name} must hold `name: value` lines. Check their colons and indentation.")
    return section


def _values(settings: Mapping[str, Any], known: Mapping[str, tuple[str, Callable[[Any], Any]]]) -> dict[str, Any]:
    values = {}
    for name, (ours, check) in known.items():
        if settings.get(name) is not None:
            try:
                values[ours] = check(settings[name])
            except (KeyError, OverflowError, TypeError, ValueError):
                shown = reprlib.repr(settings[name])[:80]
                raise InputError(f"{name} cannot be {shown}. Give a value that PyRadiomics allows.") from None
    return values


def _features(classes: Mapping[str, Any]) -> tuple[str, ...]:
    names = []
    for name, chosen in classes.items():
        if not (whole := [feature for feature in FEATURE_NAMES if feature_class(feature) == name]):
            raise InputError(f"there is no feature class {name}. Check its spelling.")
        if chosen and not (isinstance(chosen, list) and all(isinstance(item, str) for item in chosen)):
            raise InputError(f"the features of {name} must be a list of names, or be left out for all.")
        names += [f"original_{name}_{item}" for item in chosen] if chosen else whole
    if unknown := [name for name in names if name not in FEATURE_NAMES]:
        raise InputError(f"Habitome does not implement {listed(unknown)}. Remove that from the file.")
    if not names:
        raise InputError("featureClass names no feature that has a map. Add a class such as firstorder.")
    return tuple(names)
