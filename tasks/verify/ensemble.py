"""An ensemble's spread and its continuous ranked probability score."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baguan.tasks.verify.cases import Case, Measure, Metrics, Records, Subject
from baguan.tasks.verify.regions import Regions


def ensemble_statistics(members: Tensor, truth: Tensor, regions: Regions) -> Tensor:
    """(members, starts, rows, cols), and a truth that is NaN where points do not count, to (starts, regions,
    statistics). The CRPS is that of the members' own distribution, so one member's is its absolute error."""
    count, counted = len(members), ~truth.isnan()
    errors = torch.where(counted, members - truth, 0.0)
    ranks = 2 * torch.arange(count, device=truth.device) - count + 1
    crps = errors.abs().mean(dim=0) - (ranks[:, None, None, None] * errors.sort(dim=0).values).sum(dim=0) / count**2
    weight = regions.sums(counted)
    means = [
        regions.sums(one) / weight.clamp(min=1e-30)
        for one in (crps, errors.var(dim=0, correction=min(1, count - 1)))
    ]
    return torch.stack([weight > 0, *means], dim=-1)


def metrics(sums: np.ndarray) -> Metrics:
    count, crps, variance = np.moveaxis(sums, -1, 0)
    return {"crps": (crps / count, None), "spread": (np.sqrt(variance / count), None)}


def ensemble(regions: Regions, case: Case) -> Records:
    if case.members is not None:
        for index, channel in enumerate(case.channels):
            statistics = ensemble_statistics(case.members[:, :, index], case.truth[:, index], regions)
            yield (
                Subject("ensemble", channel.name, channel.variable.units, case.leads, regions.names),
                statistics.cpu().numpy(),
            )


def measure(verification: Any, leads: Sequence[int]) -> Measure | None:
    return partial(ensemble, verification.regions)
