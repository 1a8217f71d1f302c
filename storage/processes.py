"""Telling whether a process that left its name somewhere still runs."""

import os
import socket
from typing import Any

import psutil


def _start_time(pid: int) -> float | None:
    """Seconds from boot to the start of a running process, which tells it from a later one with its id."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return process.create_time() - psutil.boot_time()
    except psutil.NoSuchProcess:
        return None


def this_process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": os.getpid(), "started": _start_time(os.getpid())}


def has_ended(process: dict[str, Any]) -> bool:
    """False for a process on another machine, of which nothing can be known here."""
    if process["host"] != socket.gethostname():
        return False
    started = _start_time(process["pid"])
    return started is None or abs(started - process["started"]) > 5
