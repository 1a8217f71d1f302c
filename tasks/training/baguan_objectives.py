"""What the Baguan recipe learns besides single steps: masked frames, unrolled steps, and a region's detail."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from baguan.models.forecaster import Forecaster, Reconstructor
from baguan.models.losses import weighted_mse
from baguan.storage.errors import BaguanError
from baguan.storage.series import Series
from baguan.storage.variables import Channel
from baguan.tasks.model.outer import OuterModel
from baguan.tasks.model.rollout import Forcing, calendar
from baguan.tasks.training.objective import Draw
from baguan.tasks.training.objectives import SingleStep, multiples
from baguan.tasks.training.prefetch import on_each_tensor
from baguan.tasks.training.samples import Samples, spread, starts_with_targets

_SURFACE_HPA = 1000
_FIRST_ITERATIONS = 2
_REGIONAL_VALIDATION_STEPS = 4


def pressure_weights(channels: Sequence[Channel]) -> Tensor:
    """(channels, 1, 1) with mean one, in proportion to pressure."""
    pressures = torch.tensor([float(channel.level or _SURFACE_HPA) for channel in channels])
    return (pressures / pressures.mean())[:, None, None]


class Frames(NamedTuple):
    """`places` (samples, seen) are the patches of `second` that are not masked."""

    first: Tensor
    second: Tensor
    times: np.ndarray
    hours: Tensor
    places: Tensor


class Unrolled(NamedTuple):
    """`states` are the analyses at the start `times` and after each step."""

    times: np.ndarray
    states: list[Tensor]


class Masked(SingleStep):
    """The weighted MSE on the masked patches of a frame that lies one of `leads` after another."""

    model: Reconstructor

    def __init__(
        self,
        model: Forecaster,
        samples: Samples,
        validation: Series,
        most_validated: int,
        leads: Sequence[int],
        ratio: float,
    ) -> None:
        super().__init__(model, samples, validation, most_validated)
        self.leads, self.tokens = leads, int(np.prod(self.model.network.shape.tokens))
        self.seen = int(np.clip(round((1 - ratio) * self.tokens), 1, max(1, self.tokens - 1)))
        if not len(starts := starts_with_targets(validation, leads)):
            raise BaguanError(f"`periods.validation` has no two times {max(leads)} hours apart. Make it longer.")
        self.validation_starts = spread(starts, most_validated)
        self.validation_size = len(self.validation_starts)

    def _frames(
        self, read: Callable[[np.ndarray], Tensor], times: np.ndarray, randoms: list[np.random.Generator]
    ) -> Callable[[], Frames]:
        hours = np.array([random.choice(self.leads) for random in randoms])
        places = np.stack([random.permutation(self.tokens)[: self.seen] for random in randoms])
        return lambda: Frames(read(times), read(times + hours), times, *map(torch.from_numpy, (hours, places)))

    def loads(self, draws: Iterator[Draw]) -> Iterator[Callable[[], Any]]:
        for draw in draws:
            indices, times = np.array(self._starts(draw)).T
            yield self._frames(partial(self.samples.read, indices, device=self.device), times, draw.randoms)

    def losses(self, batch: Any, runner: nn.Module) -> Tensor:
        first, second, _, hours, places = batch
        made = runner(first, second, *calendar(batch.times, self.device), hours, places)
        counted = self.model.valid & ~self.model.network.points_of(places)
        errors = weighted_mse(made, second, counted * self.latitude[:, None], self.model.scale)
        return (errors if self.weights is None else errors * self.weights.flatten()).mean(dim=1)

    def validation_losses(self, indices: Sequence[int]) -> Tensor:
        times, randoms = self.validation_starts[list(indices)], [np.random.default_rng(index) for index in indices]
        frames = self._frames(self._validation_states, times, randoms)()
        return self.losses(on_each_tensor(lambda tensor: tensor.to(self.device), frames), self.model)


class Iterated(SingleStep):
    """The mean MAE of a forecast from an analysis, whose steps grow evenly from `fewest` to `most`.
    Gradients go back through one step at a time, as in the paper."""

    def __init__(
        self,
        model: Forecaster,
        samples: Samples,
        validation: Series,
        most_validated: int,
        most: int,
        steps: int,
        fewest: int = _FIRST_ITERATIONS,
    ) -> None:
        super().__init__(model, samples, validation, most_validated, most)
        self.fewest, self.most, self.steps = min(fewest, most), most, steps
        self.sample_bytes = self.sample_bytes * (1 + most) // 2

    def iterations(self, step: int) -> int:
        return self.fewest + (self.most - self.fewest + 1) * step // self.steps

    def loads(self, draws: Iterator[Draw]) -> Iterator[Callable[[], Any]]:
        def read(indices: np.ndarray, times: np.ndarray, count: int) -> Unrolled:
            leads = (0, *multiples(self.lead, count))
            return Unrolled(times, [self.samples.read(indices, times + hours, self.device) for hours in leads])

        for draw in draws:
            indices, times = np.array(self._starts(draw)).T
            yield partial(read, indices, times, self.iterations(draw.step))

    def losses_in_parts(self, batch: Any, runner: nn.Module) -> Iterator[Tensor]:
        times, (state, *targets) = batch
        for step, target in enumerate(targets):
            boundary = target if self.model.boundary_width else None
            prediction = runner(state, *calendar(times + step * self.lead, self.device), None, boundary)
            state = self.model.constrain(prediction.detach())
            yield self._error(prediction, target) / len(targets)


class Regional(SingleStep):
    """One step on the fine grid, given the tokens of a coarse model that is not trained any further."""

    def __init__(
        self,
        model: Forecaster,
        samples: Samples,
        validation: Series,
        most_validated: int,
        outer: OuterModel,
        coarse: Series,
    ) -> None:
        super().__init__(model, samples, validation, most_validated, _REGIONAL_VALIDATION_STEPS)
        self.outer, self.coarse = outer, coarse

    def _forcing(self, starts: np.ndarray, analyses: Forcing) -> Forcing:
        return self.outer.tokens_for(self.model, self.validation.archive.grid, self.coarse.read(starts))
