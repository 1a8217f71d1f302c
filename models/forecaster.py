"""Normalisation, the global residual, bounds and masks around a bare network."""

from itertools import chain

import torch
from torch import Tensor, nn

from baguan.models.baguan_hr import BaguanHR
from baguan.models.pieces import pieces_of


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
        batch, elements = len(state), state[:, 0].numel()
        inputs = pieces_of(self.inputs, elements)
        normalised = ((self._known(state, piece) - self.mean[piece]) / self.std[piece] for piece in inputs)
        tokens = self.network.encode(chain(normalised, [self.statics.expand(batch, -1, -1, -1)]), day, hour, chance)
        bases = (self._known(state, piece) for piece in inputs)
        parts = [self._changed(base, tokens, piece) for base, piece in zip(bases, inputs, strict=True)]
        if (direct := slice(self.inputs, len(self.mean))).start < direct.stop:
            parts.append(self._changed(self.mean[direct], tokens, direct))
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def _known(self, state: Tensor, piece: slice) -> Tensor:
        return torch.where(self.valid[piece] & ~state[:, piece].isnan(), state[:, piece], self.mean[piece])

    def _changed(self, base: Tensor, tokens: Tensor, piece: slice) -> Tensor:
        return base + self.scale[piece] * self.network.decode(tokens, piece)

    def constrain(self, state: Tensor) -> Tensor:
        """Within physical bounds, and NaN where the variable does not exist."""
        return state.clamp(self.lower, self.upper).masked_fill_(~self.valid, torch.nan)
