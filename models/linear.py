"""Wide linear layers on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_NARROWEST = 128
# On one thread, PyTorch gives a 1×1 convolution to oneDNN only for a batch of so many.
_IMAGES = 16


def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. PyTorch multiplies matrices with MKL, which on an AMD processor runs at half the speed of the
    oneDNN that it convolves with. So a wide product is made as a 1×1 convolution."""
    plain_cpu = tokens.is_cpu and tokens.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (plain_cpu and min(weight.shape) >= _NARROWEST and tokens.shape[:-1].numel() % _IMAGES == 0):
        return F.linear(tokens, weight, bias)
    images = tokens.reshape(_IMAGES, 1, -1, tokens.shape[-1]).permute(0, 3, 1, 2)
    return F.conv2d(images, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*tokens.shape[:-1], -1)


class Linear(nn.Linear):
    def forward(self, tokens: Tensor) -> Tensor:
        return linear(tokens, self.weight, self.bias)
