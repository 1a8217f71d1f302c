"""Everything that is scored, behind one interface: start times in, a state for each lead out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baguan.storage.periods import Period
from baguan.storage.series import Series
from baguan.storage.variables import Channel
from baguan.tasks.experiment import Experiment
from baguan.tasks.forecast.model_files import WEIGHTS, load_forecaster
from baguan.tasks.forecast.rollout import rollout
from baguan.tasks.interruption import stop_point
from baguan.tasks.statistics.stage import LEAD_HOURS
from baguan.tasks.superres.coarse import interpolate, paired_series
from baguan.tasks.superres.stage import LoadedModels, SuperresJob
from baguan.tasks.superres.synthesis import super_resolve
from baguan.tasks.training.stage import ForecasterJob
from baguan.tasks.verify.cases import StatesAt

# From starts to their states (starts, channels, rows, cols) at each lead, or None at one that it lacks.
Predict = Callable[[np.ndarray], Iterator[Tensor | None]]


class Predictor(ABC):
    # Whether cyclones are followed through it.
    tracked = False
    # Whether a field of NaN means one that was not forecast, rather than a failure.
    has_holes = False

    def __init__(self, name: str, experiment: Experiment) -> None:
        self.name, self.experiment = name, experiment

    def channels(self, period: Period) -> Sequence[Channel]:
        """Of the states that it gives."""
        return self.experiment.channels

    def starts(self, candidates: np.ndarray) -> np.ndarray:
        return candidates

    def truth(self, period: Period) -> Series:
        return self.experiment.real(period)

    def leads(self, max_lead_hours: int) -> list[int]:
        return list(range(LEAD_HOURS, max_lead_hours + 1, LEAD_HOURS))

    def inputs(self, period: Period) -> Any:
        """What decides its predictions, besides the truth and the statistics."""
        return None

    @abstractmethod
    def prepare(self, period: Period, leads: list[int], truth: Series, climatology: StatesAt) -> Predict: ...


class Persistence(Predictor):
    def prepare(self, period: Period, leads: list[int], truth: Series, climatology: StatesAt) -> Predict:
        def predict(starts: np.ndarray) -> Iterator[Tensor]:
            initial = truth.read(starts)
            for index in np.flatnonzero(np.isnan(initial.min(axis=(0, 2, 3)))):
                field = initial[:, index]
                np.copyto(field, climatology(starts, slice(index, index + 1))[:, 0], where=np.isnan(field))
            return (torch.from_numpy(initial) for _ in leads)

        return predict


class Climatology(Predictor):
    def prepare(self, period: Period, leads: list[int], truth: Series, climatology: StatesAt) -> Predict:
        return lambda starts: (torch.from_numpy(climatology(starts + lead, slice(None))) for lead in leads)


class Trained(Predictor):
    def __init__(self, name: str, job: ForecasterJob, tracked: bool) -> None:
        super().__init__(name, job.experiment)
        self.job, self.tracked = job, tracked

    def inputs(self, period: Period) -> Any:
        return [self.job.output.digest(WEIGHTS), self.job.settings.network.model_dump(mode="json")]

    def prepare(self, period: Period, leads: list[int], truth: Series, climatology: StatesAt) -> Predict:
        model = load_forecaster(self.job.output, self.experiment.runtime).model
        return lambda starts: rollout(model, truth.read(starts), starts, len(leads))


class Bicubic(Predictor):
    """The coarse analysis on the fine grid, so scored at lead 0."""

    def truth(self, period: Period) -> Series:
        return paired_series(self.experiment, period)[1]

    def leads(self, max_lead_hours: int) -> list[int]:
        return [0]

    def inputs(self, period: Period) -> Any:
        return paired_series(self.experiment, period)[0].digest()

    def prepare(self, period: Period, leads: list[int], truth: Series, climatology: StatesAt) -> Predict:
        coarse, grid = paired_series(self.experiment, period)[0], self.experiment.grid
        # Held to the same bounds as super-resolution, which must not win by clipping negative rain.
        limits = [channel.variable.limits for channel in coarse.channels]

        def fields(states: np.ndarray, starts: np.ndarray) -> Iterator[np.ndarray]:
            return (interpolate(states[:, i], coarse.archive.grid, grid).clip(*own) for i, own in enumerate(limits))

        return self._channel_by_channel(coarse, fields)

    def _channel_by_channel(self, coarse: Series, fields: Callable[..., Iterator[np.ndarray]]) -> Predict:
        def predict(starts: np.ndarray) -> Iterator[Tensor]:
            states = np.empty((len(starts), len(coarse.channels), *self.experiment.grid.shape), np.float32)
            for index, field in enumerate(fields(coarse.read(starts), starts)):
                stop_point()
                states[:, index] = field
            yield torch.from_numpy(states)

        return predict


class SuperResolved(Bicubic):
    def __init__(self, name: str, jobs: Sequence[SuperresJob]) -> None:
        super().__init__(name, jobs[0].experiment)
        self.jobs = jobs

    def inputs(self, period: Period) -> Any:
        return [[job.behaviour() for job in self.jobs], super().inputs(period)]

    def prepare(self, period: Period, leads: list[int], truth: Series, climatology: StatesAt) -> Predict:
        models = LoadedModels(self.experiment.runtime)
        return self._channel_by_channel(
            paired_series(self.experiment, period)[0],
            lambda states, starts: (super_resolve(job, models[job], states, starts) for job in self.jobs),
        )
