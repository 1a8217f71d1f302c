"""Keeping Ctrl-C and SIGTERM out of the moments at which a job's state is half changed."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal that arrives inside takes its usual course at the end."""
    if threading.current_thread() is not threading.main_thread():  # Only that thread gets signals.
        yield
        return
    arrived: list[int] = []

    def deliver() -> None:
        if arrived:
            signal.raise_signal(arrived[0])

    with contextlib.ExitStack() as stack:
        stack.callback(deliver)
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.getsignal(number))
            signal.signal(number, lambda received, _: arrived.append(received))
        yield


@contextlib.contextmanager
def on_interruption(save: Callable[[], None]) -> Iterator[None]:
    """Calls `save` if a signal or a cancellation, rather than an error, ends the block."""
    try:
        yield
    except Exception:
        raise
    except BaseException:
        with uninterrupted():
            save()
        raise
