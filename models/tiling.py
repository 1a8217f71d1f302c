"""Tiles of a fine grid, each with the window of the coarse grid that informs it.

At a ratio of 5/2 a token spans 5×5 fine points and 2×2 coarse ones. Tiles start on whole tokens, so the
two grids lie the same way in every tile.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Coarse points of context around a tile: what a cubic needs for any offset between the grids.
HALO = 3


@dataclass(frozen=True)
class Axis:
    fine: int
    coarse: int
    fine_stride: int
    coarse_stride: int
    # The fractional coarse index of the first fine point.
    offset: float
    tile_tokens: int
    fine_periodic: bool = False
    coarse_periodic: bool = False

    @property
    def tokens(self) -> int:
        return math.ceil(self.fine / self.fine_stride)

    @property
    def tile(self) -> int:
        return min(self.tile_tokens, self.tokens)

    def fine_indices(self, starts: Tensor) -> tuple[Tensor, Tensor]:
        """For tiles at token `starts`: (tiles, points) indices, and which of them are really on the grid."""
        index = starts[:, None] * self.fine_stride + torch.arange(
            self.tile * self.fine_stride, device=starts.device
        )
        if self.fine_periodic:
            index = index % self.fine
        return index.clamp(max=self.fine - 1), index < self.fine

    def coarse_indices(self, starts: Tensor) -> Tensor:
        first = starts[:, None] * self.coarse_stride + round(self.offset) - HALO
        index = first + torch.arange(self.tile * self.coarse_stride + 2 * HALO, device=starts.device)
        return index % self.coarse if self.coarse_periodic else index.clamp(0, self.coarse - 1)

    def positions_in_window(self) -> Tensor:
        """Where a tile's fine points lie in its coarse window."""
        points = torch.arange(self.tile * self.fine_stride, dtype=torch.float64)
        return HALO + self.offset - round(self.offset) + points * self.coarse_stride / self.fine_stride

    def random_start(self, uniform: float) -> int:
        """Tiles at the edges are favoured, since no other tile covers the outermost points."""
        if self.fine_periodic:
            return int(uniform * self.tokens)
        last, reach = self.tokens - self.tile, self.tile // 2
        return min(max(int(uniform * (last + 2 * reach + 1)) - reach, 0), last)

    def covering_starts(self, overlap: float) -> list[int]:
        """Evenly spread tiles that cover the axis, each sharing at least `overlap` of itself with the next."""
        stride = max(1, int(self.tile * (1 - overlap)))
        if self.fine_periodic:
            count = max(2, math.ceil(self.tokens / stride))
            return [index * self.tokens // count for index in range(count)]
        last = self.tokens - self.tile
        count = math.ceil(last / stride)
        return [index * last // max(1, count) for index in range(count + 1)]

    def taper(self) -> Tensor:
        """Blending weights of a tile's points. They fade to almost nothing, so no tile's edge shows."""
        points = self.tile * self.fine_stride
        return torch.sin(math.pi * (torch.arange(points) + 0.5) / points) ** 2
