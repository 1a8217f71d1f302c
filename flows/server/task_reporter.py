"""Where a Prefect task's progress goes: the terminal, the task's log and the UI."""

import datetime as dt
import time
from collections.abc import Callable
from uuid import UUID

from prefect import get_run_logger
from prefect.runtime import flow_run, task_run

from baguan.flows.server import summaries
from baguan.flows.server.artifacts import Artifact, ArtifactPublisher
from baguan.tasks.core.jobs import Job
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage

_SECONDS_BEFORE_A_BAR = 2


class TaskReporter(Reporter):
    def __init__(
        self, job: Job, terminal: Reporter, publisher: ArtifactPublisher, overall: Callable[[str, float], None]
    ) -> None:
        self.job, self.terminal, self.publisher, self.overall = job, terminal, publisher, overall
        self.logger, self.flow_run, self.task_run = get_run_logger(), UUID(flow_run.id), UUID(task_run.id)
        # The rate is measured from the first report, since a resumed task starts part way.
        self._first: tuple[float, int, int] | None = None
        self._has_bar = False

    def progress(self, done: int, total: int, note: str = "") -> None:
        self.terminal.progress(done, total, note)
        if self._first is None or total != self._first[2]:
            self._first = time.monotonic(), done, total
        started, done_before, _ = self._first
        if (seconds := time.monotonic() - started) < _SECONDS_BEFORE_A_BAR or done <= done_before:
            return
        left = dt.timedelta(seconds=round(seconds * (total - done) / (done - done_before)))
        # The UI's cards show only the first few words.
        end = dt.datetime.now(dt.UTC) + left
        text = f"{self.job.name} {done / total:.0%}, {left} left (ETA {end:%d %b %H:%M} UTC)."
        self._bar(100 * done / total, f"{text} {done} of {total}{f', {note}' if note else ''}.")
        self.overall(text, done / total)

    def finished(self) -> None:
        if self._has_bar:
            self._bar(100, f"{self.job.name}: finished.")

    def _bar(self, percent: float, text: str) -> None:
        self._has_bar = True
        title = f"{self.job.stage} progress"
        text = f"{summaries.literal(text)} {summaries.bar(percent / 100)}"
        self.publisher.post(
            Artifact(title, "progress", lambda: round(percent, 1), text, self.flow_run, self.task_run)
        )

    def curve(self, rows: list[list[float]]) -> None:
        name = self.job.name
        # The forecaster's stages go on the pipeline's page; dozens of variables would crowd it.
        page = self.flow_run if self.job.stage == Stage.SUPERRES else self.publisher.flow_run
        description = f"Losses of {summaries.literal(name)}"
        self.publisher.post(
            Artifact(
                f"{name} loss", "markdown", lambda: summaries.curve(name, rows), description, page, self.task_run
            )
        )

    def info(self, message: str) -> None:
        self.terminal.info(message)
        self.logger.info(message)

    def warn(self, message: str) -> None:
        self.terminal.warn(message)
        self.logger.warning(message)
