"""`baguan doctor`: a few real steps of each stage, to see on this machine that a long job will run."""

import contextlib
import shutil
import threading
import time
import timeit
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import psutil
import torch

from baguan.storage.errors import BaguanError
from baguan.tasks.config.schema import Config
from baguan.tasks.core.devices import choose_device, peak_gpu_bytes
from baguan.tasks.core.failures import message_for
from baguan.tasks.core.jobs import Job
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.graph.rates import timed_rate
from baguan.tasks.graph.trial import fill_with_noise, trial_config
from baguan.tasks.superres.stage import SuperresJob, downscaling_cost
from baguan.tasks.superres.synthesis import CoarseStates, Synthesis, super_resolve
from baguan.tasks.training.job import TrainingJob
from baguan.tasks.training.stage import ForecasterJob

_LONGEST_STEP_SECONDS = 120


@dataclass(frozen=True)
class Measurement:
    """`seconds` are those of the `work`, and `waiting` is the share of them without data. `hours` are what the
    config's whole stage would take of one device at that rate. The memory is the peak of all processes, and of one
    GPU."""

    task: str
    work: str
    seconds: float
    waiting: float | None
    host_bytes: int
    gpu_bytes: int
    hours: float | None


@contextlib.contextmanager
def _peak_host_memory() -> Iterator[list[int]]:
    peak, ended, process = [0], threading.Event(), psutil.Process()

    def watch() -> None:
        while True:
            with contextlib.suppress(psutil.Error):
                peak[0] = max(peak[0], sum(one.memory_info().rss for one in (process, *process.children(True))))
            if ended.wait(0.1):
                return

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        ended.set()
        watcher.join()


class Doctor:
    """The later half of each training's `steps` is timed. `open_pipeline` makes a pipeline that can start ranks."""

    def __init__(self, pipeline: Pipeline, open_pipeline: Callable[[Config], Pipeline], steps: int) -> None:
        if obstacle := pipeline.obstacle(Stage.ROLLOUT):
            raise BaguanError(f"Training needs {obstacle}. Add it to the config.")
        self.real, self.steps, self.device = pipeline, steps, choose_device(pipeline.config.runtime)
        # Under the root, so that it is read from the same storage.
        self.root = pipeline.root / f"doctor-{uuid.uuid4().hex[:8]}"
        self.trial = open_pipeline(trial_config(pipeline, self.root.url, steps))

    def examine(self, reporter: Reporter) -> Iterator[Measurement]:
        """Leaves nothing behind."""
        self._require_speed()
        try:
            yield from self._measurements(reporter)
        finally:
            if (ssd := self.trial.config.runtime.ssd) and ssd.path:
                shutil.rmtree(ssd.path, ignore_errors=True)
            self.root.delete_all()

    def _require_speed(self) -> None:
        job = self.trial.recipe.trainings[0]
        seconds = job.cost().flops / self.steps / timed_rate(self.real.config, job.stage, self.device.type)
        if self.device.type == "cpu" and seconds > _LONGEST_STEP_SECONDS:
            raise BaguanError(
                f"PyTorch has no GPU here, and one step of this forecaster would take about {seconds / 60:.0f} "
                "minutes. Run `baguan doctor` where the model will be trained."
            )

    def _measurements(self, reporter: Reporter) -> Iterator[Measurement]:
        trial, recipe = self.trial, self.trial.recipe
        for ingest in trial.ingests.values():
            reporter.info(f"Simulating fields on the {ingest.role} grid ({ingest.archive.grid}).")
            fill_with_noise(ingest)
        for job in trial.jobs(Stage.STATISTICS):
            trial.run_job(job, Reporter())
        # The variables' models differ only in what they learn, so one stands for all.
        first = [job for job in recipe.superres if not job.inherited][:1]
        for upscaler in [*filter(None, [recipe.trunk]), *first]:
            yield self._training(upscaler, reporter)
        if first and self.real.recipe.synthesis:
            yield self._synthesis(first[0], reporter)
        for training in recipe.trainings:
            yield self._training(training, reporter)
        seconds, host = self._run(trial.scorecard["forecaster"], reporter)
        gpu = peak_gpu_bytes(trial.config.runtime)
        yield Measurement("evaluate", "loading and scoring", seconds, None, host, gpu, None)

    def _run(self, job: Job, reporter: Reporter) -> tuple[float, int]:
        """Returns its seconds and the host's peak memory."""
        reporter.info(f"Trying {job.name}.")
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # Ranks are other processes, and need the room.
            torch.cuda.reset_peak_memory_stats()
        started = time.monotonic()
        try:
            with _peak_host_memory() as peak:
                self.trial.run_job(job, Reporter())
        except Exception as error:
            if (message := message_for(error)) is None:
                raise
            raise BaguanError(f"{job.name} failed in the trial. {message}") from None
        return time.monotonic() - started, peak[0]

    def _hours(self, stage: Stage, flops: float, seconds: float) -> float | None:
        return sum(job.cost().flops for job in self.real.jobs(stage)) / flops * seconds / 3600 if flops else None

    def _training(self, job: TrainingJob, reporter: Reporter) -> Measurement:
        host = self._run(job, reporter)[1]
        measured, ranks = job.measurements(), job.rank_count() if isinstance(job, ForecasterJob) else 1
        seconds, waited = np.mean(measured["latest steps"][-max(1, self.steps // 2) :], axis=0).tolist()
        work = f"a step of {job.optimisation.batch}" + f" on {ranks} ranks" * (ranks > 1)
        hours = self._hours(job.stage, job.cost().flops / self.steps, seconds * ranks)
        return Measurement(job.name, work, seconds, waited / seconds, host, measured["gpu_bytes"], hours)

    def _synthesis(self, upscaler: SuperresJob, reporter: Reporter) -> Measurement:
        """Only the network is timed, since a long run writes beside it and starts only once."""
        trial = self.trial
        experiment = replace(trial.recipe.experiment, periods=replace(trial.periods, synthetic=trial.periods.train))
        synthesis = Synthesis(experiment, [upscaler], trial.config.synthesis)
        host, times = self._run(synthesis.jobs[0], reporter)[1], synthesis.coarse.times
        run = times[: synthesis.archive.layout.times_per_shard]
        model, coarse = upscaler.load(), CoarseStates(synthesis.coarse.read(run), run)
        seconds = min(timeit.repeat(lambda: super_resolve(upscaler, model, coarse), number=1, repeat=2)) / len(run)
        hours = self._hours(Stage.SYNTHESIS, downscaling_cost([upscaler], 1).flops, seconds)
        return Measurement("synthesis", "a field", seconds, None, host, peak_gpu_bytes(trial.config.runtime), hours)
