"""The forecaster's three stages: pre-training, fine-tuning with synthetic years, and rollout training."""

from typing import Any

import torch

from baguan.models.forecaster import Forecaster
from baguan.storage.periods import day_of_year
from baguan.storage.series import Series, hold_within
from baguan.tasks.experiment import choose_device
from baguan.tasks.forecast.model_files import WEIGHTS, build_forecaster, load_forecaster
from baguan.tasks.reporter import Reporter
from baguan.tasks.stages import Stage
from baguan.tasks.statistics.stage import LEAD_HOURS, Statistics
from baguan.tasks.superres.synthesis import Synthesis
from baguan.tasks.training.job import TrainingJob
from baguan.tasks.training.objectives import Replay, SingleStep
from baguan.tasks.training.samples import Samples
from baguan.tasks.training.settings import ForecasterSettings, RolloutSettings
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
        mean, std, increment_std = map(torch.from_numpy, self.statistics.normalisation())
        model.mean, model.std, model.scale = mean, std, std.clone()
        if network.increments == "own":
            model.scale[: model.inputs] = increment_std[: model.inputs]
        limits = torch.tensor([channel.variable.limits for channel in channels])
        model.lower, model.upper = (limits[:, side, None, None].clone() for side in (0, 1))
        model.valid = torch.from_numpy(self.statistics.all_valid())
        model.statics = torch.from_numpy(self.statistics.standardised_statics())
        return model

    def build(self, reporter: Reporter) -> None:
        experiment, settings, runtime = self.experiment, self.optimisation, self.experiment.runtime
        device = choose_device(runtime)
        model = load_forecaster(self.previous.output, device).model if self.previous else self._fresh_model()
        model.to(device)
        training, validation = self._training_series(), experiment.real(experiment.periods.validation)
        samples = Samples(training, self.settings.partitions)
        for partition in samples.partitions:
            model.network.calendar.mark_seen(torch.from_numpy(day_of_year(partition[:, 1])))
        hold_within([*training, validation], runtime.memory_gb * 1e9)
        if isinstance(settings, RolloutSettings):
            objective: SingleStep = Replay(model, samples, validation, settings, runtime.replay_checkpoint_gb * 1e9)
        else:
            objective = SingleStep(model, samples, validation, settings.validation_samples)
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
