"""All that Baguan uses of Prefect beyond its public interface, so that an upgrade can break only this."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any
from uuid import UUID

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


def run_logger(flow_run: UUID) -> logging.LoggerAdapter[logging.Logger]:
    """Writes to the log of any run, where `get_run_logger` has only that of the innermost."""
    from prefect.logging import get_logger

    return logging.LoggerAdapter(
        get_logger("prefect.flow_runs"), {"flow_run_id": str(flow_run), "flow_run_name": "", "flow_name": ""}
    )


def is_made_up(run_name: str) -> bool:
    """Whether it is one of Prefect's own, an adjective and an animal, and so was not typed by anybody."""
    import coolname.data

    config: Any = coolname.data.config
    adjective, _, animal = run_name.partition("-")
    return adjective.isalpha() and any(animal in config[name]["words"] for name in config["subj"]["lists"])


@contextlib.contextmanager
def only_tags(*tags: str) -> Iterator[None]:
    """Prefect's `tags` can only add to those of the enclosing run."""
    from prefect.context import TagsContext

    with TagsContext(current_tags=set(tags)):
        yield
