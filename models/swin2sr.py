"""The bare Swin2SR network with BaguanHR's two-branch stem: one tile in, its fine detail out."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baguan.models.calendar import harmonics
from baguan.models.swin import SwinBlock
from baguan.models.tiling import HALO


@dataclass(frozen=True)
class Swin2SRShape:
    coarse_channels: int
    place_channels: int
    coarse_stride: int
    fine_stride: int
    width: int
    depths: tuple[int, ...]
    heads: int
    window: int
    detail_channels: int
    hour_of_day: bool
    # A trunk that is shared by several variables has a head for each.
    outputs: int = 1


def departures_of(fields: Tensor) -> Tensor:
    """Of each inner point from the mean of its 3×3 neighbourhood. Two sums are far faster than pooling."""
    across = (fields[..., :-2] + fields[..., 1:-1]).add_(fields[..., 2:])
    around = (across[..., :-2, :] + across[..., 1:-1, :]).add_(across[..., 2:, :])
    return around.div_(-9).add_(fields[..., 1:-1, 1:-1])


class ResidualGroup(nn.Module):
    """Swin V2 blocks and a convolution, with a skip around them all."""

    def __init__(self, shape: Swin2SRShape, depth: int) -> None:
        super().__init__()
        window = (shape.window, shape.window)
        self.blocks = nn.Sequential(
            *(
                SwinBlock(shape.width, shape.heads, window, shifted=i % 2 == 1, mlp_ratio=2, relative_bias=True)
                for i in range(depth)
            )
        )
        self.conv = nn.Conv2d(shape.width, shape.width, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.conv(self.blocks(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))


class Swin2SR(nn.Module):
    def __init__(self, shape: Swin2SRShape) -> None:
        super().__init__()
        self.shape = shape
        coarse, fine, width = shape.coarse_stride, shape.fine_stride, shape.width
        self.coarse_stem = nn.Conv2d(2 * shape.coarse_channels, width, coarse + 2 * (HALO - 1), coarse)
        self.place_stem = nn.Conv2d(shape.place_channels, width, fine, fine)
        self.clock = nn.Linear(4, width, bias=False) if shape.hour_of_day else None
        self.body = nn.Sequential(*(ResidualGroup(shape, depth) for depth in shape.depths))
        self.upsample = nn.Conv2d(width, shape.outputs * shape.detail_channels * fine**2, 1)
        self.patterns = nn.Conv2d(shape.place_channels, shape.outputs * shape.detail_channels, 1)
        nn.init.zeros_(self.upsample.weight)
        nn.init.zeros_(self.upsample.bias)  # type: ignore[arg-type]

    def forward(
        self, coarse: Tensor, roughness: Tensor, place: Tensor, hour: Tensor, head: Tensor | None = None
    ) -> Tensor:
        """Returns the normalised residual, (batch, 1, fine rows, fine cols).

        `coarse`: (batch, channels, rows, cols), normalised, with the halo.
        `roughness`: (channels, 1, 1), the typical size of its departures from a 3×3 mean.
        `place`: (batch, channels, fine rows, fine cols), statics and learned channels.
        `head`: (batch,), which output each sample is for, if there are several.
        """
        # Fine detail follows from small differences between neighbours, which the full fields would drown.
        inner = coarse[:, :, 1:-1, 1:-1]
        departures = departures_of(coarse).div_(roughness)
        features = self.coarse_stem(torch.cat([inner, departures], dim=1)) + self.place_stem(place)
        if self.clock is not None:
            features = features + self.clock(harmonics(hour / 24, 2))[:, :, None, None]
        amplitudes = F.pixel_shuffle(
            self._of_head(self.upsample, self.body(features), head), self.shape.fine_stride
        )
        # The weather sets how strongly each pattern that is fixed to the place shows, as a lapse rate does.
        return (amplitudes * self._of_head(self.patterns, place, head)).sum(dim=1, keepdim=True)

    def _of_head(self, layer: nn.Conv2d, features: Tensor, head: Tensor | None) -> Tensor:
        if head is None:
            return layer(features)
        assert layer.bias is not None
        weight, bias = (p.flatten(1) if p.ndim > 1 else p[:, None] for p in (layer.weight, layer.bias))
        weight, bias = (p.unflatten(0, (self.shape.outputs, -1)).index_select(0, head) for p in (weight, bias))
        return torch.baddbmm(bias, weight, features.flatten(2)).unflatten(2, features.shape[2:])
