"""Advancing states with a forecaster, one lead after another."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from baguan.models.forecaster import Forecaster
from baguan.storage.periods import day_of_year

# From the times that a step leads to, to what its model is given from outside. It is called once for each step.
Given = Callable[[np.ndarray], Tensor]


def calendar(times: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """The day of the year and the hour of each time."""
    day, hour = torch.from_numpy(np.stack([day_of_year(times), times % 24])).to(device, non_blocking=True)
    return day, hour


@torch.no_grad()
def step_from(model: Forecaster, state: Tensor, times: np.ndarray, given: Given | None) -> Tensor:
    """One lead on from `state` (starts, channels or inputs, rows, cols) at `times`, before `constrain`."""
    device = model.mean.device
    outside = given(times + model.lead_hours).to(device) if given else None
    return model(state.to(device), *calendar(times, device), None, outside)


def rollout(
    model: Forecaster, initial: np.ndarray, times: np.ndarray, steps: int, given: Given | None = None
) -> Iterator[Tensor]:
    """The states after each lead."""
    state = torch.from_numpy(initial)
    del initial  # At 0.1° each state that is kept alive is 2.1 GB.
    for step in range(steps):
        state = step_from(model, state, times + step * model.lead_hours, given)
        state = model.constrain(state)
        yield state
