"""RMSE and ACC as equations 10 and 12 of BaguanHR define them: computed for each start, then averaged."""

import numpy as np
import torch
from torch import Tensor

METRICS = ("rmse", "acc")


def per_start(forecast: Tensor, truth: Tensor, climatology: Tensor, weights: Tensor) -> Tensor:
    """Fields (starts, channels, rows, cols) to (metrics, starts, channels).

    `weights` (channels, rows, cols) is zero where masked. Points without a truth are left out. ACC is NaN
    where either field has no anomaly, as climatology itself never does.
    """
    weights = torch.where(truth.isnan(), 0.0, weights)

    def mean(values: Tensor) -> Tensor:
        weighted = torch.where(weights > 0, values * weights, 0.0)
        return weighted.sum(dim=(2, 3), dtype=torch.float64) / weights.sum(dim=(2, 3), dtype=torch.float64)

    predicted, observed = forecast - climatology, truth - climatology
    acc = mean(predicted * observed) / (mean(predicted**2) * mean(observed**2)).sqrt()
    return torch.stack([mean((forecast - truth) ** 2).sqrt(), acc])


class Totals:
    """Sums over starts, by lead, metric and channel. They add up, so scoring streams and resumes."""

    def __init__(self, leads: int, channels: int) -> None:
        self.sums = torch.zeros(leads, len(METRICS), channels, dtype=torch.float64)
        self.counts = torch.zeros_like(self.sums)

    def add(self, lead: int, scores: Tensor) -> None:
        """`scores` as `per_start` gives them."""
        self.sums[lead] += scores.nansum(dim=1).cpu()
        self.counts[lead] += (~scores.isnan()).sum(dim=1).cpu()

    def means(self) -> np.ndarray:
        return (self.sums / self.counts).numpy()
