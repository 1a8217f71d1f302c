"""The super-resolution stage: one model for each channel."""

from typing import Any

import safetensors.torch
import torch

from baguan.models.downscaler import Downscaler
from baguan.models.swin2sr import Swin2SR, Swin2SRShape
from baguan.storage.checkpoints import Checkpoints, pack
from baguan.storage.fingerprint import canonical_json
from baguan.storage.grid import Grid
from baguan.storage.series import hold_within
from baguan.tasks.experiment import choose_device
from baguan.tasks.forecast.model_files import CURVE, DESCRIPTION, FORMAT_VERSION, WEIGHTS
from baguan.tasks.jobs import OutputJob, Reporter
from baguan.tasks.stages import Stage
from baguan.tasks.statistics.stage import Statistics
from baguan.tasks.superres.coarse import aligned_axes, paired_series
from baguan.tasks.superres.objective import Pair, Tiles
from baguan.tasks.superres.settings import SuperresSettings
from baguan.tasks.training.trainer import Trainer, seeded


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


class SuperresJob(OutputJob):
    def __init__(self, statistics: Statistics, index: int, settings: SuperresSettings) -> None:
        self.experiment, self.statistics = statistics.experiment, statistics
        self.index, self.channel, self.settings = index, self.experiment.channels[index], settings
        super().__init__(self.experiment.root, Stage.SUPERRES, self.channel.name)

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
            "data": [series.digest() for pair in self._pairs() for series in pair],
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
        experiment, runtime = self.experiment, self.experiment.runtime
        training, validation = self._pairs()
        hold_within([*training, *validation], runtime.memory_gb * 1e9)
        model = self._untrained()
        model.mean, model.std, _ = map(torch.from_numpy, self.statistics.normalisation())
        model.bounds = torch.tensor(self.channel.variable.limits)
        model.valid = torch.from_numpy(self.statistics.valid(self.index))
        model.statics = torch.from_numpy(self.statistics.standardised_statics())
        objective = Tiles(model.to(choose_device(runtime)), training, validation, self.settings.validation_samples)
        objective.calibrate()
        seed = [experiment.seed, list(Stage).index(self.stage)]
        checkpoints = Checkpoints(self.checkpoint_folder)
        curve = Trainer(objective, self.settings, seed, runtime, checkpoints, reporter, self.lease.check).train()
        description = {
            "format": FORMAT_VERSION,
            "recipe": "swin2sr",
            "data": experiment.data_label,
            "target": self.channel.name,
            "channels": [channel.to_json() for channel in experiment.channels],
            "statics": [channel.name for channel in experiment.statics],
            "coarse_grid": self._coarse_grid().to_json(),
            "grid": experiment.grid.to_json(),
            "inputs": self._inputs,
        }
        self.output.write(WEIGHTS, pack(model.state_dict()))
        self.output.write(DESCRIPTION, canonical_json(description).encode())
        self.output.write(CURVE, canonical_json(curve).encode())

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
