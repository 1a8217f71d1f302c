"""Letting Ctrl-C, SIGTERM and cancellation stop a job only where its state is whole.

Signal handlers raise in the main thread at any instruction, and they belong to the orchestrator, which
checks that they are still its own. So the work runs on another thread, and is asked to stop.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

Result = TypeVar("Result")
_asked: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("asked to stop")


class Stopped(BaseException):
    pass


def stop_requested() -> bool:
    return (asked := _asked.get(None)) is not None and asked.is_set()


def stop_point() -> None:
    """Call it often, wherever the state can be saved."""
    if stop_requested():
        raise Stopped


@contextlib.contextmanager
def stopping_on(event: threading.Event) -> Iterator[None]:
    """For work that no signal reaches, as on a Dask worker: `stoppable` then raises `Stopped`."""
    token = _asked.set(event)
    try:
        yield
    finally:
        _asked.reset(token)


def stoppable(work: Callable[[], Result], save: Callable[[], None]) -> Result:
    """If this call is interrupted, `work` ends at its next stop point and `save` is called."""
    asked = _asked.get(None) or threading.Event()

    def guarded() -> Result:
        _asked.set(asked)
        try:
            return work()
        except (Stopped, KeyboardInterrupt):
            save()
            raise

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(contextvars.copy_context().run, guarded)
        try:
            # Another thread may be the one to get the signal, and its handler waits for this one to wake.
            while not future.done():
                wait([future], timeout=0.2)
        except BaseException:
            asked.set()
            while not future.done():
                with contextlib.suppress(BaseException):  # A second signal must not spoil the checkpoint.
                    wait([future])
            raise
        return future.result()
