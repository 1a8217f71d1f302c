"""Errors against the analysis. RMSE and ACC are equations 10 and 12 of BaguanHR: for each start, then averaged."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baguan.models.pieces import pieces_of
from baguan.tasks.core.interruption import stop_point
from baguan.tasks.verify.cases import Case, Measure, Metrics, Records, Subject
from baguan.tasks.verify.regions import Regions


def error_statistics(
    forecast: Tensor, truth: Tensor, climatology: Tensor, valid: Tensor, regions: Regions
) -> Tensor:
    """Fields (..., rows, cols) to (..., regions, statistics), as `metrics` reads them."""
    counted = valid & ~truth.isnan()
    weight = regions.sums(counted)

    def mean(values: Tensor) -> Tensor:
        return regions.sums(values) / weight.clamp(min=1e-30)

    error, predicted, observed = (
        torch.where(counted, one - other, 0.0)
        for one, other in ((forecast, truth), (forecast, climatology), (truth, climatology))
    )
    square, powers = mean(error**2), (mean(predicted**2), mean(observed**2))
    # Climatology itself has no anomaly, and so no ACC.
    correlates = powers[0] * powers[1] > 0
    acc = torch.where(correlates, mean(predicted * observed) / (powers[0] * powers[1]).sqrt(), 0.0)
    variances = [
        (power - mean(one) ** 2).clamp(min=0) for power, one in zip(powers, (predicted, observed), strict=True)
    ]
    return torch.stack([weight > 0, square.sqrt(), square, mean(error), correlates, acc, *variances], dim=-1)


def metrics(sums: np.ndarray) -> Metrics:
    count, root, square, error, correlated, acc, predicted, observed = np.moveaxis(sums, -1, 0)
    return {
        "rmse": (root / count, None),
        "acc": (acc / correlated, "1"),
        "rmse_pooled": (np.sqrt(square / count), None),
        "bias": (error / count, None),
        "activity": (np.sqrt(predicted / count), None),
        "relative_activity": (np.sqrt(predicted / observed), "1"),
    }


def errors(regions: Regions, case: Case) -> Records:
    for piece in pieces_of(len(case.channels), case.states[:, 0].numel()):
        stop_point()
        truth = torch.from_numpy(case.analyses(case.verified_at, piece))
        normal = torch.from_numpy(case.climatology(case.starts + case.lead, piece))
        valid = torch.from_numpy(case.valid[piece])
        statistics = error_statistics(case.states[:, piece].cpu(), truth, normal, valid, regions).numpy()
        for index, channel in enumerate(case.channels[piece]):
            yield (
                Subject("errors", channel.name, channel.variable.units, case.leads, regions.names),
                statistics[:, index],
            )


def measure(verification: Any, leads: Sequence[int]) -> Measure | None:
    return partial(errors, verification.regions)
