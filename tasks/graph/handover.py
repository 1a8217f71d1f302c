"""`baguan export` and `baguan promote`."""

import tempfile
from dataclasses import replace
from pathlib import Path

import yaml

from baguan.storage.errors import BaguanError
from baguan.storage.periods import format_time, now
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.forecast.making import model_with_members
from baguan.tasks.forecast.products import ProductWriter, appearing_whole
from baguan.tasks.forecast.promotion import own_promotions
from baguan.tasks.graph.destinations import require_harmless
from baguan.tasks.graph.forecast import initial_conditions
from baguan.tasks.graph.models import chosen_model, own_model, stored_models
from baguan.tasks.graph.orphans import orphaned_model
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.model.custom import require_trusted
from baguan.tasks.model.exported import FinishedModel, is_exported
from baguan.tasks.verify.scorecard import SCORES


def _export(pipeline: Pipeline, trained: FinishedModel, path: Path, reporter: Reporter) -> FinishedModel:
    """The config's settings go with the model only if they are those that made it."""
    config, is_own = pipeline.config, (own := own_model(pipeline)) and own.id == trained.id
    credits = list(dict.fromkeys(ingest.source.settings.credit for ingest in pipeline.ingests.values()))
    credits += ["the data of the model that it was fine-tuned from"] * bool(config.start_from)
    usual = {"initial": config.initial, "forecasts": config.boundary.forecasts}
    origins = {
        key: one.model_dump(include={"source", "model"})
        for key, one in usual.items()
        if one and one.source in ("opendata", "cds", "mars", "ncar")
    }
    extras = {
        "CREDITS.txt": "".join(["This model was trained on:\n", *(f"- {credit}\n" for credit in credits)]).encode()
    }
    if is_own:
        extras["config.yaml"] = yaml.safe_dump(config.shareable(), sort_keys=False, allow_unicode=True).encode()
    scorable = is_own and not (pipeline.obstacle(Stage.EVALUATE) or orphaned_model(pipeline))
    if scorable and pipeline.scorecard.state() == "done":
        extras[SCORES] = pipeline.scorecard.output.read(SCORES)
    elif not is_own and (stored := stored_models(pipeline.root).get(trained.id)) and stored.scorecard:
        extras[SCORES] = stored.scorecard.read(SCORES)
    else:
        reporter.warn("The model has not been scored, so it goes without scores. `baguan run` makes them.")
    if config.calibration and not trained.calibration:
        reporter.warn(
            "The model goes without a calibration of its sites. `baguan run` makes that of this config's model."
        )
    model = replace(
        trained,
        notes={
            "name": config.name,
            "credits": credits,
            "origins": origins,
            "orography": trained.notes.get("orography"),
        },
    )
    model.export(path, extras)
    return model


def export(
    pipeline: Pipeline, out: Path, reporter: Reporter, choice: str | None = None, superres: bool = True
) -> str:
    """Returns the model's id. `choice` is as for `chosen_model`."""
    require_harmless(out, pipeline.config)
    if out.exists() and not is_exported(str(out.resolve())):
        raise BaguanError(f"{out} exists, and is no exported model. Choose another `--out`.")
    model = chosen_model(pipeline, choice)
    with appearing_whole(out) as unfinished:
        return _export(pipeline, model if superres else replace(model, downscalers={}), unfinished, reporter).id


def roll_back(pipeline: Pipeline) -> str:
    """Returns the id of the model that is in use again."""
    return own_promotions(pipeline.root, pipeline.project).roll_back()


def promote(pipeline: Pipeline, reporter: Reporter, choice: str | None = None) -> str:
    """Returns the model's id. What would fail every scheduled forecast fails here."""
    promotions = own_promotions(pipeline.root, pipeline.project)
    about = (model := replace(chosen_model(pipeline, choice), downscalers={})).about
    require_trusted(about.architecture.network.custom, pipeline.config.runtime)
    operations = pipeline.config.operations
    for product in operations.products.values():
        ProductWriter(product, about.channels, about.grid)
        if product.of_ensemble:
            model_with_members(model, product)
    conditions = initial_conditions(pipeline, about.grid, about.channels)
    conditions.require_inputs(reporter)
    if (latest := conditions.latest()) is not None and latest < now() - operations.max_age_hours:
        reporter.warn(
            f"Scheduled forecasts will be missed while the newest analysis is of {format_time(latest)}. See "
            "`initial`."
        )
    with tempfile.TemporaryDirectory(prefix="baguan-") as folder:
        _export(pipeline, model, exported := Path(folder) / "model.zip", reporter)
        pipeline.project.register(pipeline.root)
        promotions.promote(model.id, exported, pipeline.project.file)
    return model.id
