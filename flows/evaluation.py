"""The jobs that score a run's models."""

from collections.abc import Sequence
from pathlib import Path

from baguan.flows.config import Config
from baguan.flows.recipes import Recipe
from baguan.tasks.experiment import Experiment
from baguan.tasks.ingest.fields import Recogniser
from baguan.tasks.ingest.user_files import UserFiles
from baguan.tasks.observations.agreement import Analyses
from baguan.tasks.observations.stage import BestTracksJob, StationsJob
from baguan.tasks.statistics.stage import Statistics
from baguan.tasks.superres.stage import SuperresJob
from baguan.tasks.verify.baselines import OutsideForecast
from baguan.tasks.verify.cyclones import AnalysisTracksJob
from baguan.tasks.verify.downstream import FortnightVerification, Interpolated, RegionalForecast, Subseasonal
from baguan.tasks.verify.predictors import Bicubic, Climatology, Persistence, Predictor, SuperResolved, Trained
from baguan.tasks.verify.scorecard import ScorecardJob
from baguan.tasks.verify.stage import ScoreJob
from baguan.tasks.verify.verification import Verification


def verification_of(config: Config, experiment: Experiment, scratch: Path) -> Verification:
    settings, root, grid = config.evaluate, experiment.root, experiment.grid
    period, reports = getattr(experiment.periods, settings.period), settings.stations
    analyses = Analyses(experiment.channels, lambda channels: experiment.fine.series(channels, period))
    stations = StationsJob(reports, config.name, root, scratch, grid, period, analyses) if reports else None
    files = UserFiles(settings.cyclones, "evaluate.cyclones", config.name, root)
    followed = settings.cyclones and any(channel.name == "msl" for channel in experiment.channels)
    tracks = BestTracksJob("cyclones", files, grid, period) if followed else None
    return Verification(experiment, settings, stations, tracks, config.leads[0], config.boundary.width)


def _references(experiment: Experiment, prefix: str = "") -> list[Predictor]:
    return [Persistence(f"{prefix}persistence", experiment), Climatology(f"{prefix}climatology", experiment)]


def _downstream(
    name: str, own: Sequence[Predictor], statistics: Statistics, verification: Verification
) -> ScorecardJob:
    predictors = [*_references(statistics.experiment, f"{name}_"), *own]
    return ScorecardJob(
        [ScoreJob(one, statistics, verification) for one in predictors], [name], subject=f"{name}_scorecard"
    )


def scorecard_of(
    config: Config,
    recipe: Recipe,
    statistics: Statistics,
    superres: Sequence[SuperresJob],
    verification: Verification,
) -> ScorecardJob:
    experiment, tracks, others = statistics.experiment, verification.best_tracks, []
    predictors = _references(experiment)
    if superres:
        predictors += [Bicubic("bicubic", experiment), SuperResolved("superres", experiment, superres)]
    predictors += [*(one for one in recipe.stages if one.leads(verification.leads)), recipe.forecaster]
    recogniser = Recogniser(config.catalogue())
    predictors += [
        OutsideForecast(name, settings, experiment, verification.period, superres, recogniser, config.name)
        for name, settings in config.evaluate.baselines.items()
    ]
    if on_fine_grid := recipe.regional or recipe.interleaved:
        plain = config.evaluate.model_copy(update={"extremes": {}, "regions": {}})
        rivals: list[Predictor] = [Trained("interleaved", [recipe.interleaved])] if recipe.interleaved else []
        if job := recipe.regional:
            rivals += [Interpolated("interpolated", job), RegionalForecast("regional", job)]
        fine = Verification(on_fine_grid.experiment, plain, None, None)
        others.append(_downstream("regional", rivals, on_fine_grid.statistics, fine))
    if recipe.subseasonal:
        of_means = FortnightVerification(experiment, config.evaluate, None, None)
        others.append(
            _downstream("subseasonal", [Subseasonal("subseasonal", recipe.subseasonal)], statistics, of_means)
        )
    analysis = AnalysisTracksJob(experiment, tracks) if tracks else None
    scored = [ScoreJob(one, statistics, verification) for one in predictors]
    return ScorecardJob(scored, ["forecaster", "superres"], analysis, others)
