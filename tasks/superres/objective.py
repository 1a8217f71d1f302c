"""What a super-resolution model learns: random tiles of one fine channel from all the coarse ones."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from baguan.models.downscaler import Downscaler
from baguan.models.losses import weighted_mae
from baguan.storage.series import Series
from baguan.tasks.interruption import stop_point
from baguan.tasks.training.trainer import Objective

Pair = tuple[Series, Series]
_CALIBRATION_TILES = 128


class Tiles(Objective):
    """Latitude-weighted MAE, in units of bicubic interpolation's error on the training data."""

    model: Downscaler

    def __init__(self, model: Downscaler, training: Pair, validation: Pair, validation_tiles: int) -> None:
        self.model, self.training, self.validation = model, training, validation
        self.validation_tiles = validation_tiles
        latitude = torch.from_numpy(training[1].archive.grid.latitude_weights()).to(model.mean)
        self.weights = (latitude[:, None] * model.valid).flatten()

    def _draw(self, pair: Pair, randoms: list[np.random.Generator]) -> tuple[Tensor, ...]:
        """Coarse windows, first tokens, hours, fine targets and their weights."""
        (coarse, fine), rows, cols = pair, self.model.rows, self.model.cols
        draws = [random.random(3) for random in randoms]
        times = fine.times[[int(draw[0] * len(fine)) for draw in draws]]
        starts = torch.tensor([(rows.random_start(draw[1]), cols.random_start(draw[2])) for draw in draws])

        def cut(series: Series, row_indices: Tensor, col_indices: Tensor) -> Tensor:
            places = zip(times.tolist(), row_indices.numpy(), col_indices.numpy(), strict=True)
            return torch.from_numpy(np.stack([series.read_window(*place) for place in places])).to(self.weights)

        windows = cut(coarse, rows.coarse_indices(starts[:, 0]), cols.coarse_indices(starts[:, 1]))
        targets = cut(fine, rows.fine_indices(starts[:, 0])[0], cols.fine_indices(starts[:, 1])[0])
        points, real = (part.to(windows.device) for part in self.model.points(starts))
        hours = torch.from_numpy(times % 24).to(windows.device)
        return windows, starts, hours, targets, (self.weights[points] * real)[:, None]

    def calibrate(self) -> None:
        """Set the model's scales of roughness and of the residual from training tiles."""
        model, roughness, error, weight = self.model, [], 0.0, 0.0
        for index in range(_CALIBRATION_TILES):
            windows, _, _, targets, weights = self._draw(self.training, [np.random.default_rng([0, index])])
            normalised = (windows - model.mean) / model.std
            departures = normalised[:, :, 1:-1, 1:-1] - F.avg_pool2d(normalised, 3, stride=1)
            roughness.append(departures.square().mean(dim=(0, 2, 3)))
            error += (weights * (targets - model.interpolate(windows)).abs()).nansum().item()
            weight += (weights * ~targets.isnan()).sum().item()
        model.roughness.copy_(torch.stack(roughness).mean(dim=0).sqrt().clamp(min=1e-3)[:, None, None])
        model.scale.fill_(max(error / max(weight, 1e-9), 1e-4 * model.std[model.target].item()))

    def _losses(self, pair: Pair, randoms: list[np.random.Generator], bicubic: bool = False) -> Tensor:
        stop_point()
        windows, starts, hours, targets, weights = self._draw(pair, randoms)
        fields = self.model.interpolate(windows) if bicubic else self.model(windows, starts, hours)
        errors = weighted_mae(fields, targets, weights) / self.model.scale
        # A tile counts by its area, so one at the pole or mostly over missing sea counts little.
        return errors * weights.mean(dim=(1, 2, 3)) / self.weights.mean()

    def losses(self, slots: range, randoms: list[np.random.Generator]) -> Tensor:
        return self._losses(self.training, randoms)

    def validate(self, at_once: int, bicubic: bool = False) -> float:
        randoms = [np.random.default_rng([1, index]) for index in range(self.validation_tiles)]
        batches = (randoms[first : first + at_once] for first in range(0, len(randoms), at_once))
        return sum(self._losses(self.validation, batch, bicubic).sum().item() for batch in batches) / len(randoms)

    @torch.no_grad()
    def validation_errors(self, at_once: int) -> dict[str, float]:
        """In physical units, on the same tiles."""
        scale = self.model.eval().scale.item()
        return {name: scale * self.validate(at_once, name == "bicubic") for name in ("model", "bicubic")}
