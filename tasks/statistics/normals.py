"""The climatology of whole states, from coefficients that may be far larger than memory."""

import math
import threading

import numpy as np

from baguan.storage.fingerprint import digest_field
from baguan.storage.threads import in_parallel
from baguan.tasks.statistics.climatology import ByHour, climatology_at
from baguan.tasks.statistics.stage import CLIMATOLOGY, Statistics, StatisticsJob

_THREADED_POINTS = 100_000


class _Stored:
    """Reads one hour's coefficients at a time, and checks them against those that were verified at first."""

    def __init__(self, job: StatisticsJob, verified: np.ndarray) -> None:
        self._job, self._shape, self._bytes = job, verified.shape[1:], verified[0].nbytes
        self._digests = [digest_field(hour) for hour in verified]
        self._start = (job.output.folder.size(CLIMATOLOGY) or 0) - verified.nbytes  # They end their file.

    def __len__(self) -> int:
        return len(self._digests)

    def __getitem__(self, slot: int) -> np.ndarray:
        start = self._start + slot * self._bytes
        data = self._job.output.folder.read_range(CLIMATOLOGY, start, start + self._bytes)
        if len(data) == self._bytes and digest_field(values := np.frombuffer(data, "<f4")) == self._digests[slot]:
            return values.reshape(self._shape)
        return self._job.climatology()[slot]


class Climatologies:
    """Coefficients are kept as far as they fit in `budget_bytes`; at 0.1° all 82 channels' take 60 GB."""

    def __init__(self, statistics: Statistics, budget_bytes: float) -> None:
        self._jobs, self._room, self._shape = statistics.jobs, budget_bytes, statistics.experiment.grid.shape
        self._known: dict[StatisticsJob, ByHour] = {}
        self._lock = threading.Lock()

    def _coefficients(self, job: StatisticsJob) -> ByHour:
        with self._lock:
            if job in self._known:
                return self._known[job]
            coefficients = job.climatology()
            fits = coefficients.nbytes <= self._room
            self._known[job] = coefficients if fits else _Stored(job, coefficients)
            self._room -= coefficients.nbytes * fits
        return coefficients

    def at(self, times: np.ndarray, channels: slice = slice(None)) -> np.ndarray:
        """(time, channels, rows, cols)."""
        jobs = self._jobs[channels]
        states = np.empty((len(times), len(jobs), *self._shape), np.float32)

        def fill(index: int) -> None:
            climatology_at(self._coefficients(jobs[index]), times, states[:, index])

        list(in_parallel(fill, range(len(jobs)), math.prod(self._shape) > _THREADED_POINTS))
        return states

    @property
    def has_annual_cycle(self) -> bool:
        return len(self._coefficients(self._jobs[0])[0]) > 1
