"""Training objectives."""

import torch
from torch import Tensor


def weighted_mae(prediction: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Equation 15 of BaguanHR for each sample: (batch, channels, rows, cols) to (batch,).

    `weights` broadcasts to the fields and holds the latitude weights, zero where masked. Missing targets are
    left out, and each channel is averaged over its own points.
    """
    missing = target.isnan()
    weights = torch.where(missing, 0.0, weights)
    errors = (prediction - torch.where(missing, 0.0, target)).abs() * weights
    return (errors.sum(dim=(2, 3)) / weights.sum(dim=(2, 3)).clamp(min=1e-6)).mean(dim=1)
