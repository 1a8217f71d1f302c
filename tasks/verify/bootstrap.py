"""Intervals on the difference between two models' scores, from blocks of consecutive starts."""

import numpy as np
from scipy import stats

from baguan.storage.periods import Period
from baguan.tasks.verify.records import START_EVERY_HOURS

CONFIDENCE = 0.95
FEWEST_BLOCKS = 4
_MOST_BLOCKS, _RESAMPLES = 64, 1000


class Blocks:
    """Equal runs of the period's starts. A long period gets longer blocks, so that memory stays bounded."""

    def __init__(self, period: Period, days: int) -> None:
        self._starts = period.times(START_EVERY_HOURS)
        self.count = int(np.clip(len(self._starts) * START_EVERY_HOURS // (24 * days), 1, _MOST_BLOCKS))

    def of(self, starts: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, starts) * self.count // len(self._starts)


def resampled(blocks: np.ndarray) -> np.ndarray:
    """Sums by block (blocks, ...) to the totals of each resample (resamples, ...). Any two models with as many
    blocks get the same resamples, which pairs them."""
    count = len(blocks)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    return np.tensordot(draws.astype(float), blocks, 1)


def interval(differences: np.ndarray, blocks: int) -> np.ndarray:
    """(resamples, ...) to the two ends (2, ...); NaN where too many resamples have no value.

    Plain percentiles are too narrow for few blocks, so they are moved out as Student's t is from the normal.
    """
    reach = stats.t.ppf((1 + CONFIDENCE) / 2, blocks - 1) * np.sqrt(blocks / (blocks - 1))
    finite = np.isfinite(differences)
    ordered, count = np.sort(np.where(finite, differences, np.inf), axis=0), finite.sum(axis=0)
    outside = (stats.norm.sf(reach) * count).astype(int)
    ends = np.take_along_axis(ordered, np.stack([outside, (count - 1 - outside).clip(min=0)]), axis=0)
    return np.where(count >= CONFIDENCE * len(differences), ends, np.nan)
