"""The UI's Cancel and Pause buttons.

Left to itself, Prefect pauses only between tasks, of which one may take weeks, and it cancels only runs that a
worker started. It also takes a task that is stopped for one that has crashed.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Literal
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import State, StateDetails, StateType
from prefect.exceptions import Pause, TerminationSignal
from prefect.states import Cancelled, Cancelling

from baguan.storage.errors import Missed, Refused

_WAKE = signal.SIGUSR2


class Halted(BaseException):
    """The work has stopped on request, and has checkpointed."""

    def __init__(self, outcome: str, cause: BaseException | None = None) -> None:
        super().__init__(f"{outcome} in the UI. What was done is kept.")
        self.outcome, self.cause = outcome, cause

    def state(self) -> State[None]:
        """For a task or a stage, which the run makes anew when it goes on."""
        return Cancelled(name="Cancelled" if self.outcome == "Cancelled" else "Stopped", message=str(self))


def outcome_of(error: BaseException) -> str:
    """The word for a run or a task that ends with it."""
    if isinstance(error, Halted):
        return error.outcome
    if isinstance(error, Missed | Refused):
        return type(error).__name__
    return "Failed" if isinstance(error, Exception) else "Paused" if isinstance(error, Pause) else "Interrupted"


def _suspended() -> State[None]:
    """Without the time limit that the UI sets, after which Prefect would fail the run."""
    details, message = StateDetails(pause_reschedule=True), "Paused. Resume continues from its checkpoint."
    return State(type=StateType.PAUSED, name="Suspended", message=message, state_details=details)


class Controls:
    def __init__(self, flow_run: UUID) -> None:
        self.flow_run = flow_run
        self.stage_run: UUID | None = None
        self._asked: Literal["Cancelled", "Paused"] | None = None
        self._working = False
        self._can_wake = threading.current_thread() is threading.main_thread()
        if self._can_wake:
            signal.signal(_WAKE, lambda *_: self._halt_if_asked() if self._working else None)

    def _halt_if_asked(self) -> None:
        if self._asked:
            self._working = False
            raise Halted(self._asked)

    def poll(self, client: SyncPrefectClient) -> bool:
        """From another thread. Returns whether the run is to be cancelled."""
        runs = [client.read_flow_run(run) for run in (self.flow_run, self.stage_run) if run]
        kinds, by_worker = {run.state_type for run in runs}, bool(runs[0].deployment_id)
        cancelled = not kinds.isdisjoint([StateType.CANCELLING, StateType.CANCELLED])
        # A run that is scheduled again was paused and resumed since the last look. Only a worker can resume one.
        if (cancelled and not by_worker) or not kinds.isdisjoint([StateType.PAUSED, StateType.SCHEDULED]):
            self._asked = self._asked or ("Paused" if by_worker else "Cancelled")
        elif cancelled and not self._asked and runs[0].state_type == StateType.RUNNING:
            client.set_flow_run_state(self.flow_run, Cancelling(message="One of its stages was cancelled."))
        if self._asked and self._working and self._can_wake:
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)
        return cancelled

    @contextlib.contextmanager
    def heeded(self) -> Iterator[None]:
        """Around work that checkpoints when it is interrupted. Raises `Halted` if a button interrupts it."""
        try:
            self._working = True
            self._halt_if_asked()
            yield
        except TerminationSignal as stop:
            self._working = False
            with get_client(sync_client=True) as client, contextlib.suppress(httpx.HTTPError):
                if self.poll(client):
                    raise Halted("Cancelled", stop) from None
            raise
        finally:
            self._working = False

    def end(self, halted: Halted) -> BaseException:
        """Records the stop, and returns what the top flow must raise."""
        with get_client(sync_client=True) as client:
            if self.stage_run and client.read_flow_run(self.stage_run).state_type not in (
                StateType.COMPLETED,
                StateType.CANCELLED,
            ):
                client.set_flow_run_state(self.stage_run, halted.state(), force=True)
            if halted.outcome == "Cancelled":
                return halted.cause or halted
            if client.read_flow_run(self.flow_run).state_type in (StateType.RUNNING, StateType.PAUSED):
                client.set_flow_run_state(self.flow_run, _suspended(), force=True)
            return Pause(state=client.read_flow_run(self.flow_run).state)
