"""One writer at a time, across processes and machines, with nothing to clear by hand after a crash.

A writer adds a uniquely named claim to the lease's folder and then lists the folder. It holds the lease if
no other live claim is there; otherwise it withdraws and tries again. Of two rivals at least one sees the
other, and no step needs a rename or a conditional write, so this also holds on S3.
"""

import contextlib
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable
from types import TracebackType
from typing import Any

import psutil

from baguan.storage.errors import BaguanError, DamagedData
from baguan.storage.folder import Folder

EXPIRY_SECONDS = 120.0


class Lease:
    def __init__(
        self,
        folder: Folder,
        on_wait: Callable[[str], None] | None = None,
        expiry_seconds: float = EXPIRY_SECONDS,
    ) -> None:
        self._folder = folder
        self._on_wait = on_wait
        self._expiry_seconds = expiry_seconds
        self._name = f"{uuid.uuid4().hex}.json"
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> "Lease":
        pause, announced = 0.01, False
        while True:
            self._claim()
            rival = self._rival()
            if rival is None:
                self._renewer.start()
                return self
            self._folder.delete(self._name)
            if self._on_wait and pause > 0.5 and not announced:
                self._on_wait(f"Waiting for process {rival['pid']} on {rival['host']}, which does this work.")
                announced = True
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
            pause = min(2 * pause, 2.0)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._released.set()
        self._renewer.join()
        self._folder.delete(self._name)

    def check(self) -> None:
        """Call before committing: a writer that stalled for too long has been replaced."""
        if not self._folder.exists(self._name):
            raise BaguanError(
                f"Another run took over {self._folder.url} while this one was stalled. Run the command again."
            )

    def _claim(self) -> None:
        claim = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": _start_time(os.getpid()),
            "expires": time.time() + self._expiry_seconds,
        }
        self._folder.write_json(self._name, claim, durable=False)

    def _renew(self) -> None:
        while not self._released.wait(self._expiry_seconds / 6):
            # A failed renewal is tried again; if the lease lapses meanwhile, `check` stops the commit.
            with contextlib.suppress(OSError):
                if not self._folder.exists(self._name):
                    return
                self._claim()

    def _rival(self) -> dict[str, Any] | None:
        for name in self._folder.names():
            if name == self._name:
                continue
            try:
                claim = self._folder.read_json(name)
            except DamagedData:
                claim = None  # Emptied by a power cut, which its owner did not survive either.
            if claim and _is_live(claim):
                return claim
            self._folder.delete(name)
        return None


def _start_time(pid: int) -> float | None:
    """Seconds from boot to the start of a running process, which tells it from a later one with its id."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return process.create_time() - psutil.boot_time()
    except psutil.NoSuchProcess:
        return None


def _is_live(claim: dict[str, Any]) -> bool:
    if claim["expires"] < time.time():
        return False
    if claim["host"] != socket.gethostname():
        return True
    started = _start_time(claim["pid"])
    return started is not None and abs(started - claim["started"]) < 5
