"""The bare BaguanHR network: normalised fields in, normalised changes out."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from baguan.models.calendar import CYCLES
from baguan.models.patches import PatchNetwork, PatchShape
from baguan.models.speed import Footprint
from baguan.models.swin import SwinBlock


@dataclass(frozen=True)
class BaguanHRShape(PatchShape):
    window: tuple[int, int]
    drop_path: float
    conditioned: bool = False
    noise: int = 0
    prenorm: bool = False
    stem: bool = False
    mlp_ratio: int = 4


class BaguanHR(PatchNetwork):
    shape: BaguanHRShape

    def __init__(self, shape: BaguanHRShape) -> None:
        super().__init__(shape, shape.stem)
        self.blocks = nn.ModuleList(
            SwinBlock(
                shape.width,
                shape.heads,
                shape.window,
                shifted=index % 2 == 1,
                periodic=shape.periodic,
                prenorm=shape.prenorm,
                mlp_ratio=shape.mlp_ratio,
            )
            for index in range(shape.depth)
        )
        self.add_head(shape.width)
        # From the calendar, and from an ensemble member's noise, to every norm's scale and shift. They are not
        # named `weight`: their gradients have so low a rank that Muon would only amplify noise.
        size = shape.depth * 4 * shape.width
        self.by_calendar = nn.Parameter(torch.zeros(CYCLES, size)) if shape.conditioned else None
        self.by_noise = nn.Parameter(torch.zeros(shape.noise, size)) if shape.noise else None

    def encode(
        self,
        pieces: Iterable[Tensor],
        day: Tensor,
        hour: Tensor,
        drop_path_draws: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> Tensor:
        """`noise`: (batch, shape.noise) standard normal numbers, which make each sample a member of an ensemble."""
        tokens = self.tokenise(pieces, day, hour)
        for block, gains, modulation in zip(
            self.blocks, self._gains(drop_path_draws), self._modulations(day, hour, noise), strict=True
        ):
            tokens = block(tokens, gains, modulation)
        return tokens

    def _modulations(self, day: Tensor, hour: Tensor, noise: Tensor | None) -> Sequence[Tensor | None]:
        """For each block (batch, 2, 2, width)."""
        terms = [] if self.by_calendar is None else [self.calendar.cycles(day, hour) @ self.by_calendar]
        terms += [] if self.by_noise is None or noise is None else [noise @ self.by_noise]
        if not terms:
            return [None] * len(self.blocks)
        summed = torch.stack(terms).sum(dim=0).unflatten(1, (len(self.blocks), 2, 2, -1))
        return summed.transpose(0, 1).contiguous().unbind()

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
