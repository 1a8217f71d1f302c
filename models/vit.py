"""Transformer blocks with attention over all tokens, whose layer norms adapt to the lead time (AdaLN)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baguan.models.calendar import harmonics
from baguan.models.speed import Block

_LEAD_WIDTH = 32


class LeadEmbedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Linear(16, _LEAD_WIDTH)

    def forward(self, hours: Tensor) -> Tensor:
        """(batch,) to (batch, features). One turn of the slowest wave spans leads from an hour to half a year."""
        return F.silu(self.features(harmonics(torch.log2(hours.float()) / 12, 8)))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        nn.init.zeros_(self.out.weight)

    def forward(self, tokens: Tensor, memory: Tensor) -> Tensor:
        parts = (self.query(tokens), self.key(memory), self.value(memory))
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        return self.out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class VitBlock(Block):
    """Self-attention and an MLP, each with a shift, a scale and a gate from the lead. With `crosses`, attention to
    another sequence comes first: equations 2 to 4 of Baguan. A new block is the identity."""

    def __init__(self, width: int, heads: int, crosses: bool = False) -> None:
        super().__init__()
        self.cross = Attention(width, heads) if crosses else None
        self.attention = Attention(width, heads)
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width, bias=False)
        # Not a `weight`: a few leads give gradients of so low a rank that Muon would only amplify noise.
        self.modulation = nn.Parameter(torch.zeros(_LEAD_WIDTH, 6 * width))
        nn.init.zeros_(self.contract.weight)

    def compute(self, tokens: Tensor, lead: Tensor, memory: Tensor | None = None) -> Tensor:
        """`tokens` and `memory`: (batch, any number, width); `lead` as `LeadEmbedding` gives it."""
        if self.cross is not None:
            tokens = tokens + self.cross(F.layer_norm(tokens, tokens.shape[-1:]), memory)
        shifts, scales, gates = (lead @ self.modulation).unflatten(1, (3, 2, 1, -1)).permute(1, 2, 0, 3, 4)
        for index, branch in enumerate((self._attend, self._transform)):
            adapted = torch.addcmul(shifts[index], F.layer_norm(tokens, tokens.shape[-1:]), 1 + scales[index])
            tokens = torch.addcmul(tokens, branch(adapted), 1 + gates[index])
        return tokens

    def _attend(self, tokens: Tensor) -> Tensor:
        return self.attention(tokens, tokens)

    def _transform(self, tokens: Tensor) -> Tensor:
        return self.contract(F.gelu(self.expand(tokens)))
