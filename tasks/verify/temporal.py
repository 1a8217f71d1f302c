"""The correlation over time of forecasts with their analyses at each point, averaged by area."""

import math

import numpy as np

from baguan.storage.grid import Grid
from baguan.tasks.verify.cases import Case, Records, Subject

# Each start's record has a place for every point, so a large grid is sampled evenly.
_MOST_POINTS = 2000


def point_moments(grid: Grid, case: Case) -> Records:
    stride = math.ceil(math.sqrt(grid.rows * grid.cols / _MOST_POINTS))
    weights = np.broadcast_to(grid.latitude_weights()[:, None], grid.shape)[::stride, ::stride].ravel()
    for channel in case.channels:
        fields = (read(channel.name)[:, ::stride, ::stride] for read in (case.forecast, case.analysis))
        one, other = (field.reshape(len(field), -1) for field in fields)
        moments = np.stack(np.broadcast_arrays(1, weights, one, other, one * other, one**2, other**2), axis=-1)
        yield (
            Subject("temporal", channel.name, "1", case.leads),
            np.where(np.isnan(one + other)[..., None], 0, moments),
        )


def temporal_correlation(sums: np.ndarray) -> np.ndarray:
    """(..., points, statistics) to (...). NaN for a forecast that never varies."""
    with np.errstate(invalid="ignore", divide="ignore"):
        _, weight, one, other, product, *squares = np.moveaxis(sums / sums[..., :1], -1, 0)
        pearson = (product - one * other) / np.sqrt((squares[0] - one**2) * (squares[1] - other**2))
        weight = np.where(np.isfinite(pearson), weight, 0)
        return (np.where(weight > 0, pearson, 0) * weight).sum(axis=-1) / weight.sum(axis=-1)
