"""Finding a finished model: a config's own, one of a root's by its id, or one at a path."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from baguan.storage.errors import BaguanError
from baguan.storage.folder import Folder
from baguan.storage.outputs import Output
from baguan.tasks.core.stages import Stage
from baguan.tasks.forecast.promotion import Promotions, require_none_lost
from baguan.tasks.graph.orphans import orphaned_model
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.model.exported import FinishedModel, open_exported
from baguan.tasks.model.files import WEIGHTS, Description
from baguan.tasks.model.routes import Pruning
from baguan.tasks.training.lineage import Ancestor, folder_of
from baguan.tasks.verify.past import OPERATIONAL

PROMOTED = "promoted"
_USUAL_MEMBERS = 10


def trained_model(pipeline: Pipeline, downstream: str | None = None) -> FinishedModel:
    if obstacle := pipeline.obstacle(Stage.ROLLOUT):
        raise BaguanError(f"A forecaster needs {obstacle}. Add it, and train one with `baguan run`.")
    if not downstream and (orphan := orphaned_model(pipeline)):
        return orphan
    recipe = pipeline.recipe
    if not (jobs := recipe.downstream(downstream) if downstream else list(recipe.forecaster.jobs.values())):
        raise BaguanError(
            f"There is no {downstream} model. It needs `recipe: baguan`, and a place in `baguan.downstream`."
        )
    if any(job.state() != "done" for job in jobs):
        raise BaguanError(
            "There is no finished forecaster for these settings and data. `baguan run` trains it. "
            "`baguan models` lists those of other settings, which `--model` takes."
        )
    pruning = Pruning() if downstream else recipe.forecaster.pruning
    downscalers = {job.channel.name: job.output for job in recipe.superres if job.state() == "done"}
    calibrations = (
        {}
        if downstream
        else {name: job.output for name, job in pipeline.calibrations.items() if job.state() == "done"}
    )
    # For models from before their descriptions had it.
    notes, members = {"orography": jobs[0].experiment.orography_moments()}, None
    if not downstream and recipe.ensemble and recipe.ensemble.jobs[6].state() == "done":
        members = FinishedModel(
            {6: recipe.ensemble.jobs[6].output}, recipe.ensemble.pruning, calibration=calibrations.get("ensemble")
        )
    return FinishedModel(
        {job.architecture.lead_hours: job.output for job in jobs},
        pruning,
        notes,
        downscalers,
        members,
        calibrations.get(OPERATIONAL) or calibrations.get("forecaster"),
    )


class StoredModel(NamedTuple):
    """`output` is that of its main model, and `scorecard` the newest that it has."""

    model: FinishedModel
    output: Output
    scorecard: Output | None = None


def finished_outputs(root: Folder, stage: Stage, prefix: str = "") -> list[tuple[Output, dict[str, Any]]]:
    """With the inputs that decided each, oldest first."""
    outputs = (Output(root / stage / name, stage) for name in (root / stage).names() if name.startswith(prefix))
    found = [(output, manifest["inputs"]) for output in outputs if (manifest := output.manifest())]
    return sorted(found, key=lambda one: one[0].finished_at())


def _ensemble_of(forecaster: Output) -> FinishedModel | None:
    """The newest under its root, with as many members as it was last scored with."""
    root, weights = Folder(forecaster.folder.url.rsplit("/", 2)[0]), forecaster.digest(WEIGHTS)
    for output, inputs in reversed(finished_outputs(root, Stage.ENSEMBLE)):
        if inputs["starting weights"] == weights:
            scored = (own["model"] for _, own in finished_outputs(root, Stage.EVALUATE, "ensemble-"))
            counts = [pruning["members"] for parts, pruning, *_ in scored if parts[0][0] == output.digest(WEIGHTS)]
            return FinishedModel({6: output}, Pruning([_USUAL_MEMBERS, *counts][-1]))
    return None


def _with_companions(files: Mapping[int, Output], pruning: Pruning) -> FinishedModel:
    """With its super-resolution models and its ensemble, as far as they are under its root."""
    model = FinishedModel(files, pruning)
    lineage = Ancestor(model.main, model.about)
    found = {channel.name: lineage.made_with(f"superres {channel.name}") for channel in model.about.channels}
    downscalers = {name: one[1] for name, one in found.items() if one}
    return replace(model, downscalers=downscalers, ensemble_model=_ensemble_of(files[min(files)]))


def stored_models(root: Folder) -> dict[str, StoredModel]:
    """By id. Which models of several leads make one forecaster is known from its scoring."""
    rollouts = {output.digest(WEIGHTS): output for output, _ in finished_outputs(root, Stage.ROLLOUT)}
    cards = {
        inputs.get("forecaster"): card for card, inputs in finished_outputs(root, Stage.EVALUATE, "scorecard-")
    }
    order, found = list(cards.values()), list[tuple[dict[int, Output], Pruning, Output | None]]()
    for output in rollouts.values():
        if (architecture := Description.of(output).architecture).recipe == "baguanhr":
            found.append(({architecture.lead_hours: output}, Pruning(), None))
    for scored, inputs in finished_outputs(root, Stage.EVALUATE, "forecaster-"):
        parts, pruning, *_ = inputs["model"]
        if all(weights in rollouts for weights, _ in parts):
            files = {architecture["lead_hours"]: rollouts[weights] for weights, architecture in parts}
            found.append((files, Pruning(**pruning), cards.get(scored.digest())))
    models = {}
    for files, pruning, card in sorted(found, key=lambda one: order.index(one[2]) if one[2] else -1):
        model = _with_companions(files, pruning)
        models[model.id] = StoredModel(model, files.get(6) or files[min(files)], card)
    return models


def open_model(location: str, what: str = "`--model`") -> FinishedModel:
    """An exported file, a model's folder or a file in that. One lead's folder stands for all its leads."""
    location = location if "://" in location else str(Path(location).expanduser().absolute())
    if not (folder := folder_of(location)).fs.isdir(folder.url):
        return open_exported(location)
    main = Ancestor.at(location, what)
    assert isinstance(main.output, Output)
    if main.about.architecture.recipe != "baguanhr":
        for stored in reversed(stored_models(Folder(folder.url.rsplit("/", 2)[0])).values()):
            if stored.output.folder == folder:
                return stored.model
    return _with_companions({main.about.architecture.lead_hours: main.output}, Pruning())


def promotions_of(pipeline: Pipeline) -> Promotions:
    if not (promotions := Promotions(pipeline.root, pipeline.project.name)).history():
        require_none_lost(pipeline.root, pipeline.project)
    return promotions


def own_model(pipeline: Pipeline) -> FinishedModel | None:
    """That of the config's settings, if it is finished."""
    with contextlib.suppress(BaguanError):
        return trained_model(pipeline)
    return None


def chosen_model(pipeline: Pipeline | None, choice: str | None) -> FinishedModel:
    """`choice` is what `--model` takes: `promoted`, an id or its first characters, or a path."""
    is_id = bool(choice and re.fullmatch(r"[0-9a-f]{4,16}", choice) and not Path(choice).exists())
    if choice and choice != PROMOTED and not is_id:
        model = open_model(choice)
        own = own_model(pipeline) if pipeline and model.about.architecture.recipe != "baguanhr" else None
        return (
            own
            if own and own.main.digest(WEIGHTS) == model.main.digest(WEIGHTS) and isinstance(model.main, Output)
            else model
        )
    if not pipeline:
        raise BaguanError("Give a CONFIG, or an exported model with `--model FILE`.")
    if not choice:
        return trained_model(pipeline)
    if choice == PROMOTED:
        return open_exported(promotions_of(pipeline).location())
    promotions = Promotions(pipeline.root, pipeline.project.name)
    known = {
        name: open_exported(promotions.location(name)) for name in promotions.history() if name.startswith(choice)
    }
    known |= {name: stored.model for name, stored in stored_models(pipeline.root).items()}
    known |= {own.id: own} if (own := own_model(pipeline)) else {}
    if len(matching := [name for name in known if name.startswith(choice)]) != 1:
        raise BaguanError(
            f"{len(matching) or 'No'} models under {pipeline.root.url} have the id {choice}. "
            "`baguan models` lists them."
        )
    return known[matching[0]]
