"""For each hour of the day and each point, a mean and three annual harmonics."""

from typing import Protocol

import numpy as np

from baguan.storage.periods import Times, day_of_year

_HARMONICS = 3
_DAYS_FOR_A_CYCLE = 360


def _basis(times: Times, terms: int) -> np.ndarray:
    """(time, terms): one, then the cosines and sines."""
    angles = 2 * np.pi * day_of_year(times)[:, None] / 365.25 * np.arange(1, terms // 2 + 1)
    return np.hstack([np.ones((len(angles), 1)), np.cos(angles), np.sin(angles)])


class ClimatologyFit:
    """Least squares from streamed sums. With under a year of days, only the mean is fitted."""

    def __init__(self, times: np.ndarray, step_hours: int, shape: tuple[int, int]) -> None:
        self._step, self._shape = step_hours, shape
        whole_year = len(np.unique(day_of_year(times))) >= _DAYS_FOR_A_CYCLE
        self._terms = 1 + 2 * _HARMONICS * whole_year
        hours = 24 // step_hours
        self._gram = np.zeros((hours, self._terms, self._terms))
        self._values, self._holes = (np.zeros((hours, self._terms, shape[0] * shape[1])) for _ in range(2))

    def add(self, times: np.ndarray, fields: np.ndarray) -> None:
        slots = times % 24 // self._step
        for slot in np.unique(slots):
            basis = _basis(times[slots == slot], self._terms)
            flat = fields[slots == slot].reshape(len(basis), -1)
            missing = np.isnan(flat)
            self._gram[slot] += basis.T @ basis
            self._values[slot] += basis.T @ np.where(missing, 0, flat)
            if missing.any():
                self._holes[slot] += basis.T @ missing

    def coefficients(self, point_means: np.ndarray) -> np.ndarray:
        """(hours, terms, rows, cols). A missing value, or hour of the day, counts as its point's mean."""
        means = point_means.ravel()
        anomalies = self._values + (self._holes - self._gram[:, :, :1]) * means
        fitted = np.linalg.pinv(self._gram) @ anomalies
        fitted[:, 0] += means
        return fitted.reshape(*fitted.shape[:2], *self._shape).astype(np.float32)


class ByHour(Protocol):
    """For each of the day's times, coefficients (terms, rows, cols)."""

    def __len__(self) -> int: ...

    def __getitem__(self, slot: int, /) -> np.ndarray: ...


def climatology_at(coefficients: ByHour, times: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """(time, rows, cols), in `out` if that is given."""
    slots = times % 24 // (24 // len(coefficients))
    for slot in np.unique(slots).tolist():
        own = coefficients[slot]
        out = np.empty((len(times), *own.shape[1:]), np.float32) if out is None else out
        # A matrix product's rounding would depend on which times are asked for together.
        out[slots == slot] = np.einsum("tk,krc->trc", _basis(times[slots == slot], len(own)).astype("f4"), own)
    assert out is not None
    return out
