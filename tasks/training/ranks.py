"""The processes that train one model together, and how a model and its tensors are spread over them."""

import contextlib
import datetime as dt
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from baguan.models.speed import Block
from baguan.storage.checkpoints import Tensors
from baguan.storage.errors import BaguanError
from baguan.tasks.core.devices import choose_device
from baguan.tasks.core.settings import Runtime

# Staging one node's partition can keep the others waiting for hours.
_STAGING_TIMEOUT = dt.timedelta(hours=12)


@dataclass
class Ranks:
    """By default one process alone. `stopping` is set by a signal, and acted on by all at the end of a step."""

    rank: int = 0
    size: int = 1
    node_size: int = 1
    device: torch.device | None = None
    stopping: bool = False
    # For what hosts tell each other. It waits far longer than the group that a step uses.
    hosts: Any = None

    @property
    def is_leader(self) -> bool:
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
        dist.all_reduce(totals := torch.tensor(values, dtype=torch.float64), group=self.hosts)
        return totals.tolist()

    def from_leader(self, value: Any) -> Any:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.hosts)
        return box[0]

    def spread(self, model: nn.Module, runtime: Runtime) -> nn.Module:
        """What to call in place of the model. Under FSDP its parameters become shards."""
        if self.size == 1:
            return model
        self.sum(0)  # Some may still be loading their data.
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


@cache
def current_ranks() -> Ranks:
    """Those of torch's process group, or this process alone."""
    if not dist.is_initialized():
        return Ranks()
    device = (
        torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")
    )
    hosts = dist.new_group(backend="gloo", timeout=_STAGING_TIMEOUT)
    return Ranks(dist.get_rank(), dist.get_world_size(), int(os.environ["LOCAL_WORLD_SIZE"]), device, hosts=hosts)


def joined(tensors: Tensors) -> Tensors:
    """From the union of all parts that `Ranks.split` made, on however many ranks."""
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


def ranks_a_node(runtime: Runtime, batch: int, partitions: int) -> int:
    """Raises unless the nodes can share the partitions evenly, and their ranks the batch."""
    if runtime.nodes > 1 and partitions % runtime.nodes:
        raise BaguanError(
            f"`forecaster.partitions` ({partitions}) must be a multiple of `runtime.nodes` "
            f"({runtime.nodes}), so that each node reads partitions of its own."
        )
    if runtime.nodes > 1 and runtime.launcher == "srun" and "SLURM_JOB_ID" not in os.environ:
        raise BaguanError("`runtime.nodes` needs a Slurm allocation. Use `baguan submit`, or set it to 1.")
    gpus = torch.cuda.device_count() if choose_device(runtime).type == "cuda" else 0
    if runtime.ranks == "auto":
        return max(count for count in range(1, max(gpus, 1) + 1) if batch % (count * runtime.nodes) == 0)
    if batch % (runtime.ranks * runtime.nodes):
        raise BaguanError(
            f"A batch of {batch} cannot be shared evenly by {runtime.ranks * runtime.nodes} ranks. Change "
            "`runtime.ranks`, or the stages' `batch`."
        )
    if 0 < gpus < runtime.ranks:
        raise BaguanError(f"`runtime.ranks` is {runtime.ranks}, but there are {gpus} GPUs. Lower it.")
    return runtime.ranks
