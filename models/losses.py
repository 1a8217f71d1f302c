"""Training objectives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from baguan.models.pieces import pieces_of


def weighted_mae(prediction: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Equation 15 of BaguanHR for each sample: (batch, channels, rows, cols) to (batch,).

    `weights` broadcasts to the fields and holds the latitude weights, zero where masked. Missing targets are
    left out, and each channel is averaged over its own points.
    """
    missing = target.isnan()
    weights = torch.where(missing, 0.0, weights)
    errors = (prediction - torch.where(missing, 0.0, target)).abs() * weights
    return (errors.sum(dim=(2, 3)) / weights.sum(dim=(2, 3)).clamp(min=1e-6)).mean(dim=1)


def weighted_mse(prediction: Tensor, target: Tensor, weights: Tensor, scale: Tensor) -> Tensor:
    """As `weighted_mae`, of squared errors in units of `scale` (channels, 1, 1), for each channel apart."""
    weights = torch.where(target.isnan(), 0.0, weights)
    squares = ((prediction - target.nan_to_num()) / scale) ** 2 * weights
    return squares.sum(dim=(2, 3)) / weights.sum(dim=(2, 3)).clamp(min=1e-6)


class _StateMae(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prediction: Tensor, target: Tensor, rows: Tensor, valid: Tensor, scale: Tensor) -> Tensor:
        signs, sums, totals = torch.empty_like(prediction, dtype=torch.int8), [], []
        for piece in pieces_of(prediction.shape[1], prediction[:, 0].numel()):
            counted = valid[piece] & ~target[:, piece].isnan()
            errors = torch.where(counted, prediction[:, piece] - target[:, piece], 0.0)
            signs[:, piece] = errors.sign()
            sums.append((errors.abs_().sum(dim=3) * rows).sum(dim=2))
            totals.append((counted.sum(dim=3) * rows).sum(dim=2))
        shares = 1 / (torch.cat(totals, dim=1).clamp(min=1e-6) * scale.flatten() * prediction.shape[1])
        ctx.save_for_backward(signs, shares, rows)
        return (torch.cat(sums, dim=1) * shares).sum(dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        signs, shares, rows = ctx.saved_tensors
        factors = (gradient[:, None] * shares)[:, :, None, None] * rows[:, None]
        return signs.to(factors.dtype).mul_(factors), None, None, None, None


def state_mae(prediction: Tensor, target: Tensor, rows: Tensor, valid: Tensor, scale: Tensor) -> Tensor:
    """`weighted_mae` of states divided by `scale` (channels, 1, 1), under the weights `rows` (rows,) where
    `valid` (channels, rows, cols). It keeps a byte for each value, where the plain formula keeps several states."""
    return _StateMae.apply(prediction, target, rows, valid, scale)


def almost_fair_crps(
    members: Tensor, target: Tensor, error: Callable[[Tensor, Tensor], Tensor], alpha: float = 0.95
) -> Tensor:
    """AIFS-ENS's loss of two `members` (2, batch, channels, rows, cols), for each sample.

    `error` is a weighted MAE that leaves out missing targets, so that the same points count in both terms. The fair
    score, at `alpha` 1, would leave one member free whenever the other is right.
    """
    first, second = members
    spread = error(first - second, target * 0)
    return (error(first, target) + error(second, target) - (1 - (1 - alpha) / 2) * spread) / 2
