"""`baguan export` and `baguan promote`."""

import tempfile
from pathlib import Path

import yaml

from baguan.storage.errors import BaguanError
from baguan.storage.periods import format_time, now
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.forecast.products import ProductWriter
from baguan.tasks.forecast.promotion import own_promotions
from baguan.tasks.graph.destinations import require_harmless
from baguan.tasks.graph.forecast import initial_conditions, trained_model
from baguan.tasks.graph.orphans import orphaned_model
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.model.exported import FinishedModel, is_exported
from baguan.tasks.verify.scorecard import SCORES


def _export(pipeline: Pipeline, path: Path, reporter: Reporter) -> FinishedModel:
    config, trained = pipeline.config, trained_model(pipeline)
    settings = config.shareable()
    credits = list(dict.fromkeys(ingest.source.settings.credit for ingest in pipeline.ingests.values()))
    credits += ["the data of the model that it was fine-tuned from"] * bool(config.start_from)
    usual = {"initial": config.initial, "forecasts": config.boundary.forecasts}
    origins = {
        key: {"source": one.source}
        for key, one in usual.items()
        if one and one.source in ("opendata", "cds", "mars", "ncar")
    }
    extras = {
        "config.yaml": yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode(),
        "CREDITS.txt": "".join(["This model was trained on:\n", *(f"- {credit}\n" for credit in credits)]).encode(),
    }
    if not (pipeline.obstacle(Stage.EVALUATE) or orphaned_model(pipeline)) and pipeline.scorecard.state() == "done":
        extras[SCORES] = pipeline.scorecard.output.read(SCORES)
    else:
        reporter.warn("The model has not been scored, so it goes without scores. `baguan run` makes them.")
    model = FinishedModel(
        trained.files, trained.pruning, {"name": config.name, "credits": credits, "origins": origins}
    )
    model.export(path, extras)
    return model


def export(pipeline: Pipeline, out: Path, reporter: Reporter) -> str:
    """Returns the model's id."""
    require_harmless(out, pipeline.config)
    if out.exists() and not is_exported(str(out.resolve())):
        raise BaguanError(f"{out} exists, and is no exported model. Choose another `--out`.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as folder:
        model = _export(pipeline, unfinished := Path(folder) / out.name, reporter)
        unfinished.replace(out)
    return model.id


def roll_back(pipeline: Pipeline) -> str:
    """Returns the id of the model that is in use again."""
    return own_promotions(pipeline.root, pipeline.project).roll_back()


def promote(pipeline: Pipeline, reporter: Reporter) -> str:
    """Returns the model's id. What would fail every scheduled forecast fails here."""
    promotions = own_promotions(pipeline.root, pipeline.project)
    about = trained_model(pipeline).about
    operations = pipeline.config.operations
    for product in operations.products.values():
        ProductWriter(product, about.channels, about.grid)
    conditions = initial_conditions(pipeline, about.grid, about.channels)
    conditions.require_inputs(reporter)
    if (latest := conditions.latest()) is not None and latest < now() - operations.max_age_hours:
        reporter.warn(
            f"Scheduled forecasts will be missed while the newest analysis is of {format_time(latest)}. See "
            "`initial`."
        )
    with tempfile.TemporaryDirectory(prefix="baguan-") as folder:
        model = _export(pipeline, exported := Path(folder) / "model.zip", reporter)
        pipeline.project.register(pipeline.root)
        promotions.promote(model.id, exported, pipeline.project.file)
    return model.id
