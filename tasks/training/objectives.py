"""What the forecaster learns: single steps, and then steps from its own earlier predictions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from baguan.models.forecaster import Forecaster
from baguan.models.losses import state_mae
from baguan.models.speed import Block
from baguan.storage.checkpoints import Tensors
from baguan.storage.errors import BaguanError
from baguan.storage.series import Series
from baguan.tasks.core.interruption import stop_point
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.model.custom import custom_losses
from baguan.tasks.model.rollout import Forcing, calendar, input_hours, read_history, rollout
from baguan.tasks.training.objective import Draw, Objective
from baguan.tasks.training.samples import Samples, spread, starts_with_targets
from baguan.tasks.training.settings import RolloutSettings

# A slot, and a place in its buffer.
Place = tuple[int, int]
_GPU_SHARE_FOR_BUFFERS = 0.125


def multiples(lead_hours: int, steps: int) -> list[int]:
    return [lead_hours * step for step in range(1, steps + 1)]


@dataclass(frozen=True)
class Trajectory:
    """A start in a series, carried `steps` leads forward by the model."""

    series: int
    start: int
    steps: int = 0

    def time(self, lead_hours: int) -> int:
        return self.start + lead_hours * self.steps


class Batch(NamedTuple):
    """`analyses` are the states of those trajectories that have not left their start."""

    trajectories: list[Trajectory]
    places: list[Place]
    drop_path_draws: Tensor
    analyses: Tensor
    targets: Tensor


class SingleStep(Objective):
    """Latitude-weighted MAE of one lead. Validation weighs the k-th of up to `horizon` leads by 1/k."""

    model: Forecaster
    # Of each channel in the loss, (channels, 1, 1) with mean one.
    weights: Tensor | None = None
    custom_loss: Callable[..., Tensor] | None = None

    def __init__(
        self, model: Forecaster, samples: Samples, validation: Series, most_validated: int, horizon: int = 1
    ) -> None:
        self.model, self.samples, self.validation = model, samples, validation
        self.device, self.lead, self.counted = model.mean.device, model.lead_hours, model.predicted
        self.latitude = torch.from_numpy(validation.archive.grid.latitude_weights()).to(model.mean)
        before = input_hours(model).tolist()
        while horizon and not len(
            starts := starts_with_targets(validation, before + multiples(self.lead, horizon))
        ):
            horizon -= 1
        if not horizon:
            raise BaguanError(
                f"`periods.validation` has no {model.history + 1} times {self.lead} hours apart. Make it longer."
            )
        self.validation_starts, self.validation_steps = spread(starts, most_validated), horizon
        self.validation_size = len(self.validation_starts)
        self.sample_bytes, self.in_memory = (1 + model.history) * validation.state_bytes, samples.in_memory
        blocks = (one for one in model.modules() if isinstance(one, Block))
        self.rounds_products = self.device.type == "cuda" and any(block.speed.bfloat16 for block in blocks)

    def slot_order(self, batch: int) -> Sequence[int]:
        return self.samples.slot_order(batch)

    def metrics(self) -> dict[str, float]:
        return self.samples.metrics()

    def _tensor(self, states: np.ndarray) -> Tensor:
        return torch.from_numpy(states).to(self.device)

    def _error(self, prediction: Tensor, target: Tensor) -> Tensor:
        scale = self.model.scale if self.weights is None else self.model.scale / self.weights
        if self.custom_loss:
            return custom_losses(
                self.custom_loss, prediction, target, self.model.mean, scale, self.latitude[:, None] * self.counted
            )
        return state_mae(prediction, target, self.latitude, self.counted, scale)

    def _validation_states(self, times: np.ndarray) -> Tensor:
        return self._tensor(self.validation.read(times))

    def _forcing(self, starts: np.ndarray, analyses: Forcing) -> Forcing | None:
        """What the model takes from outside in forecasts from these starts."""
        return analyses if self.model.boundary_width else None

    def _reader(self, trajectories: list[Trajectory], places: list[Place], draw: Draw) -> Callable[[], Batch]:
        drop_path_draws = np.stack(
            [random.random((self.model.network.depth, 2), np.float32) for random in draw.randoms]
        )
        return partial(self._read, trajectories, places, drop_path_draws)

    def _history(self, indices: np.ndarray, times: np.ndarray) -> Tensor:
        """What the model takes at these times of these series, on the host."""
        count = self.model.history
        states = self.samples.read(
            indices.repeat(count), (times[:, None] + input_hours(self.model)).ravel(), self.device
        )
        return states.unflatten(0, (len(times), count)) if count > 1 else states

    def _synthetic(self, indices: Sequence[int] | np.ndarray) -> Tensor:
        """The real series comes first."""
        return torch.from_numpy(np.asarray(indices) > 0).to(self.device, non_blocking=True)

    def _read(self, trajectories: list[Trajectory], places: list[Place], drop_path_draws: np.ndarray) -> Batch:
        indices, times, steps = np.array([(one.series, one.time(self.lead), one.steps) for one in trajectories]).T
        analyses = self._history(indices[steps == 0], times[steps == 0])
        targets = self.samples.read(indices, times + self.lead, self.device)
        return Batch(trajectories, places, torch.from_numpy(drop_path_draws), analyses, targets)

    def _predict(self, runner: nn.Module, states: Tensor, batch: Batch) -> Tensor:
        times = np.array([one.time(self.lead) for one in batch.trajectories])
        outside = forcing(times + self.lead) if (forcing := self._forcing(times, lambda _: batch.targets)) else None
        synthetic = self._synthetic([one.series for one in batch.trajectories])
        return runner(states, *calendar(times, self.device), batch.drop_path_draws, outside, None, synthetic)

    def loads(self, draws: Iterator[Draw]) -> Iterator[Callable[[], Batch]]:
        for draw in draws:
            yield self._reader([Trajectory(*start) for start in self._starts(draw)], [], draw)

    def _starts(self, draw: Draw) -> list[tuple[int, int]]:
        return [self.samples.draw(slot, random) for slot, random in zip(draw.slots, draw.randoms, strict=True)]

    def losses(self, batch: Batch, runner: nn.Module) -> Tensor:
        return self._error(self._predict(runner, batch.analyses, batch), batch.targets)

    def validation_losses(self, indices: Sequence[int]) -> Tensor:
        times, steps = self.validation_starts[list(indices)], self.validation_steps
        total = torch.zeros(len(times), device=self.device)
        states = rollout(
            self.model,
            read_history(self.validation.read, times, self.model),
            times,
            steps,
            self._forcing(times, self._validation_states),
        )
        for k, state in enumerate(states, start=1):
            stop_point()
            total += self._error(state, self._validation_states(times + k * self.lead)) / k
        return total / sum(1 / k for k in range(1, steps + 1))


def _buffer_device(device: torch.device, buffer_bytes: int) -> torch.device:
    """Replay buffers stay on a GPU if they take little of it, since each step would copy its states both ways."""
    fits = device.type == "cuda" and buffer_bytes <= _GPU_SHARE_FOR_BUFFERS * torch.cuda.mem_get_info(device)[1]
    return device if fits else torch.device("cpu")


class Replay(SingleStep):
    """Each slot owns a buffer of trajectories. A step advances one of them, chosen at random, and weighs
    its k-th lead by 1/k. One that reaches the horizon or a gap makes room for a random new start."""

    def __init__(
        self,
        model: Forecaster,
        samples: Samples,
        validation: Series,
        settings: RolloutSettings,
        stores_states: bool,
    ) -> None:
        super().__init__(model, samples, validation, settings.validation_samples, settings.horizon)
        self.settings, self.stores_states = settings, stores_states
        self._buffer_device = _buffer_device(
            self.device, settings.batch * settings.buffer * model.history * validation.state_bytes
        )
        self.buffers: dict[Place, tuple[Trajectory, Tensor]] = {}
        self._advanced: dict[Place, tuple[Trajectory, Tensor] | None] = {}

    def _successor(self, trajectory: Trajectory) -> Trajectory | None:
        after = replace(trajectory, steps=trajectory.steps + 1)
        goes_on = self.samples.series[after.series].has([after.time(self.lead) + self.lead])[0]
        return after if goes_on and after.steps < self.settings.horizon else None

    def loads(self, draws: Iterator[Draw]) -> Iterator[Callable[[], Batch]]:
        """Which trajectory comes when does not depend on the model, so their targets can be read ahead."""
        foreseen: dict[Place, Trajectory | None] = {place: entry[0] for place, entry in self.buffers.items()}
        for draw in draws:
            places, chosen = [], []
            for slot, random in zip(draw.slots, draw.randoms, strict=True):
                size, in_turn = self.settings.buffer, self.settings.replacement == "fifo"
                places.append(place := (slot, draw.step % size if in_turn else int(random.integers(size))))
                chosen.append(foreseen.get(place) or Trajectory(*self.samples.draw(slot, random)))
                foreseen[place] = self._successor(chosen[-1])
            yield self._reader(chosen, places, draw)

    def losses(self, batch: Batch, runner: nn.Module) -> Tensor:
        pairs, analyses = list(zip(batch.places, batch.trajectories, strict=True)), iter(batch.analyses)
        states = [self.buffers[place][1].to(self.device) if one.steps else next(analyses) for place, one in pairs]
        # A state from the buffer may have only the inputs.
        states = [state[..., : self.model.inputs, :, :] for state in states]
        prediction = self._predict(runner, torch.stack(states) if len(states) > 1 else states[0][None], batch)
        for (place, one), before, made in zip(pairs, states, prediction.detach(), strict=True):
            after = self._successor(one)
            self._advanced[place] = (after, self._carried(before, self.model.constrain(made))) if after else None
        weights = torch.tensor([1 / (one.steps + 1) for one in batch.trajectories])
        errors = self._error(prediction, batch.targets)
        return weights.to(self.device, non_blocking=True) * errors if self.settings.weighted else errors

    def _carried(self, before: Tensor, after: Tensor) -> Tensor:
        return self.model.following(before[None], after[None])[0].to(self._buffer_device)

    def commit(self, finite: bool) -> None:
        advanced = self._advanced if finite else dict.fromkeys(self._advanced)
        self.buffers = {place: entry for place, entry in (self.buffers | advanced).items() if entry}
        self._advanced = {}

    def state(self) -> Tensors:
        state = {}
        for (slot, place), (one, carried) in self.buffers.items():
            state[f"trajectory/{slot}/{place}"] = torch.tensor([one.series, one.start, one.steps])
            if self.stores_states:
                state[f"state/{slot}/{place}"] = carried
        return state

    def restore(self, state: Tensors, slots: Sequence[int], reporter: Reporter) -> None:
        self.buffers, regenerated = {}, False
        for key, numbers in state.items():
            kind, slot, place = key.split("/")
            if kind != "trajectory" or int(slot) not in slots:
                continue
            one, carried = Trajectory(*numbers.tolist()), state.get(f"state/{slot}/{place}")
            if carried is None:
                start, series, regenerated = np.array([one.start]), np.array([one.series]), True
                carried = (initial := self._history(series, start))[0]
                forcing = self._forcing(start, partial(self.samples.read, series, device=self.device))
                for states in rollout(self.model, initial.numpy(), start, one.steps, forcing):
                    carried = self._carried(carried, states[0])
            self.buffers[int(slot), int(place)] = one, carried.to(self._buffer_device, copy=True)
        if regenerated:
            reporter.warn("The replay buffer was too large to store and is regenerated: not a bit-exact resume.")
