"""The threads on which fields are decoded, encoded and checked. Those libraries release the interpreter's lock."""

import ctypes
import platform
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

import psutil

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 16
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1


def _reuse_freed_memory() -> None:
    """glibc hands each freed field back to the kernel, and faulting the next one in costs more than decoding it.
    These are the limits to which it would raise its own thresholds after meeting a block of 32 MiB."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**26)


@cache
def _pool() -> ThreadPoolExecutor:
    _reuse_freed_memory()
    # One more than there are cores, since each also waits for storage.
    return ThreadPoolExecutor(min(usable_cores() + 1, _MOST_THREADS), "fields")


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
