"""A run's presence in Prefect's UI: its artifacts, and the Cancel button.

All of it happens on a thread of its own, so that a slow or absent server never holds up the work.
"""

import contextlib
import contextvars
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, Self
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.logging import get_logger
from prefect.states import Cancelled, Cancelling

_EVERY_SECONDS = 3
_SECONDS_TO_FINISH = 15


@dataclass(frozen=True)
class Artifact:
    """`content` is called only when it is sent, which for a progress bar is seldom."""

    title: str
    kind: Literal["progress", "markdown"]
    content: Callable[[], float | str]
    description: str
    flow_run: UUID
    task_run: UUID | None = None


class ArtifactPublisher:
    def __init__(self, name: str, flow_run: UUID, heeds_cancellation: bool = True) -> None:
        self.name, self.flow_run, self._heeds_cancellation = name, flow_run, heeds_cancellation
        self.stage_run: UUID | None = None
        self._waiting: dict[tuple[str, UUID | None], Artifact] = {}
        self._artifacts: dict[tuple[str, UUID | None], UUID] = {}
        self._closing, self._cancelled = threading.Event(), False
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=[self._serve], daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self._thread.join(_SECONDS_TO_FINISH)

    def post(self, artifact: Artifact) -> None:
        """It replaces an earlier one of the same title and task."""
        self._waiting[artifact.title, artifact.task_run] = artifact

    def _serve(self) -> None:
        with get_client(sync_client=True) as client:
            closing = False
            while not closing:
                closing = self._closing.wait(_EVERY_SECONDS)
                for identity in list(self._waiting):
                    with _logged():
                        self._send(client, identity, self._waiting.pop(identity))
                if self._heeds_cancellation and not (closing or self._cancelled):
                    with _logged():
                        self._heed_cancellation(client)

    def _send(self, client: SyncPrefectClient, identity: tuple[str, UUID | None], artifact: Artifact) -> None:
        data, description = artifact.content(), artifact.description
        if identity in self._artifacts:
            client.update_artifact(self._artifacts[identity], ArtifactUpdate(data=data, description=description))
            return
        new = ArtifactCreate(
            key=re.sub(r"[^a-z0-9]+", "-", f"{self.name} {artifact.title}".lower()).strip("-"),
            type=artifact.kind,
            data=data,
            description=description,
            flow_run_id=artifact.flow_run,
            task_run_id=artifact.task_run,
        )
        self._artifacts[identity] = client.create_artifact(new).id

    def _heed_cancellation(self, client: SyncPrefectClient) -> None:
        """Prefect stops only runs that a worker started. A stage, or a run from a terminal, would be shown as
        cancelled and go on."""
        runs = [client.read_flow_run(run) for run in (self.flow_run, self.stage_run) if run]
        if not any(run.state and (run.state.is_cancelling() or run.state.is_cancelled()) for run in runs):
            return
        self._cancelled = True
        if not runs[0].deployment_id:
            os.kill(os.getpid(), signal.SIGTERM)
        elif runs[0].state and runs[0].state.is_running():
            client.set_flow_run_state(self.flow_run, Cancelling(message="One of its stages was cancelled."))

    def record_cancellation(self) -> None:
        """The engine took the signal from `_heed_cancellation` for a crash."""
        if self._cancelled:
            with get_client(sync_client=True) as client, _logged():
                for run in filter(None, (self.stage_run, self.flow_run)):
                    client.set_flow_run_state(run, Cancelled(), force=True)


@contextlib.contextmanager
def _logged() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        get_logger("baguan").warning("The UI could not be updated: %r", error)
