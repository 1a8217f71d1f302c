"""An ensemble's objective: the almost fair CRPS of two members, with gradients through all their steps."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from baguan.models.forecaster import Forecaster
from baguan.models.losses import almost_fair_crps
from baguan.storage.series import Series
from baguan.tasks.core.interruption import stop_point
from baguan.tasks.model.rollout import calendar, read_history
from baguan.tasks.training.objective import Draw
from baguan.tasks.training.objectives import SingleStep, multiples
from baguan.tasks.training.samples import Samples
from baguan.tasks.training.settings import EnsembleSettings


class Forecasts(NamedTuple):
    """`noise` is (steps, 2 × samples, numbers), with the samples of one member together."""

    series: np.ndarray
    times: np.ndarray
    drop_path_draws: Tensor | None
    noise: Tensor
    initial: Tensor
    targets: list[Tensor]


def _twice(values: Tensor) -> Tensor:
    return torch.cat([values, values])


class MemberPairs(SingleStep):
    """Each sample is forecast twice, with so many numbers of `noise` at each step. The k-th step weighs 1/√k."""

    def __init__(
        self, model: Forecaster, samples: Samples, validation: Series, settings: EnsembleSettings, noise: int
    ) -> None:
        super().__init__(model, samples, validation, settings.validation_samples, settings.horizon)
        self.settings, self.noise = settings, noise
        self.sample_bytes = (model.history + settings.unroll) * validation.state_bytes

    def _noise(self, randoms: Sequence[np.random.Generator], steps: int) -> Tensor:
        drawn = [random.standard_normal((steps, 2, self.noise), np.float32) for random in randoms]
        return torch.from_numpy(np.stack(drawn, axis=2)).flatten(1, 2)

    def loads(self, draws: Iterator[Draw]) -> Iterator[Callable[[], Any]]:
        def read(series: np.ndarray, times: np.ndarray, dropped: Tensor, noise: Tensor) -> Forecasts:
            leads = multiples(self.lead, len(noise))
            targets = [self.samples.read(series, times + hours, self.device) for hours in leads]
            return Forecasts(series, times, dropped, noise, self._history(series, times), targets)

        for draw in draws:
            series, times = np.array(self._starts(draw)).T
            single = draw.step < self.settings.single_steps * self.settings.steps
            dropped = [random.random((self.model.network.depth, 2), np.float32) for random in draw.randoms]
            noise = self._noise(draw.randoms, 1 if single else self.settings.unroll)
            # Members drop the same branches, or their spread would lean on what a forecast does not have.
            yield partial(read, series, times, _twice(torch.from_numpy(np.stack(dropped))), noise)

    def _loss(self, batch: Forecasts, targets: Iterator[Tensor], runner: nn.Module) -> Tensor:
        model, times, states = self.model, np.tile(batch.times, 2), _twice(batch.initial)
        synthetic, weights = _twice(self._synthetic(batch.series)), np.arange(1, len(batch.noise) + 1) ** -0.5
        total = torch.zeros(len(batch.times), device=self.device)
        # Synthetic fields lack some of the real ones' unpredictable detail, and would teach too narrow a spread. So
        # they get only half of the numbers, and the others learn what real data adds.
        heard = ~synthetic[:, None] | (torch.arange(self.noise, device=self.device) < self.noise // 2)
        for step, (target, noise) in enumerate(zip(targets, batch.noise, strict=True)):
            stop_point()
            day, hour = calendar(times + step * self.lead, self.device)
            boundary = _twice(target) if model.boundary_width else None
            made = runner(states, day, hour, batch.drop_path_draws, boundary, noise * heard, synthetic)
            total = total + float(weights[step]) * almost_fair_crps(made.unflatten(0, (2, -1)), target, self._error)
            states = model.following(states, model.constrain(made))
        return total / float(weights.sum())

    def losses(self, batch: Any, runner: nn.Module) -> Tensor:
        return self._loss(batch, iter(batch.targets), runner)

    def validation_losses(self, indices: Sequence[int]) -> Tensor:
        times, steps = self.validation_starts[list(indices)], self.validation_steps
        noise = self._noise([np.random.default_rng(index) for index in indices], steps).to(self.device)
        initial = self._tensor(read_history(self.validation.read, times, self.model))
        targets = (self._validation_states(times + hours) for hours in multiples(self.lead, steps))
        return self._loss(Forecasts(0 * times, times, None, noise, initial, []), targets, self.model)
