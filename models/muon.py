"""Muon (Jordan et al., 2024): momentum whose singular values are evened out before each step.

torch.optim.Muon works in bfloat16, which most CPUs emulate slowly, and a matrix at a time.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.95
_ITERATIONS = 5


def orthogonalised(matrices: Tensor) -> Tensor:
    """(batch, rows, cols) with singular values driven to about one by a quintic Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    result = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    if result.is_cuda and torch.cuda.is_bf16_supported(False):
        result = result.bfloat16()  # The iteration corrects its own rounding, and runs ten times as fast.
    for _ in range(_ITERATIONS):
        gram = result @ result.mT
        result = torch.baddbmm(
            result, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), result, beta=3.4445
        )
    return result


class Muon(torch.optim.Optimizer):
    """Steps are scaled to the typical size of AdamW's, so that both take the same learning rate."""

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        from torch.distributed.tensor import DTensor, distribute_tensor  # It takes a second to import.

        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                state["momentum"].lerp_(parameter.grad, 1 - _MOMENTUM)
                ahead = parameter.grad.lerp(state["momentum"], _MOMENTUM)
                if isinstance(ahead, DTensor):  # Every rank works on the whole matrix, and keeps its shard.
                    ahead = ahead.full_tensor()
                # A convolution's filters are its rows; a stack of matrices is one tall matrix.
                matrix = ahead.flatten(1) if ahead.ndim == 4 else ahead.flatten(0, -2)
                by_shape[matrix.shape].append((parameter, matrix))
            for shape, pairs in by_shape.items():
                updates = orthogonalised(torch.stack([matrix for _, matrix in pairs]))
                for (parameter, _), update in zip(pairs, updates, strict=True):
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    step = update.reshape(parameter.shape)
                    if isinstance(parameter, DTensor):
                        step = distribute_tensor(
                            step, parameter.device_mesh, parameter.placements, src_data_rank=None
                        )
                    parameter.sub_(step, alpha=group["lr"] * 0.2 * max(shape) ** 0.5)
