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

# A CPU is fastest on what fits in its cache.
_CPU_ELEMENTS = 2**20


def error_statistics(forecast: Tensor, truth: Tensor, climatology: Tensor, regions: Regions) -> Tensor:
    """Fields (..., rows, cols), the truth NaN where points do not count, to (..., regions, statistics), as
    `metrics` reads them."""
    error, predicted, observed = forecast - truth, forecast - climatology, truth - climatology
    if truth.sum().isnan():
        missing = truth.isnan()
        weight = regions.sums(~missing)
        for field in (error, predicted, observed):
            field.masked_fill_(missing, 0)
    else:
        weight = regions.sizes(truth.device).expand(*truth.shape[:-2], -1)

    fields, area = (error, predicted, observed), weight.clamp(min=1e-30)
    bias, *means = (regions.sums(field) / area for field in fields)
    square, *powers = (regions.square_sums(field) / area for field in fields)
    # The error is the difference of the two anomalies, so their product needs no pass of its own.
    product = (powers[0] + powers[1] - square) / 2
    # Climatology itself has no anomaly, and so no ACC.
    correlates = powers[0] * powers[1] > 0
    acc = torch.where(correlates, product / (powers[0] * powers[1]).sqrt(), 0.0)
    variances = [(power - one**2).clamp(min=0) for power, one in zip(powers, means, strict=True)]
    return torch.stack([weight > 0, square.sqrt(), square, bias, correlates, acc, *variances], dim=-1)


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
    parts, count, size = [], len(case.channels), case.states[:, 0].numel()
    for piece in pieces_of(count, size, _CPU_ELEMENTS) if case.states.is_cpu else pieces_of(count, size):
        stop_point()
        parts.append(error_statistics(case.states[:, piece], case.truth[:, piece], case.normal[:, piece], regions))
    statistics = torch.cat(parts, dim=1).cpu().numpy()
    for index, channel in enumerate(case.channels):
        yield (
            Subject("errors", channel.name, channel.variable.units, case.leads, regions.names),
            statistics[:, index],
        )


def measure(verification: Any, leads: Sequence[int]) -> Measure | None:
    return partial(errors, verification.regions)
