"""The super-resolution stage: one model for each channel."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Protocol

import numpy as np
import safetensors.torch
import torch

from baguan.models.downscaler import Downscaler
from baguan.models.speed import Footprint
from baguan.models.swin2sr import Swin2SR, Swin2SRShape
from baguan.storage.grid import Grid
from baguan.storage.outputs import Output
from baguan.storage.series import hold_within
from baguan.storage.variables import Channel
from baguan.tasks.core.devices import on_device, spare_bytes
from baguan.tasks.core.jobs import Cost
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.settings import Runtime
from baguan.tasks.core.stages import Stage
from baguan.tasks.model.files import DESCRIPTION, WEIGHTS
from baguan.tasks.model.interpolation import aligned_axes
from baguan.tasks.statistics.stage import Statistics
from baguan.tasks.superres.coarse import paired_series
from baguan.tasks.superres.lanes import Lanes
from baguan.tasks.superres.objective import Pair, Tiles
from baguan.tasks.superres.settings import SuperresSettings
from baguan.tasks.training.job import MODEL_KEYS, TrainingJob
from baguan.tasks.training.trainer import seeded


def build_downscaler(
    settings: SuperresSettings, coarse: Grid, fine: Grid, channels: int, target: int | None, statics: int
) -> Downscaler:
    """With fresh weights and neutral statistics. Without a target, a trunk for all channels."""
    rows, cols = aligned_axes(coarse, fine, settings.tile)
    shape = Swin2SRShape(
        coarse_channels=channels,
        place_channels=statics + settings.network.learned_channels,
        coarse_stride=rows.coarse_stride,
        fine_stride=rows.fine_stride,
        outputs=channels if target is None else 1,
        **settings.network.model_dump(exclude={"learned_channels"}),
    )
    return Downscaler(Swin2SR(shape), rows, cols, target or 0, statics)


@cache
def _outline(*sizes: Any) -> Downscaler:
    with torch.device("meta"):
        return build_downscaler(*sizes)


class _TileJob(TrainingJob):
    """Learns the fine channel `index`, or all of them."""

    setting_keys = (*MODEL_KEYS, "periods.superres", "superres")

    def __init__(
        self,
        statistics: Statistics,
        index: int | None,
        settings: SuperresSettings,
        inherited: tuple[str, Output] | None = None,
    ) -> None:
        subject = "trunk" if index is None else statistics.experiment.channels[index].name
        super().__init__(statistics.experiment, settings, Stage.SUPERRES, subject, inherited)
        self.statistics, self.index, self.settings = statistics, index, settings

    def overrides(self) -> dict[str, Any]:
        return {"superres": self.settings.model_dump(mode="json") | {"overrides": {}}}

    def outline(self) -> Downscaler:
        """Its model without weights, to be measured."""
        experiment = self.experiment
        return _outline(
            self.settings,
            self._coarse_grid(),
            experiment.grid,
            len(experiment.channels),
            0,
            len(experiment.statics),
        )

    def cost(self) -> Cost:
        experiment, batch = self.experiment, self.settings.batch
        at_once = min(experiment.runtime.micro_tiles or batch, batch)
        cost = self.training_cost(self.outline().footprint(), at_once, experiment.points)
        return replace(cost, host_memory=cost.host_memory + experiment.held_bytes("superres", "validation"))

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
        experiment, grids = self.experiment, (self._coarse_grid(), self.experiment.grid)
        sizes: Any = (len(experiment.channels), self.index, len(experiment.statics))
        model: Downscaler = seeded(experiment.seed, lambda: build_downscaler(self.settings, *grids, *sizes))
        model.mean, model.std, _ = map(torch.from_numpy, self.statistics.normalisation)
        # Every model shares the one copy that is on the device.
        model.statics = self.statistics.statics_on_device
        return on_device(model, experiment.runtime.model_copy(update={"recompute": False}))

    def _objective(self, model: Downscaler, valid: np.ndarray) -> Tiles:
        training, validation = self._pairs()
        hold_within([*training, *validation], self.experiment.runtime.memory_gb * 1e9)
        objective, settings = (
            Tiles(model, training, validation, valid, self.settings.validation_samples),
            self.settings,
        )
        if settings.tiles_per_state > 1:
            objective.lanes = Lanes(training[0], settings.tiles_per_state, settings.batch, self.experiment.seed)
        return objective


class TrunkJob(_TileJob):
    """One network with a head for every channel, from which each channel's own model then starts."""

    def build(self, reporter: Reporter) -> None:
        objective = self._objective(self._untrained(), self.statistics.all_valid())
        objective.calibrate()
        self.train(objective, reporter)
        self.describe("swin2sr trunk", coarse_grid=self._coarse_grid().to_json())


class SuperresJob(_TileJob):
    """`reads` are its inputs among the run's channels, since an inherited model knows nothing of newer ones."""

    index: int

    def __init__(
        self,
        statistics: Statistics,
        index: int,
        settings: SuperresSettings,
        trunk: TrunkJob | None,
        inherited: tuple[str, Output] | None = None,
        reads: list[int] | None = None,
    ) -> None:
        super().__init__(statistics, index, settings, inherited)
        self.channel, self.trunk, self.reads = statistics.experiment.channels[index], trunk, reads or slice(None)

    @classmethod
    def finished_before(cls, statistics: Statistics, place: str, output: Output) -> "SuperresJob | None":
        """None if it was made for another coarse grid."""
        about, experiment = json.loads(output.read(DESCRIPTION)), statistics.experiment
        if not experiment.coarse or Grid(**about["coarse_grid"]) != experiment.coarse.archive.grid:
            return None
        own, every = [Channel.from_json(c).name for c in about["channels"]], [c.name for c in experiment.channels]
        reads = [every.index(name) for name in own]
        narrowed = replace(experiment, channels=tuple(experiment.channels[index] for index in reads))
        theirs = Statistics(narrowed, [statistics.jobs[index] for index in reads])
        settings = SuperresSettings(**about["inputs"]["settings"])
        return cls(theirs, own.index(about["target"]), settings, None, (place, output), reads)

    def inputs(self) -> dict[str, Any]:
        return super().inputs() | {"trunk": self.trunk and self.trunk.output.digest(WEIGHTS)}

    def build(self, reporter: Reporter) -> None:
        model, valid = self._untrained(), self.statistics.valid(self.index)
        model.bounds.copy_(torch.tensor(self.channel.variable.limits))
        model.valid.copy_(torch.from_numpy(valid))
        objective = self._objective(model, valid[None])
        if self.trunk:
            model.start_from(safetensors.torch.load(self.trunk.output.read(WEIGHTS)))
        else:
            objective.calibrate()
        model.load_state_dict(self.train(objective, reporter))
        self.describe(
            "swin2sr",
            target=self.channel.name,
            coarse_grid=self._coarse_grid().to_json(),
            validation_mae=objective.validation_errors(self.experiment.runtime.micro_tiles or self.settings.batch),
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
        return model.eval()


@cache
def _work_of(outline: Downscaler, overlap: float) -> tuple[int, Footprint]:
    """The tiles of a field, and what each takes."""
    return math.prod(
        len(axis.covering_starts(overlap)) for axis in (outline.rows, outline.cols)
    ), outline.footprint()


def downscaling_cost(jobs: Sequence[SuperresJob], states: int) -> Cost:
    """Of so many whole states."""
    cost = Cost()
    for job in jobs:
        tiles, network = _work_of(job.outline(), job.settings.overlap)
        cost.flops += states * tiles * network.flops
        cost.gpu_memory += 4 * network.parameters + job.experiment.points
    return cost


class Finished(Protocol):
    """A model that makes `channel` from the coarse channels at `reads`."""

    channel: Channel
    settings: SuperresSettings

    @property
    def reads(self) -> slice | list[int]: ...

    def load(self) -> Downscaler: ...


class LoadedModels:
    """Keeps as many finished models as fit in memory, and reads the others again each time they are needed."""

    def __init__(self, runtime: Runtime) -> None:
        self._room = spare_bytes(runtime)
        self._kept: dict[Finished, Downscaler] = {}

    def __getitem__(self, job: Finished) -> Downscaler:
        if job in self._kept:
            return self._kept[job]
        model = job.load()
        if (size := sum(value.nbytes for value in model.state_dict().values())) <= self._room:
            self._kept[job], self._room = model, self._room - size
        return model
