"""`baguan downscale`: with a config's super-resolution models, or with those of a finished forecaster."""

from pathlib import Path
from typing import Any

import safetensors.torch

from baguan.storage.errors import BaguanError
from baguan.storage.fingerprint import fingerprint
from baguan.tasks.config.loading import checked, default_runtime
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.settings import Runtime
from baguan.tasks.core.stages import Stage
from baguan.tasks.forecast.downscaling import Downscaling
from baguan.tasks.forecast.products import format_of
from baguan.tasks.forecast.settings import Product
from baguan.tasks.graph.destinations import require_harmless
from baguan.tasks.graph.models import chosen_model, own_model
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.model.exported import FinishedModel
from baguan.tasks.model.files import WEIGHTS


def _attributes(label: str, model_id: str) -> dict[str, Any]:
    title = "Super-resolved by Baguan" + (", with models of a SIMULATED atmosphere" if label == "simulated" else "")
    return {"title": title, "data": label, "baguan_model": model_id}


def downscaling_of(model: FinishedModel, runtime: Runtime) -> Downscaling:
    statics = safetensors.torch.load(model.main.read(WEIGHTS))["statics"].clone()
    attributes = _attributes(model.about.stored["data"], model.id)
    return Downscaling(model.downscalers, model.about.channels, statics, attributes, runtime)


def _own(pipeline: Pipeline) -> Downscaling:
    """It needs no forecaster."""
    recipe = pipeline.recipe
    if pipeline.obstacle(Stage.SUPERRES) or not (recipe.superres and pipeline.is_done([Stage.SUPERRES])):
        raise BaguanError(
            "There are no finished super-resolution models for these settings. They need a `coarse` and a `fine` "
            "source, and `baguan run --until superres` trains them."
        )
    files, own = {job.channel.name: job.output for job in recipe.superres}, own_model(pipeline)
    name = own.id if own else fingerprint([job.behaviour() for job in recipe.superres])
    attributes = _attributes(recipe.experiment.data_label, name)
    return Downscaling(
        files, pipeline.channels, recipe.statistics.statics_on_device, attributes, pipeline.config.runtime
    )


def downscale(
    pipeline: Pipeline | None,
    choice: str | None,
    coarse: str,
    out: Path,
    product: dict[str, Any],
    reporter: Reporter,
) -> None:
    """`choice` is as for `chosen_model`, and `product` holds the keys of a `Product` but for its format."""
    settings, config = (
        checked(Product, "the options", format=format_of(out), **product),
        pipeline.config if pipeline else None,
    )
    require_harmless(out, config, {"FILE": coarse, "--model": choice, "--sites": settings.sites})
    if pipeline and not choice:
        _own(pipeline).write(coarse, pipeline.config.catalogue(), settings, out, reporter)
        return
    model = chosen_model(pipeline, choice)
    downscaling = downscaling_of(model, config.runtime if config else default_runtime())
    downscaling.write(coarse, config.catalogue() if config else model.catalogue(), settings, out, reporter)
