"""Training a forecaster in one stage. Each recipe is a chain of these jobs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from baguan.models.forecaster import Forecaster
from baguan.storage.periods import day_of_year
from baguan.storage.series import Series, hold_within
from baguan.tasks.experiment import on_device
from baguan.tasks.forecast.model_files import WEIGHTS, build_forecaster
from baguan.tasks.jobs import OutputJob
from baguan.tasks.reporter import Reporter
from baguan.tasks.stages import Stage
from baguan.tasks.statistics.stage import Statistics
from baguan.tasks.superres.synthesis import Synthesis
from baguan.tasks.training.baguan_objectives import pressure_weights
from baguan.tasks.training.inheritance import inherit
from baguan.tasks.training.job import TrainingJob
from baguan.tasks.training.lineage import Ancestor, lineage_of
from baguan.tasks.training.objectives import Replay, SingleStep, multiples
from baguan.tasks.training.samples import Samples
from baguan.tasks.training.settings import Architecture, ForecasterSettings, Optimisation
from baguan.tasks.training.tiers import stage_on_ssd
from baguan.tasks.training.trainer import seeded


@dataclass(frozen=True)
class Groundwork:
    """What the stages of a chain share."""

    settings: ForecasterSettings
    statistics: Statistics
    superres: Sequence[OutputJob] = ()
    ancestor: Ancestor | None = None


class ForecasterJob(TrainingJob):
    """Single steps. It starts from `previous`, or from nothing, and learns from the real years and those of
    `synthesis`."""

    reuses_samples = True

    def __init__(
        self,
        stage: Stage,
        groundwork: Groundwork,
        architecture: Architecture,
        previous: "ForecasterJob | Ancestor | None" = None,
        synthesis: Synthesis | None = None,
        subject: str = "",
        optimisation: Optimisation | None = None,
    ) -> None:
        self.settings, self.statistics, self.ancestor = (
            groundwork.settings,
            groundwork.statistics,
            groundwork.ancestor,
        )
        super().__init__(self.statistics.experiment, optimisation or getattr(self.settings, stage), stage, subject)
        self._superres = groundwork.superres if synthesis or stage == Stage.ROLLOUT else ()
        self.architecture, self.previous, self.synthesis = architecture, previous, synthesis
        # Builds in its place, as by starting ranks.
        self.delegate: Callable[[ForecasterJob, Reporter], None] | None = None

    @property
    def offsets(self) -> Sequence[int]:
        """The hours after its start at which a sample must have targets."""
        return [self.architecture.lead_hours]

    @property
    def reach(self) -> Sequence[int]:
        """The hours after its start at which a sample may be read."""
        return self.offsets

    def training_series(self) -> list[Series]:
        real = self.experiment.real(self.experiment.periods.train)
        return [real, self.synthesis.series()] if self.synthesis else [real]

    def validation_series(self) -> Series:
        return self.experiment.real(self.experiment.periods.validation)

    def inputs(self) -> dict[str, Any]:
        ancestry = {"ancestors": lineage_of([], self.ancestor)["ancestors"]} if self.ancestor else {}
        return {
            "starting weights": self.previous and self.previous.output.digest(WEIGHTS),
            "statistics": self.statistics.digest(),
            **self.architecture.model_dump(mode="json", exclude_defaults=True),
            "optimisation": self.optimisation.model_dump(mode="json"),
            "partitions": self.settings.partitions,
            "reuse": self.settings.reuse_samples and self.reuses_samples,
            "seed": self.experiment.seed,
            "training data": [series.digest() for series in self.training_series()],
            "validation data": self.validation_series().digest(),
            **ancestry,
        }

    def calibrate(self, model: Forecaster) -> None:
        """Give a fresh model its normalisation and bounds."""
        mean, std, increment_std = (torch.tensor(values) for values in self.statistics.normalisation)
        model.mean, model.std, model.scale = mean, std, std.clone()
        if self.architecture.network.increments == "own" and model.residual:
            model.scale[: model.inputs] = increment_std[: model.inputs]
        limits = torch.tensor([channel.variable.limits for channel in self.experiment.channels])
        model.lower, model.upper = (limits[:, side, None, None].clone() for side in (0, 1))

    def _model(self) -> Forecaster:
        experiment, architecture = self.experiment, self.architecture
        model: Forecaster = seeded(
            experiment.seed,
            lambda: build_forecaster(architecture, experiment.channels, len(experiment.statics), experiment.grid),
        )
        self.calibrate(model)
        model.valid = torch.from_numpy(self.statistics.all_valid())
        # What is only an output is neither given nor learned at the rim.
        model.valid[model.inputs :] = model.predicted[model.inputs :]
        model.statics = torch.from_numpy(self.statistics.standardised_statics())
        if self.previous:
            inherit(model, architecture, experiment.channels, self.previous.output)
        return on_device(model, experiment.runtime, self.team.device)

    def objective(self, model: Forecaster, samples: Samples, validation: Series) -> SingleStep:
        return SingleStep(model, samples, validation, self.optimisation.validation_samples)

    def _prepared(self, reporter: Reporter) -> SingleStep:
        model, runtime, team = self._model(), self.experiment.runtime, self.team
        samples, validation = (
            Samples(self.training_series(), self.settings.partitions, self.offsets),
            self.validation_series(),
        )
        for partition in samples.partitions:
            model.network.calendar.mark_seen(torch.from_numpy(day_of_year(partition[:, 1])))
        samples.keep_to(team.slots(samples.slot_order(self.optimisation.batch), whole_node=True), self.reach)
        hold_within([*samples.readers.values(), validation], runtime.memory_gb * 1e9)
        if runtime.ssd and team.sum(not samples.in_memory)[0]:
            samples.read_through(stage_on_ssd(list(samples.readers.values()), runtime.ssd, team, reporter))
        objective = self.objective(model, samples, validation)
        objective.reuses = self.settings.reuse_samples and self.reuses_samples
        if self.architecture.recipe == "baguan":
            objective.weights = pressure_weights(self.experiment.channels).to(objective.device)
        return objective

    def build(self, reporter: Reporter) -> None:
        if self.delegate:
            self.delegate(self, reporter)
            return
        self.train(self._prepared(reporter), reporter)
        used = ["train", "validation", *["synthetic"] * bool(self.synthesis), *["superres"] * bool(self._superres)]
        self.describe(
            **self.architecture.model_dump(mode="json"),
            stage=self.stage,
            periods={name: str(getattr(self.experiment.periods, name)) for name in used},
            **lineage_of(
                [*self.statistics.jobs, *(job for job in self._superres if job.state() == "done")], self.ancestor
            ),
        )


class ReplayJob(ForecasterJob):
    """BaguanHR's rollout training."""

    reuses_samples = False

    @property
    def reach(self) -> Sequence[int]:
        return multiples(self.architecture.lead_hours, self.settings.rollout.horizon)

    def objective(self, model: Forecaster, samples: Samples, validation: Series) -> SingleStep:
        settings, limit = self.settings.rollout, self.experiment.runtime.replay_checkpoint_gb * 1e9
        return Replay(
            model, samples, validation, settings, settings.batch * settings.buffer * validation.state_bytes <= limit
        )
