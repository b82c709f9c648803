"""From a manifest and a choice of features to habitats."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from habitome.cohort import (
    Failure,
    Manifest,
    ManifestSource,
    Preparation,
    Runner,
    Survey,
    check_bin_width,
    default_bin_widths,
    read_manifest,
    require_one_scale,
    require_some,
    survey,
)
from habitome.errors import InputError, listed
from habitome.habitats.cohort import apply_model, cluster_each
from habitome.habitats.fitting import check_choices, draw_sample, fit_model
from habitome.habitats.model import HabitatModel, read_model
from habitome.habitats.recipe import INTENSITY, RADIUS, Channel, Recipe, chosen_features, reference_first
from habitome.habitats.result import Habitats
from habitome.habitats.summaries import summarise_lesions
from habitome.output import digest
from habitome.results import Run, stored_file
from habitome.screening import PreciseFeatures, Screen, ScreenOptions, read_precise, screen_cohort
from habitome.texture import TextureSettings, depends_on_bins


def fit_habitats(
    manifest: ManifestSource,
    *,
    precise: str | Path | Screen | PreciseFeatures | None = None,
    features: str | Iterable[str] | None = None,
    intensity: bool = False,
    model: str | Path | Habitats | HabitatModel | None = None,
    habitats: int | None = None,
    method: str | None = None,
    per_lesion: bool = False,
    stability: bool = True,
    compare_all: bool = False,
    radius: int | None = None,
    bin_width: float | None = None,
    spacing: float | None = None,
    normalise: bool = False,
    label: str | int | None = None,
    encoding: str | None = None,
    seed: int = 0,
    jobs: int | None = None,
    scheduler: str | None = None,
    keep: str | Path | None = None,
) -> Habitats:
    """Divide a cohort's lesions into habitats, describe them, and measure how well they survive a retest.

    They are made from the features of `precise` (a precise.json, or a screen's result), from `features` at `radius`
    and `bin_width`, or from plain `intensity`; with none of these the screen is run first. A saved `model` labels new
    patients instead. One model serves the cohort, by the `method` "kmeans" (the default) or "gmm", unless `per_lesion`
    asks for the published method (Prior et al. 2024, doi:10.1148/ryai.230118). `habitats` fixes their number, and
    `compare_all` also measures stability without the screen. Finished lesions are kept in the folder `keep`.

    Returns `Habitats`, with `.features`, `.stability`, `.model` and `.save(folder)`.

    >>> import tempfile
    >>> from habitome.synthetic import write_cohort
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     result = fit_habitats(write_cohort(folder, 2), features="Mean,glcm_Id", stability=False)
    >>> result.model.count
    3
    """
    options: dict[str, object] = {"precise": precise, "features": features, "intensity": intensity, "model": model}
    options |= {"method": method, "per_lesion": per_lesion, "compare_all": compare_all, "no_stability": not stability}
    options |= {"habitats": habitats, "radius": radius, "bin_width": bin_width}
    _refuse_conflicts([name for name, value in options.items() if value is not None and value is not False])
    check_choices(habitats, method or "kmeans")
    screening = ScreenOptions.checked(seed=seed)
    names = (INTENSITY,) if intensity else None if features is None else chosen_features(features)
    texture = TextureSettings(
        radius=RADIUS if radius is None else radius, bin_width=1 if bin_width is None else bin_width
    )
    files = {
        name: _file(name, value) for name in ("precise", "model") if isinstance(value := options[name], str | Path)
    }
    precise, model = _as_precise(precise), _as_model(model)
    preparation = _preparation(spacing, normalise, model.recipe.preparation if model else precise)
    cohort, screened = read_manifest(manifest, encoding=encoding, label=label), None
    with Runner.keeping(jobs, scheduler, keep) as runner:
        if model:
            _require_modalities(cohort, model.recipe)
        found = survey(cohort, runner, preparation)
        if model:
            result = apply_model(cohort, model, runner, stability=stability, seed=seed)
        else:
            if not per_lesion:
                require_one_scale(found)
            if names:
                recipe = _named_recipe(found, names, texture, bin_width, runner)
            else:
                if precise is None:
                    screened = screen_cohort(cohort, runner, found, screening, label=label)
                    precise = screened.precise
                recipe = _precise_recipe(found, precise, per_lesion, runner)
            recipes = [recipe, recipe.unscreened(as_published=per_lesion)] if compare_all else [recipe]
            if per_lesion:
                result = cluster_each(cohort, recipes, runner, habitats=habitats, stability=stability, seed=seed)
            else:
                result = _fit_and_apply(cohort, recipes, runner, habitats, method or "kmeans", stability, seed)
    source = "model" if model else "features" if names else "screen" if screened else "precise"
    record = {"source": source, "habitats": habitats, "per_lesion": per_lesion, "label": label, **files}
    inputs = {path: digest(path) for path in files.values()}
    run = Run("habitats", {**result.run.settings, **record}, {**cohort.inputs, **inputs})
    return replace(result, run=run, screen=screened)


_CONFLICTS = {
    "model": ("precise", "features", "intensity", "habitats", "method", "per_lesion", "compare_all"),
    "precise": ("features", "intensity"),
    "features": ("intensity",),
    "per_lesion": ("method",),
    "compare_all": ("no_stability",),
}


def _refuse_conflicts(given: list[str]) -> None:
    for name in given:
        if clashes := [other for other in _CONFLICTS.get(name, ()) if other in given]:
            flags = listed(f"--{option.replace('_', '-')}" for option in (name, clashes[0]))
            raise InputError(f"{flags} cannot be used together. Leave one out.")
    if {"radius", "bin_width"} & set(given) and "features" not in given:
        raise InputError("--radius and --bin-width go with --features. A screen or a model brings its own.")


def _file(name: str, path: str | Path) -> str:
    return str(stored_file(path, f"{name}.json").resolve())


def _as_precise(source: str | Path | Screen | PreciseFeatures | None) -> PreciseFeatures | None:
    if isinstance(source, Screen):
        return source.precise
    return read_precise(source) if isinstance(source, str | Path) else source


def _as_model(source: str | Path | Habitats | HabitatModel | None) -> HabitatModel | None:
    if not isinstance(source, Habitats):
        return read_model(source) if isinstance(source, str | Path) else source
    if source.model is None:
        raise InputError("These habitats were clustered per lesion, so they have no model. Fit without per_lesion.")
    return source.model


def _preparation(spacing: float | None, normalise: bool, saved: Preparation | PreciseFeatures | None) -> Preparation:
    if saved is None:
        return Preparation(1.0 if spacing is None else spacing, normalise)
    if spacing not in (None, saved.spacing) or (normalise and not saved.normalise):
        raise InputError(
            f"The saved features are for {saved.spacing:g} mm, {'' if saved.normalise else 'not '}normalised. "
            "Leave out --spacing and --normalise, or screen and fit again with them."
        )
    return Preparation(saved.spacing, saved.normalise)


def _require_modalities(cohort: Manifest, recipe: Recipe) -> None:
    needed, held = [channel.modality for channel in recipe.channels], cohort.modalities
    if not (set(needed) <= set(held) or (len(needed) == len(held) == 1 and "" in (*needed, *held))):
        raise InputError(
            f"The model was fitted on {listed(needed) or 'one unstated modality'}, but the manifest has "
            f"{listed(held) or 'no modality column'}. Correct its modality column, or fit a new model."
        )


def _modalities(found: Survey) -> list[str]:
    return reference_first(row.modality for row in (*found.profiles, *found.failures))


def _named_recipe(
    found: Survey, names: tuple[str, ...], texture: TextureSettings, bin_width: float | None, runner: Runner
) -> Recipe:
    channels = []
    for modality in _modalities(found):
        width = bin_width or default_bin_widths(found, modality)[0]
        binned = any(name != INTENSITY and depends_on_bins(name) for name in names)
        if binned and (warning := check_bin_width(found, modality, width)):
            runner.say_once(warning)
        channels.append(Channel(modality, names, replace(texture, bin_width=width)))
    return Recipe(tuple(channels), found.preparation)


def _precise_recipe(found: Survey, precise: PreciseFeatures, per_lesion: bool, runner: Runner) -> Recipe:
    sets = {modality: precise.of(modality) for modality in _modalities(found)}
    sets = {
        name: replace(one, bin_width=one.bin_width or default_bin_widths(found, name)[0]) for name, one in sets.items()
    }
    recipe = Recipe.from_precise(replace(precise, modalities=sets), as_published=per_lesion)
    for channel in recipe.channels:
        if channel.features == (INTENSITY,):
            scans = f"the {channel.modality} scans" if channel.modality else "these scans"
            runner.say_once(f"No precise feature of {scans} describes tissue, so plain intensity is used.")
    return recipe


def _fit_and_apply(
    cohort: Manifest,
    recipes: list[Recipe],
    runner: Runner,
    habitats: int | None,
    method: str,
    stability: bool,
    seed: int,
) -> Habitats:
    """The first recipe makes the habitats. A second makes a rival model with as many."""
    both = recipes[0].joined(recipes[-1])
    samples, failures, lesions = [], [], len(cohort.lesions())
    for task, outcome in summarise_lesions(cohort, both, runner):
        if isinstance(outcome, Failure):
            failures.append(outcome)
        else:
            samples.append(draw_sample(outcome, task.rows[0].subject, lesions))
    require_some(len(samples), failures)
    model = fit_model(samples, recipes[0], habitats=habitats, method=method, seed=seed)
    rival = fit_model(samples, recipes[1], habitats=model.count, method=method, seed=seed) if recipes[1:] else None
    return apply_model(cohort, model, runner, recipe=both, rival=rival, stability=stability, seed=seed)
