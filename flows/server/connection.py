"""Which Prefect server a command reports to: the configured one, or else one of its own."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import httpx
import psutil
from prefect.client.orchestration import get_client
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, get_current_settings, temporary_settings

from baguan.flows.server import internals
from baguan.flows.server.guard import is_loopback
from baguan.flows.server.results import MARK, PATH
from baguan.storage.errors import BaguanError
from baguan.tasks.core.settings import Runtime

_SECONDS_TO_START = 180
_LOCAL_DISK = Path("/var/tmp")
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs", "fuse")


@contextlib.contextmanager
def prefect_server(
    meanwhile: Callable[[], object] = lambda: None, runtime: Runtime | None = None
) -> Iterator[None]:
    """For one command. A server of its own is behind a password that only this process knows, since others may
    share the machine. It listens on loopback, unless the `runtime` has workers on Slurm, which must reach it. It
    takes seconds to start, which `meanwhile` can use."""
    if get_current_settings().api.url:
        meanwhile()
        _require_reachable()
        yield
    else:
        host = socket.gethostname() if runtime and runtime.dask and runtime.dask.cluster == "slurm" else "127.0.0.1"
        listener, password = socket.create_server((host, 0)), f"baguan:{secrets.token_urlsafe(24)}"
        with _own_server(listener, password, "embedded", meanwhile):
            yield


class Lasting(NamedTuple):
    """The id of the process that was started, if any, and the address of the results pages."""

    process: int | None
    results: str


@contextlib.contextmanager
def lasting_server(host: str, port: int) -> Iterator[Lasting]:
    """With the UI, the scheduler and the results pages. Beside somebody else's server, it starts just the pages."""
    settings, address = get_current_settings(), f"http://{_reachable(host)}:{port}"
    password = secret.get_secret_value() if (secret := settings.server.api.auth_string) else None
    if not (password or is_loopback(host)):
        raise BaguanError(
            f"Anyone who reaches {host} could run commands here. Set PREFECT_SERVER_API_AUTH_STRING to "
            "USER:PASSWORD, or leave `--host` out and use an SSH tunnel."
        )
    if settings.api.url:
        _require_reachable()
        if _has_results(settings.api.url):
            yield Lasting(None, PATH)
        elif _served_by_this_user(port):
            yield Lasting(None, address + PATH)
        else:
            try:
                listener = _listener(host, port)
            except BaguanError:  # As when the server that was joined has that port.
                listener = _listener(host, 0)
            shown = socket.gethostname() if host in ("0.0.0.0", "::") else _reachable(host)
            address = f"http://{shown}:{listener.getsockname()[1]}"
            with _spawned(listener, "results", dict(os.environ), None) as process:
                yield Lasting(process.pid, address + PATH)
    elif _served_by_this_user(port):
        with _reporting_to(f"{address}/api", password):
            _require_reachable()
            yield Lasting(None, PATH)
    else:
        with _own_server(_listener(host, port), password, "lasting") as pid:
            yield Lasting(pid, PATH)


def _listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise BaguanError(
            f"Cannot listen on {host}:{port} ({os.strerror(error.errno or 0)}). Choose another `--port`, or "
            "set PREFECT_API_URL to join a server that is there."
        ) from None


def _has_results(api: str) -> bool:
    with contextlib.suppress(httpx.HTTPError):
        return MARK in httpx.get(f"{api.rstrip('/').removesuffix('/api')}{PATH}/", timeout=60).headers
    return False


def _served_by_this_user(port: int) -> bool:
    """Only such a server is joined unasked: a worker runs whatever its server tells it to."""
    for process in psutil.process_iter(["cmdline", "uids"]):
        if "baguan.flows.server.process" in (process.info["cmdline"] or ()) and process.uids().real == os.getuid():
            with contextlib.suppress(psutil.Error):
                if any(c.status == psutil.CONN_LISTEN and c.laddr.port == port for c in process.net_connections()):
                    return True
    return False


def _reachable(host: str) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]" if ":" in host else host


def _require_reachable() -> None:
    with get_client(sync_client=True) as client:
        try:
            client.read_flow_runs(limit=1)
        except httpx.HTTPError as error:
            raise BaguanError(
                f"The Prefect server at {client.api_url} cannot be used ({str(error).splitlines()[0]}). Start it, "
                "check PREFECT_API_AUTH_STRING, or unset PREFECT_API_URL to run without it."
            ) from None


def database_folder(home: Path) -> Path:
    """SQLite's locks fail on network file systems, where a cluster's home folders usually are."""
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if home.resolve().is_relative_to(mount.mountpoint)
    ]
    kind = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    if not kind.startswith(_NETWORK_FILE_SYSTEMS):
        return home
    local = _LOCAL_DISK / f"baguan-{os.getuid()}"
    local.mkdir(mode=0o700, exist_ok=True)
    if local.lstat().st_uid != os.getuid():
        raise BaguanError(f"{local} belongs to another user. Set PREFECT_HOME to a folder on a local disk.")
    return local


@contextlib.contextmanager
def _reporting_to(url: str, password: str | None) -> Iterator[None]:
    bypassed = [os.getenv("no_proxy", os.getenv("NO_PROXY")), httpx.URL(url).host]
    os.environ["no_proxy"] = ",".join(filter(None, bypassed))
    with temporary_settings({PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: password}):
        yield


def _spawned(
    listener: socket.socket, kind: str, environment: dict[str, str], log: IO[bytes] | None
) -> subprocess.Popen[bytes]:
    with listener:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "baguan.flows.server.process", str(listener.fileno()), kind],
            pass_fds=[listener.fileno()],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C must leave it up long enough to record the interruption.
        )


@contextlib.contextmanager
def _own_server(
    listener: socket.socket, password: str | None, kind: str, meanwhile: Callable[[], object] = lambda: None
) -> Iterator[int]:
    home, (host, port) = database_folder(get_current_settings().home), listener.getsockname()[:2]
    url = f"http://{_reachable(host)}:{port}/api"
    own = {
        "PREFECT_API_URL": url,  # The results pages ask it which configs to show, and alerts link to it.
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_UI_API_URL": "/api",  # Relative, so that the UI also works through a tunnel.
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",  # Under 1, Prefect spins.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": internals.LEASES_ON_DISK,
        **dict.fromkeys(
            ["PREFECT_SERVER_API_AUTH_STRING", "PREFECT_API_AUTH_STRING"] * bool(password), str(password)
        ),
    }
    with tempfile.TemporaryFile() as log, _reporting_to(url, password), contextlib.ExitStack() as stack:
        process = _spawned(listener, kind, os.environ | own, log if kind == "embedded" else None)
        # If this fails, the server is not waited for: it stops by itself once its database is in order.
        stack.callback(process.stdin.close)  # type: ignore[union-attr]
        meanwhile()
        stack.enter_context(process)
        try:
            # The socket already listens, so this waits for the server without polling.
            httpx.get(f"{url}/health", timeout=_SECONDS_TO_START).raise_for_status()
        except httpx.HTTPError:
            process.kill()
            log.seek(0)
            last_words = " ".join(log.read().decode(errors="replace").strip().splitlines()[-3:])
            raise BaguanError(
                f"The Prefect server did not start. {last_words}\nIts database is under {home}. Set "
                "PREFECT_HOME to a new folder on a local disk."
            ) from None
        try:
            yield process.pid
        finally:
            internals.flush_clients()
