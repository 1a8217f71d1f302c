"""The bare Baguan network: one ViT encoder for both frames, and a cross-self decoder that makes the second."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baguan.models.patches import PatchNetwork, PatchShape
from baguan.models.speed import Footprint
from baguan.models.vit import LeadEmbedding, VitBlock


@dataclass(frozen=True)
class BaguanShape(PatchShape):
    """`outer_width` is that of the tokens which a regional model takes from a coarse one."""

    lead_hours: int
    decoder_width: int
    decoder_depth: int
    decoder_heads: int
    decoder_shortcut: bool
    outer_width: int = 0


class Decoder(nn.Module):
    def __init__(self, shape: BaguanShape) -> None:
        super().__init__()
        self.shortcut, width = shape.decoder_shortcut, shape.decoder_width
        self.narrow = nn.Linear(shape.width, width)
        self.mask_token = nn.Parameter(torch.zeros(shape.width))
        self.blocks = nn.ModuleList(
            VitBlock(width, shape.decoder_heads, crosses=True) for _ in range(shape.decoder_depth)
        )

    def forward(
        self, first: Tensor | None, seen: Tensor | None, places: Tensor | None, positions: Tensor, lead: Tensor
    ) -> Tensor:
        """To (batch, tokens, decoder width), from the encoded `first` frame (batch, tokens, width) and the encoded
        tokens `seen` of the second, which belong at `places` (batch, seen). A learned token stands for the rest."""
        memory = first if first is not None else seen
        assert memory is not None
        second = self.mask_token.expand(len(memory), len(positions), -1)
        if seen is not None and places is not None:
            second = second.scatter(1, places[..., None].expand_as(seen), seen)
        second = second + positions + first if self.shortcut and first is not None else second + positions
        tokens, memory = self.narrow(second), self.narrow(memory)
        memory = F.layer_norm(memory, memory.shape[-1:])
        for block in self.blocks:
            tokens = block(tokens, lead, memory)
        return tokens


class Baguan(PatchNetwork):
    shape: BaguanShape

    def __init__(self, shape: BaguanShape) -> None:
        super().__init__(shape)
        self.lead = LeadEmbedding()
        self.blocks = nn.ModuleList(VitBlock(shape.width, shape.heads) for _ in range(shape.depth))
        self.outer = nn.Linear(shape.outer_width, shape.width) if shape.outer_width else None
        self.decoder = Decoder(shape)
        self.add_head(shape.decoder_width)

    def _encoded(self, tokens: Tensor, lead: Tensor) -> Tensor:
        for block in self.blocks:
            tokens = block(tokens, lead)
        return tokens

    def _decoded(self, first: Tensor | None, seen: Tensor | None, places: Tensor | None, lead: Tensor) -> Tensor:
        return self.decoder(first, seen, places, self.positions.flatten(0, 1), lead).unflatten(1, self.shape.tokens)

    def encode(
        self,
        pieces: Iterable[Tensor],
        day: Tensor,
        hour: Tensor,
        drop_path_draws: Tensor | None = None,
        outer: Tensor | None = None,
    ) -> Tensor:
        """A forecast: all of the second frame is masked. `outer`: (batch, down, across, outer width)."""
        lead = self.lead(torch.full_like(day, self.shape.lead_hours))
        first = self._encoded(self.tokenise(pieces, day, hour).flatten(1, 2), lead)
        if self.outer is not None:
            assert outer is not None
            first = first + self.outer(F.layer_norm(outer, outer.shape[-1:])).flatten(1, 2)
        return self._decoded(first, None, None, lead)

    def reconstruct(
        self,
        first: Iterable[Tensor] | None,
        second: Iterable[Tensor],
        day: Tensor,
        hour: Tensor,
        hours: Tensor,
        places: Tensor,
    ) -> Tensor:
        """As `encode`, for frames `hours` apart, seeing the second's tokens at `places` (batch, seen). Without a
        `first` it is a plain masked autoencoder."""
        lead, tokens = self.lead(hours), self.tokenise(second, day, hour).flatten(1, 2)
        seen = self._encoded(tokens.gather(1, places[..., None].expand(-1, -1, tokens.shape[-1])), lead)
        whole = None if first is None else self._encoded(self.tokenise(first, day, hour).flatten(1, 2), lead)
        return self._decoded(whole, seen, places, lead)

    def footprint(self) -> Footprint:
        shape, tokens = self.shape, math.prod(self.shape.tokens)
        blocks = shape.depth + 2 * shape.decoder_depth * shape.decoder_width / shape.width
        return Footprint.of(self, tokens, shape.width, blocks, tokens, self.positions.numel())

    def points_of(self, places: Tensor) -> Tensor:
        """(batch, 1, rows, cols): which points lie in the patches at `places`."""
        (down, across), (rows, cols), patch = self.shape.tokens, self.shape.grid, self.shape.patch
        chosen = torch.zeros(len(places), down * across, dtype=torch.bool, device=places.device).scatter(
            1, places, True
        )
        row, col = (torch.arange(size, device=places.device) // patch for size in (rows, cols))
        return chosen[:, None, row.clamp(max=down - 1)[:, None] * across + col]
