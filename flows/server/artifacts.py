"""A run's artifacts in Prefect's UI.

They are sent from a thread of their own, so that a slow or absent server never holds up the work.
"""

import contextlib
import contextvars
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, Self
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.logging import get_logger

_EVERY_SECONDS = 3
_SECONDS_TO_FINISH = 15
# A key, the run on whose page it is, and for a task's bar that task.
_Identity = tuple[str, UUID, UUID | None]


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
    """`results` is the address of the config's results page, if the server has one. `poll` is called regularly."""

    def __init__(
        self,
        name: str,
        flow_run: UUID,
        results: str | None,
        poll: Callable[[SyncPrefectClient], object] | None = None,
    ) -> None:
        self.name, self.flow_run, self.results, self._poll = name, flow_run, results, poll
        self._waiting: dict[_Identity, Artifact] = {}
        self._artifacts: dict[_Identity, UUID] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=[self._serve], daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self._thread.join(_SECONDS_TO_FINISH)

    def post(self, artifact: Artifact) -> None:
        """It replaces an earlier one of the same title on its page. Each task has a bar of its own."""
        key = re.sub(r"[^a-z0-9]+", "-", f"{self.name} {artifact.title}".lower()).strip("-")
        self._waiting[key, artifact.flow_run, artifact.task_run if artifact.kind == "progress" else None] = artifact

    def adopt(self, client: SyncPrefectClient, run: UUID) -> None:
        """A run that is retried or resumed goes on with its cards, but for the bars of tasks that it makes anew."""
        own = filters.ArtifactFilter(flow_run_id=filters.ArtifactFilterFlowRunId(any_=[run]))
        for card in client.read_artifacts(artifact_filter=own):
            if card.type == "progress" and card.task_run_id:
                client.delete_artifact(card.id)
            else:
                self._artifacts[str(card.key), run, None] = card.id

    def _serve(self) -> None:
        with get_client(sync_client=True) as client:
            closing = False
            while not closing:
                closing = self._closing.wait(_EVERY_SECONDS)
                for identity in list(self._waiting):
                    with _logged():
                        self._send(client, identity, self._waiting.pop(identity))
                if self._poll and not closing:
                    with _logged():
                        self._poll(client)

    def _send(self, client: SyncPrefectClient, identity: _Identity, artifact: Artifact) -> None:
        data, description = artifact.content(), artifact.description
        link = f"[Forecasts, models and reports]({self.results})" if self.results else ""
        if isinstance(data, str):
            data = f"{data}\n\n{link}".strip()
        else:
            description = f"{description} {link}".strip()
        if identity in self._artifacts:
            client.update_artifact(self._artifacts[identity], ArtifactUpdate(data=data, description=description))
            return
        new = ArtifactCreate(
            key=identity[0],
            type=artifact.kind,
            data=data,
            description=description,
            flow_run_id=artifact.flow_run,
            task_run_id=artifact.task_run,
        )
        self._artifacts[identity] = client.create_artifact(new).id


@contextlib.contextmanager
def _logged() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        get_logger("baguan").warning("The UI could not be updated: %r", error)
