"""Making a network's blocks faster or leaner, without changing its parameters or their names."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# All blocks of a kind share one function, with a graph for each shape, shift, and with or without gradients.
_MOST_GRAPHS = 64


@dataclass(frozen=True)
class Speed:
    """With `recompute`, a block keeps only its input for the backward pass."""

    bfloat16: bool = False
    recompute: bool = False
    compiled: bool = False


@dataclass(frozen=True)
class Footprint:
    """Of a network's forward pass on one sample. Each of its `blocks` is given `stream` values."""

    parameters: int
    flops: float
    stream: int
    blocks: float

    @classmethod
    def of(
        cls, network: nn.Module, tokens: int, width: int, blocks: float, attended: int, fixed: int = 0
    ) -> "Footprint":
        """A token meets every weight but those `fixed` to a place, and in each block `attended` other tokens."""
        parameters = sum(parameter.numel() for parameter in network.parameters())
        return cls(
            parameters, tokens * (2 * (parameters - fixed) + 4 * attended * width * blocks), tokens * width, blocks
        )


@cache
def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`torch.compile`, with settings that hold only during its calls."""
    # DDP would cut the graphs to overlap its exchange with them, which the gaps between blocks allow anyway.
    settings = torch._dynamo.config.patch(optimize_ddp=False, recompile_limit=_MOST_GRAPHS)
    return settings(torch.compile(function, dynamic=False))


class Block(nn.Module):
    """The unit that is compiled, recomputed, run in bfloat16 and sharded. A subclass defines `compute`."""

    speed = Speed()
    compute: Callable[..., Tensor]

    def forward(self, tokens: Tensor, *rest: Tensor | None) -> Tensor:
        if self.speed.recompute and torch.is_grad_enabled():
            return checkpoint(self._run, tokens, *rest, use_reentrant=False, preserve_rng_state=False)
        return self._run(tokens, *rest)

    def _run(self, tokens: Tensor, *rest: Tensor | None) -> Tensor:
        compute = type(self).compute
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.speed.bfloat16):
            if self.speed.compiled:  # A graph is also bound to its input's strides.
                return compiled(compute)(self, tokens.contiguous(), *rest)
            return compute(self, tokens, *rest)


@contextlib.contextmanager
def tensor_float(enabled: bool) -> Iterator[None]:
    """Lets a GPU's float32 products round their factors to 11 bits, which makes them several times as fast. Only
    for normalised values. The setting is the whole process's, and so holds for the backward pass too."""
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = before or enabled
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def accelerate(network: nn.Module, speed: Speed) -> None:
    """Only the blocks run in bfloat16. Its eight bits would blur the inputs and the increments, and the stream
    between blocks stays in float32."""
    for block in network.modules():
        if isinstance(block, Block):
            block.speed = speed
