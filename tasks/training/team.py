"""The processes that train one model together, and how a model and its tensors are spread over them."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from baguan.models.speed import Block
from baguan.storage.checkpoints import Tensors
from baguan.tasks.settings import Runtime


@dataclass
class Team:
    """By default one process alone. `stopping` is set by a signal, and acted on by all at the end of a step."""

    rank: int = 0
    size: int = 1
    node_size: int = 1
    device: torch.device | None = None
    stopping: bool = False

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def node(self) -> int:
        return self.rank // self.node_size

    def slots(self, order: Sequence[int], whole_node: bool = False) -> Sequence[int]:
        """This rank's, or its node's, even share of the batch's slots."""
        share, first = len(order) // self.size, self.node * self.node_size if whole_node else self.rank
        return order[first * share : (first + (self.node_size if whole_node else 1)) * share]

    def sum(self, *values: float) -> list[float]:
        """Also a barrier."""
        if self.size == 1:
            return list(values)
        dist.all_reduce(totals := torch.tensor(values, dtype=torch.float64, device=self.device))
        return totals.tolist()

    def from_leader(self, value: Any) -> Any:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def spread(self, model: nn.Module, runtime: Runtime) -> nn.Module:
        """What to call in place of the model. Under FSDP its parameters become shards."""
        if self.size == 1:
            return model
        if runtime.parallel == "ddp":
            return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(self.device.type if self.device else "cpu", (self.size,))
        for part in [*(module for module in model.modules() if isinstance(module, Block)), model]:
            fully_shard(part, mesh=mesh, reshard_after_forward=True)
        return model

    def split(self, tensors: Tensors) -> Tensors:
        """This rank's part of a checkpoint: its shards, and its turn of what every rank has."""
        return {
            f"{name}#{self.rank}" if is_sharded(value) else name: local(value)
            for index, (name, value) in enumerate(tensors.items())
            if is_sharded(value) or index % self.size == self.rank
        }


def joined(tensors: Tensors) -> Tensors:
    """From the union of all parts that `Team.split` made, on however many ranks."""
    shards: dict[str, dict[int, Tensor]] = {}
    for key, value in tensors.items():
        name, _, rank = key.partition("#")
        shards.setdefault(name, {})[int(rank or 0)] = value
    return {
        name: torch.cat([parts[rank] for rank in sorted(parts)]) if len(parts) > 1 else parts[0]
        for name, parts in shards.items()
    }


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Every rank must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def spread_like(value: Tensor, parameter: Any) -> Tensor:
    if not is_sharded(parameter) or value.shape != parameter.shape:
        return value.clone()
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)


@contextlib.contextmanager
def accumulating(runner: nn.Module, is_last: bool) -> Iterator[None]:
    """DDP exchanges gradients only after a step's last micro-batch."""
    waits = isinstance(runner, nn.parallel.DistributedDataParallel) and not is_last
    with runner.no_sync() if waits else contextlib.nullcontext():  # type: ignore[operator]
        yield
