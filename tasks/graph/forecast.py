"""`baguan forecast`: from a configuration's model, its promoted one, or an exported file alone."""

import errno
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from baguan.storage.errors import BaguanError
from baguan.storage.folder import Folder
from baguan.storage.grid import Grid
from baguan.storage.periods import format_time
from baguan.storage.series import Series
from baguan.storage.variables import Channel
from baguan.tasks.config.loading import checked, default_runtime, normalised
from baguan.tasks.config.yaml_text import parse_yaml
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.settings import Settings
from baguan.tasks.forecast.hindcast import hindcast_of, is_range, parse_starts
from baguan.tasks.forecast.initial import InitialConditions
from baguan.tasks.forecast.making import Forecasting, attributes_of, checked_states
from baguan.tasks.forecast.products import ProductWriter, appearing_whole, format_of
from baguan.tasks.forecast.settings import DriverSettings, OperationsSettings, Product
from baguan.tasks.forecast.writer import Forecast, States
from baguan.tasks.graph.destinations import require_harmless
from baguan.tasks.graph.models import PROMOTED, chosen_model, trained_model
from baguan.tasks.graph.pages import PAGES, page_of
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.ingest.fields import Recogniser
from baguan.tasks.ingest.past_forecasts import onto
from baguan.tasks.ingest.settings import FilesSettings
from baguan.tasks.ingest.source import SourceContext, no_secret
from baguan.tasks.ingest.sources import KINDS, AnySourceSettings
from baguan.tasks.model.custom import require_trusted
from baguan.tasks.model.exported import FinishedModel, is_exported
from baguan.tasks.model.fitness import Fitness
from baguan.tasks.model.rollout import Forcing, rollout
from baguan.tasks.statistics.fortnights import FORTNIGHT_HOURS, Fortnights
from baguan.tasks.training.baguan_stages import RegionalJob

_LONGEST_LEAD_DAYS = 366


@dataclass(frozen=True)
class Options:
    """As the command line has them. `product` holds the keys of a `Product` but for its format."""

    model: str | None = None
    source: str | None = None
    boundary: str | None = None
    downstream: str | None = None
    members: bool = False
    product: dict[str, Any] = field(default_factory=dict)
    every: str = "12h"
    trust_code: bool = False


def parse_lead(text: str, step_hours: int, option: str = "--lead") -> int:
    """In hours, from `72h`, `3d` or `72`."""
    match = re.fullmatch(r"(\d{1,6}) *([hd]?)", text.strip().lower())
    hours = int(match[1]) * (24 if match[2] == "d" else 1) if match else 0
    if not 0 < hours <= 24 * _LONGEST_LEAD_DAYS or hours % step_hours:
        raise BaguanError(
            f"`{option} {text}` must be a multiple of {step_hours} hours up to {_LONGEST_LEAD_DAYS} days, "
            "such as 72h or 3d."
        )
    return hours


def forecast_start(init: str, conditions: InitialConditions, max_age_hours: int, reporter: Reporter) -> int:
    if init.strip().lower() == "latest":
        return conditions.newest(max_age_hours, reporter)
    return parse_starts(init, 1, conditions.context.step_hours)[0]


def inputs_among(channels: Sequence[Channel]) -> list[Channel]:
    return [channel for channel in channels if not channel.variable.output_only]


def initial_conditions(
    pipeline: Pipeline, grid: Grid, channels: Sequence[Channel], settings: Any = None, role: str = "initial"
) -> InitialConditions:
    """From `settings`, or else the config's `initial` source, or else the one that the model was trained on."""
    config = pipeline.config
    if chosen := settings or config.initial:
        return InitialConditions(onto(chosen, grid), grid, inputs_among(channels), pipeline.context(role))
    if not (trained_on := getattr(config, config.forecast_role)):
        raise BaguanError("There is no source to start from. Add `initial`, or give `--from`.")
    return InitialConditions(trained_on, grid, inputs_among(channels), pipeline.context(config.forecast_role))


def scratch_context(model: FinishedModel, scratch: Path) -> SourceContext:
    """For a model without a config."""
    recogniser = Recogniser(model.catalogue())
    return SourceContext(
        "initial", Folder(str(scratch)), scratch / "raw", recogniser, {}, min(6, *model.files), no_secret
    )


def forecasting_of(pipeline: Pipeline | None, options: Options, scratch: Path) -> Forecasting:
    """What is read from given files, and without a pipeline all that is fetched, goes into `scratch`."""
    source = options.source and parse_origin("initial", "`--from`", options.source)
    driver = options.boundary and parse_origin("forecasts", "`--boundary`", options.boundary)
    if options.downstream and (options.model or source or not pipeline):
        raise BaguanError(
            "`--downstream` takes its models and its data from a config. Drop `--model` and `--from`."
        )
    downstream = pipeline and options.downstream and trained_model(pipeline, options.downstream)
    model, runtime = (
        downstream or chosen_model(pipeline, options.model),
        pipeline.config.runtime if pipeline else default_runtime(),
    )
    # Only the user's own `promote` pins a model, and it has asked for this already.
    if options.trust_code or options.model == PROMOTED:
        runtime = runtime.model_copy(update={"trust_code": True})
    require_trusted(model.about.architecture.network.custom, runtime)
    if pipeline:
        about, config = model.about, pipeline.config
        conditions = initial_conditions(pipeline, about.grid, about.channels, source)
        if isinstance(source, FilesSettings):  # An archive would fill their gaps from the files of another day.
            conditions = replace(
                conditions, context=replace(conditions.context, root=Folder(str(scratch)), project=None)
            )
        if options.downstream:
            role = "coarse" if options.downstream == "subseasonal" else "fine"
            conditions = InitialConditions(
                getattr(config, role), about.grid, conditions.inputs, pipeline.context(role)
            )
        if pipeline.read_only:
            conditions = replace(conditions, context=replace(conditions.context, scratch=scratch))
        return Forecasting(model, conditions, driver or config.boundary.forecasts, runtime)
    about, usual = model.about, checked(Origins, "the model", **model.notes.get("origins", {}))
    if not (settings := source or usual.initial):
        raise BaguanError(
            "Say where to start from with `--from`: a file, a folder, or a source such as `opendata`."
        )
    conditions = InitialConditions(
        onto(settings, about.grid), about.grid, inputs_among(about.channels), scratch_context(model, scratch)
    )
    return Forecasting(model, conditions, driver or (None if source else usual.forecasts), runtime)


def make_forecast(
    pipeline: Pipeline | None, init: str, lead: str, out: Path, reporter: Reporter, options: Options | None = None
) -> int:
    """One forecast, or for a range of starts a hindcast. Returns the first start."""
    options = options or Options()
    product = None
    if out.suffix.lower() not in PAGES:
        kind = format_of(out, PAGES)
        product = checked(Product, "the options", format=kind, **{"members": options.members} | options.product)
    inputs = {
        "--from": options.source and parse_origin("initial", "`--from`", options.source),
        "--boundary": options.boundary and parse_origin("forecasts", "`--boundary`", options.boundary),
        "--model": options.model,
        "--sites": options.product.get("sites"),
    }
    require_harmless(out, pipeline.config if pipeline else None, inputs)
    try:
        return _write_forecast(pipeline, init, lead, out, reporter, options, product)
    except OSError as error:
        # Only trying shows whether a root may be written to: it may be a bucket, or partly another user's.
        if not pipeline or not (isinstance(error, PermissionError) or error.errno == errno.EROFS):
            raise
    return _write_forecast(
        type(pipeline)(pipeline.config, read_only=True), init, lead, out, reporter, options, product
    )


def _write_forecast(
    pipeline: Pipeline | None,
    init: str,
    lead: str,
    out: Path,
    reporter: Reporter,
    options: Options,
    product: Product | None,
) -> int:
    with tempfile.TemporaryDirectory(prefix="baguan-") as scratch:
        forecasting = forecasting_of(pipeline, options, Path(scratch))
        operations = pipeline.config.operations if pipeline else OperationsSettings()
        if product is None:
            if is_range(init) or options.downstream:
                raise BaguanError(
                    "A page or a map shows one forecast of the forecaster. Give one start, and no `--downstream`."
                )
            page = page_of(pipeline, forecasting, {"members": options.members} | options.product)
            hours = parse_lead(lead, min(forecasting.model.files))
            start = forecast_start(init, forecasting.conditions, operations.max_age_hours, reporter)
            with appearing_whole(out) as unfinished:
                write = page.write_png if out.suffix.lower() == ".png" else page.write_html
                write(unfinished, *forecasting(start, hours, reporter), forecasting.leads(hours))
            return start
        forecasting = forecasting.of_members(product) if product.of_ensemble else forecasting
        about = forecasting.model.about
        writer = ProductWriter(product, about.channels, about.grid)
        if is_range(init):
            if options.downstream or product.format not in ("zarr", "nc"):
                raise BaguanError(
                    f"`--init {init}` is a hindcast, which the forecaster writes to .zarr or .nc. Choose such an "
                    "`--out`, or one start such as 2024-03-01T00."
                )
            step = forecasting.conditions.context.step_hours
            starts = parse_starts(init, parse_lead(options.every, step, "--every"), step)
            hours = parse_lead(lead, min(forecasting.model.files))
            hindcast_of(forecasting, starts, hours, writer, reporter).write(out, reporter)
            return starts[0]
        hours = 0 if options.downstream == "subseasonal" else parse_lead(lead, min(forecasting.model.files))
        start, forcing = forecast_start(init, forecasting.conditions, operations.max_age_hours, reporter), None
        if pipeline and options.downstream == "subseasonal":
            writer.write(out, *_fortnights(pipeline, forecasting, start, reporter))
            return start
        if pipeline and options.downstream == "regional":
            forcing = _outer_tokens(pipeline, forecasting, start, reporter)
        writer.write(out, *forecasting(start, hours, reporter, product.of_ensemble, forcing))
    return start


def _outer_tokens(pipeline: Pipeline, forecasting: Forecasting, start: int, reporter: Reporter) -> Forcing:
    """For the regional model, from the coarse one, which is held to the same checks."""
    (regional,) = (job for job in pipeline.recipe.trainings if isinstance(job, RegionalJob))
    outer, conditions = regional.outer_model(), forecasting.conditions
    coarse = InitialConditions(
        pipeline.config.coarse, outer.grid, conditions.inputs, replace(conditions.context, role="coarse")
    )
    fitness = Fitness.of(
        outer.model, pipeline.channels, outer.grid, pipeline.config.catalogue(), "The coarse forecast"
    )
    initial = fitness.start(
        coarse.series([start], reporter).read([start]), f"The coarse analysis of {format_time(start)}"
    )
    return outer.tokens_for(
        forecasting.model.ensemble(forecasting.runtime).models[6],
        forecasting.model.about.grid,
        initial,
        lambda state, times: fitness.require(state, int(times[0]) - start),
    )


def _fortnights(
    pipeline: Pipeline, forecasting: Forecasting, start: int, reporter: Reporter
) -> tuple[Forecast, States]:
    """The two-week means themselves: each model's anomaly, and the climatology of its two weeks."""
    if start % 12:
        raise BaguanError("A subseasonal forecast starts at 00 or 12 UTC.")
    about, models = forecasting.model.about, forecasting.model.ensemble(forecasting.runtime).models
    before = np.arange(start - FORTNIGHT_HOURS + 6, start + 1, 6)
    analyses = forecasting.conditions.series(before, reporter, pipeline.channels)
    assert isinstance(analyses, Series)
    series = Fortnights.of(pipeline.recipe.statistics, analyses)
    moments = pipeline.recipe.statistics.normalisation[:2]
    fitness = Fitness.of(
        models[min(models)], about.channels, about.grid, pipeline.config.catalogue(), moments=moments
    )
    initial = fitness.start(series.read([start]), f"The mean of the two weeks up to {format_time(start)}")
    limits = torch.tensor([channel.variable.limits for channel in about.channels])
    anomalies = {lead: next(rollout(model, initial, np.array([start]), 1)).cpu() for lead, model in models.items()}
    means = (
        (one + torch.from_numpy(series.normal(start + lead))).clamp(*limits.T[:, :, None, None])
        for lead, one in anomalies.items()
    )
    forecast = Forecast(
        about.channels, about.grid, start, attributes_of(forecasting.model, start), mean_hours=FORTNIGHT_HOURS
    )
    return forecast, checked_states(list(models), means, fitness, False, reporter)


class Origins(Settings):
    initial: AnySourceSettings | None = None
    forecasts: DriverSettings | None = None


def parse_origin(key: str, option: str, text: str) -> Any:
    """The settings that `--from` or `--boundary` stand for: a kind of source, a YAML mapping, or files."""
    settings: Any = (
        {"source": "model", "path": text}
        if key == "forecasts" and is_exported(text)
        else {"source": "files", "paths": text}
    )
    if text.lstrip().startswith("{"):
        settings = parse_yaml(text, option)
    elif text.lower() in KINDS and not Path(text).exists():
        settings = {"source": text}
    settings = normalised({"initial": settings}, Path.cwd())["initial"]
    return getattr(checked(Origins, option, **{key: settings}), key)
