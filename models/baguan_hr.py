"""The bare BaguanHR network: normalised fields in, normalised changes out."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from baguan.models.patches import PatchNetwork, PatchShape
from baguan.models.speed import Footprint
from baguan.models.swin import SwinBlock


@dataclass(frozen=True)
class BaguanHRShape(PatchShape):
    window: tuple[int, int]
    drop_path: float


class BaguanHR(PatchNetwork):
    shape: BaguanHRShape

    def __init__(self, shape: BaguanHRShape) -> None:
        super().__init__(shape)
        self.blocks = nn.ModuleList(
            SwinBlock(shape.width, shape.heads, shape.window, shifted=index % 2 == 1, periodic=shape.periodic)
            for index in range(shape.depth)
        )
        self.add_head(shape.width)

    def encode(
        self, pieces: Iterable[Tensor], day: Tensor, hour: Tensor, drop_path_draws: Tensor | None = None
    ) -> Tensor:
        tokens = self.tokenise(pieces, day, hour)
        for block, gains in zip(self.blocks, self._gains(drop_path_draws), strict=True):
            tokens = block(tokens, gains)
        return tokens

    def footprint(self) -> Footprint:
        shape, tokens = self.shape, math.prod(self.shape.tokens)
        return Footprint.of(
            self, tokens, shape.width, shape.depth, min(tokens, math.prod(shape.window)), self.positions.numel()
        )

    def _gains(self, drop_path_draws: Tensor | None) -> Sequence[Tensor | None]:
        """For each block (batch, 2): zero for a dropped branch. A rate inside a block would need its own graph."""
        if drop_path_draws is None or not self.shape.drop_path:
            return [None] * len(self.blocks)
        rates = torch.linspace(0, self.shape.drop_path, len(self.blocks), device=drop_path_draws.device)[
            :, None, None
        ]
        return ((drop_path_draws.transpose(0, 1).contiguous() >= rates) / (1 - rates)).unbind()
