"""Reading the next samples while the device works on these."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_MOST_THREADS = 4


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
