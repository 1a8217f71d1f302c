"""Bicubic interpolation at the grids' true coordinates."""

import torch
from torch import Tensor


def _cubic_along(fields: Tensor, positions: Tensor, dim: int, periodic: bool) -> Tensor:
    """Keys' cubic convolution (a = -1/2), which reproduces quadratics. Edge values repeat outwards."""
    size = fields.shape[dim]
    below = positions.floor()
    t = positions - below
    weights = (
        ((-t + 2) * t - 1) * t / 2,
        ((3 * t - 5) * t * t + 2) / 2,
        ((-3 * t + 4) * t + 1) * t / 2,
        (t - 1) * t * t / 2,
    )
    terms = []
    for tap, weight in enumerate(weights, start=-1):
        index = below.long().to(fields.device) + tap
        index = index % size if periodic else index.clamp(0, size - 1)
        weight = weight.to(fields)
        terms.append(fields.index_select(dim, index) * (weight if dim == -1 else weight[:, None]))
    return (terms[0] + terms[3]) + (terms[1] + terms[2])


def bicubic(fields: Tensor, rows: Tensor, cols: Tensor, periodic: bool = False) -> Tensor:
    """(..., source rows, source cols) at fractional indices `rows` and `cols`, to (..., rows, cols)."""
    return _cubic_along(_cubic_along(fields, cols, -1, periodic), rows, -2, False)


def bicubic_matrix(positions: Tensor, size: int) -> Tensor:
    """(positions, size) weights that interpolate along one axis; faster than `bicubic` on small tiles."""
    return _cubic_along(torch.eye(size, dtype=torch.float64), positions, -2, False).float()
