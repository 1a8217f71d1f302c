"""The one training loop. What is learned from what is the business of an `Objective`."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from baguan.models.muon import Muon
from baguan.storage.checkpoints import Checkpoints, Tensors, under_prefix, with_prefix
from baguan.storage.errors import BaguanError
from baguan.tasks.interruption import stop_point, stoppable
from baguan.tasks.reporter import Reporter
from baguan.tasks.settings import Runtime
from baguan.tasks.training.settings import Optimisation
from baguan.tasks.training.tensorboard_log import TensorBoardLog

_MOST_SKIPPED_IN_A_ROW = 10


class Objective(ABC):
    model: nn.Module

    @abstractmethod
    def losses(self, slots: range, randoms: list[np.random.Generator]) -> Tensor:
        """The loss of each of these slots of the batch. All of a slot's chance comes from its generator."""

    @abstractmethod
    def validate(self, at_once: int) -> float: ...

    def commit(self) -> None:  # noqa: B027
        """Ends a step. `losses` must change nothing lasting, since a step may be interrupted."""

    def state(self) -> Tensors:
        """Whatever must survive a restart, beyond the model."""
        return {}

    def restore(self, state: Tensors, reporter: Reporter) -> None:  # noqa: B027
        """Called with the model already restored."""


@dataclass
class Progress:
    step: int = 0
    # A row for each validation: the step, the mean training loss since the last row, the validation loss.
    curve: list[list[float]] = field(default_factory=list)
    loss_sum: float = 0.0
    loss_count: int = 0
    skipped_in_a_row: int = 0


def learning_rate(settings: Optimisation, step: int) -> float:
    """For the step that follows `step` finished ones."""
    warmup = round(settings.warmup * settings.steps)
    if step < warmup:
        return settings.learning_rate * (step + 1) / warmup
    if settings.schedule == "constant":
        return settings.learning_rate
    remaining = (1 + math.cos(math.pi * (step - warmup) / (settings.steps - warmup))) / 2
    return settings.final_learning_rate + remaining * (settings.learning_rate - settings.final_learning_rate)


def seeded(seed: int, build: Callable[[], Any]) -> Any:
    """Build a model with weights that depend on the seed alone."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build()


def _optimisers(model: nn.Module, settings: Optimisation) -> list[torch.optim.Optimizer]:
    """Only weight matrices decay, and only they can be Muon's."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in model.named_parameters():
        (matrices if name.endswith("weight") and parameter.ndim > 1 else others).append(parameter)
    groups = [{"params": others, "weight_decay": 0.0}]
    if settings.optimiser == "muon":
        return [torch.optim.AdamW(groups, betas=settings.betas, fused=True), Muon(matrices, settings.weight_decay)]
    groups.append({"params": matrices, "weight_decay": settings.weight_decay})
    return [torch.optim.AdamW(groups, betas=settings.betas, fused=True)]


class Trainer:
    """A resumed training equals an uninterrupted one: chance derives from (seed, step, slot), the schedule
    from the step, and everything else is in the checkpoint."""

    def __init__(
        self,
        objective: Objective,
        settings: Optimisation,
        seed: list[int],
        runtime: Runtime,
        checkpoints: Checkpoints,
        log: TensorBoardLog,
        reporter: Reporter,
        before_saving: Callable[[], None] = lambda: None,
    ) -> None:
        self.objective, self.model, self.settings, self.seed = objective, objective.model, settings, seed
        self.runtime, self.checkpoints, self.reporter = runtime, checkpoints, reporter
        self.log, self.before_saving = log, before_saving
        self.at_once = min(runtime.micro_batch or settings.batch, settings.batch)
        self.parameters = list(self.model.parameters())
        self.optimisers = _optimisers(self.model, settings)
        self.progress = Progress()
        self.best: Tensors = {}

    def train(self) -> list[list[float]]:
        """Leaves the chosen weights in the model, and returns the curve."""
        self._resume()
        stoppable(self._loop, self._save_interrupted)
        if self.best:
            self.model.load_state_dict(self.best, strict=False)
        return self.progress.curve

    def _loop(self) -> None:
        settings, progress, saved_at = self.settings, self.progress, time.monotonic()
        self._validate_if_due()
        while progress.step < settings.steps:
            self._step()
            self._validate_if_due()
            if time.monotonic() - saved_at >= self.runtime.checkpoint_seconds:
                self.save()
                saved_at = time.monotonic()
            note = f"validation {progress.curve[-1][2]:.4f}" if progress.curve else ""
            self.reporter.progress(progress.step, settings.steps, note)

    def _step(self) -> None:
        settings, progress = self.settings, self.progress
        self.model.train()
        self.model.zero_grad()
        total = 0.0
        for first in range(0, settings.batch, self.at_once):
            stop_point()
            slots = range(first, min(first + self.at_once, settings.batch))
            randoms = [np.random.default_rng([*self.seed, progress.step, slot]) for slot in slots]
            loss = self.objective.losses(slots, randoms).sum() / settings.batch
            loss.backward()
            total += loss.item()
        norm = nn.utils.clip_grad_norm_(self.parameters, settings.clip, foreach=True).item()
        rate = learning_rate(settings, progress.step)
        if math.isfinite(total) and math.isfinite(norm):
            for optimiser in self.optimisers:
                for group in optimiser.param_groups:
                    group["lr"] = rate
                optimiser.step()
            progress.loss_sum += total
            progress.loss_count += 1
            progress.skipped_in_a_row = 0
        else:
            progress.skipped_in_a_row += 1
        self.objective.commit()
        progress.step += 1
        self.log.add(progress.step, {"loss/training": total, "gradient norm": norm, "learning rate": rate})
        if progress.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise self._diverged()
        if progress.skipped_in_a_row:
            self.reporter.warn(f"Step {progress.step} gave a non-finite loss or gradient and was skipped.")

    def _diverged(self) -> BaguanError:
        return BaguanError(
            f"Training diverged at step {self.progress.step}: the loss is no longer finite. No such state was "
            f"saved. Lower this stage's `learning_rate` (now {self.settings.learning_rate:g})."
        )

    def _validate_if_due(self) -> None:
        settings, progress = self.settings, self.progress
        last = int(progress.curve[-1][0]) if progress.curve else 0
        if progress.step * settings.validations // settings.steps == last * settings.validations // settings.steps:
            return
        self.model.eval()
        with torch.no_grad():
            loss = self.objective.validate(self.runtime.micro_batch or 4 * settings.batch)
        if not math.isfinite(loss):
            raise self._diverged()
        if settings.keep == "best" and all(loss < row[2] for row in progress.curve):
            self.best = {name: p.detach().to("cpu", copy=True) for name, p in self.model.named_parameters()}
        progress.curve.append([progress.step, progress.loss_sum / max(1, progress.loss_count), loss])
        progress.loss_sum, progress.loss_count = 0.0, 0
        self.log.add(progress.step, {"loss/validation": loss})
        self.log.flush()
        self.reporter.curve(list(progress.curve))

    def _save_interrupted(self) -> None:
        self.save()
        self.reporter.info(f"Interrupted; the checkpoint is at step {self.checkpoints.step()}.")

    def save(self) -> None:
        if self.progress.skipped_in_a_row:
            return
        if not all(parameter.isfinite().all() for parameter in self.parameters):
            raise self._diverged()
        moments = {
            f"{number}/{index}/{name}": value
            for number, optimiser in enumerate(self.optimisers)
            for index, state in optimiser.state_dict()["state"].items()
            for name, value in state.items()
        }
        tensors = (
            with_prefix("model", self.model.state_dict())
            | with_prefix("optimiser", moments)
            | with_prefix("best", self.best)
            | with_prefix("objective", self.objective.state())
        )
        self.before_saving()
        self.checkpoints.save(self.progress.step, tensors, {"progress": vars(self.progress)})
        self.log.flush()

    def _resume(self) -> None:
        checkpoint = self.checkpoints.latest(self.reporter.warn)
        if checkpoint is None:
            return
        tensors, notes = checkpoint
        self.model.load_state_dict(under_prefix("model", tensors))
        for number, optimiser in enumerate(self.optimisers):
            state: dict[int, Tensors] = {}
            for key, value in under_prefix(f"optimiser/{number}", tensors).items():
                index, name = key.split("/")
                state.setdefault(int(index), {})[name] = value.clone()
            optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
        self.best = under_prefix("best", tensors)
        self.progress = Progress(**notes["progress"])
        self.objective.restore(under_prefix("objective", tensors), self.reporter)
        self.reporter.info(f"Resumed at step {self.progress.step} of {self.settings.steps}.")
        if self.progress.curve:
            self.reporter.curve(list(self.progress.curve))
