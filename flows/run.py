"""The inside of a Prefect flow: a subflow for each stage, and a task for each job.

Storage decides what is done. Prefect's own cache is off, since it would vouch for deleted outputs.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from uuid import UUID

from prefect import flow, get_client, tags, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.settings import PREFECT_FLOWS_HEARTBEAT_FREQUENCY, temporary_settings
from prefect.states import Completed

from baguan.flows import crashes, summaries
from baguan.flows.board import Board, Notice
from baguan.flows.failures import message_for
from baguan.flows.pipeline import Pipeline
from baguan.flows.refresh import refresh_of
from baguan.flows.task_reporter import TaskReporter
from baguan.flows.terminal import Terminal
from baguan.storage.errors import BaguanError
from baguan.tasks.ingest.stage import Ingest
from baguan.tasks.jobs import Job
from baguan.tasks.stages import Stage

_SECONDS_TO_RECORD = 20


def flow_name(what: str) -> str:
    return f"baguan-{what}"


def _literal(name: str) -> str:
    """Prefect treats a run's name as a format string."""
    return name.replace("{", "{{").replace("}", "}}")


@contextlib.contextmanager
def _marked_as_ours() -> Iterator[None]:
    with tags(crashes.TAG), temporary_settings({PREFECT_FLOWS_HEARTBEAT_FREQUENCY: crashes.HEARTBEAT_SECONDS}):
        yield


def _signed_run() -> UUID:
    with get_client(sync_client=True) as client:
        crashes.sign(client, run := UUID(flow_run.id))
    return run


class PipelineRun:
    board: Board

    def __init__(self, pipeline: Pipeline, terminal: Terminal) -> None:
        self.pipeline, self.terminal, self.name = pipeline, terminal, pipeline.config.name
        self._last_task: UUID | None = None
        self._done = self._total = 0

    def as_flow(self, what: str, work: Callable[[], None]) -> None:
        """For a run from a terminal; a worker's run is inside a flow already."""

        @flow(name=flow_name(what), flow_run_name=_literal(f"{self.name} {what}"), persist_result=False)
        def whole_run() -> None:
            work()

        try:
            with _marked_as_ours():
                whole_run()
        finally:
            if hasattr(self, "board"):
                self.board.record_cancellation()
            self._await_records()

    @contextlib.contextmanager
    def _on_show(self, jobs: int) -> Iterator[None]:
        with get_client(sync_client=True) as client:
            crashes.ensure_automation(client)
            crashes.settle_the_dead(client)
        self._total = jobs
        with _marked_as_ours(), Board(self.name, _signed_run()) as self.board:
            yield
            self._show_progress("Finished.")

    def stages(self, stages: Sequence[Stage]) -> None:
        jobs = {stage: jobs for stage in stages if (jobs := self.pipeline.jobs(stage))}
        with self.pipeline.in_use(), self._on_show(sum(map(len, jobs.values()))):
            for stage, own in jobs.items():
                if len(stages) == 1:
                    self._stage(stage, own)
                else:
                    self._subflow(stage, own)

    def refresh(self) -> None:
        """One source's failure does not keep the other from being refreshed."""
        failures: dict[str, BaseException] = {}
        refreshed: list[Ingest] = []
        with self._on_show(0):
            for role in self.pipeline.ingests:
                try:
                    if ingest := refresh_of(self.pipeline, role):
                        ingest.check(self.terminal)
                        refreshed.append(ingest)
                except BaguanError as error:
                    failures[f"refresh {role}"] = error
            self._total = sum(len(ingest.jobs) for ingest in refreshed)
            for ingest in refreshed:
                failures |= self._tasks(ingest.jobs, independent=False)
            self._show("coverage", "What the archives hold", summaries.coverage(refreshed))
            _raise(failures)

    def _subflow(self, stage: Stage, jobs: list[Job]) -> None:
        @flow(name=flow_name(stage), flow_run_name=_literal(f"{self.name} {stage}"), persist_result=False)
        def one_stage() -> None:
            self.board.stage_run = _signed_run()
            self._stage(stage, jobs)

        one_stage()

    def _stage(self, stage: Stage, jobs: list[Job]) -> None:
        pipeline = self.pipeline
        # The variables are independent, and each takes hours; elsewhere one failure foretells the next.
        failures = self._tasks(jobs, independent=stage == Stage.SUPERRES)
        if stage == Stage.INGEST:
            self._show("coverage", "What the archives hold", summaries.coverage(pipeline.ingests.values()))
        _raise(failures)
        if stage in (Stage.EVALUATE, Stage.REPORT):
            self._show("scorecard", "The forecaster's scores", summaries.scorecard(pipeline))

    def _tasks(self, jobs: Sequence[Job], independent: bool) -> dict[str, BaseException]:
        failures: dict[str, BaseException] = {}
        for job in jobs:
            state = self._task(job)
            if not state.is_completed():
                failures[job.name] = state.result(raise_on_failure=False)
            if job.stage == Stage.SUPERRES and (state.name != "Cached" or job is jobs[-1]):
                table = summaries.superres_table(self.pipeline.superres, failures)
                self._show("superres", "Super-resolution against bicubic", table)
            if failures and not independent:
                break
        return failures

    def _task(self, job: Job) -> State[Any]:
        @task(name=job.name, task_run_name=_literal(job.name), cache_policy=NO_CACHE, persist_result=False)
        def one_job() -> State[Any]:
            reporter = TaskReporter(job, self.terminal, self.board, self._show_progress)
            worked = self.pipeline.run_job(job, reporter)
            reporter.finished()
            return Completed() if worked else Completed(name="Cached")

        self._show_progress(f"Now: {job.name}.")
        with self.terminal.working_on(job.name):
            state = one_job(return_state=True)
        self._last_task = state.state_details.task_run_id
        self._done += state.is_completed()
        self.terminal.finished(str(state.name) if state.is_completed() else "Failed")
        return state

    def _show(self, title: str, description: str, text: str) -> None:
        self.board.post(Notice(title, "markdown", lambda: text, description, self.board.flow_run))

    def _show_progress(self, now: str, share_of_task: float = 0) -> None:
        share = (self._done + share_of_task) / max(1, self._total)
        description = f"{self._done} of {self._total} tasks done. {summaries.literal(now)}"
        self.board.post(
            Notice("progress", "progress", lambda: round(100 * share, 1), description, self.board.flow_run)
        )

    def _await_records(self) -> None:
        """The server records tasks in order but late, and one that is stopped forgets the rest."""
        deadline = time.monotonic() + _SECONDS_TO_RECORD
        with get_client(sync_client=True) as client:
            while self._last_task and time.monotonic() < deadline:
                with contextlib.suppress(ObjectNotFound):
                    if (state := client.read_task_run(self._last_task).state) and state.is_final():
                        return
                time.sleep(0.2)


def _raise(failures: dict[str, BaseException]) -> None:
    for failure in failures.values():
        if message_for(failure) is None:
            raise failure
    if failures:
        raise BaguanError("\n".join(f"{name}: {message_for(failure)}" for name, failure in failures.items()))
