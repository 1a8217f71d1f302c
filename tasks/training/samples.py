"""Which states the forecaster may learn from, and which slot of the batch reads which."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from baguan.storage.errors import BaguanError
from baguan.storage.periods import split_by_calendar
from baguan.storage.series import Series
from baguan.storage.ssd import SsdTier
from baguan.tasks.training.prefetch import host_tensor


def starts_with_targets(series: Series, offsets: Sequence[int]) -> np.ndarray:
    """The times at which the series also has each of these hours later."""
    return series.times[np.all([series.has(series.times + hours) for hours in offsets], axis=0)]


def spread(times: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the times, from all over the period and at all hours of the day."""
    if len(times) <= most:
        return times
    return np.concatenate([part[[index % len(part)]] for index, part in enumerate(np.array_split(times, most))])


class Samples:
    """A sample is a series and a start in it, so it never spans two archives or two periods. Its other
    states lie `offsets` hours later, or earlier."""

    def __init__(self, series: Sequence[Series], partitions: int, offsets: Sequence[int] = (6,)) -> None:
        self.series = series
        months = [
            np.stack([np.full_like(times, index), times], axis=1)
            for index, one in enumerate(series)
            for times in split_by_calendar(starts_with_targets(one, offsets), "M").values()
        ]
        if not months:
            raise BaguanError(
                f"`periods.train` has no times in a row over {max(offsets) - min(0, *offsets)} hours. "
                "Make it longer."
            )
        if len(months) < partitions:
            raise BaguanError(
                f"There are {len(months)} months of training data for {partitions} partitions. "
                "Lower `forecaster.partitions`."
            )
        self.partitions = [np.concatenate(months[first::partitions]) for first in range(partitions)]
        # What is read, by the index of its series.
        self.readers = dict(enumerate(series))
        self._ssd: SsdTier | None = None

    def slot_order(self, batch: int) -> list[int]:
        """By partition, so that the ranks of a node share as few as they can."""
        return sorted(range(batch), key=lambda slot: slot % len(self.partitions))

    def keep_to(self, slots: Sequence[int], reach: Sequence[int]) -> None:
        """Read nothing but these slots' partitions, and the targets so many hours beyond their months."""
        starts = np.concatenate([self.partitions[i] for i in {slot % len(self.partitions) for slot in slots}])
        self.readers = {}
        for index in np.unique(starts[:, 0]).tolist():
            times = np.unique(starts[starts[:, 0] == index, 1:] + np.array([0, *reach]))
            self.readers[index] = replace(self.series[index], times=times[self.series[index].has(times)])

    @property
    def in_memory(self) -> bool:
        return all(reader.held for reader in self.readers.values())

    def read_through(self, ssd: SsdTier | None) -> None:
        self._ssd = ssd
        for reader in self.readers.values():
            reader.ssd = ssd

    def metrics(self) -> dict[str, float]:
        if self._ssd is None or not (reads := self._ssd.hits + self._ssd.misses):
            return {}
        rate, self._ssd.hits, self._ssd.misses = self._ssd.hits / reads, 0, 0
        return {"SSD hit rate": rate}

    def draw(self, slot: int, random: np.random.Generator) -> tuple[int, int]:
        """The index of a series, and a start time."""
        partition = self.partitions[slot % len(self.partitions)]
        index, time = partition[random.integers(len(partition))].tolist()
        return index, time

    def read(self, indices: np.ndarray, times: np.ndarray, device: torch.device) -> Tensor:
        """(samples, channels, rows, cols) on the host, in memory from which that device can copy by itself."""
        first = self.series[0]
        states = host_tensor((len(times), len(first.channels), *first.archive.grid.shape), device)
        edges = [*np.flatnonzero(np.diff(indices, prepend=-1)).tolist(), len(indices)]
        for start, stop in itertools.pairwise(edges):
            self.readers[indices[start]].read(times[start:stop], out=states[start:stop].numpy())
        return states
