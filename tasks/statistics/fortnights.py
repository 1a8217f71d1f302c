"""Two-week mean anomalies as a series of their own, which is trained on and scored like any other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from baguan.storage.errors import BaguanError
from baguan.storage.fingerprint import fingerprint
from baguan.storage.periods import Period, Times
from baguan.storage.series import Series
from baguan.storage.variables import Channel
from baguan.tasks.statistics.normals import Climatologies
from baguan.tasks.statistics.stage import Statistics

FORTNIGHT_HOURS = 14 * 24
# From the end of the two weeks before a start to the ends of weeks 3–4 and 5–6.
WINDOW_LEADS = (2 * FORTNIGHT_HOURS, 3 * FORTNIGHT_HOURS)
_BLOCK_BYTES = 64e6
_WITHIN = np.arange(6 - FORTNIGHT_HOURS, 1, 6)


@dataclass(kw_only=True)
class Fortnights(Series):
    """The state at a time is the mean of the 6-hourly anomalies of the two weeks that end with it."""

    analyses: Series
    statistics: Statistics
    _climatology: Climatologies = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._climatology = Climatologies(self.statistics, self.statistics.experiment.runtime.memory_gb * 1e9 / 2)

    @classmethod
    def of(cls, statistics: Statistics, analyses: Series) -> "Fortnights":
        """At 00 and 12 UTC, where the analyses have all of the two weeks."""
        ends = analyses.times[analyses.times % 12 == 0]
        ends = ends[np.all([analyses.has(ends + hours) for hours in _WITHIN], axis=0)]
        return cls(analyses.archive, analyses.channels, ends, analyses=analyses, statistics=statistics)

    def normal(self, end: int) -> np.ndarray:
        """Climatology's mean over the two weeks: (channels, rows, cols)."""
        return np.sum(
            [self._climatology.at(end + hours).sum(axis=0) for hours in np.split(_WITHIN, 7)], axis=0
        ) / len(_WITHIN)

    def digest(self) -> str:
        return fingerprint([self.analyses.digest(), self._normals])

    def digests(self, time: int) -> list[str]:
        return [
            *(digest for hours in _WITHIN.tolist() for digest in self.analyses.digests(time + hours)),
            self._normals,
        ]

    @cached_property
    def _normals(self) -> str:
        return fingerprint([job.output.digest() for job in self.statistics.jobs])

    def _from_archive(self, channels: Sequence[Channel], times: Times, out: np.ndarray) -> None:
        """Each analysis is read once, however many of the means it is in."""
        first = list(self.channels).index(channels[0])
        piece, ends = slice(first, first + len(channels)), np.asarray(times)
        needed, out[:] = np.unique(ends[:, None] + _WITHIN), 0
        for block in np.array_split(needed, math.ceil(len(needed) / max(1, _BLOCK_BYTES // self.state_bytes))):
            anomalies = self.analyses.read(block, piece) - self._climatology.at(block, piece)
            # In one order whatever is read together, so that the rounding is always the same.
            for time, anomaly in zip(block.tolist(), anomalies / len(_WITHIN), strict=True):
                out[(ends >= time) & (ends < time + FORTNIGHT_HOURS)] += anomaly


def require_weeks(name: str, period: Period) -> None:
    if period and max(stop - start for start, stop in period.spans) < FORTNIGHT_HOURS + max(WINDOW_LEADS) + 24:
        raise BaguanError(f"The subseasonal model needs over eight weeks in `periods.{name}`. Make it longer.")


def fortnights_in(statistics: Statistics, name: str) -> Fortnights:
    series = Fortnights.of(statistics, statistics.experiment.real(getattr(statistics.experiment.periods, name)))
    if not len(series):
        raise BaguanError(f"`periods.{name}` has no two weeks without a gap. Make it longer.")
    return series
