"""BaguanHR's hierarchical weather embedding: a token per channel, attention in groups, then across them."""

import math
from collections.abc import Sequence

import torch
from einops import einsum
from torch import Tensor, nn


class QueryAttention(nn.Module):
    """Single-head cross-attention from learned queries."""

    def __init__(self, width: int, queries: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(0.02 * torch.randn(queries, width))
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.key.bias.requires_grad_(False)  # No gradient reaches it (see `probes`), and DDP would wait for one.
        for layer in (self.value, self.out):
            # These two are in the only path from the input, so they start by losing nothing of it.
            nn.init.orthogonal_(layer.weight)
            nn.init.zeros_(layer.bias)

    def probes(self) -> Tensor:
        """(queries, width) vectors whose product with a token is its attention logit.

        The key's bias adds the same to every logit of a query, which the softmax ignores.
        """
        return self.query(self.queries) @ self.key.weight / math.sqrt(self.queries.shape[1])

    def project(self, mixed: Tensor) -> Tensor:
        """Attention weights sum to one, so the value projection can follow the mixing."""
        return nn.functional.linear(mixed, self.out.weight @ self.value.weight, self.out(self.value.bias))

    def forward(self, tokens: Tensor) -> Tensor:
        """(n, tokens, width) to (n, queries, width)."""
        weights = (tokens @ self.probes().T).softmax(dim=1)
        return self.project(weights.transpose(1, 2) @ tokens)


class HierarchicalEmbedding(nn.Module):
    """The queries are constants and tokens are linear in their patches, so both the logits and the weighted
    sums are taken on the patches themselves: the (channel, token, width) tensor never exists."""

    def __init__(
        self,
        groups: Sequence[Sequence[int]],
        patch_points: int,
        token_width: int,
        group_queries: int,
        ensemble_queries: int,
        width: int,
    ) -> None:
        super().__init__()
        # A slice needs no copy, and no index that a GPU would have to wait for.
        self.groups = [
            slice(group[0], group[-1] + 1) if list(group) == list(range(group[0], group[-1] + 1)) else list(group)
            for group in groups
        ]
        channels = 1 + max(map(max, groups))
        if {channel for group in groups for channel in group} != set(range(channels)):
            raise ValueError("Every input channel must belong to a group.")
        self.patch_weight = nn.Parameter(torch.randn(channels, patch_points, token_width) / patch_points**0.5)
        self.patch_bias = nn.Parameter(torch.zeros(channels, token_width))
        self.channel_embedding = nn.Parameter(torch.randn(channels, token_width))
        self.within_groups = nn.ModuleList(QueryAttention(token_width, group_queries) for _ in groups)
        self.across_groups = QueryAttention(token_width, ensemble_queries)
        joined = ensemble_queries * token_width
        self.to_width = nn.Identity() if joined == width else nn.Linear(joined, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, patches: Tensor) -> Tensor:
        """(n, channels, points of a patch) to (n, width)."""
        offsets = self.patch_bias + self.channel_embedding
        summaries = []
        for group, attention in zip(self.groups, self.within_groups, strict=True):
            assert isinstance(attention, QueryAttention)
            own, weight, offset = patches[:, group], self.patch_weight[group], offsets[group]
            probes = attention.probes().T
            logits = einsum(own, weight @ probes, "n c p, c p q -> n q c") + (offset @ probes).T
            shares = logits.softmax(dim=-1)
            mixed = (shares[..., None] * own[:, None]).flatten(2) @ weight.flatten(0, 1) + shares @ offset
            summaries.append(attention.project(mixed))
        return self.norm(self.to_width(self.across_groups(torch.cat(summaries, dim=1)).flatten(1)))
