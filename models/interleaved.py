"""A coarse Baguan on a finer grid, in the manner of FengWu-GHR: it runs on interleaved grids of its own size."""

import math
from collections.abc import Iterable

import torch
from einops import rearrange
from torch import Tensor, nn

from baguan.models.siamese import Baguan, BaguanShape
from baguan.models.vit import VitBlock


def interleaved_indices(positions: Tensor, ratio: float, size: int, periodic: bool) -> Tensor:
    """(ways, coarse points): the fine point that stands for each coarse one, in each of ceil(ratio) ways.

    `positions` are the coarse points' fractional indices on the fine axis. The ways lie at most a fine cell apart,
    so that their nearest points cover the axis. At 5/2, three ways take one point in five twice.
    """
    ways = math.ceil(ratio - 1e-6)
    shifts = (torch.arange(ways, dtype=torch.float64) - (ways - 1) / 2) * ratio / ways
    nearest = (positions + shifts[:, None] + 0.5 + 1e-6).floor().long()
    return nearest % size if periodic else nearest.clamp(0, size - 1)


class Interleaved(Baguan):
    """A coarse model's parameters, and a light block in which the ways of one place attend to each other."""

    rows: Tensor
    cols: Tensor

    def __init__(self, shape: BaguanShape, fine: tuple[int, int], rows: Tensor, cols: Tensor) -> None:
        super().__init__(shape)
        self.grid, self.rows, self.cols = fine, rows, cols
        self.ways = nn.Parameter(torch.zeros(len(rows) * len(cols), shape.width))
        self.across = VitBlock(shape.width, shape.heads)

    def _points(self, device: torch.device) -> Tensor:
        """(ways, coarse rows, coarse cols): flat indices into the fine grid."""
        return (self.rows[:, None, :, None] * self.grid[1] + self.cols[:, None]).flatten(0, 1).to(device)

    def encode(
        self,
        pieces: Iterable[Tensor],
        day: Tensor,
        hour: Tensor,
        drop_path_draws: Tensor | None = None,
        outer: Tensor | None = None,
    ) -> Tensor:
        points, ways = self._points(day.device), len(self.ways)
        split = (piece.flatten(2)[:, :, points].transpose(1, 2).flatten(0, 1) for piece in pieces)
        day, hour = day.repeat_interleave(ways), hour.repeat_interleave(ways)
        lead = self.lead(torch.full_like(day, self.shape.lead_hours))
        tokens = (
            rearrange(self.tokenise(split, day, hour), "(b n) h w c -> b n (h w) c", n=ways) + self.ways[:, None]
        )
        places = rearrange(self._encoded(tokens.flatten(0, 1), lead), "(b n) t c -> (b t) n c", n=ways)
        mixed = rearrange(self.across(places, lead[:1]), "(b t) n c -> (b n) t c", b=len(tokens))
        return self._decoded(mixed, None, None, lead)

    def decode(self, tokens: Tensor, outputs: slice) -> Tensor:
        """A point that several ways have gets their mean, and one that none has stays as it is."""
        points = self._points(tokens.device).flatten()
        parts = rearrange(super().decode(tokens, outputs), "(b n) c h w -> b c (n h w)", n=len(self.ways))
        total = parts.new_zeros(*parts.shape[:2], math.prod(self.grid)).index_add(2, points, parts)
        return (total / torch.bincount(points, minlength=total.shape[2]).clamp(min=1)).unflatten(2, self.grid)
