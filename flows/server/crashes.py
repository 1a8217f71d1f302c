"""Showing killed runs as Crashed. Left alone, Prefect shows them and their tasks as Running for ever."""

import datetime as dt
import json
import re
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.actions import ArtifactUpdate
from prefect.client.schemas.objects import StateType
from prefect.client.schemas.sorting import ArtifactSort
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.states import Cancelled, Crashed

from baguan.storage.processes import has_ended, this_process

TAG = "baguan"
HEARTBEAT_SECONDS = 30
_PROCESS_LABEL, _ATTEMPT_LABEL = "baguan.process", "baguan.attempt"
_UNENDED = [StateType.RUNNING, StateType.CANCELLING]
# The server records tasks late, so that one which seems to run may have ended well.
_RECORDING_DELAY = dt.timedelta(seconds=10)


def ensure_automation(client: SyncPrefectClient) -> None:
    """For runs on machines that are gone. It spares other flows on the server, whose heartbeats may be rarer."""
    automation = AutomationCore(
        name="Baguan: mark silent runs as crashed",
        trigger=EventTrigger(
            after={"prefect.flow-run.heartbeat"},
            expect={"prefect.flow-run.*"},
            match={"prefect.resource.id": "prefect.flow-run.*"},
            match_related={"prefect.resource.id": f"prefect.tag.{TAG}"},
            for_each={"prefect.resource.id"},
            posture=Posture.Proactive,
            threshold=1,
            within=dt.timedelta(seconds=3 * HEARTBEAT_SECONDS),
        ),
        actions=[ChangeFlowRunState(state=StateType.CRASHED, message="Its heartbeats stopped.")],
    )
    if not client.read_automations_by_name(automation.name):
        client.create_automation(automation)


def sign(client: SyncPrefectClient, flow_run: UUID) -> None:
    attempt = str(client.read_flow_run(flow_run).state_id)
    client.update_flow_run_labels(flow_run, {_PROCESS_LABEL: json.dumps(this_process()), _ATTEMPT_LABEL: attempt})


def settle_the_dead(client: SyncPrefectClient) -> None:
    """End the runs whose process died on this machine, and the tasks of runs that were cut off anywhere."""
    unended = filters.FlowRunFilter(
        tags=filters.FlowRunFilterTags(all_=[TAG]),
        state=filters.FlowRunFilterState(type=filters.FlowRunFilterStateType(any_=_UNENDED)),
    )
    for run in client.read_flow_runs(flow_run_filter=unended):
        # A run that is resumed or retried still names its earlier process for a while.
        if run.state_type == StateType.RUNNING and run.labels.get(_ATTEMPT_LABEL, str(run.state_id)) != str(
            run.state_id
        ):
            continue
        gone = (process := run.labels.get(_PROCESS_LABEL)) and has_ended(json.loads(str(process)))
        # Read again, since it may have ended properly just now.
        if gone and (state := client.read_flow_run(run.id).state_type) in _UNENDED:
            ending = Cancelled if state == StateType.CANCELLING else Crashed
            client.set_flow_run_state(run.id, ending(message="Its process is gone."), force=True)
    cut_off = filters.FlowRunFilter(
        tags=filters.FlowRunFilterTags(all_=[TAG]),
        state=filters.FlowRunFilterState(
            type=filters.FlowRunFilterStateType(any_=[StateType.CRASHED, StateType.CANCELLED])
        ),
        end_time=filters.FlowRunFilterEndTime(before_=dt.datetime.now(dt.UTC) - _RECORDING_DELAY),
    )
    running = filters.TaskRunFilter(
        state=filters.TaskRunFilterState(type=filters.TaskRunFilterStateType(any_=_UNENDED))
    )
    for task in client.read_task_runs(flow_run_filter=cut_off, task_run_filter=running):
        cancelled = task.flow_run_id and client.read_flow_run(task.flow_run_id).state_type == StateType.CANCELLED
        client.set_task_run_state(
            task.id, (Cancelled if cancelled else Crashed)(message="Its run was cut off."), force=True
        )
    _stop_countdowns(client, cut_off.model_copy(update={"end_time": None}))


def _stop_countdowns(client: SyncPrefectClient, cut_off: filters.FlowRunFilter) -> None:
    bars = filters.ArtifactFilter(type=filters.ArtifactFilterType(any_=["progress"]))
    for bar in client.read_artifacts(artifact_filter=bars, flow_run_filter=cut_off, sort=ArtifactSort.UPDATED_DESC):
        if bar.flow_run_id and " left (ETA " in (text := bar.description or ""):
            ending, link = client.read_flow_run(bar.flow_run_id).state_name, re.search(r" \[\w.*\)$", text)
            description = f"{ending} at {bar.data:.0f}%. What was done is kept.{link[0] if link else ''}"
            client.update_artifact(bar.id, ArtifactUpdate(description=description))
