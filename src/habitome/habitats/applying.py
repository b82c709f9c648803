"""Every lesion of a cohort labelled, pictured and retested: by one model, or each by its own."""

from collections.abc import Sequence

from habitome.cohort import Cohort, Failure, Task
from habitome.errors import InputError
from habitome.habitats.findings import Findings
from habitome.habitats.labelling import paint_supervoxels, retest_dice, summarise_retest
from habitome.habitats.lesions import lesion_tasks, summarise_lesions
from habitome.habitats.model import HabitatModel, describe
from habitome.habitats.options import HabitatOptions
from habitome.habitats.per_lesion import cluster_lesion, describe_own_habitats, retest_own_habitats
from habitome.habitats.recipe import Recipe
from habitome.habitats.result import Habitats

_MOST_SHOWN = 48  # scans in the report's viewer
_NO_RETEST = "Its stability is unknown. "


def apply_model(
    cohort: Cohort,
    model: HabitatModel,
    *,
    recipe: Recipe | None = None,
    rival: HabitatModel | None = None,
    stability: bool = True,
    seed: int = 0,
) -> Habitats:
    """Label every lesion. The summaries of `recipe` are kept already; `rival` is the model without the screen."""
    cohort, recipe = cohort.afresh(), recipe or model.recipe
    models = [model, rival] if rival else [model]
    findings, lesions = Findings(cohort, recipe), lesion_tasks(cohort, recipe)

    labels = {}  # of each lesion's supervoxels, by each model
    for row, summary in summarise_lesions(cohort, recipe):
        try:
            remark = model.unlike(summary)
        except InputError as error:
            cohort.fail(row, str(error))
            continue
        if remark:
            cohort.say_once(str(Failure(row.subject, row.lesion, remark)))
        findings.describe(row, describe(summary, model), [remark, *cohort.cautions_of(row), *summary.notes])
        labels[row] = [each.label(summary) for each in models]

    painting = [
        Task(row, paint_supervoxels, (lesions[row].scans, lesions[row].supervoxels, own[0], _is_shown(number, recipe)))
        for number, (row, own) in enumerate(labels.items())
    ]
    for painted, pictures in cohort.run(painting, "Mapping habitats"):
        findings.add_pictures(lesions[painted.row].rows, pictures)

    retesting = [
        Task(row, summarise_retest, (each.scans, each.supervoxels, each.rescans, recipe.channels, seed), _NO_RETEST)
        for row, each in lesions.items()
        if stability and row in labels
    ]
    for task, retest in cohort.run(retesting, "Retesting lesions"):
        dice = [retest_dice(own, retest, each) for own, each in zip(labels[task.row], models, strict=True)]
        findings.add_dice(task.row, dice, rescanned=any(lesions[task.row].rescans))
    return findings.result(model, seed)


def cluster_each(cohort: Cohort, recipes: Sequence[Recipe], options: HabitatOptions) -> Habitats:
    """Cluster every lesion alone, on the first recipe. A second is compared with it."""
    cohort, recipe, seed = cohort.afresh(), recipes[0], options.seed
    findings, lesions = Findings(cohort, recipe), lesion_tasks(cohort, recipe)
    clustering = {
        row: Task(row, cluster_lesion, (lesion.scans, tuple(recipes), options.habitats, seed))
        for row, lesion in lesions.items()
    }
    describing = [
        Task(row, describe_own_habitats, (lesions[row].scans, clustered, _is_shown(number, recipe)))
        for number, (row, clustered) in enumerate(clustering.items())
    ]
    retesting = []
    for task, described in cohort.run(describing, "Clustering lesions"):
        row, lesion = task.row, lesions[task.row]
        findings.describe(row, described.descriptors, described.notes)
        findings.add_pictures(lesion.rows, described.pictures)
        if described.bic.size:
            findings.bic_curves.append(described.bic)
        if options.stability:
            arguments = lesion.scans, lesion.rescans, clustering[row], seed
            retesting.append(Task(row, retest_own_habitats, arguments, _NO_RETEST))
    for retested, dice in cohort.run(retesting, "Retesting lesions"):
        findings.add_dice(retested.row, dice, rescanned=any(lesions[retested.row].rescans))
    return findings.result(None, seed)


def _is_shown(number: int, recipe: Recipe) -> bool:
    return number * len(recipe.channels) < _MOST_SHOWN
