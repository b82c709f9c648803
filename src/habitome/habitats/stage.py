"""From a manifest and a choice of features to habitats."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from habitome.cohort import (
    Cohort,
    CohortOptions,
    Manifest,
    ManifestSource,
    check_bin_width,
    default_bin_widths,
    open_cohort,
    require_one_scale,
)
from habitome.errors import InputError, listed
from habitome.habitats.applying import apply_model, cluster_each
from habitome.habitats.fitting import draw_sample, fit_model
from habitome.habitats.lesions import summarise_lesions
from habitome.habitats.model import MODEL_FORMAT, HabitatModel
from habitome.habitats.options import HabitatOptions
from habitome.habitats.recipe import INTENSITY, Channel, Recipe
from habitome.habitats.result import Habitats
from habitome.output import digest
from habitome.preparation import matching_modalities
from habitome.results import Run
from habitome.screening import PreciseFeatures, Screen, ScreenOptions, screen_cohort
from habitome.screening.precise import PRECISE_FORMAT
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
    seed: int = 0,
    **shared: Any,
) -> Habitats:
    """Divide a cohort's lesions into habitats, describe them, and measure how well they survive a retest.

    They are made from the features of `precise` (a precise.json, or a screen's result), from `features` at `radius`
    and `bin_width`, or from plain `intensity`; with none of these the screen is run first. A saved `model` labels new
    patients instead. One model serves the cohort, by the `method` "kmeans" (the default) or "gmm", unless `per_lesion`
    asks for the published method (Prior et al. 2024, doi:10.1148/ryai.230118). `habitats` fixes their number, and
    `compare_all` also measures stability without the screen. The `shared` keywords are those of `CohortOptions`.

    Returns `Habitats`, with `.features`, `.stability`, `.model` and `.save(folder)`.

    >>> import tempfile
    >>> from habitome.synthetic import write_cohort
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     result = fit_habitats(write_cohort(folder, 2), features="Mean,glcm_Id", stability=False)
    >>> result.model.count
    3
    """
    options = HabitatOptions(
        precise=precise,
        features=features,
        intensity=intensity,
        model=model,
        habitats=habitats,
        method=method,
        per_lesion=per_lesion,
        stability=stability,
        compare_all=compare_all,
        radius=radius,
        bin_width=bin_width,
        seed=seed,
    )
    cohort_options = CohortOptions(**shared)
    stage = _fit if model is None else _apply_saved
    result = stage(manifest, options, cohort_options)
    return replace(result, run=_record(result, options, cohort_options))


def _apply_saved(source: ManifestSource, options: HabitatOptions, shared: CohortOptions) -> Habitats:
    model = _saved_model(options.model)
    preparation, manifest = shared.preparation(model.recipe.preparation), shared.read_manifest(source)
    with open_cohort(manifest, preparation, shared) as cohort:
        _require_modalities(cohort.manifest, model.recipe)
        return apply_model(cohort, model, stability=options.stability, seed=options.seed)


def _fit(source: ManifestSource, options: HabitatOptions, shared: CohortOptions) -> Habitats:
    names, texture, screening = options.feature_names(), options.texture(), ScreenOptions.checked(seed=options.seed)
    precise, screen = _saved_precise(options.precise), None
    with open_cohort(source, shared.preparation(precise.preparation if precise else None), shared) as cohort:
        if not options.per_lesion:
            require_one_scale(cohort)
        if names:
            recipe = _named_recipe(cohort, names, texture, options.bin_width)
        else:
            if precise is None:
                screen = screen_cohort(cohort, screening, label=shared.label)
                precise = screen.precise
            recipe = _precise_recipe(cohort, precise, as_published=options.per_lesion)
        recipes = [recipe, recipe.unscreened(as_published=options.per_lesion)] if options.compare_all else [recipe]
        cluster = cluster_each if options.per_lesion else _cluster_together
        return replace(cluster(cohort, recipes, options), screen=screen)


def _cluster_together(cohort: Cohort, recipes: Sequence[Recipe], options: HabitatOptions) -> Habitats:
    """The first recipe makes the habitats. A second makes a rival model with as many."""
    both, lesions = recipes[0].joined(recipes[-1]), len(cohort.manifest.lesions())
    samples = [draw_sample(summary, row.subject, lesions) for row, summary in summarise_lesions(cohort, both)]
    method, seed = options.method or "kmeans", options.seed
    model = fit_model(samples, recipes[0], habitats=options.habitats, method=method, seed=seed)
    rival = fit_model(samples, recipes[1], habitats=model.count, method=method, seed=seed) if recipes[1:] else None
    return apply_model(cohort, model, recipe=both, rival=rival, stability=options.stability, seed=seed)


def _record(result: Habitats, options: HabitatOptions, shared: CohortOptions) -> Run:
    files = {}
    if isinstance(options.precise, str | Path):
        files["precise"] = str(PRECISE_FORMAT.path_in(options.precise))
    if isinstance(options.model, str | Path):
        files["model"] = str(MODEL_FORMAT.path_in(options.model))
    sources = {"model": options.model, "precise": options.precise, "screen": result.screen}
    source = next((name for name, given in sources.items() if given is not None), "features")
    settings = {"source": source, "habitats": options.habitats, "per_lesion": options.per_lesion, "label": shared.label}
    inputs = {path: digest(path) for path in files.values()}
    return Run("habitats", {**result.run.settings, **settings, **files}, {**result.run.inputs, **inputs})


def _saved_precise(source: str | Path | Screen | PreciseFeatures | None) -> PreciseFeatures | None:
    if isinstance(source, Screen):
        return source.precise
    return PRECISE_FORMAT.read(source) if isinstance(source, str | Path) else source


def _saved_model(source: str | Path | Habitats | HabitatModel | None) -> HabitatModel:
    if isinstance(source, str | Path):
        return MODEL_FORMAT.read(source)
    model = source.model if isinstance(source, Habitats) else source
    if model is None:
        raise InputError("These habitats were clustered per lesion, so they have no model. Fit without per_lesion.")
    return model


def _require_modalities(manifest: Manifest, recipe: Recipe) -> None:
    needed, held = recipe.modalities, manifest.modalities
    if len(matching_modalities(needed, held)) < len(needed):
        raise InputError(
            f"The model was fitted on {listed(needed) or 'one unstated modality'}, but the manifest has "
            f"{listed(held) or 'no modality column'}. Correct its modality column, or fit a new model."
        )


def _named_recipe(cohort: Cohort, names: tuple[str, ...], texture: TextureSettings, bin_width: float | None) -> Recipe:
    binned = any(name != INTENSITY and depends_on_bins(name) for name in names)
    channels = []
    for modality in cohort.modalities:
        width = bin_width or default_bin_widths(cohort, modality)[0]
        if binned and (warning := check_bin_width(cohort, modality, width)):
            cohort.say_once(warning)
        channels.append(Channel(modality, names, replace(texture, bin_width=width)))
    return Recipe(tuple(channels), cohort.preparation)


def _precise_recipe(cohort: Cohort, precise: PreciseFeatures, *, as_published: bool) -> Recipe:
    sets = {}
    for modality in cohort.modalities:
        screened = precise.of(modality)
        sets[modality] = replace(screened, bin_width=screened.bin_width or default_bin_widths(cohort, modality)[0])
    recipe = Recipe.from_precise(PreciseFeatures(sets, cohort.preparation), as_published=as_published)
    for channel in recipe.channels:
        if channel.features == (INTENSITY,):
            scans = f"the {channel.modality} scans" if channel.modality else "these scans"
            cohort.say_once(f"No precise feature of {scans} describes tissue, so plain intensity is used.")
    return recipe
