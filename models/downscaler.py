"""Normalisation, the bicubic residual and seamless tiling around a bare Swin2SR."""

import itertools

import torch
from torch import Tensor, nn

from baguan.models.interpolation import bicubic_matrix
from baguan.models.speed import Footprint
from baguan.models.swin2sr import Swin2SR
from baguan.models.tiling import HALO, Axis

# A CPU is fastest on what fits in its cache, and a GPU needs far more to be kept busy.
_CPU_TOKENS_AT_ONCE, _GPU_TOKENS_AT_ONCE = 2**13, 2**17


def _windows(fields: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """(batch, channels, rows, cols) at each tile's `rows` and `cols`, to (batch, tiles, channels, rows, cols)."""
    if not fields.is_cpu:
        return fields[:, :, rows[:, :, None], cols[:, None]].transpose(1, 2)
    return torch.stack([_window(fields, *area) for area in zip(rows, cols, strict=True)], dim=1)


def _window(fields: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """Away from the edges the indices are consecutive, and the window is a view that needs no gathering."""
    if (rows.diff() == 1).all() and (cols.diff() == 1).all():
        return fields[..., int(rows[0]) : int(rows[-1]) + 1, int(cols[0]) : int(cols[-1]) + 1]
    return fields[..., rows[:, None], cols]


class Downscaler(nn.Module):
    """Makes channel `target` on the fine grid from all coarse channels, in physical units. With a head for
    every channel instead, it is a trunk from which they can start."""

    mean: Tensor
    std: Tensor
    roughness: Tensor
    scale: Tensor
    bounds: Tensor
    valid: Tensor
    statics: Tensor
    row_cubic: Tensor
    col_cubic: Tensor

    def __init__(self, network: Swin2SR, rows: Axis, cols: Axis, target: int, statics: int) -> None:
        super().__init__()
        self.network, self.rows, self.cols, self.target = network, rows, cols, target
        grid, channels = (rows.fine, cols.fine), network.shape.coarse_channels
        self.learned = nn.Parameter(0.1 * torch.randn(network.shape.place_channels - statics, *grid))
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))
        self.register_buffer("roughness", torch.ones(channels, 1, 1))
        self.register_buffer("scale", torch.ones(network.shape.outputs, 1, 1))  # The typical size of the residual.
        self.register_buffer("bounds", torch.tensor([-torch.inf, torch.inf]))
        self.register_buffer("valid", torch.ones(grid, dtype=torch.bool))
        # Not stored: at 0.1° they would add 156 MB to each of 82 models.
        self.register_buffer("statics", torch.zeros(()).expand(statics, *grid), persistent=False)
        for name, axis in (("row_cubic", rows), ("col_cubic", cols)):
            matrix = bicubic_matrix(axis.positions_in_window(), axis.tile * axis.coarse_stride + 2 * HALO)
            self.register_buffer(name, matrix, persistent=False)

    def forward(self, windows: Tensor, starts: Tensor, hour: Tensor, head: Tensor | None = None) -> Tensor:
        """Coarse `windows` (tiles, channels, rows, cols) without NaN, of the tiles whose first tokens are
        `starts` (tiles, 2), to (tiles, 1, fine rows, fine cols). For a trunk, `head` is each tile's channel."""
        points = self.points(starts)[0]
        place = torch.cat(
            [part.flatten(1).index_select(1, points.flatten()) for part in (self.statics, self.learned)]
        )
        place = place.reshape(-1, *points.shape).transpose(0, 1)
        residual = self.network((windows - self.mean).div_(self.std), self.roughness, place, hour, head)
        return self.interpolate(windows, head) + self.scale_of(head) * residual

    def footprint(self) -> Footprint:
        """Of one tile."""
        shape, tokens = self.network.shape, self.rows.tile * self.cols.tile
        return Footprint.of(self, tokens, shape.width, sum(shape.depths), shape.window**2, self.learned.numel())

    def scale_of(self, head: Tensor | None) -> Tensor:
        return self.scale[None] if head is None else self.scale[head, None]

    def interpolate(self, windows: Tensor, head: Tensor | None = None) -> Tensor:
        """The bicubic part of `forward`."""
        if head is None:
            mean, fields = self.mean[self.target], windows[:, self.target, None]
        else:
            mean, fields = self.mean[head, None], windows.take_along_dim(head[:, None, None, None], dim=1)
        return self.row_cubic @ (fields - mean) @ self.col_cubic.T + mean

    def start_from(self, trunk: dict[str, Tensor]) -> None:
        """Take the weights and scales of a trunk, with the head of this model's channel."""
        own, heads = self.state_dict(), len(self.mean)
        self.load_state_dict(
            own
            | {
                name: value if value.shape == own[name].shape else value.chunk(heads)[self.target]
                for name, value in trunk.items()
                if name not in ("bounds", "valid")
            }
        )

    def points(self, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Flat indices into the fine grid (tiles, rows, cols), and which of them are not padding."""
        rows, real_rows = self.rows.fine_indices(starts[:, 0])
        cols, real_cols = self.cols.fine_indices(starts[:, 1])
        return rows[:, :, None] * self.cols.fine + cols[:, None], real_rows[:, :, None] & real_cols[:, None]

    @torch.no_grad()
    def downscale(self, coarse: Tensor, hour: Tensor, overlap: float) -> Tensor:
        """Whole fields (batch, channels, rows, cols) without NaN to (batch, fine rows, fine cols), bounded
        and masked. Overlapping tiles are blended."""
        device = coarse.device
        corners = itertools.product(self.rows.covering_starts(overlap), self.cols.covering_starts(overlap))
        taper = (self.rows.taper()[:, None] * self.cols.taper()).to(device)
        total = torch.zeros(len(coarse), self.valid.numel(), device=device)
        weight = torch.zeros(self.valid.numel(), device=device)
        mean = self.mean[self.target, 0, 0]
        tokens_at_once = _CPU_TOKENS_AT_ONCE if coarse.is_cpu else _GPU_TOKENS_AT_ONCE
        tiles_at_once = max(1, tokens_at_once // (self.rows.tile * self.cols.tile))
        for starts in torch.tensor(list(corners), device=device).split(tiles_at_once):
            rows, cols = self.rows.coarse_indices(starts[:, 0]), self.cols.coarse_indices(starts[:, 1])
            points, real = self.points(starts)
            points, blend = points.flatten(), (taper * real).flatten()
            weight.index_add_(0, points, blend)
            for fields in torch.arange(len(coarse)).split(max(1, tiles_at_once // len(starts))):
                first, stop = int(fields[0]), int(fields[-1]) + 1
                windows = _windows(coarse[first:stop], rows, cols).flatten(0, 1)
                hours = hour[first:stop].repeat_interleave(len(starts))
                tiles = self(windows, starts.repeat(len(fields), 1), hours).reshape(len(fields), -1)
                total[first:stop].index_add_(1, points, (tiles - mean) * blend)
        fine = (total / weight + mean).reshape(-1, *self.valid.shape)
        return torch.where(self.valid, fine.clamp(self.bounds[0], self.bounds[1]), torch.nan)
