"""Making a network's blocks faster or leaner, without changing its parameters or their names."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    """The unit that is compiled, recomputed, run in bfloat16 and sharded."""


def accelerate(network: nn.Module, *, bfloat16: bool, recompute: bool, compiled: bool) -> None:
    """Only the blocks run in bfloat16. Its eight bits would blur the inputs and the increments, and the stream
    between blocks stays in float32. With `recompute`, a block keeps only its input for the backward pass."""
    if bfloat16 or recompute or compiled:
        for block in network.modules():
            if isinstance(block, Block):
                plain = type(block).forward.__get__(block)
                block.forward = _wrapped(torch.compile(plain) if compiled else plain, bfloat16, recompute)


def _wrapped(forward: Callable[..., Tensor], bfloat16: bool, recompute: bool) -> Callable[..., Tensor]:
    def cast(tokens: Tensor, *rest: Tensor | None) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=bfloat16):
            return forward(tokens, *rest)

    def run(tokens: Tensor, *rest: Tensor | None) -> Tensor:
        if recompute and torch.is_grad_enabled():
            return checkpoint(cast, tokens, *rest, use_reentrant=False, preserve_rng_state=False)
        return cast(tokens, *rest)

    return run
