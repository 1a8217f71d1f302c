"""Normalisation, the global residual, bounds and masks around a bare network."""

import torch
from torch import Tensor, nn

from baguan.models.baguan_hr import BaguanHR


class Forecaster(nn.Module):
    """Advances a state in physical units by one lead. The first `inputs` channels are read and given an
    increment; the rest are predicted directly. Its buffers make a stored model self-contained."""

    mean: Tensor
    std: Tensor
    scale: Tensor
    lower: Tensor
    upper: Tensor
    valid: Tensor
    statics: Tensor

    def __init__(self, network: BaguanHR, inputs: int, statics: int) -> None:
        super().__init__()
        self.network = network
        self.inputs = inputs
        channels, grid = network.shape.outputs, network.shape.grid
        # `scale` is the size, in physical units, of one unit of the network's output.
        for name, start in (
            ("mean", 0),
            ("std", 1),
            ("scale", 1),
            ("lower", -torch.inf),
            ("upper", torch.inf),
        ):
            self.register_buffer(name, torch.full((channels, 1, 1), float(start)))
        self.register_buffer("valid", torch.ones(channels, *grid, dtype=torch.bool))
        self.register_buffer("statics", torch.zeros(statics, *grid))

    def forward(self, state: Tensor, day: Tensor, hour: Tensor, chance: Tensor | None = None) -> Tensor:
        """The next state before `constrain`, finite everywhere.

        `state`: (batch, channels or inputs, rows, cols), NaN where missing; `day` and `hour` are its own.
        """
        n = self.inputs
        known = torch.where(self.valid[:n] & ~state[:, :n].isnan(), state[:, :n], self.mean[:n])
        fields = torch.cat([(known - self.mean[:n]) / self.std[:n], self.statics.expand(len(state), -1, -1, -1)], 1)
        base = torch.cat([known, self.mean[n:].expand(len(state), -1, *state.shape[2:])], dim=1)
        return base + self.scale * self.network(fields, day, hour, chance).float()

    def constrain(self, state: Tensor) -> Tensor:
        """Within physical bounds, and NaN where the variable does not exist."""
        return torch.where(self.valid, state.clamp(self.lower, self.upper), torch.nan)
