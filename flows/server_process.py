"""A Prefect server that lives exactly as long as the process that started it.

Run as `python -m baguan.flows.server_process SOCKET_FD`. It stops when its standard input closes, which
also happens when the parent is killed outright. Prefect's own temporary server would be orphaned.
"""

import asyncio
import os
import socket
import sys
import threading

import uvicorn
from filelock import FileLock
from prefect.server.api.server import create_app
from prefect.settings import get_current_settings

_SECONDS_TO_STOP = 10


async def _serve(listener: socket.socket) -> None:
    home = get_current_settings().home
    home.mkdir(parents=True, exist_ok=True)
    app = create_app(ephemeral=True, final=True)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="on", timeout_graceful_shutdown=1))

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
    asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1]))))
    os._exit(0)  # The database's threads would keep the interpreter waiting.
