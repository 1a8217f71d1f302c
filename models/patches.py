"""What both forecasting networks share: from fields to a token for each patch, and back."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from baguan.models.calendar import CalendarEmbedding
from baguan.models.choices import CalendarKind
from baguan.models.embedding import HierarchicalEmbedding
from baguan.models.network import Network
from baguan.models.pieces import pieces_of


@dataclass(frozen=True)
class PatchShape:
    grid: tuple[int, int]
    periodic: bool
    groups: Sequence[Sequence[int]]
    outputs: int
    patch: int
    width: int
    depth: int
    heads: int
    token_width: int
    group_queries: int
    ensemble_queries: int
    calendar: CalendarKind
    last_row: Literal["pad", "copy"]
    overlap: float

    @property
    def inputs(self) -> int:
        return 1 + max(map(max, self.groups))

    @property
    def halo(self) -> int:
        """The points by which a token's output reaches into each neighbour's patch."""
        return int(self.overlap * self.patch)

    @property
    def output_points(self) -> int:
        return (self.patch + 2 * self.halo) ** 2

    @property
    def tokens(self) -> tuple[int, int]:
        """With `last_row: copy`, a single row beyond whole patches (1801 = 200 × 9 + 1) gets no tokens."""
        rows, cols = self.grid
        spare = self.last_row == "copy" and rows > self.patch and rows % self.patch == 1
        return math.ceil((rows - spare) / self.patch), math.ceil(cols / self.patch)


def _waves(tokens: tuple[int, int], width: int, periodic: bool) -> Tensor:
    """Plane waves (rows, cols, width), from which attention can tell near from far before it has learned."""
    rows, cols = tokens
    pairs = (width + 1) // 2
    wavenumbers = torch.randn(2, pairs) * torch.logspace(-1.3, 0.1, pairs)
    if periodic:
        wavenumbers[1] = (wavenumbers[1] * cols / (2 * math.pi)).round() * 2 * math.pi / cols
    phase = torch.arange(rows)[:, None, None] * wavenumbers[0] + torch.arange(cols)[:, None] * wavenumbers[1]
    return torch.cat([phase.sin(), phase.cos()], dim=-1)[..., :width].contiguous()


class PatchNetwork(Network):
    """A subclass adds its blocks, `encode`, and a `head` from its last tokens to the points of all outputs."""

    head: nn.Linear

    def __init__(self, shape: PatchShape, stem: bool = False) -> None:
        """With `stem`, a convolution makes the tokens, in place of the hierarchical embedding."""
        super().__init__()
        self.shape, self.grid, self.outputs, self.depth = shape, shape.grid, shape.outputs, shape.depth
        sizes = (shape.token_width, shape.group_queries, shape.ensemble_queries, shape.width)
        self.stem = nn.Conv2d(shape.inputs, shape.width, shape.patch + 2, shape.patch) if stem else None
        if not stem:
            self.embedding = HierarchicalEmbedding(shape.groups, shape.patch**2, *sizes)
        self.positions = nn.Parameter(0.5 * _waves(shape.tokens, shape.width, shape.periodic))
        self.calendar = CalendarEmbedding(shape.width, shape.calendar)

    def mark_seen(self, days: Tensor) -> None:
        self.calendar.mark_seen(days)

    def add_head(self, width: int) -> None:
        self.head = nn.Linear(width, self.shape.outputs * self.shape.output_points, bias=False)
        nn.init.zeros_(self.head.weight)

    def tokenise(self, pieces: Iterable[Tensor], day: Tensor, hour: Tensor) -> Tensor:
        """The inputs in consecutive `pieces` (batch, channels, rows, cols) to (batch, down, across, width)."""
        tokens = self._convolved(self.stem, pieces) if self.stem else self._attended(pieces, len(day))
        return tokens + self.positions + self.calendar(day, hour)[:, None, None]

    def _convolved(self, stem: nn.Conv2d, pieces: Iterable[Tensor]) -> Tensor:
        """A token also sees the points next to its patch, and so knows the gradients at its edges."""
        (down, across), patch = self.shape.tokens, self.shape.patch
        fields = torch.cat(list(pieces), dim=1)[:, :, : down * patch + 1]
        rows = torch.arange(-1, down * patch + 1, device=fields.device).clamp(0, fields.shape[2] - 1)
        cols = torch.arange(-1, across * patch + 1, device=fields.device)
        cols = cols % fields.shape[3] if self.shape.periodic else cols.clamp(0, fields.shape[3] - 1)
        return stem(fields.index_select(2, rows).index_select(3, cols)).permute(0, 2, 3, 1)

    def _attended(self, pieces: Iterable[Tensor], batch: int) -> Tensor:
        (down, across), patch, first = self.shape.tokens, self.shape.patch, 0
        patches = self.positions.new_empty(batch, down, across, self.shape.inputs, patch, patch)
        for fields in (fields for fields in pieces if fields.shape[1]):
            fields = _extend(fields[:, :, : down * patch], down * patch, across * patch, self.shape.periodic)
            cut = rearrange(fields, "b c (h p) (w q) -> b h w c p q", p=patch, q=patch)
            patches[:, :, :, first : first + fields.shape[1]] = cut
            first += fields.shape[1]
        return self._embedded(patches.flatten(0, 2).flatten(2)).reshape(batch, down, across, -1)

    def _embedded(self, patches: Tensor) -> Tensor:
        """On a large grid in parts, whose copies of the patches are made again for the backward pass. A GPU
        needs larger ones, or it would wait for their many small kernels."""
        size = math.ceil(patches[0].numel() / (1 if patches.is_cpu else 8))
        parts = [patches[piece] for piece in pieces_of(len(patches), size)]
        if len(parts) == 1:
            return self.embedding(patches)
        return torch.cat([checkpoint(self.embedding, part, use_reentrant=False) for part in parts])

    def decode(self, tokens: Tensor, outputs: slice) -> Tensor:
        (rows, cols), patch, points = self.shape.grid, self.shape.patch, self.shape.output_points
        changes = F.linear(tokens, self.head.weight[outputs.start * points : outputs.stop * points])
        if self.shape.halo:
            changes = self._blended(changes) / self._blended(changes.new_ones(1, *self.shape.tokens, points))
        else:
            changes = rearrange(changes, "b h w (c p q) -> b c (h p) (w q)", p=patch, q=patch)[:, :, :rows, :cols]
        return torch.cat([changes, changes[:, :, -1:]], dim=2) if changes.shape[2] < rows else changes

    def _blended(self, windows: Tensor) -> Tensor:
        """The sum of each token's tapered window. Without it, large patches leave a step at every edge."""
        (down, across) = self.shape.tokens
        (rows, cols) = self.shape.grid
        patch = self.shape.patch
        halo = self.shape.halo
        side = torch.arange(patch + 2 * halo, device=windows.device) + 0.5
        ramp = (torch.minimum(side, side.flip(0)) / (2 * halo)).clamp(max=1)
        tapered = (windows.unflatten(-1, (-1, len(side) ** 2)) * torch.outer(ramp, ramp).flatten()).flatten(3)
        size = (down * patch + 2 * halo, across * patch + 2 * halo)
        whole = F.fold(tapered.flatten(1, 2).mT, size, len(side), stride=patch)[
            :, :, halo : halo + min(rows, down * patch)
        ]
        if not self.shape.periodic:
            return whole[..., halo : halo + cols]
        turns = F.pad(whole, (-halo % cols, -(size[1] + -halo % cols) % cols))
        return turns.unflatten(-1, (-1, cols)).sum(dim=-2)


def _extend(fields: Tensor, rows: int, cols: int, periodic: bool) -> Tensor:
    """Pad to the south and east: around the globe where it is periodic, else by repeating the edge."""
    south, east = rows - fields.shape[2], cols - fields.shape[3]
    if east:
        fields = F.pad(fields, (0, east, 0, 0), mode="circular" if periodic else "replicate")
    return F.pad(fields, (0, 0, 0, south), mode="replicate") if south else fields
