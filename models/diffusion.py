"""Horizontal diffusion, as weather models have against noise at the scale of their grid.

Each step of a network leaves a little error at single points, too little for it to see in its inputs. Over a long
forecast that grain piles up.
"""

import torch
from torch import Tensor, nn

# Small, since a field with much fixed detail, such as surface pressure, bears next to none.
_FIRST_RATE = 0.01


def laplacian(fields: Tensor, valid: Tensor, periodic: bool) -> Tensor:
    """Of `fields` (batch, channels, rows, cols) in units of the grid's step. Nothing flows across the grid's edge,
    or to a point that is not `valid` (channels, rows, cols). If it is `periodic`, the columns close a circle."""
    down = fields.diff(dim=-2) * (valid[:, 1:] & valid[:, :-1])
    across = (fields.roll(-1, -1) - fields) * (valid.roll(-1, -1) & valid)
    if not periodic:
        across = nn.functional.pad(across[..., :-1], (0, 1))
    return nn.functional.pad(down, (0, 0, 1, 1)).diff(dim=-2) + across - across.roll(1, -1)


class Diffusion(nn.Module):
    """Fourth-order diffusion, with a learned `rate` for each channel: the share of a checkerboard that one step
    removes. A wave of eight points loses about a hundredth as much."""

    def __init__(self, channels: int, periodic: bool) -> None:
        super().__init__()
        self.periodic = periodic
        self.rate = nn.Parameter(torch.full((channels, 1, 1), _FIRST_RATE))

    def forward(self, fields: Tensor, valid: Tensor, channels: slice) -> Tensor:
        """`fields` (batch, channels, rows, cols), without NaN, after one step. `valid`: (channels, rows, cols)."""
        grain = laplacian(laplacian(fields, valid, self.periodic), valid, self.periodic) / 64
        return fields - self.rate[channels].abs() * grain  # A negative rate would breed noise.
