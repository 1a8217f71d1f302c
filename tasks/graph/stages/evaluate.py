"""The jobs that score a run's models."""

from baguan.storage.periods import Period
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.graph.pipeline import Pipeline, Waves
from baguan.tasks.ingest.fields import Recogniser
from baguan.tasks.ingest.user_files import UserFiles
from baguan.tasks.observations.agreement import Analyses
from baguan.tasks.observations.settings import StationCsvSettings, StationSettings
from baguan.tasks.observations.stage import BestTracksJob, StationsJob
from baguan.tasks.verify.baselines import OutsideForecast
from baguan.tasks.verify.cyclones import AnalysisTracksJob
from baguan.tasks.verify.dressed import Dressed
from baguan.tasks.verify.past import OPERATIONAL, Driven, OpenDataBaseline
from baguan.tasks.verify.predictors import Bicubic, SuperResolved, references
from baguan.tasks.verify.scorecard import ScorecardJob
from baguan.tasks.verify.sites import CalibrationJob, SiteHindcastJob, SiteScoresJob
from baguan.tasks.verify.stage import ScoreJob
from baguan.tasks.verify.verification import Verification


def _reports_of(
    pipeline: Pipeline, period: Period, subject: str, settings: StationSettings | None = None
) -> StationsJob:
    """Without `settings`, from the calibration's files."""
    config, experiment = pipeline.config, pipeline.recipe.experiment
    own = settings or StationCsvSettings(source="csv", paths=config.calibration.paths if config.calibration else [])
    analyses = Analyses(experiment.channels, lambda channels: experiment.fine.series(channels, period))
    return StationsJob(
        own,
        config.name,
        experiment.root,
        pipeline.scratch,
        experiment.grid,
        period,
        analyses,
        subject,
        not settings,
    )


def _at_sites(pipeline: Pipeline, reports: StationsJob, label: str) -> list[SiteHindcastJob]:
    """Of the forecaster, and of all that it is held against."""
    recipe, baselines = pipeline.recipe, pipeline.baselines
    predictors = [recipe.forecaster, *filter(None, [recipe.ensemble]), *references(recipe.experiment), *baselines]
    predictors += [Driven(recipe.forecaster, one) for one in baselines if one.settings.boundary]
    return [SiteHindcastJob(one, recipe.statistics, pipeline.verification, reports, label) for one in predictors]


def calibrations_of(pipeline: Pipeline) -> dict[str, CalibrationJob]:
    if not pipeline.config.calibration or pipeline.obstacle(Stage.EVALUATE):
        return {}
    reports = _reports_of(pipeline, pipeline.periods.validation, "measurements")
    return {job.predictor.name: CalibrationJob(job) for job in _at_sites(pipeline, reports, "hindcast")}


def verification_of(pipeline: Pipeline) -> Verification:
    config, experiment = pipeline.config, pipeline.recipe.experiment
    settings, root, grid = config.evaluate, experiment.root, experiment.grid
    period, stations = getattr(experiment.periods, settings.period), None
    if settings.stations or config.calibration:
        stations = _reports_of(pipeline, period, "stations", settings.stations)
    files = UserFiles(settings.cyclones, "evaluate.cyclones", config.name, root)
    followed = settings.cyclones and any(channel.name == "msl" for channel in experiment.channels)
    tracks = BestTracksJob("cyclones", files, grid, period) if followed else None
    return Verification(experiment, settings, stations, tracks, config.leads[0], config.boundary.width)


def baselines_of(pipeline: Pipeline) -> list[OutsideForecast]:
    config, recipe, baselines = pipeline.config, pipeline.recipe, list[OutsideForecast]()
    shared = (
        recipe.experiment,
        pipeline.verification.period,
        recipe.superres,
        Recogniser(config.catalogue()),
        config.name,
    )
    for name, settings in config.evaluate.baselines.items():
        if settings.source == "opendata":
            context, last = pipeline.context(name), config.evaluate.max_lead_hours
            fetched = (
                pipeline.verification.period | pipeline.periods.validation
                if config.calibration
                else pipeline.verification.period
            )
            baselines.append(OpenDataBaseline(context, last, fetched, name, settings, *shared))
        else:
            baselines.append(OutsideForecast(name, settings, *shared))
    return baselines


def scorecard_of(pipeline: Pipeline) -> ScorecardJob:
    config, recipe, verification = pipeline.config, pipeline.recipe, pipeline.verification
    experiment, superres = recipe.experiment, recipe.superres
    predictors = references(experiment)
    if superres:
        predictors += [Bicubic("bicubic", experiment), SuperResolved("superres", experiment, superres)]
    predictors += [one for one in recipe.predictors if one.leads(verification.leads)]
    if recipe.ensemble:
        predictors.append(Dressed(recipe.forecaster, verification.leads, config.ensemble.members))
    predictors += (baselines := pipeline.baselines)
    predictors += [Driven(recipe.forecaster, one) for one in baselines if one.settings.boundary]
    analysis = AnalysisTracksJob(experiment, tracks) if (tracks := verification.best_tracks) else None
    stations = verification.stations
    sites = SiteScoresJob(_at_sites(pipeline, stations, "sites"), pipeline.calibrations) if stations else None
    scored = [ScoreJob(one, recipe.statistics, verification) for one in predictors]
    return ScorecardJob(
        scored,
        ["forecaster", "superres", "ensemble", OPERATIONAL],
        analysis,
        recipe.downstream_scorecards(),
        sites=sites,
    )


def waves(pipeline: Pipeline, stage: Stage) -> Waves:
    card = pipeline.scorecard
    scored = [job for one in (card, *card.others) for job in one.scored]
    errors = [job.predictor.errors for job in scored if isinstance(job.predictor, Dressed)]
    calibrations = list(pipeline.calibrations.values())
    hindcasts = [*(job.hindcast for job in calibrations), *(card.sites.hindcasts if card.sites else ())]
    # Once a model's records are gathered, its parts are of no more use, and `clean` may take them.
    parts = [part for job in scored if job.parts and job.state() != "done" for part in job.parts]
    return [
        [*pipeline.verification.percentiles.values(), *errors],
        parts,
        [*scored, card.analysis, *hindcasts],
        calibrations,
        [card.sites],
        card.others,
        [card],
    ]


def check(pipeline: Pipeline, stage: Stage, reporter: Reporter) -> None:
    if ancestor := pipeline.recipe.ancestor:
        ancestor.require_unseen(pipeline.config.evaluate.period, pipeline.verification.period)
    _ = pipeline.verification.regions
    for job in pipeline.scorecard.scored:
        if isinstance(job.predictor, Driven) and job.state() != "done":
            job.predictor.check(job.period)
        if isinstance(baseline := job.predictor, OutsideForecast) and job.state() != "done":
            baseline.channels(job.period)
            if names := ", ".join(channel.name for channel in baseline.stand_ins()):
                reporter.warn(
                    f"`{baseline.name}` lacks {names}; super-resolution takes the start's analysis for them."
                )
