"""What a super-resolution model learns: random tiles of one fine channel from all the coarse ones."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from baguan.models.downscaler import Downscaler
from baguan.models.losses import weighted_mae
from baguan.models.swin2sr import departures_of
from baguan.storage.series import Series
from baguan.tasks.core.settings import Runtime
from baguan.tasks.superres.lanes import Lanes, State
from baguan.tasks.training.objective import Draw, Objective
from baguan.tasks.training.prefetch import host_tensor

Pair = tuple[Series, Series]
_CALIBRATION_TILES = 128


class Batch(NamedTuple):
    windows: Tensor
    starts: Tensor
    hours: Tensor
    # Which of the fine series' channels each tile is of.
    heads: Tensor
    targets: Tensor


class Tiles(Objective):
    """Latitude-weighted MAE, in units of bicubic interpolation's error on the training data. If the fine series
    have several channels, as for a trunk, each tile is of a random one. `valid`: (channels, rows, cols)."""

    model: Downscaler
    # Without them, each tile is of a time of its own.
    lanes: Lanes | None = None

    def __init__(self, model: Downscaler, training: Pair, validation: Pair, valid: np.ndarray, tiles: int) -> None:
        self.model, self.training, self.validation, self.validation_size = model, training, validation, tiles
        self.device, self.valid = model.mean.device, torch.from_numpy(valid).to(model.mean.device)
        self.latitude = torch.from_numpy(training[1].archive.grid.latitude_weights()).to(model.mean)
        self.mean_weights = torch.stack(
            [(mask.sum(dim=1) * self.latitude).sum() / mask.numel() for mask in self.valid]
        )
        self.in_memory = all(series.held for series in training)
        self.sample_bytes = 4 * len(training[0].channels) * len(model.row_cubic.T) * len(model.col_cubic.T)

    def micro_batch(self, runtime: Runtime) -> int | None:
        return runtime.micro_tiles

    def _read(
        self, pair: Pair, draws: np.ndarray, every_channel: bool = False, states: Sequence[State] = ()
    ) -> Batch:
        """`draws`: (tiles, 4) uniform numbers, for the time, the row, the column and the channel. `states`, one for
        each tile, decide the times instead."""
        (coarse, fine), rows, cols = pair, self.model.rows, self.model.cols
        times = (
            np.array([one.time for one in states]) if states else fine.times[(draws[:, 0] * len(fine)).astype(int)]
        )
        heads = (draws[:, 3] * len(self.valid)).astype(int)
        starts = torch.tensor([(rows.random_start(row), cols.random_start(col)) for row, col in draws[:, 1:3]])

        def cut(series: Series, down: Tensor, across: Tensor, channels: Sequence[slice]) -> Tensor:
            shape = (len(times), len(series.channels[channels[0]]), down.shape[1], across.shape[1])
            tiles = host_tensor(shape, self.device)
            for index, tile in enumerate(tiles.numpy()):
                area = down[index].numpy(), across[index].numpy()
                if states and series is coarse:
                    tile[:] = states[index].window(*area)
                else:
                    tile[:] = series.read_window(int(times[index]), *area, channels[index])
            return tiles

        every = [slice(None)] * len(draws)
        windows = cut(coarse, rows.coarse_indices(starts[:, 0]), cols.coarse_indices(starts[:, 1]), every)
        own = every if every_channel else [slice(head, head + 1) for head in heads]
        targets = cut(fine, rows.fine_indices(starts[:, 0])[0], cols.fine_indices(starts[:, 1])[0], own)
        return Batch(windows, starts, torch.from_numpy(times % 24), torch.from_numpy(heads), targets)

    def _uploaded(self, batch: Batch) -> Batch:
        return Batch(*(part.to(self.device) for part in batch))

    def _weights(self, starts: Tensor, heads: Tensor) -> Tensor:
        points, real = self.model.points(starts)
        counted = self.valid.flatten(1)[heads[:, None, None], points] & real
        return (self.latitude[points // self.model.cols.fine] * counted)[:, None]

    def _head(self, heads: Tensor) -> Tensor | None:
        return heads if len(self.valid) > 1 else None

    def calibrate(self) -> None:
        """Set the model's scales of roughness and of the residual from training tiles."""
        model, roughness, heads = self.model, [], torch.arange(len(self.valid), device=self.device)
        error, weight = torch.zeros(2, len(heads), device=self.device)
        for draw in np.random.default_rng(0).random((_CALIBRATION_TILES, 1, 4)):
            batch = self._uploaded(self._read(self.training, draw, every_channel=True))
            windows, targets = batch.windows, batch.targets.transpose(0, 1)
            departures = departures_of((windows - model.mean) / model.std)
            roughness.append(departures.square().mean(dim=(0, 2, 3)))
            bicubic = model.interpolate(windows.expand(len(heads), -1, -1, -1), self._head(heads))
            weights = self._weights(batch.starts.expand(len(heads), -1), heads)
            error += (weights * (targets - bicubic).abs()).nansum(dim=(1, 2, 3))
            weight += (weights * ~targets.isnan()).sum(dim=(1, 2, 3))
        model.roughness.copy_(torch.stack(roughness).mean(dim=0).sqrt().clamp(min=1e-3)[:, None, None])
        std = model.std if len(heads) > 1 else model.std[model.target, None]
        model.scale.copy_(torch.maximum((error / weight.clamp(min=1e-9))[:, None, None], 1e-4 * std))

    def loads(self, draws: Iterator[Draw]) -> Iterator[Callable[[], Batch]]:
        for draw in draws:
            states = [self.lanes.state(draw.step, slot) for slot in draw.slots] if self.lanes else []
            yield partial(
                self._read, self.training, np.stack([one.random(4) for one in draw.randoms]), states=states
            )

    def losses(self, batch: Batch, runner: nn.Module | None) -> Tensor:
        """Without a runner, those of bicubic interpolation."""
        windows, starts, hours, heads, targets = batch
        weights, head = self._weights(starts, heads), self._head(heads)
        fields = runner(windows, starts, hours, head) if runner else self.model.interpolate(windows, head)
        errors = weighted_mae(fields, targets, weights) / self.model.scale_of(head).flatten()
        # A tile counts by its area, so one at the pole or mostly over missing sea counts little.
        return errors * weights.mean(dim=(1, 2, 3)) / self.mean_weights[heads]

    def _validation_batch(self, indices: Sequence[int]) -> Batch:
        draws = np.stack([np.random.default_rng([1, index]).random(4) for index in indices])
        return self._uploaded(self._read(self.validation, draws))

    def validation_losses(self, indices: Sequence[int]) -> Tensor:
        return self.losses(self._validation_batch(indices), self.model)

    @torch.no_grad()
    def validation_errors(self, at_once: int) -> dict[str, float]:
        """Of the `model` and of `bicubic` on the same tiles, in physical units."""
        totals, size = {"model": 0.0, "bicubic": 0.0}, self.validation_size
        for first in range(0, size, at_once):
            batch = self._validation_batch(range(first, min(first + at_once, size)))
            for name, runner in zip(totals, (self.model.eval(), None), strict=True):
                totals[name] += self.losses(batch, runner).sum().item()
        return {name: self.model.scale.item() * total / size for name, total in totals.items()}
