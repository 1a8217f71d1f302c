"""What the trainer asks of whatever it trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from baguan.storage.checkpoints import Tensors
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.settings import Runtime


class Draw(NamedTuple):
    """Some slots of one step's batch. All of a slot's chance comes from its generator."""

    slots: Sequence[int]
    randoms: list[np.random.Generator]
    step: int = 0


class Objective(ABC):
    model: nn.Module
    validation_size: int
    # What a prefetched sample takes, and whether it comes from memory, so that there is little to wait for.
    sample_bytes: int = 1
    in_memory: bool = True
    # Whether a batch may stand in for one that is late.
    reuses: bool = False
    # Whether all of its matrix products are of normalised values, and may be rounded as its blocks are.
    rounds_products: bool = False

    def micro_batch(self, runtime: Runtime) -> int | None:
        """The most samples on the device at once."""
        return runtime.micro_batch

    def slot_order(self, batch: int) -> Sequence[int]:
        """Ranks take consecutive runs of it."""
        return range(batch)

    @abstractmethod
    def loads(self, draws: Iterator[Draw]) -> Iterator[Callable[[], Any]]:
        """For each draw, a function that reads its batch. These run ahead of the training, on other threads.

        A batch is a named tuple. Its tensors are on the model's device by the time that `losses` gets it.
        """

    @abstractmethod
    def losses(self, batch: Any, runner: nn.Module) -> Tensor:
        """The loss of each slot, by calling `runner` in place of the model."""

    def losses_in_parts(self, batch: Any, runner: nn.Module) -> Iterator[Tensor]:
        """Parts that sum to `losses`. Each has its backward pass before the next is made, which frees its graph."""
        yield self.losses(batch, runner)

    @abstractmethod
    def validation_losses(self, indices: Sequence[int]) -> Tensor: ...

    def commit(self, finite: bool) -> None:  # noqa: B027
        """Ends a step. `losses` must change nothing lasting, since a step may be interrupted."""

    def metrics(self) -> dict[str, float]:
        """For the log, since the last call."""
        return {}

    def state(self) -> Tensors:
        """What this rank must keep over a restart, beyond the model, under names that no other rank uses."""
        return {}

    def restore(self, state: Tensors, slots: Sequence[int], reporter: Reporter) -> None:  # noqa: B027
        """Take these slots' part from the states of all ranks. The model is restored already."""
