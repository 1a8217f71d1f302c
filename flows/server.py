"""Which Prefect server a run reports to: the configured one, or else one of its own."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import httpx
from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    get_current_settings,
    temporary_settings,
)

from baguan.storage.errors import BaguanError

_SECONDS_TO_START = 180


@contextlib.contextmanager
def prefect_server() -> Iterator[None]:
    if url := get_current_settings().api.url:
        _require_reachable(url)
        yield
    else:
        with _embedded_server():
            yield


def _require_reachable(url: str) -> None:
    with get_client(sync_client=True) as client:
        try:
            client.read_flow_runs(limit=1)
        except httpx.HTTPError as error:
            raise BaguanError(
                f"The Prefect server at {url} cannot be used ({str(error).splitlines()[0]}). Start it, check "
                "PREFECT_API_AUTH_STRING, or unset PREFECT_API_URL to run without it."
            ) from None


@contextlib.contextmanager
def _embedded_server() -> Iterator[None]:
    """On a free loopback port, behind a password that only this process knows: others may share the machine."""
    password = f"baguan:{secrets.token_urlsafe(24)}"
    os.environ["no_proxy"] = ",".join(filter(None, [os.getenv("no_proxy", os.getenv("NO_PROXY")), "127.0.0.1"]))
    environment = os.environ | {
        "PREFECT_SERVER_API_AUTH_STRING": password,
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": "http://127.0.0.1",
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",  # Under 1, Prefect spins.
    }
    with tempfile.TemporaryFile() as log:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baguan.flows.server_process", str(listener.fileno())],
                pass_fds=[listener.fileno()],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C must leave it up long enough to record the interruption.
            )
        with process:
            try:
                # The socket already listens, so this waits for the server without polling.
                httpx.get(f"{url}/health", timeout=_SECONDS_TO_START).raise_for_status()
            except httpx.HTTPError:
                process.kill()
                log.seek(0)
                last_words = " ".join(log.read().decode(errors="replace").strip().splitlines()[-3:])
                raise BaguanError(
                    f"The embedded Prefect server did not start: {last_words}\nIts database is under "
                    f"{get_current_settings().home}. Set PREFECT_HOME to a new folder on a local disk."
                ) from None
            with temporary_settings({PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: password}):
                try:
                    yield
                finally:
                    _flush_clients()


def _flush_clients() -> None:
    """Prefect sends logs and events from background threads, which must finish before their server does."""
    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)
