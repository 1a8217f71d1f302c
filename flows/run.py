"""The Prefect flows: a parent flow, a subflow for each stage, and a task for each job.

Storage decides what is done. Prefect's own cache is off, since it would vouch for deleted outputs.
"""

import time
from typing import Any
from uuid import UUID

from prefect import flow, get_client, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.exceptions import ObjectNotFound
from prefect.states import Completed

from baguan.flows.pipeline import Pipeline, stages_until
from baguan.flows.terminal import Terminal
from baguan.storage.errors import BaguanError
from baguan.tasks.jobs import Job, Reporter
from baguan.tasks.stages import Stage

_SECONDS_TO_RECORD = 20


class _TaskReporter(Reporter):
    """Tells both the terminal and the task's log in Prefect."""

    def __init__(self, terminal: Terminal) -> None:
        self.terminal, self.logger = terminal, get_run_logger()

    def progress(self, done: int, total: int, note: str = "") -> None:
        self.terminal.progress(done, total, note)

    def info(self, message: str) -> None:
        self.terminal.info(message)
        self.logger.info(message)

    def warn(self, message: str) -> None:
        self.terminal.warn(message)
        self.logger.warning(message)


class PipelineRun:
    def __init__(self, pipeline: Pipeline, terminal: Terminal) -> None:
        self.pipeline, self.terminal = pipeline, terminal
        self._last_task: UUID | None = None

    def as_flow(self, until: Stage | None) -> None:
        @flow(name="baguan", flow_run_name=_literal(self.pipeline.config.name), persist_result=False)
        def whole_pipeline() -> None:
            self.stages(until)

        try:
            whole_pipeline()
        finally:
            self._await_records()

    def stages(self, until: Stage | None) -> None:
        for stage in stages_until(until):
            if jobs := self.pipeline.jobs(stage):
                self._stage(stage, jobs)

    def _stage(self, stage: Stage, jobs: list[Job]) -> None:
        run_name = _literal(f"{self.pipeline.config.name} {stage}")

        @flow(name=f"baguan {stage}", flow_run_name=run_name, persist_result=False)
        def one_stage() -> None:
            failures = {}
            for job in jobs:
                if failure := self._task(job):
                    failures[job.name] = failure
                    # The variables are independent, and each takes hours; elsewhere one failure foretells the next.
                    if stage != Stage.SUPERRES:
                        break
            for failure in failures.values():
                if not isinstance(failure, BaguanError):
                    raise failure
            if failures:
                raise BaguanError("\n".join(f"{name}: {failure}" for name, failure in failures.items()))

        one_stage()

    def _task(self, job: Job) -> BaseException | None:
        @task(name=job.name, task_run_name=_literal(job.name), cache_policy=NO_CACHE, persist_result=False)
        def one_job() -> State[Any]:
            return Completed() if job.run(_TaskReporter(self.terminal)) else Completed(name="Cached")

        with self.terminal.working_on(job.name):
            state = one_job(return_state=True)
        self._last_task = state.state_details.task_run_id
        self.terminal.finished(str(state.name) if state.is_completed() else "Failed")
        outcome = state.result(raise_on_failure=False) if not state.is_completed() else None
        return outcome if isinstance(outcome, BaseException) else None

    def _await_records(self) -> None:
        """The server records tasks in order but late, and one that is stopped forgets the rest."""
        deadline = time.monotonic() + _SECONDS_TO_RECORD
        with get_client(sync_client=True) as client:
            while self._last_task and time.monotonic() < deadline:
                try:
                    if (state := client.read_task_run(self._last_task).state) and state.is_final():
                        return
                except ObjectNotFound:
                    pass
                time.sleep(0.2)


def _literal(name: str) -> str:
    """Prefect treats a run's name as a format string."""
    return name.replace("{", "{{").replace("}", "}}")
