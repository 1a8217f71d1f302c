"""The ensemble's rival: the deterministic forecast, with the validation period's errors around it."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from baguan.storage.errors import BaguanError
from baguan.storage.periods import ORIGIN, Period
from baguan.storage.series import Series, hold_within
from baguan.tasks.core.jobs import Cost
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.ingest.experiment import ExperimentJob
from baguan.tasks.training.samples import spread
from baguan.tasks.verify.predictors import Normal, Predict, Predictor, Trained
from baguan.tasks.verify.records import START_EVERY_HOURS

_MOST_STARTS, _BATCH_BYTES = 732, 8e6


class ErrorsJob(ExperimentJob):
    """The forecaster's RMS error at each point and lead, over the validation period."""

    def __init__(self, forecaster: Trained, leads: list[int]) -> None:
        super().__init__(forecaster.experiment, Stage.EVALUATE, "dressed_errors")
        self.forecaster, self.leads, self.period = forecaster, leads, forecaster.experiment.periods.validation

    def inputs(self) -> dict[str, Any]:
        truth = self.experiment.real(self.period).digest()
        return {"model": self.forecaster.inputs(self.period), "truth": truth, "leads": self.leads}

    def cost(self) -> Cost:
        cost, size = (
            self.forecaster.cost(_MOST_STARTS, self.leads[-1]),
            len(self.leads) * self.experiment.state_bytes,
        )
        return Cost(kept=size, host_memory=size, flops=cost.flops)

    def build(self, reporter: Reporter) -> None:
        hold_within([truth := self.experiment.real(self.period)], self.experiment.runtime.memory_gb * 1e9)
        starts = spread(
            self.forecaster.starts(truth.times[truth.times % START_EVERY_HOURS == 0], self.period), _MOST_STARTS
        )
        predict = self.forecaster.prepare(self.period, self.leads, truth, lambda *_: torch.empty(0))
        squares = {lead: torch.zeros(len(truth.channels), *self.experiment.grid.shape) for lead in self.leads}
        counts, size = dict.fromkeys(self.leads, 0), int(np.clip(_BATCH_BYTES // truth.state_bytes, 1, 32))
        for first in range(0, len(starts), size):
            for lead, states in zip(self.leads, predict(batch := starts[first : first + size]), strict=True):
                if states is not None and (known := truth.has(batch + lead)).any():
                    errors = states.cpu()[known] - torch.from_numpy(truth.read(batch[known] + lead))
                    squares[lead] += errors.square_().nansum(dim=0)
                    counts[lead] += int(known.sum())
            reporter.progress(first + len(batch), len(starts))
        if not all(counts.values()):
            raise BaguanError(
                f"`periods.validation` holds no forecast of {self.leads[-1]} hours, whose error `dressed` needs. "
                "Make it longer, or lower `evaluate.max_lead_hours`."
            )
        for lead, total in squares.items():
            self.output.write(
                f"{lead}h.safetensors", safetensors.torch.save({"rms": (total / counts[lead]).sqrt_()})
            )

    def rms(self, lead: int) -> Tensor:
        """(channels, rows, cols), in physical units."""
        return safetensors.torch.load(self.output.read(f"{lead}h.safetensors"))["rms"]


class Dressed(Predictor):
    """Its members are Gaussian at each point apart, and bounded. So only scores of single points suit it."""

    random, families = True, ("probabilistic", "brier")

    def __init__(self, forecaster: Trained, leads: list[int], members: int) -> None:
        super().__init__("dressed", forecaster.experiment)
        self.forecaster, self.errors, self.members = forecaster, ErrorsJob(forecaster, leads), members
        self.states_kept = forecaster.states_kept + members

    def starts(self, candidates: np.ndarray, period: Period) -> np.ndarray:
        return self.forecaster.starts(candidates, period)

    def inputs(self, period: Period) -> Any:
        return [self.forecaster.inputs(period), self.errors.output.digest(), self.members]

    def cost(self, starts: int, last_lead: int) -> Cost:
        return self.forecaster.cost(starts, last_lead)

    def prepare(self, period: Period, leads: list[int], truth: Series, climatology: Normal) -> Predict:
        experiment, deterministic = self.experiment, self.forecaster.prepare(period, leads, truth, climatology)
        rms = lru_cache(int(experiment.runtime.memory_gb * 1e9 / 2 // truth.state_bytes))(self.errors.rms)
        low, high = torch.tensor([channel.variable.limits for channel in experiment.channels]).T[:, :, None, None]

        def predict(starts: np.ndarray) -> Iterator[Tensor]:
            randoms = [np.random.default_rng([experiment.seed, int(start) - ORIGIN]) for start in starts]
            for lead, states in zip(leads, deterministic(starts), strict=True):
                assert states is not None
                noise = np.stack(
                    [one.standard_normal((self.members, *states.shape[1:]), np.float32) for one in randoms], axis=1
                )
                yield torch.from_numpy(noise).mul_(rms(lead)).add_(states.cpu()).clamp_(low, high)

        return predict
