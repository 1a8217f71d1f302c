"""Advancing states with a forecaster, one lead after another."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from baguan.models.forecaster import Forecaster
from baguan.storage.periods import day_of_year

# From the valid times (starts,) of a step to the `forcing` of `Forecaster.forward`. It is called once a step.
Forcing = Callable[[np.ndarray], Tensor]


def calendar(times: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """The day of the year and the hour of each time."""
    day, hour = torch.from_numpy(np.stack([day_of_year(times), times % 24])).to(device, non_blocking=True)
    return day, hour


@torch.no_grad()
def step_from(model: Forecaster, state: Tensor, times: np.ndarray, forcing: Forcing | None) -> Tensor:
    """One lead on from `state` (starts, channels or inputs, rows, cols) at `times`, before `constrain`."""
    device = model.mean.device
    outside = forcing(times + model.lead_hours).to(device) if forcing else None
    return model(state.to(device), *calendar(times, device), None, outside)


def rollout(
    model: Forecaster, initial: np.ndarray, times: np.ndarray, steps: int, forcing: Forcing | None = None
) -> Iterator[Tensor]:
    """Yields the state (starts, channels, rows, cols) after each of `steps` leads, on the model's device.

    `initial`: (starts, channels or inputs, rows, cols), valid at `times` (starts,) in hours since 1970. All states
    are in the model's order of channels and in physical units, bounded, and NaN where a variable does not exist.
    """
    state = torch.from_numpy(initial)
    del initial  # At 0.1° each state that is kept alive is 2.1 GB.
    for step in range(steps):
        state = step_from(model, state, times + step * model.lead_hours, forcing)
        state = model.constrain(state)
        yield state
