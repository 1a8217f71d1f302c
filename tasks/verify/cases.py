"""What a measure is given, and what it gives back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from baguan.storage.variables import Channel

# From times and channels to states (time, channels, rows, cols).
StatesAt = Callable[[np.ndarray, slice], np.ndarray]


class Subject(NamedTuple):
    """What an array of records is about. Its `family` says which statistics lie along the last axis, and `places`
    names the entries of the one before, where they have names. `label` tells extremes apart."""

    family: str
    variable: str
    units: str
    leads: tuple[int, ...]
    places: tuple[str, ...] = ()
    label: str = ""


@dataclass(frozen=True)
class Case:
    """Some starts of one model at one lead. What is measured for a start without an analysis is dropped.

    `states`, their analyses `truth` and the climatology `normal` are (starts, channels, rows, cols), on one device.
    `valid` (channels, rows, cols) is where points count, and the truth is NaN elsewhere. `verified_at` are the
    valid times, with another in place of each that has no analysis. An ensemble's `states` are the mean of its
    `members` (members, starts, …), which may be `random` draws.
    """

    starts: np.ndarray
    lead: int
    leads: tuple[int, ...]
    channels: Sequence[Channel]
    states: Tensor
    valid: np.ndarray
    verified_at: np.ndarray
    truth: Tensor
    normal: Tensor
    members: Tensor | None = None
    random: bool = False

    def __contains__(self, name: str) -> bool:
        return any(channel.name == name for channel in self.channels)

    def index(self, name: str) -> int:
        return [channel.name for channel in self.channels].index(name)

    def forecast(self, name: str) -> np.ndarray:
        """(starts, rows, cols), NaN where points do not count."""
        index = self.index(name)
        return np.where(self.valid[index], self.states[:, index].cpu().numpy(), np.nan)

    def analysis(self, name: str) -> np.ndarray:
        return self.truth[:, self.index(name)].cpu().numpy().copy()


# Summable statistics (starts, places, statistics). The first is a count, and any NaN means "not forecast".
Records = Iterator[tuple[Subject, np.ndarray]]
Measure = Callable[[Case], Records]
# From sums (..., statistics) to each metric's values (...), and its units where they are not the subject's.
Metrics = dict[str, tuple[np.ndarray, str | None]]
