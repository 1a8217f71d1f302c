"""Reading the next samples, and copying them to the GPU, while it works on these."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

_MOST_THREADS = 4


def host_tensor(shape: Sequence[int], device: torch.device) -> Tensor:
    """Empty float32. For a GPU it is pinned, so that a copy runs at the bus's speed and beside the step."""
    if device.type != "cuda":
        return torch.empty(shape)
    with torch.cuda.device(device):  # A new thread would open a context on the first GPU.
        return torch.empty(shape, pin_memory=True)


def on_each_tensor(change: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """A batch is a named tuple, whose fields may be tensors or lists of them."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, list):
        return [on_each_tensor(change, item) for item in batch]
    return batch._make(on_each_tensor(change, item) for item in batch) if hasattr(batch, "_make") else batch


class Prefetcher:
    """Runs `loads` in order, at most `depth` ahead of what has been taken. At depth zero it needs no thread."""

    def __init__(self, loads: Iterator[Callable[[], Any]], depth: int) -> None:
        self._loads, self._depth = loads, depth
        self._pool = ThreadPoolExecutor(min(max(depth, 1), _MOST_THREADS), "prefetch")
        self._ahead: deque[Future[Any]] = deque()
        self.seconds_waited = 0.0
        self._top_up()

    def _top_up(self) -> None:
        self._ahead.extend(map(self._pool.submit, itertools.islice(self._loads, self._depth - len(self._ahead))))

    @property
    def lags(self) -> bool:
        return bool(self._ahead) and not self._ahead[0].done()

    def take(self) -> Any:
        started = time.monotonic()
        batch = self._ahead.popleft().result() if self._depth else next(self._loads)()
        self._top_up()
        self.seconds_waited += time.monotonic() - started
        return batch

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._ahead.clear()
        self._loads = iter(())  # It refers back to its owner, and would keep all of its data alive.


class Uploader(Prefetcher):
    """Keeps the next of `count` batches ready on a GPU. They are copied on a stream of their own."""

    def __init__(self, source: Prefetcher, count: int, device: torch.device) -> None:
        self._source, self._device, self._stream = source, device, torch.cuda.Stream(device)
        super().__init__(itertools.repeat(self._upload, count), depth=1)

    def _upload(self) -> Any:
        batch = self._source.take()
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            batch = on_each_tensor(lambda tensor: tensor.to(self._device, non_blocking=True), batch)
        self._stream.synchronize()
        return batch

    def take(self) -> Any:
        return on_each_tensor(self._claimed, super().take())

    def _claimed(self, tensor: Tensor) -> Tensor:
        """Or its memory could take the next copy while the step's kernels still wait to read it."""
        tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor

    def close(self) -> None:
        super().close()
        self._source.close()
