"""What forecasts are held against, read once for all those that are valid at one time."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baguan.storage.series import Series
from baguan.tasks.verify.cases import StatesAt


class Reference(NamedTuple):
    """The analyses and the climatology, each (times, channels, rows, cols). Where a valid time has no analysis,
    that of another stands in, as `verified_at` says."""

    verified_at: np.ndarray
    truth: Tensor
    normal: Tensor


class References:
    """The truth is NaN outside `valid` (channels, rows, cols). A GPU's next reference is read while it works."""

    def __init__(self, truth: Series, climatology: StatesAt, valid: np.ndarray, device: torch.device) -> None:
        self._truth, self._climatology, self._device = truth, climatology, device
        self._invalid = None if valid.all() else torch.from_numpy(~valid).to(device)
        self._reader = ThreadPoolExecutor(1, "references")
        self._coming: dict[bytes, Future[tuple[np.ndarray, ...]]] = {}
        self._now: dict[bytes, Reference] = {}

    def _read(self, times: np.ndarray) -> tuple[np.ndarray, ...]:
        known = self._truth.has(times)
        verified_at = np.where(known, times, times[known][0])
        return verified_at, self._truth.read(verified_at), self._climatology(times, slice(None))

    def expect(self, times: np.ndarray) -> None:
        """Says which valid times come next."""
        if self._device.type != "cpu" and (key := times.tobytes()) not in self._now.keys() | self._coming.keys():
            self._coming = {key: self._reader.submit(self._read, times)}

    def at(self, times: np.ndarray) -> Reference:
        """At least one of the valid `times` must have an analysis. Nobody may change the result."""
        if (key := times.tobytes()) not in self._now:
            self._now = {}
            verified_at, *states = self._coming.pop(key).result() if key in self._coming else self._read(times)
            truth, normal = (torch.from_numpy(one).to(self._device) for one in states)
            if self._invalid is not None:
                truth.masked_fill_(self._invalid, torch.nan)
            self._now = {key: Reference(verified_at, truth, normal)}
        return self._now[key]

    def normal(self, times: np.ndarray, channels: slice = slice(None)) -> Tensor:
        """The climatology at any times, on the device."""
        if reference := self._now.get(times.tobytes()):
            return reference.normal[:, channels]
        return torch.from_numpy(self._climatology(times, channels)).to(self._device)
