"""Where a Prefect task's progress goes: the terminal, the task's log and the UI."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from uuid import UUID

from prefect import get_run_logger
from prefect.runtime import flow_run, task_run

from baguan.flows.server import internals, summaries
from baguan.flows.server.artifacts import Artifact, ArtifactPublisher
from baguan.flows.server.controls import outcome_of
from baguan.tasks.core.jobs import Job
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage

_SECONDS_BETWEEN_BARS = 2
# A long task writes to the log ever less often.
_FIRST_LOG_SECONDS, _MOST_LOG_SECONDS = 15, 600


class TaskReporter(Reporter):
    """`overall` is told of the task's text, the seconds that it takes in all, and those that it still needs. It
    returns how the run stands."""

    def __init__(
        self,
        job: Job,
        terminal: Reporter,
        publisher: ArtifactPublisher,
        overall: Callable[[str, float, float], str],
    ) -> None:
        self.job, self.terminal, self.publisher, self.overall = job, terminal, publisher, overall
        self.logger, self.flow_run, self.task_run = get_run_logger(), UUID(flow_run.id), UUID(task_run.id)
        # The rate is measured from the first report, since a resumed task starts part way.
        self._first: tuple[float, int, int] | None = None
        self._percent: float | None = None
        self._shown_at, self._log_at = 0.0, 0.0

    def progress(self, done: int, total: int, note: str = "") -> None:
        self.terminal.progress(done, total, note)
        if self._first is None or total != self._first[2]:
            self._first = time.monotonic(), done, total
        (started, done_before, _), now = self._first, time.monotonic()
        if now - max(started, self._shown_at) < _SECONDS_BETWEEN_BARS or done <= done_before:
            return
        self._shown_at, pace = now, (now - started) / (done - done_before)
        # The UI's cards show only the first few words.
        text = f"{self.job.name} {done / total:.0%}{f', {note}' if note else ''}."
        self._bar(100 * done / total, f"{text} {summaries.time_left(pace * (total - done))}. {done} of {total}.")
        standing = self.overall(text, pace * total, pace * (total - done))
        if now >= self._log_at:
            self._log_at = now + min(max(now - started, _FIRST_LOG_SECONDS), _MOST_LOG_SECONDS)
            self.logger.info(standing)
            if self.flow_run != self.publisher.flow_run:
                internals.run_logger(self.publisher.flow_run).info(standing)

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """Around the job, whose bar then says how it ended."""
        try:
            yield
        except BaseException as error:
            if self._percent is not None:
                self._bar(self._percent, f"{outcome_of(error)}: {self.job.name}.")
            raise
        if self._percent is not None:
            self._bar(100, f"Finished: {self.job.name}.")

    def _bar(self, percent: float, text: str) -> None:
        self._percent = percent
        title = f"{self.job.stage} progress"
        text = f"{summaries.literal(text)} {summaries.bar(percent / 100)}"
        bar = Artifact(title, "progress", lambda: round(percent, 1), text, self.flow_run, self.task_run)
        self.publisher.post(bar)
        if self.flow_run != self.publisher.flow_run:  # The run's own page has the task in hand, with its loss.
            self.publisher.post(replace(bar, title="task", flow_run=self.publisher.flow_run, task_run=None))

    def curve(self, rows: list[list[float]]) -> None:
        name = self.job.name
        description, run = f"Losses of {summaries.literal(name)}", self.publisher.flow_run
        # Dozens of variables would crowd the run's page, so there each takes the place of the last.
        pages = {run: f"{self.job.stage if self.job.stage == Stage.SUPERRES else name} loss"}
        pages |= {self.flow_run: f"{name} loss"} if self.job.stage == Stage.SUPERRES else {}
        for page, title in pages.items():
            self.publisher.post(Artifact(title, "markdown", lambda: summaries.curve(name, rows), description, page))

    def info(self, message: str) -> None:
        self.terminal.info(message)
        self.logger.info(message)

    def warn(self, message: str) -> None:
        self.terminal.warn(message)
        self.logger.warning(message)
