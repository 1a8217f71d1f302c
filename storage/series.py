"""Some channels of an archive at some times: what a consumer fingerprints and reads."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from baguan.storage.archive import Archive
from baguan.storage.fingerprint import fingerprint
from baguan.storage.periods import Times
from baguan.storage.ssd import SsdTier
from baguan.storage.threads import in_parallel
from baguan.storage.variables import Channel

_BLOCK_BYTES, _THREADED_BYTES = 64e6, 500e3


@dataclass
class Series:
    """`repair`, if given, fills the missing points of whole fields (..., rows, cols) in place, as they are read."""

    archive: Archive
    channels: Sequence[Channel]
    times: np.ndarray
    repair: Callable[[np.ndarray], np.ndarray] | None = None
    ssd: SsdTier | None = None
    _held: np.ndarray | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.times)

    @property
    def state_bytes(self) -> int:
        return 4 * len(self.channels) * math.prod(self.archive.grid.shape)

    def digest(self) -> str:
        contents = {channel.name: self.archive.digest(channel, self.times) for channel in self.channels}
        return fingerprint([self.archive.grid.to_json(), contents])

    def has(self, times: Times) -> np.ndarray:
        positions = np.searchsorted(self.times, times).clip(max=len(self) - 1)
        return self.times[positions] == times

    def digests(self, time: int) -> list[str]:
        return [entry.digest for channel in self.channels if (entry := self.archive.entry(channel, time))]

    @property
    def held(self) -> bool:
        return self._held is not None

    def hold(self) -> None:
        """Keep everything in memory from now on."""
        self._held = self.read(self.times)

    def read(self, times: Times, channels: slice = slice(None), out: np.ndarray | None = None) -> np.ndarray:
        """(time, channel, rows, cols), in `out` if that is given."""
        if not self.has(times).all():
            raise KeyError("A time outside the series was asked for.")
        wanted = self.channels[channels]
        states = np.empty((len(times), len(wanted), *self.archive.grid.shape), np.float32) if out is None else out
        if self._held is not None:
            for state, index in zip(states, np.searchsorted(self.times, times), strict=True):
                state[:] = self._held[index, channels]
            return states
        if self.ssd is None or len(wanted) < len(self.channels):
            self._from_archive(wanted, times, states)
        else:
            for time, state in zip(np.asarray(times).tolist(), states, strict=True):
                if not self.ssd.read(self.digests(time), state):
                    self._from_archive(wanted, [time], state[None])
                    self.ssd.offer(self.digests(time), state)
        return self.repair(states) if self.repair else states

    def _from_archive(self, channels: Sequence[Channel], times: Times, out: np.ndarray) -> None:
        worthwhile = out[:, :1].nbytes > _THREADED_BYTES or not self.archive.folder.is_local
        list(
            in_parallel(
                lambda i: self.archive.read(channels[i], times, out[:, i]), range(len(channels)), worthwhile
            )
        )

    def read_window(
        self, time: int, rows: np.ndarray, cols: np.ndarray, channels: slice = slice(None)
    ) -> np.ndarray:
        """(channel, len(rows), len(cols))."""
        if self._held is not None:
            return self._held[np.searchsorted(self.times, time), channels].take(rows, axis=1).take(cols, axis=2)

        def one(channel: Channel) -> np.ndarray:
            window = self.archive.read_window(channel, time, rows, cols)
            if self.repair and np.isnan(window).any():
                return self.repair(self.archive.read(channel, [time]))[0][np.ix_(rows, cols)]
            return window

        return np.stack(list(in_parallel(one, self.channels[channels])))

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Every time and its state, in order, a bounded number of bytes at once."""
        size = max(1, int(_BLOCK_BYTES // self.state_bytes))
        for start in range(0, len(self), size):
            times = self.times[start : start + size]
            yield times, self.read(times)


def hold_within(series: Sequence[Series], budget_bytes: float) -> None:
    """Keep in memory those of the series that fit, first come first served. Results are the same either way."""
    for one in series:
        if (needed := len(one) * one.state_bytes) <= budget_bytes:
            one.hold()
            budget_bytes -= needed
