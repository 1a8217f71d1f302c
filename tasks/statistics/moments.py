"""Area-weighted means and deviations, accumulated block by block."""

import math

import numpy as np


class Moments:
    """Sums are kept for each point, so that a mask can be chosen after the pass over the data."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.count, self._sum, self._squares = (np.zeros(shape) for _ in range(3))
        self._shift: float | None = None

    def add(self, fields: np.ndarray) -> None:
        """`fields`: (time, rows, cols), NaN where missing."""
        present = ~np.isnan(fields)
        if not present.any():
            return
        if self._shift is None:
            # Sums about a typical value keep the variance of a pressure from cancelling out.
            self._shift = float(fields[present][0])
        centred = np.where(present, fields.astype(np.float64) - self._shift, 0)
        self.count += present.sum(axis=0)
        self._sum += centred.sum(axis=0)
        self._squares += (centred**2).sum(axis=0)

    def point_means(self) -> np.ndarray:
        return self._sum / self.count.clip(min=1) + (self._shift or 0.0)

    def summary(self, weights: np.ndarray) -> tuple[float, float]:
        """The mean and the standard deviation under `weights` (rows, cols); zeros without data."""
        total = (weights * self.count).sum()
        if not total:
            return 0.0, 0.0
        mean = (weights * self._sum).sum() / total
        variance = (weights * self._squares).sum() / total - mean**2
        return float(mean) + (self._shift or 0.0), math.sqrt(max(variance, 0.0))
