"""What the forecaster learns: single steps, and then steps from its own earlier predictions."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baguan.models.forecaster import Forecaster
from baguan.models.losses import weighted_mae
from baguan.storage.checkpoints import Tensors
from baguan.storage.errors import BaguanError
from baguan.storage.series import Series
from baguan.tasks.forecast.rollout import calendar, rollout
from baguan.tasks.interruption import stop_point
from baguan.tasks.reporter import Reporter
from baguan.tasks.statistics.stage import LEAD_HOURS
from baguan.tasks.training.samples import Samples, spread, starts_with_targets
from baguan.tasks.training.settings import RolloutSettings
from baguan.tasks.training.trainer import Objective


class SingleStep(Objective):
    """Latitude-weighted MAE of one lead. Validation weighs the k-th of up to `horizon` leads by 1/k."""

    model: Forecaster

    def __init__(
        self, model: Forecaster, samples: Samples, validation: Series, most_validated: int, horizon: int = 1
    ) -> None:
        self.model, self.samples, self.validation = model, samples, validation
        self.device = model.mean.device
        latitude = torch.from_numpy(validation.archive.grid.latitude_weights()).to(model.mean)
        self.weights = latitude[:, None] * model.valid
        while horizon and not len(starts := starts_with_targets(validation, horizon)):
            horizon -= 1
        if not horizon:
            raise BaguanError(f"`periods.validation` has no two times {LEAD_HOURS} hours apart. Make it longer.")
        self.validation_starts, self.validation_steps = spread(starts, most_validated), horizon

    def _tensor(self, states: np.ndarray) -> Tensor:
        return torch.from_numpy(states).to(self.device)

    def _error(self, prediction: Tensor, target: np.ndarray) -> Tensor:
        return weighted_mae(prediction / self.model.scale, self._tensor(target) / self.model.scale, self.weights)

    def _predict(self, states: Tensor, times: np.ndarray, randoms: list[np.random.Generator]) -> Tensor:
        depth = self.model.network.shape.depth
        chance = np.stack([random.random((depth, 2), np.float32) for random in randoms])
        return self.model(states, *calendar(times, self.device), self._tensor(chance))

    def losses(self, slots: range, randoms: list[np.random.Generator]) -> Tensor:
        indices, times = np.array([self.samples.draw(*pair) for pair in zip(slots, randoms, strict=True)]).T
        prediction = self._predict(self._tensor(self.samples.read(indices, times)), times, randoms)
        return self._error(prediction, self.samples.read(indices, times + LEAD_HOURS))

    def validate(self, at_once: int) -> float:
        starts, steps, total = self.validation_starts, self.validation_steps, 0.0
        for times in np.split(starts, range(at_once, len(starts), at_once)):
            for k, state in enumerate(rollout(self.model, self.validation.read(times), times, steps), start=1):
                stop_point()
                # A diverged state must not pass for a masked one.
                state = torch.where(self.model.valid, state, 0.0)
                total += self._error(state, self.validation.read(times + k * LEAD_HOURS)).sum().item() / k
        return total / len(starts) / sum(1 / k for k in range(1, steps + 1))


@dataclass(frozen=True)
class Trajectory:
    """A start in a series, and the model's own state `steps` leads later (None while that is zero)."""

    series: int
    start: int
    steps: int = 0
    state: Tensor | None = None

    @property
    def time(self) -> int:
        return self.start + LEAD_HOURS * self.steps


class Replay(SingleStep):
    """Each slot owns a buffer of trajectories. A step advances one of them, chosen at random, and weighs
    its k-th lead by 1/k. One that reaches the horizon or a gap makes room for a random new start."""

    def __init__(
        self,
        model: Forecaster,
        samples: Samples,
        validation: Series,
        settings: RolloutSettings,
        checkpoint_bytes: float,
    ) -> None:
        super().__init__(model, samples, validation, settings.validation_samples, settings.horizon)
        self.settings = settings
        self.buffers: dict[tuple[int, int], Trajectory] = {}
        self._advanced: dict[tuple[int, int], Trajectory | None] = {}
        self.stores_states = settings.batch * settings.buffer * validation.state_bytes <= checkpoint_bytes

    def losses(self, slots: range, randoms: list[np.random.Generator]) -> Tensor:
        places, chosen = [], []
        for slot, random in zip(slots, randoms, strict=True):
            places.append((slot, int(random.integers(self.settings.buffer))))
            chosen.append(self.buffers.get(places[-1]) or Trajectory(*self.samples.draw(slot, random)))
        indices, times = np.array([(one.series, one.time) for one in chosen]).T
        states = torch.stack([self._analysis(one) if one.state is None else one.state for one in chosen])
        prediction = self._predict(states.to(self.device), times, randoms)
        carried = self.model.constrain(prediction.detach()).cpu()
        finite = prediction.isfinite().flatten(1).all(dim=1).tolist()
        for place, one, state, is_finite in zip(places, chosen, carried, finite, strict=True):
            after = Trajectory(one.series, one.start, one.steps + 1, state.clone())
            goes_on = self.samples.series[one.series].has([after.time + LEAD_HOURS])[0]
            self._advanced[place] = after if is_finite and goes_on and after.steps < self.settings.horizon else None
        weights = torch.tensor([1 / (one.steps + 1) for one in chosen], device=self.device)
        return weights * self._error(prediction, self.samples.read(indices, times + LEAD_HOURS))

    def commit(self) -> None:
        self.buffers = {place: one for place, one in (self.buffers | self._advanced).items() if one}
        self._advanced = {}

    def _analysis(self, trajectory: Trajectory) -> Tensor:
        return torch.from_numpy(self.samples.series[trajectory.series].read([trajectory.start])[0])

    def state(self) -> Tensors:
        rows = [[*place, one.series, one.start, one.steps] for place, one in self.buffers.items()]
        state = {"trajectories": torch.tensor(rows, dtype=torch.int64).reshape(-1, 5)}
        if self.stores_states and rows:
            state["states"] = torch.stack([one.state for one in self.buffers.values() if one.state is not None])
        return state

    def restore(self, state: Tensors, reporter: Reporter) -> None:
        rows = state["trajectories"].tolist()
        if rows and "states" not in state:
            reporter.warn("The replay buffer was too large to store and is regenerated: not a bit-exact resume.")
        for index, (slot, place, series, start, steps) in enumerate(rows):
            if "states" in state:
                carried = state["states"][index].clone()
            else:
                analysis = self._analysis(Trajectory(series, start)).numpy()[None]
                for states in rollout(self.model, analysis, np.array([start]), steps):
                    carried = states[0].cpu()
            self.buffers[slot, place] = Trajectory(series, start, steps, carried)
