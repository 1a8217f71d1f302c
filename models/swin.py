"""Swin Transformer V2 blocks on a grid of tokens of any size, optionally periodic in longitude."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baguan.models.speed import Block


@dataclass(frozen=True)
class Windows:
    """How a (rows, cols) grid of tokens is cut into attention windows."""

    grid: tuple[int, int]
    size: tuple[int, int]
    shift: tuple[int, int]
    periodic: bool

    @classmethod
    def fit(cls, grid: tuple[int, int], size: tuple[int, int], shifted: bool, periodic: bool) -> "Windows":
        """As few windows as `size` allows, shrunk to share the axis evenly. One that fills it is not shifted."""
        rows, cols = (math.ceil(n / math.ceil(n / most)) for most, n in zip(size, grid, strict=True))
        shift = (rows // 2 * (shifted and rows < grid[0]), cols // 2 * (shifted and cols < grid[1]))
        return cls(grid, (rows, cols), shift, periodic)

    @property
    def counts(self) -> tuple[int, int]:
        return math.ceil(self.grid[0] / self.size[0]), math.ceil(self.grid[1] / self.size[1])

    def split(self, tokens: Tensor) -> Tensor:
        """(batch, rows, cols, width) to (batch, windows, tokens of a window, width)."""
        (down, across), (rows, cols) = self.counts, self.size
        if any(self.shift):
            tokens = tokens.roll(self.shift, dims=(1, 2))
        padding = (0, 0, 0, across * cols - self.grid[1], 0, down * rows - self.grid[0])
        if any(padding):
            tokens = F.pad(tokens, padding)
        tokens = tokens.reshape(len(tokens), down, rows, across, cols, -1).transpose(2, 3)
        return tokens.reshape(len(tokens), down * across, rows * cols, -1)

    def merge(self, windows: Tensor) -> Tensor:
        """The inverse of `split`."""
        (down, across), (rows, cols) = self.counts, self.size
        tokens = windows.reshape(len(windows), down, across, rows, cols, -1).transpose(2, 3)
        tokens = tokens.reshape(len(windows), down * rows, across * cols, -1)
        tokens = tokens[:, : self.grid[0], : self.grid[1]]
        return tokens.roll((-self.shift[0], -self.shift[1]), dims=(1, 2)) if any(self.shift) else tokens

    def masked(self) -> list[int]:
        """The windows that hold a seam or padding, so that some of their tokens may not see each other."""
        seams = self.shift[0], 0 if self.periodic else self.shift[1]
        rows, cols = (
            [(index == 0 and seam > 0) or (index == count - 1 and n % size > 0) for index in range(count)]
            for n, size, count, seam in zip(self.grid, self.size, self.counts, seams, strict=True)
        )
        return [
            index for index in range(len(rows) * len(cols)) if rows[index // len(cols)] or cols[index % len(cols)]
        ]

    def neighbours(self, device: torch.device) -> Tensor | None:
        """Which tokens of a window may see each other: (windows, 1, tokens, tokens), or None if all may.

        The shift brings opposite edges into one window. They are neighbours only across a periodic longitude.
        """
        if not self.masked():
            return None
        seams = self.shift[0], 0 if self.periodic else self.shift[1]
        south, east = (torch.arange(n, device=device) >= n - seam for n, seam in zip(self.grid, seams, strict=True))
        labels = self.split((1 + south[:, None] + 2 * east)[None, :, :, None])[0]  # Padding gets the label zero.
        return (labels == labels.transpose(1, 2))[:, None]


def _relative_offsets(size: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Every log-spaced offset within a window (offsets, 2), and each token pair's index into them."""
    rows, cols = size
    offsets = torch.cartesian_prod(*(torch.arange(1.0 - n, n, device=device) for n in size))
    token = torch.arange(rows * cols, device=device)
    place = token // cols * (2 * cols - 1) + token % cols
    return offsets.sign() * offsets.abs().log1p(), place[:, None] - place + len(offsets) // 2


class WindowAttention(nn.Module):
    """Cosine attention with a learned temperature per head, and optionally V2's continuous position bias."""

    def __init__(self, width: int, heads: int, relative_bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.log_scale = nn.Parameter(torch.full((heads, 1), math.log(10)))
        self.position_bias = None
        if relative_bias:
            self.position_bias = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, heads, bias=False))

    def forward(self, tokens: Tensor, windows: Windows) -> Tensor:
        # Three products, not one: slicing a joint result would cost a copy in each direction.
        query, key, value = (
            F.linear(tokens, weight, bias).unflatten(-1, (self.heads, -1))
            for weight, bias in zip(self.qkv.weight.chunk(3), self.qkv.bias.chunk(3), strict=True)
        )
        query = query * (_inverse_norm(query) * self.log_scale.clamp(max=math.log(100)).exp())
        key = key * _inverse_norm(key)
        parts = [windows.split(part.to(value.dtype).flatten(-2)) for part in (query, key, value)]
        mask, masked, count = windows.neighbours(tokens.device), windows.masked(), math.prod(windows.counts)
        if self.position_bias is not None:
            offsets, index = _relative_offsets(windows.size, tokens.device)
            bias = F.embedding(index, 16 * self.position_bias(offsets).sigmoid()).permute(2, 0, 1)[None]
            mixed = self._attend(parts, bias if mask is None else torch.where(mask, bias, -math.inf))
        elif mask is None or len(masked) == count:
            mixed = self._attend(parts, mask)
        else:
            # A mask rules out flash attention, and only windows at the grid's edges need one.
            order = torch.tensor([*masked, *(i for i in range(count) if i not in masked)], device=tokens.device)
            in_order, sizes = masked[-1] < len(masked), [len(masked), count - len(masked)]
            edge, inner = zip(
                *((one if in_order else one[:, order]).split(sizes, dim=1) for one in parts), strict=True
            )
            mixed = torch.cat([self._attend(edge, mask[order[: len(masked)]]), self._attend(inner, None)], dim=1)
            mixed = mixed if in_order else mixed[:, order.argsort()]
        return self.out(windows.merge(mixed))

    def _attend(self, parts: Sequence[Tensor], mask: Tensor | None) -> Tensor:
        """Queries, keys and values (batch, windows, tokens, width) to the same shape. `mask`: (windows or 1, heads
        or 1, tokens, tokens)."""
        batch = len(parts[0])
        query, key, value = (part.flatten(0, 1).unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        if mask is not None and len(mask) > 1:
            mask = mask.repeat(batch, 1, 1, 1)
        if mask is not None and mask.requires_grad and mask.is_cpu:
            # No fused CPU kernel gives a bias its gradient, and the fallback searches for rows that see nothing.
            mixed = (query @ key.mT).add_(mask).softmax(dim=-1) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=1.0)
        return mixed.transpose(1, 2).flatten(-2).unflatten(0, (batch, -1))


def _inverse_norm(vectors: Tensor) -> Tensor:
    return ((vectors * vectors).sum(dim=-1, keepdim=True) + 1e-12).rsqrt()


class SwinBlock(Block):
    """Each branch ends in a norm, as in Swin V2, or with `prenorm` starts with one. A new one adds nothing."""

    def __init__(
        self,
        width: int,
        heads: int,
        window: tuple[int, int],
        *,
        shifted: bool,
        periodic: bool = False,
        mlp_ratio: int = 4,
        relative_bias: bool = False,
        prenorm: bool = False,
    ) -> None:
        super().__init__()
        self.window, self.shifted, self.periodic = window, shifted, periodic
        self.attention = WindowAttention(width, heads, relative_bias)
        self.attention_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, mlp_ratio * width), nn.GELU(), nn.Linear(mlp_ratio * width, width)
        )
        self.mlp_norm = nn.LayerNorm(width)
        self.prenorm = prenorm
        nn.init.zeros_(self.attention.out.weight if prenorm else self.attention_norm.weight)
        nn.init.zeros_(self.mlp.get_parameter("2.weight") if prenorm else self.mlp_norm.weight)

    def compute(self, tokens: Tensor, gains: Tensor | None = None, modulation: Tensor | None = None) -> Tensor:
        """`tokens`: (batch, rows, cols, width). `gains`: (batch, 2), drop-path's factors for the two branches.
        `modulation`: (batch, 2, 2, width), what is added to the scale and to the shift of each branch's norm."""
        windows = Windows.fit((tokens.shape[1], tokens.shape[2]), self.window, self.shifted, self.periodic)
        branches: list[Callable[[Tensor], Tensor]] = [partial(self.attention, windows=windows), self.mlp]
        for which, (branch, norm) in enumerate(zip(branches, (self.attention_norm, self.mlp_norm), strict=True)):
            own = None if modulation is None else modulation[:, which]
            change = branch(_normed(tokens, norm, own)) if self.prenorm else _normed(branch(tokens), norm, own)
            tokens = tokens + (change if gains is None else change * gains[:, which, None, None, None])
        return tokens


def _normed(tokens: Tensor, norm: nn.LayerNorm, modulation: Tensor | None) -> Tensor:
    if modulation is None:
        return norm(tokens)
    scale, shift = modulation[:, :, None, None].unbind(1)
    return torch.addcmul(norm.bias + shift, F.layer_norm(tokens, norm.normalized_shape), norm.weight + scale)
