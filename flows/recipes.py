"""The two recipes: which trainings follow each other, and which of their models are scored."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from baguan.flows.config import Config
from baguan.storage.errors import BaguanError
from baguan.tasks.forecast.ensemble import Pruning
from baguan.tasks.stages import Stage
from baguan.tasks.statistics.fortnights import WINDOW_LEADS
from baguan.tasks.statistics.stage import Statistics
from baguan.tasks.superres.synthesis import Synthesis
from baguan.tasks.training.baguan_stages import InterleavedJob, IteratedJob, MaskedJob, RegionalJob, SubseasonalJob
from baguan.tasks.training.settings import Architecture
from baguan.tasks.training.stage import ForecasterJob, Groundwork, ReplayJob
from baguan.tasks.verify.predictors import Trained


@dataclass(frozen=True)
class Recipe:
    """`forecaster` is the product, and `stages` are the steps towards it that are scored too."""

    jobs: Sequence[ForecasterJob]
    forecaster: Trained
    stages: Sequence[Trained]
    regional: RegionalJob | None = None
    interleaved: InterleavedJob | None = None
    subseasonal: Sequence[ForecasterJob] = field(default_factory=list)

    @property
    def final(self) -> ForecasterJob:
        """The 6-hour model, if there is one."""
        jobs = self.forecaster.jobs
        return jobs.get(6) or jobs[min(jobs)]


def _architecture(config: Config, groundwork: Groundwork) -> Architecture:
    forcing: dict[str, Any] = {"boundary_width": config.boundary.width, "insolation": config.forecaster.insolation}
    if groundwork.ancestor:
        theirs = groundwork.ancestor.about.architecture
        if theirs.boundary_width and not config.boundary.width:
            raise BaguanError(
                f"The model of `start_from` has a boundary. Set `boundary.width: {theirs.boundary_width}`."
            )
        return theirs.changed(**forcing | {"insolation": theirs.insolation or config.forecaster.insolation})
    decoder = config.baguan.decoder if config.recipe == "baguan" else None
    return Architecture(recipe=config.recipe, network=config.forecaster.network, decoder=decoder, **forcing)


def baguan_hr(config: Config, groundwork: Groundwork, synthesis: Synthesis | None) -> Recipe:
    architecture, ancestor = _architecture(config, groundwork), groundwork.ancestor
    pretrain = [] if ancestor else [ForecasterJob(Stage.PRETRAIN, groundwork, architecture)]
    finetune = ForecasterJob(Stage.FINETUNE, groundwork, architecture, ancestor or pretrain[0], synthesis)
    rollout = ReplayJob(Stage.ROLLOUT, groundwork, architecture, finetune, synthesis)
    earlier = [Trained(job.name, [job]) for job in (*pretrain, finetune)]
    return Recipe([*pretrain, finetune, rollout], Trained("forecaster", [rollout], tracked=True), earlier)


def baguan(config: Config, groundwork: Groundwork, fine: Statistics | None) -> Recipe:
    """`fine` is for the regional and the interleaved model."""
    settings, architecture, ancestor = config.baguan, _architecture(config, groundwork), groundwork.ancestor
    pretrain = [] if ancestor or settings.pretraining == "none" else [MaskedJob(groundwork, architecture, settings)]
    start = ancestor or next(iter(pretrain), None)
    finetune = {
        lead: ForecasterJob(
            Stage.FINETUNE, groundwork, architecture.changed(lead_hours=lead), start, subject=f"{lead}h"
        )
        for lead in settings.leads
    }
    rollout = {lead: IteratedJob(groundwork, job, settings.iterations[lead]) for lead, job in finetune.items()}
    regional = interleaved = None
    if fine and "regional" in settings.downstream:
        regional = RegionalJob(Groundwork(config.forecaster, fine), rollout[6], settings.regional)
    if fine and "interleaved" in settings.downstream:
        interleaved = InterleavedJob(Groundwork(config.forecaster, fine), rollout[6], settings.interleaved)
    longest = finetune[max(finetune)]
    windows = WINDOW_LEADS if "subseasonal" in settings.downstream else ()
    subseasonal = [SubseasonalJob(groundwork, longest, lead, settings.subseasonal) for lead in windows]
    alone = [Trained(f"alone_{lead}h", [job]) for lead, job in rollout.items() if len(rollout) > 1]
    return Recipe(
        [*pretrain, *finetune.values(), *rollout.values(), *filter(None, [regional, interleaved]), *subseasonal],
        Trained(
            "forecaster", list(rollout.values()), Pruning(settings.members, settings.extra_steps), tracked=True
        ),
        [Trained("finetune", [finetune.get(6, longest)]), *alone],
        regional,
        interleaved,
        subseasonal,
    )
