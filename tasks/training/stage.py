"""The forecaster's three stages: pre-training, fine-tuning with synthetic years, and rollout training."""

from collections.abc import Callable
from typing import Any

import torch

from baguan.models.forecaster import Forecaster
from baguan.storage.periods import day_of_year
from baguan.storage.series import Series, hold_within
from baguan.tasks.experiment import on_device
from baguan.tasks.forecast.model_files import WEIGHTS, build_forecaster, load_forecaster
from baguan.tasks.reporter import Reporter
from baguan.tasks.stages import Stage
from baguan.tasks.statistics.stage import LEAD_HOURS, Statistics
from baguan.tasks.superres.synthesis import Synthesis
from baguan.tasks.training.job import TrainingJob
from baguan.tasks.training.objectives import Replay, SingleStep
from baguan.tasks.training.samples import Samples
from baguan.tasks.training.settings import ForecasterSettings, RolloutSettings
from baguan.tasks.training.tiers import stage_on_ssd
from baguan.tasks.training.trainer import seeded


class ForecasterJob(TrainingJob):
    """Starts from `previous`, or from nothing, and learns from the real years and those of `synthesis`."""

    def __init__(
        self,
        stage: Stage,
        settings: ForecasterSettings,
        statistics: Statistics,
        previous: "ForecasterJob | None" = None,
        synthesis: Synthesis | None = None,
    ) -> None:
        super().__init__(statistics.experiment, getattr(settings, stage), stage)
        self.statistics, self.settings = statistics, settings
        self.previous, self.synthesis = previous, synthesis
        # Builds in its place, as by starting ranks.
        self.delegate: Callable[[ForecasterJob, Reporter], None] | None = None

    def _training_series(self) -> list[Series]:
        real = self.experiment.real(self.experiment.periods.train)
        return [real, self.synthesis.series()] if self.synthesis else [real]

    def inputs(self) -> dict[str, Any]:
        experiment = self.experiment
        return {
            "starting weights": self.previous and self.previous.output.digest(WEIGHTS),
            "statistics": self.statistics.digest(),
            "network": self.settings.network.model_dump(mode="json"),
            "optimisation": self.optimisation.model_dump(mode="json"),
            "partitions": self.settings.partitions,
            "reuse": self.settings.reuse_samples and self.stage != Stage.ROLLOUT,
            "seed": experiment.seed,
            "training data": [series.digest() for series in self._training_series()],
            "validation data": experiment.real(experiment.periods.validation).digest(),
        }

    def _fresh_model(self) -> Forecaster:
        experiment, network = self.experiment, self.settings.network
        channels = experiment.channels
        model: Forecaster = seeded(
            experiment.seed,
            lambda: build_forecaster(network, channels, len(experiment.statics), experiment.grid),
        )
        mean, std, increment_std = map(torch.from_numpy, self.statistics.normalisation)
        model.mean, model.std, model.scale = mean, std, std.clone()
        if network.increments == "own":
            model.scale[: model.inputs] = increment_std[: model.inputs]
        limits = torch.tensor([channel.variable.limits for channel in channels])
        model.lower, model.upper = (limits[:, side, None, None].clone() for side in (0, 1))
        model.valid = torch.from_numpy(self.statistics.all_valid())
        model.statics = torch.from_numpy(self.statistics.standardised_statics())
        return model

    def _objective(self, reporter: Reporter) -> SingleStep:
        experiment, settings, runtime, team = self.experiment, self.optimisation, self.experiment.runtime, self.team
        if self.previous:
            model = load_forecaster(self.previous.output, runtime, team.device).model
        else:
            model = on_device(self._fresh_model(), runtime, team.device)
        samples = Samples(self._training_series(), self.settings.partitions)
        for partition in samples.partitions:
            model.network.calendar.mark_seen(torch.from_numpy(day_of_year(partition[:, 1])))
        validation = experiment.real(experiment.periods.validation)
        horizon = settings.horizon if isinstance(settings, RolloutSettings) else 1
        samples.keep_to(team.slots(samples.slot_order(settings.batch), whole_node=True), horizon)
        hold_within([*samples.readers.values(), validation], runtime.memory_gb * 1e9)
        if runtime.ssd and team.sum(not samples.in_memory)[0]:
            samples.read_through(stage_on_ssd(list(samples.readers.values()), runtime.ssd, team, reporter))
        if isinstance(settings, RolloutSettings):
            buffer_bytes = settings.batch * settings.buffer * validation.state_bytes
            return Replay(model, samples, validation, settings, buffer_bytes <= runtime.replay_checkpoint_gb * 1e9)
        objective = SingleStep(model, samples, validation, settings.validation_samples)
        objective.reuses = self.settings.reuse_samples
        return objective

    def build(self, reporter: Reporter) -> None:
        if self.delegate:
            self.delegate(self, reporter)
            return
        experiment, objective = self.experiment, self._objective(reporter)
        self.train(objective, reporter)
        self.describe(
            "baguanhr",
            stage=self.stage,
            lead_hours=LEAD_HOURS,
            network=self.settings.network.model_dump(mode="json"),
            periods={name: str(getattr(experiment.periods, name)) for name in self._periods_used()},
        )

    def _periods_used(self) -> list[str]:
        return ["train", "validation", *(["synthetic", "superres"] if self.synthesis else [])]
