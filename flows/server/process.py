"""A Prefect server that lives exactly as long as the process that started it.

Run as `python -m baguan.flows.server.process SOCKET_FD embedded|lasting|results`. The last has only the results
pages. It stops when its standard input closes, as it also does when the parent is killed outright. Prefect's own
temporary server would be orphaned.
"""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator

import uvicorn
from filelock import FileLock
from prefect.settings import get_current_settings
from starlette.types import ASGIApp

from baguan.flows.server import internals
from baguan.flows.server.guard import Guard
from baguan.flows.server.results import WithResults
from baguan.flows.server.retries import Retrying

_SECONDS_TO_STOP = 10


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Slurm sends SIGTERM to every process, and the run still has to be recorded as interrupted."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        yield


async def _serve(listener: socket.socket, kind: str) -> None:
    settings = get_current_settings()
    home = settings.home
    home.mkdir(parents=True, exist_ok=True)
    password = secret.get_secret_value() if (secret := settings.server.api.auth_string) else None
    app: ASGIApp | None = None if kind == "results" else Retrying(internals.server_app(kind == "embedded"))
    app = Guard(app if app and kind == "embedded" else WithResults(app, password), bool(password))
    server = _Server(
        uvicorn.Config(
            app,
            log_level="warning",
            lifespan="off" if kind == "results" else "on",
            proxy_headers=False,
            timeout_graceful_shutdown=1,
        )
    )

    def stop_with_parent() -> None:
        sys.stdin.buffer.read()
        server.should_exit = True
        deadline = threading.Timer(_SECONDS_TO_STOP, os._exit, [1])
        deadline.daemon = True
        deadline.start()

    # Two runs that start together must not both migrate the database.
    with FileLock(home / "baguan-start.lock"):
        serving = asyncio.create_task(server.serve([listener]))
        while not (server.started or serving.done()):
            await asyncio.sleep(0.05)
    threading.Thread(target=stop_with_parent, daemon=True).start()
    await serving


if __name__ == "__main__":
    asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2]))
    os._exit(0)  # The database's threads would keep the interpreter waiting.
