"""Cutting many tiles from each coarse state, since reading a tile alone decodes ten times its bytes."""

import threading

import numpy as np

from baguan.storage.series import Series

_LANES = 8


class State:
    """Of a series at one time. It is read when a window is first wanted, on any thread, and only once."""

    def __init__(self, series: Series, time: int) -> None:
        self.series, self.time = series, time
        self._values: np.ndarray | None = None
        self._lock = threading.Lock()

    def window(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """(channels, len(rows), len(cols))."""
        if self.series.held:
            return self.series.read_window(self.time, rows, cols)
        with self._lock:
            if self._values is None:
                self._values = self.series.read([self.time])[0]
        return self._values.take(rows, axis=1).take(cols, axis=2)


class Lanes:
    """The tiles of a training are dealt in turn to a few lanes. Each stays with one random state for `tiles` of
    them, and they move on one after another. Which state that is follows from the seed, the step and the slot."""

    def __init__(self, series: Series, tiles: int, batch: int, seed: int) -> None:
        self._series, self._tiles, self._batch, self._seed = series, tiles, batch, seed
        self._current: dict[int, tuple[int, State]] = {}

    def state(self, step: int, slot: int) -> State:
        """Ask in the order of the training."""
        turn, lane = divmod(step * self._batch + slot, _LANES)
        stay = (turn + lane * self._tiles // _LANES) // self._tiles
        if lane not in self._current or self._current[lane][0] != stay:
            time = np.random.default_rng([self._seed, lane, stay]).choice(self._series.times)
            self._current[lane] = stay, State(self._series, int(time))
        return self._current[lane][1]
