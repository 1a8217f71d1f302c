"""All that Baguan uses of Prefect beyond its public interface, so that an upgrade can break only this."""

from typing import Any

LEASES_ON_DISK = "prefect.server.concurrency.lease_storage.filesystem"
ENGINE = "prefect.engine"


def server_app(ephemeral: bool) -> Any:
    from prefect.server.api.server import create_app

    return create_app(ephemeral=ephemeral, final=True)


def flush_clients() -> None:
    """Prefect sends logs and events from background threads, which must finish before their server does."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)


def load_block(kind: Any, name: str) -> Any:
    """Blocking, even where an event loop is running."""
    return kind.load(name, _sync=True)
