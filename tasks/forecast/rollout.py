"""Advancing states with a forecaster, one lead after another."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from baguan.models.forecaster import Forecaster
from baguan.storage.periods import day_of_year
from baguan.tasks.statistics.stage import LEAD_HOURS


def calendar(times: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """The day of the year and the hour of each time."""
    return torch.from_numpy(day_of_year(times)).to(device), torch.from_numpy(times % 24).to(device)


@torch.no_grad()
def rollout(model: Forecaster, initial: np.ndarray, times: np.ndarray, steps: int) -> Iterator[Tensor]:
    """From `initial` (starts, channels or inputs, rows, cols) at `times`, the states after each lead."""
    state = torch.from_numpy(initial).to(model.mean.device)
    del initial  # At 0.1° each state that is kept alive is 2.1 GB.
    for step in range(steps):
        state = model(state, *calendar(times + step * LEAD_HOURS, state.device))
        state = model.constrain(state)
        yield state
