"""The threads on which fields are decoded, encoded and checked. Those libraries release the interpreter's lock."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

import psutil

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS, _MOST_WAITING = 16, 32
_NOTABLE_WAIT_SECONDS = 1e-3


def usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1


@cache
def _pool() -> ThreadPoolExecutor:
    # One more than there are cores, since each also waits for storage.
    return ThreadPoolExecutor(min(usable_cores() + 1, _MOST_THREADS), "fields")


# A forked process, such as a DataLoader's worker, has none of its parent's threads.
os.register_at_fork(after_in_child=_pool.cache_clear)


def in_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], worthwhile: bool = True
) -> Generator[Result, None, None]:
    """Results in order. Once the iterator is closed or has raised, none of the work is still running."""
    if not worthwhile or len(items) < 2:
        yield from map(work, items)
        return
    futures = [_pool().submit(work, item) for item in items]
    try:
        for future in futures:
            yield future.result()
    finally:
        wait([future for future in futures if not future.cancel()])


@contextlib.contextmanager
def in_background(most_waiting: int) -> Iterator[Callable[[Callable[[], None]], None]]:
    """Gives a function that has its argument called later, in order. All is done when the block ends, however it
    does, and a failure is raised there at the latest."""
    waiting: deque[Future[None]] = deque()

    def later(work: Callable[[], None]) -> None:
        while waiting and (waiting[0].done() or len(waiting) >= most_waiting):
            waiting.popleft().result()
        waiting.append(thread.submit(work))

    with ThreadPoolExecutor(1, "background") as thread:
        yield later
    for future in waiting:
        future.result()


def overlapped(call: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """For calls that only wait for storage, as on a network. Where it answers at once, threads would slow them."""
    started, used = time.monotonic(), time.thread_time()
    first, rest = [call(item) for item in items[:2]], items[2:]
    if len(rest) < 2 or time.monotonic() - started - (time.thread_time() - used) < _NOTABLE_WAIT_SECONDS:
        return first + [call(item) for item in rest]
    with ThreadPoolExecutor(min(len(rest), _MOST_WAITING), "calls") as pool:
        return first + list(pool.map(call, rest))
