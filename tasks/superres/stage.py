"""The super-resolution stage: one model for each channel."""

import json
from typing import Any

import safetensors.torch
import torch

from baguan.models.downscaler import Downscaler
from baguan.models.swin2sr import Swin2SR, Swin2SRShape
from baguan.storage.grid import Grid
from baguan.storage.series import hold_within
from baguan.tasks.experiment import choose_device
from baguan.tasks.forecast.model_files import DESCRIPTION, WEIGHTS
from baguan.tasks.reporter import Reporter
from baguan.tasks.stages import Stage
from baguan.tasks.statistics.stage import Statistics
from baguan.tasks.superres.coarse import aligned_axes, paired_series
from baguan.tasks.superres.objective import Pair, Tiles
from baguan.tasks.superres.settings import SuperresSettings
from baguan.tasks.training.job import TrainingJob
from baguan.tasks.training.trainer import seeded


def build_downscaler(
    settings: SuperresSettings, coarse: Grid, fine: Grid, channels: int, target: int, statics: int
) -> Downscaler:
    """With fresh weights and neutral statistics."""
    rows, cols = aligned_axes(coarse, fine, settings.tile)
    shape = Swin2SRShape(
        coarse_channels=channels,
        place_channels=statics + settings.network.learned_channels,
        coarse_stride=rows.coarse_stride,
        fine_stride=rows.fine_stride,
        **settings.network.model_dump(exclude={"learned_channels"}),
    )
    return Downscaler(Swin2SR(shape), rows, cols, target, statics)


class SuperresJob(TrainingJob):
    def __init__(self, statistics: Statistics, index: int, settings: SuperresSettings) -> None:
        self.statistics, self.index, self.settings = statistics, index, settings
        self.channel = statistics.experiment.channels[index]
        super().__init__(statistics.experiment, settings, Stage.SUPERRES, self.channel.name)

    def _pairs(self) -> tuple[Pair, Pair]:
        periods = self.experiment.periods
        return (
            paired_series(self.experiment, periods.superres, self.index),
            paired_series(self.experiment, periods.validation, self.index),
        )

    def inputs(self) -> dict[str, Any]:
        return {
            "statistics": self.statistics.digest(),
            "settings": self.settings.model_dump(mode="json"),
            "seed": self.experiment.seed,
            "training or validation data": [series.digest() for pair in self._pairs() for series in pair],
        }

    def _coarse_grid(self) -> Grid:
        assert self.experiment.coarse is not None
        return self.experiment.coarse.archive.grid

    def _untrained(self) -> Downscaler:
        experiment = self.experiment
        sizes = (len(experiment.channels), self.index, len(experiment.statics))
        return seeded(
            experiment.seed,
            lambda: build_downscaler(self.settings, self._coarse_grid(), experiment.grid, *sizes),
        )

    def build(self, reporter: Reporter) -> None:
        runtime = self.experiment.runtime
        training, validation = self._pairs()
        hold_within([*training, *validation], runtime.memory_gb * 1e9)
        model = self._untrained()
        model.mean, model.std, _ = map(torch.from_numpy, self.statistics.normalisation())
        model.bounds = torch.tensor(self.channel.variable.limits)
        model.valid = torch.from_numpy(self.statistics.valid(self.index))
        model.statics = torch.from_numpy(self.statistics.standardised_statics())
        objective = Tiles(model.to(choose_device(runtime)), training, validation, self.settings.validation_samples)
        objective.calibrate()
        self.train(objective, reporter)
        self.describe(
            "swin2sr",
            target=self.channel.name,
            coarse_grid=self._coarse_grid().to_json(),
            validation_mae=objective.validation_errors(runtime.micro_batch or self.settings.batch),
        )

    def validation_mae(self) -> dict[str, float]:
        """Of the finished `model` and of `bicubic`, in the variable's units."""
        return json.loads(self.output.read(DESCRIPTION))["validation_mae"]

    def behaviour(self) -> list[Any]:
        """All that decides which fine fields the finished model makes, for its consumers' fingerprints."""
        settings = self.settings
        return [
            self.output.digest(WEIGHTS),
            settings.network.model_dump(mode="json"),
            settings.tile,
            settings.overlap,
        ]

    def load(self) -> Downscaler:
        model = self._untrained()
        model.load_state_dict(safetensors.torch.load(self.output.read(WEIGHTS)))
        return model.to(choose_device(self.experiment.runtime)).eval()
