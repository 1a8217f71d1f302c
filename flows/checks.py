"""Finding now what would otherwise stop a run after weeks, or leave its model unable to start."""

import itertools

from baguan.flows.forecast import supply_of
from baguan.flows.pipeline import Pipeline
from baguan.storage.errors import BaguanError
from baguan.tasks.experiment import choose_device
from baguan.tasks.forecast.boundaries import default_driver
from baguan.tasks.reporter import Reporter
from baguan.tasks.stages import Stage, stages_until
from baguan.tasks.statistics.fortnights import require_weeks
from baguan.tasks.statistics.stage import StatisticsJob
from baguan.tasks.superres.coarse import aligned_axes
from baguan.tasks.superres.stage import SuperresJob
from baguan.tasks.verify.baselines import OutsideForecast


def check_pipeline(pipeline: Pipeline, until: Stage | None, reporter: Reporter) -> None:
    stages = stages_until(until)
    for previous, stage in itertools.pairwise(stages):
        if obstacle := pipeline.obstacle(stage):
            raise BaguanError(f"The stage {stage} needs {obstacle}. Add it, or stop with `--until {previous}`.")
    check_operability(pipeline, reporter)
    for ingest in pipeline.ingests.values():
        ingest.check(reporter)
    for role, ingest in pipeline.ingests.items() if Stage.STATISTICS in stages else ():
        ingest.require_analyses(
            pipeline.channels, pipeline.needed_periods[role].times(ingest.step_hours), coming=True
        )
    if pipeline.observations and (stations := pipeline.verification.stations):
        stations.check()
    if Stage.SUPERRES in stages:
        choose_device(pipeline.config.runtime)
        if coarse := pipeline.experiment.coarse:
            aligned_axes(coarse.archive.grid, pipeline.experiment.grid, pipeline.config.superres.tile)
    if Stage.STATISTICS in stages:
        _check_training(pipeline, stages, reporter)
    if Stage.EVALUATE in stages:
        _check_evaluation(pipeline, reporter)


def check_operability(pipeline: Pipeline, reporter: Reporter) -> None:
    """That the model, once trained, can start from `initial` and be given its rim."""
    config = pipeline.config
    if pipeline.obstacle(Stage.ROLLOUT) or not (config.initial or config.boundary.width):
        return
    grid, width = pipeline.experiment.grid, config.boundary.width
    if width and grid.periodic:
        raise BaguanError(
            "A grid that goes around the globe has no rim. Drop `boundary`, or give the source an `area`."
        )
    if 2 * width >= min(grid.shape):
        raise BaguanError(f"`boundary.width: {width}` leaves nothing of the grid ({grid}) to predict. Lower it.")
    if not config.initial:
        return
    supply = supply_of(pipeline, grid, pipeline.channels)
    supply.require_inputs(reporter)
    if width and not (driver := config.boundary.forecasts or default_driver(config.initial)):
        raise BaguanError(
            f"The initial source, {config.initial.source}, has no forecasts for the rim. Set `boundary.forecasts`, "
            "for instance to `{source: opendata}`."
        )
    if width and driver.source == "opendata" and driver is not config.initial:
        supply_of(pipeline, grid, pipeline.channels, driver, "boundary").require_inputs(reporter)


def _check_training(pipeline: Pipeline, stages: list[Stage], reporter: Reporter) -> None:
    config, recipe, grid = pipeline.config, pipeline.recipe, pipeline.experiment.grid
    for job in recipe.jobs:
        if job.stage in stages:
            pipeline.ranks_of(job)
    if config.recipe == "baguan" and pipeline.periods.synthetic:
        reporter.warn("The Baguan recipe learns from `periods.train` only; `periods.synthetic` is not used.")
    if (inner := recipe.regional or recipe.interleaved) and not grid.covers(
        fine := inner.experiment.grid, margin=1
    ):
        raise BaguanError(f"The coarse grid ({grid}) does not cover the fine one ({fine}). Give `fine` an `area`.")
    for name in ("train", "validation", config.evaluate.period) if recipe.subseasonal else ():
        require_weeks(name, getattr(pipeline.periods, name))
    if pipeline.ancestor:
        known = [channel.name for channel in pipeline.ancestor.about.channels]
        jobs: list[StatisticsJob | SuperresJob] = [*pipeline.statistics.jobs, *pipeline.superres]
        if anew := [job.name for job in jobs if job.channel.name in known and not job.adopted]:
            reporter.warn(f"Made anew, since the model of `start_from` has none at hand: {', '.join(anew)}.")


def _check_evaluation(pipeline: Pipeline, reporter: Reporter) -> None:
    if pipeline.ancestor:
        pipeline.ancestor.require_unseen(pipeline.config.evaluate.period, pipeline.verification.period)
    _ = pipeline.verification.regions
    for job in pipeline.scorecard.scored:
        if isinstance(baseline := job.predictor, OutsideForecast) and job.state() != "done":
            baseline.channels(job.period)
            if names := ", ".join(channel.name for channel in baseline.stand_ins()):
                reporter.warn(
                    f"`{baseline.name}` lacks {names}; super-resolution takes the start's analysis for them."
                )
