"""The jobs that score a run's models."""

from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.graph.pipeline import Pipeline, Waves
from baguan.tasks.ingest.fields import Recogniser
from baguan.tasks.ingest.user_files import UserFiles
from baguan.tasks.observations.agreement import Analyses
from baguan.tasks.observations.stage import BestTracksJob, StationsJob
from baguan.tasks.verify.baselines import OutsideForecast
from baguan.tasks.verify.cyclones import AnalysisTracksJob
from baguan.tasks.verify.dressed import Dressed
from baguan.tasks.verify.past import OPERATIONAL, Driven, OpenDataBaseline
from baguan.tasks.verify.predictors import Bicubic, SuperResolved, references
from baguan.tasks.verify.scorecard import ScorecardJob
from baguan.tasks.verify.stage import ScoreJob
from baguan.tasks.verify.verification import Verification


def verification_of(pipeline: Pipeline) -> Verification:
    config, experiment = pipeline.config, pipeline.recipe.experiment
    settings, root, grid = config.evaluate, experiment.root, experiment.grid
    period, reports = getattr(experiment.periods, settings.period), settings.stations
    analyses = Analyses(experiment.channels, lambda channels: experiment.fine.series(channels, period))
    stations = (
        StationsJob(reports, config.name, root, pipeline.scratch, grid, period, analyses) if reports else None
    )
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
            baselines.append(OpenDataBaseline(context, last, name, settings, *shared))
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
    scored = [ScoreJob(one, recipe.statistics, verification) for one in predictors]
    return ScorecardJob(
        scored, ["forecaster", "superres", "ensemble", OPERATIONAL], analysis, recipe.downstream_scorecards()
    )


def waves(pipeline: Pipeline, stage: Stage) -> Waves:
    card = pipeline.scorecard
    scored = [job for one in (card, *card.others) for job in one.scored]
    errors = [job.predictor.errors for job in scored if isinstance(job.predictor, Dressed)]
    # Once a model's records are gathered, its parts are of no more use, and `clean` may take them.
    parts = [part for job in scored if job.parts and job.state() != "done" for part in job.parts]
    return [
        [*pipeline.verification.percentiles.values(), *errors],
        parts,
        [*scored, card.analysis],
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
