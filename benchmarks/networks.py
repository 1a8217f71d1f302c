"""Two comparisons, each side by side: our Swin2SR against Hugging Face's, and the folded embedding against the
plain formula. Needs `pip install transformers`; no weights are downloaded.

    python benchmarks/networks.py
"""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import Swin2SRConfig, Swin2SRModel

from baguan.models.embedding import HierarchicalEmbedding, QueryAttention
from baguan.models.swin2sr import Swin2SR, Swin2SRShape

_ROUNDS = 5


def compare(name: str, ours: Callable[[], None], theirs: Callable[[], None]) -> None:
    """The best of several alternating rounds, after one to warm up."""
    seconds: list[list[float]] = [[], []]
    for _ in range(1 + _ROUNDS):
        for times, step in zip(seconds, (ours, theirs), strict=True):
            started = time.perf_counter()
            step()
            times.append(time.perf_counter() - started)
    fast, slow = (min(times[1:]) for times in seconds)
    print(f"| {name} | {fast * 1e3:.0f} ms | {slow * 1e3:.0f} ms | {slow / fast:.1f}× |", flush=True)


def training_step(model: nn.Module, forward: Callable[[], Tensor]) -> Callable[[], None]:
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        optimiser.zero_grad()
        forward().abs().mean().backward()
        optimiser.step()

    return step


def swin2sr(width: int, depths: tuple[int, ...], heads: int, window: int, tile: int, batch: int) -> None:
    """Ours includes its two stems and its head; theirs is the body alone, on as many tokens."""
    ours = Swin2SR(Swin2SRShape(2, 8, 2, 5, width, depths, heads, window, 8, False))
    coarse, place = torch.randn(batch, 2, 2 * tile + 6, 2 * tile + 6), torch.randn(batch, 8, 5 * tile, 5 * tile)
    sizes = {"embed_dim": width, "depths": depths, "num_heads": [heads] * len(depths), "window_size": window}
    theirs = Swin2SRModel(
        Swin2SRConfig(image_size=tile, num_channels=2, mlp_ratio=2.0, drop_path_rate=0.0, **sizes)
    )
    pixels = torch.randn(batch, 2, tile, tile)
    compare(
        f"Swin2SR step: width {width}, depths {list(depths)}, window {window}, {batch}×{tile}² tokens",
        training_step(ours, lambda: ours(coarse, torch.ones(2, 1, 1), place, torch.zeros(batch))),
        training_step(theirs.train(), lambda: theirs(pixels).last_hidden_state),
    )


def plain_embedding(embedding: HierarchicalEmbedding, patches: Tensor) -> Tensor:
    def attend(layer: QueryAttention, tokens: Tensor) -> Tensor:
        logits = layer.query(layer.queries) @ layer.key(tokens).mT / math.sqrt(tokens.shape[-1])
        return layer.out(logits.softmax(dim=-1) @ layer.value(tokens))

    tokens = torch.einsum("ncp,cpd->ncd", patches, embedding.patch_weight)
    tokens = tokens + embedding.patch_bias + embedding.channel_embedding
    groups = zip(embedding.within_groups, embedding.groups, strict=True)
    summaries = torch.cat([attend(layer, tokens[:, group]) for layer, group in groups], dim=1)
    return embedding.norm(attend(embedding.across_groups, summaries).flatten(1))


def main() -> None:
    print("| | Ours | Other | Speed-up |\n|---|---|---|---|")
    swin2sr(48, (2,), 3, 4, 8, 16)
    swin2sr(128, (4, 4), 4, 8, 24, 2)
    swin2sr(384, (6,), 12, 12, 48, 1)
    levels = [range(first + start, first + stop) for first in range(0, 65, 13) for start, stop in ((0, 9), (6, 13))]
    embedding = HierarchicalEmbedding([*levels, range(65, 80), range(80, 86)], 81, 128, 1, 12, 1536)
    patches = torch.randn(2000, 86, 81)
    torch.testing.assert_close(embedding(patches), plain_embedding(embedding, patches), atol=1e-4, rtol=0)
    compare(
        "Embedding step: the paper's, 2,000 tokens",
        training_step(embedding, lambda: embedding(patches)),
        training_step(embedding, lambda: plain_embedding(embedding, patches)),
    )


if __name__ == "__main__":
    main()
