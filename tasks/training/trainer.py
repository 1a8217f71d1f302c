"""The one training loop. What is learned from what is the business of an `Objective`."""

import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from baguan.models.speed import tensor_float
from baguan.storage.checkpoints import Checkpoints, Tensors, under_prefix, with_prefix
from baguan.storage.errors import BaguanError
from baguan.tasks.core.interruption import Stopped, stop_point, stoppable
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.settings import Runtime
from baguan.tasks.training.objective import Draw, Objective
from baguan.tasks.training.optimisers import Optimisers, learning_rate
from baguan.tasks.training.prefetch import Prefetcher, Uploader
from baguan.tasks.training.ranks import Ranks, accumulating, joined, local, whole
from baguan.tasks.training.settings import Optimisation
from baguan.tasks.training.tensorboard_log import TensorBoardLog

_MOST_SKIPPED_IN_A_ROW = 10
_MOST_BATCHES_AHEAD = 32
_TIMED_STEPS = 100


@dataclass
class Progress:
    step: int = 0
    # A row for each validation: the step, the mean training loss since the last row, the validation loss.
    curve: list[list[float]] = field(default_factory=list)
    loss_sum: float = 0.0
    loss_count: int = 0
    skipped_in_a_row: int = 0
    # The validation loss of the weights that it started from, if the best are to be kept.
    starting_loss: float | None = None
    # Of all steps and ranks: the time of the GPUs, or else the processor time.
    seconds: float = 0.0

    @property
    def lowest_loss(self) -> float:
        start = math.inf if self.starting_loss is None else self.starting_loss
        return min([start, *(row[2] for row in self.curve)])


def seeded(seed: int, build: Callable[[], Any]) -> Any:
    """Build a model with weights that depend on the seed alone."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build()


class Trainer:
    """A resumed training equals an uninterrupted one: chance derives from (seed, step, slot), the schedule
    from the step, and everything else is in the checkpoint. Ranks only share out the slots."""

    def __init__(
        self,
        objective: Objective,
        settings: Optimisation,
        seed: list[int],
        runtime: Runtime,
        checkpoints: Checkpoints,
        log: TensorBoardLog,
        reporter: Reporter,
        ranks: Ranks,
        before_saving: Callable[[], None] = lambda: None,
    ) -> None:
        self.objective, self.model, self.settings, self.seed = objective, objective.model, settings, seed
        self.runtime, self.checkpoints, self.log, self.reporter = runtime, checkpoints, log, reporter
        self.ranks, self.before_saving = ranks, before_saving
        self.slots = ranks.slots(objective.slot_order(settings.batch))
        self.device, self.micro_batch = next(self.model.parameters()).device, objective.micro_batch(runtime)
        self.at_once = min(self.micro_batch or len(self.slots), len(self.slots))
        self.progress, self.best = Progress(), Tensors()
        moments = self._resume()
        self.runner = ranks.spread(self.model, runtime)
        self.optimisers = Optimisers(self.model, settings, moments)
        self._batches, self._last_batch = self._prefetcher(), None
        self._idle, self._recent_loss = 0.0, math.nan
        # The seconds of each of the latest steps, and those of them that it waited for data.
        self.latest: deque[tuple[float, float]] = deque(maxlen=_TIMED_STEPS)

    def train(self) -> Tensors:
        """Returns the model's chosen state, whole."""
        try:
            if self.ranks.size == 1:
                stoppable(self._loop, self._save_interrupted)
            else:
                self._loop()
        finally:
            self._batches.close()
            self._last_batch = None
        return {name: whole(value) for name, value in self.model.state_dict().items()} | self.best

    def _loop(self) -> None:
        settings, progress, saved_at = self.settings, self.progress, time.monotonic()
        if progress.step:
            self._validate_if_due()
        elif settings.keep == "best" and settings.steps:
            progress.starting_loss = self._validate()
        while progress.step < settings.steps:
            self._step()
            self._validate_if_due()
            due = time.monotonic() - saved_at >= self.runtime.checkpoint_seconds
            stopping, saving = self.ranks.sum(self.ranks.stopping, due)
            if stopping:
                self._save_interrupted()
                raise Stopped
            if saving:
                self.save()
                saved_at = time.monotonic()
            notes = [f"loss {self._recent_loss:.4f}"]
            notes += [f"validation {progress.curve[-1][2]:.4f}"] if progress.curve else []
            notes += [f"I/O wait {self._idle:.0%}"] if not self.objective.in_memory else []
            self.reporter.progress(progress.step, settings.steps, ", ".join(notes))
        if progress.starting_loss == progress.lowest_loss:
            self.reporter.warn(
                "No step validated better than the weights that this training started from, so those are kept. "
                "Try a lower `learning_rate`, or more `steps`."
            )

    def _draws(self, first_step: int) -> Iterator[Draw]:
        for step in range(first_step, self.settings.steps):
            for first in range(0, len(self.slots), self.at_once):
                slots = self.slots[first : first + self.at_once]
                yield Draw(slots, [np.random.default_rng([*self.seed, step, slot]) for slot in slots], step)

    def _prefetcher(self) -> Prefetcher:
        """A CPU that has its data in memory would gain nothing by reading ahead."""
        objective, step, gpu = self.objective, self.progress.step, self.device.type == "cuda"
        fitting = int(self.runtime.prefetch_gb * 1e9 // (objective.sample_bytes * self.at_once))
        depth = min(fitting, _MOST_BATCHES_AHEAD) if gpu or not objective.in_memory else 0
        batches = Prefetcher(objective.loads(self._draws(step)), depth)
        count = (self.settings.steps - step) * math.ceil(len(self.slots) / self.at_once)
        return Uploader(batches, count, self.device) if gpu else batches

    def _next_batch(self) -> Any:
        if not self.objective.reuses:
            return self._batches.take()
        if self._last_batch is None or not self._batches.lags:
            self._last_batch = self._batches.take()
        return self._last_batch

    def _step(self) -> None:
        settings, progress, ranks = self.settings, self.progress, self.ranks
        started, used, waited = time.monotonic(), time.process_time(), self._batches.seconds_waited
        self.model.train()
        self.model.zero_grad()
        parts = []
        for first in range(0, len(self.slots), self.at_once):
            stop_point()
            is_last = first + self.at_once >= len(self.slots)
            with accumulating(self.runner, is_last), tensor_float(self.objective.rounds_products):
                for losses in self.objective.losses_in_parts(self._next_batch(), self.runner):
                    loss = losses.sum() / settings.batch
                    (loss * ranks.size).backward()  # The ranks' gradients are averaged.
                    parts.append(loss.detach())
        clipped = whole(nn.utils.clip_grad_norm_(self.optimisers.parameters, settings.clip, foreach=True))
        norm, *summands = torch.stack([clipped, *parts]).tolist()  # The one point at which a step waits for a GPU.
        total, waited = ranks.sum(sum(summands), self._batches.seconds_waited - waited)
        rate, finite = learning_rate(settings, progress.step), math.isfinite(total) and math.isfinite(norm)
        self.objective.commit(finite)
        progress.step += 1
        if finite:
            self.optimisers.step(rate)
            self._recent_loss += (total - self._recent_loss) / 20
            self._recent_loss = total if math.isnan(self._recent_loss) else self._recent_loss
            progress.loss_sum += total
            progress.loss_count += 1
            progress.skipped_in_a_row = 0
        else:
            self._skip()
        seconds = time.monotonic() - started
        progress.seconds += ranks.size * (seconds if self.device.type == "cuda" else time.process_time() - used)
        self.latest.append((seconds, waited / ranks.size))
        self._idle += (waited / ranks.size / seconds - self._idle) / 10
        values = {"loss/training": total, "gradient norm": norm, "learning rate": rate}
        times = {"seconds/step": seconds, "seconds/waiting for data": waited / ranks.size}
        if ranks.is_leader:
            self.log.add(progress.step, values | times | self.objective.metrics())

    def _skip(self) -> None:
        self.progress.skipped_in_a_row += 1
        if self.progress.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise self._diverged()
        self.reporter.warn(f"Step {self.progress.step} gave a non-finite loss or gradient and was skipped.")
        # What was read ahead assumed that the step would count.
        self._batches.close()
        self._batches = self._prefetcher()

    def _diverged(self) -> BaguanError:
        return BaguanError(
            f"Training diverged at step {self.progress.step}: the loss is no longer finite. No such state was "
            f"saved. Lower this stage's `learning_rate` (now {self.settings.learning_rate:g})."
        )

    def _validate(self) -> float:
        """The validation loss, infinite if it is no number. Weights that beat all before them are kept."""
        loss = validation_loss(self.objective, self.micro_batch or 4 * self.settings.batch, self.ranks)
        if self.settings.keep == "best" and loss < self.progress.lowest_loss:
            # Buffers within a network may be learned too, as a batch norm's are. The model's own are constants.
            learned = dict(self.model.named_parameters()).keys()
            state = {
                name: value for name, value in self.model.state_dict().items() if "." in name or name in learned
            }
            self.best = {name: whole(value).to("cpu", copy=True) for name, value in state.items()}
        return math.inf if math.isnan(loss) else loss

    def _validate_if_due(self) -> None:
        settings, progress = self.settings, self.progress
        last = int(progress.curve[-1][0]) if progress.curve else 0
        if progress.step * settings.validations // settings.steps == last * settings.validations // settings.steps:
            return
        if not math.isfinite(loss := self._validate()):
            raise self._diverged()
        progress.curve.append([progress.step, progress.loss_sum / max(1, progress.loss_count), loss])
        progress.loss_sum, progress.loss_count = 0.0, 0
        if self.ranks.is_leader:
            self.log.add(progress.step, {"loss/validation": loss})
            self.log.flush()
        self.reporter.curve(list(progress.curve))

    def _save_interrupted(self) -> None:
        self.save()
        self.reporter.info(f"Interrupted; the checkpoint is at step {self.checkpoints.step()}.")

    def save(self) -> None:
        ranks, progress = self.ranks, self.progress
        if progress.skipped_in_a_row:
            return
        if ranks.sum(not all(local(parameter).isfinite().all() for parameter in self.optimisers.parameters))[0]:
            raise self._diverged()
        shared = with_prefix("model", self.model.state_dict()) | with_prefix("optimiser", self.optimisers.moments())
        tensors = ranks.split(shared | with_prefix("best", self.best)) | with_prefix(
            "objective", self.objective.state()
        )
        self.before_saving()
        part = (ranks.from_leader(uuid.uuid4().hex[:8]), ranks.rank, ranks.size)
        self.checkpoints.save_part(progress.step, *part, tensors, {"progress": vars(progress)})
        ranks.sum(0)
        if ranks.is_leader:
            self.checkpoints.prune()
            self.log.flush()

    def _resume(self) -> Tensors:
        """Returns the optimisers' moments."""
        names = self.ranks.from_leader(
            self.checkpoints.newest_intact(self.reporter.warn) if self.ranks.is_leader else []
        )
        if not names:
            return {}
        parts, notes = self.checkpoints.load(names)
        tensors = joined(parts)
        self.model.load_state_dict(under_prefix("model", tensors))
        self.best, self.progress = under_prefix("best", tensors), Progress(**notes["progress"])
        self.objective.restore(under_prefix("objective", tensors), self.slots, self.reporter)
        self.reporter.info(f"Resumed at step {self.progress.step} of {self.settings.steps}.")
        if self.progress.curve:
            self.reporter.curve(list(self.progress.curve))
        return under_prefix("optimiser", tensors)


@torch.no_grad()
def validation_loss(objective: Objective, at_once: int, ranks: Ranks) -> float:
    """Sharded ranks must all call the model equally often, so some repeat a sample that does not count."""
    objective.model.eval()
    size, total = objective.validation_size, 0.0
    own = ranks.rank + ranks.size * np.arange(math.ceil(size / ranks.size))
    for indices in np.split(own, range(at_once, len(own), at_once)):
        stop_point()
        losses = objective.validation_losses(indices.clip(max=size - 1).tolist())
        total += losses[: int((indices < size).sum())].sum().item()
    return ranks.sum(total)[0] / size
