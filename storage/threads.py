"""The threads on which fields are decoded, encoded and checked. Those libraries release the interpreter's lock."""

import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

import psutil

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 16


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
