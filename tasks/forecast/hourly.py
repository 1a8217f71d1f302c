"""Hourly values at sites, from a model's longer steps."""

import numpy as np
import torch

from baguan.models.solar import cos_zenith
from baguan.storage.periods import day_of_year

_SAMPLES_AN_HOUR = 12
# Under a clear sky, sunshine goes as this power of the sun's height, since a low sun shines through more air.
_CLEAR_SKY_POWERS = {"ssrd": 1.15, "fdir": 1.4}
# A sum in a window without sunrise is twilight if the sun comes this near to the horizon, and is otherwise dropped.
_TWILIGHT = 0.1
_SMOOTHINGS = 4


def interpolated(hours: np.ndarray, known: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Linearly, from (known hours, sites) to (hours, sites). NaN before the first known hour."""
    return np.stack([np.interp(hours, known, series, left=np.nan) for series in values.T], axis=1)


def hourly_sunshine(
    sums: np.ndarray, start: int, period: int, latitude: np.ndarray, longitude: np.ndarray, parameter: str = "ssrd"
) -> np.ndarray:
    """From J/m² over consecutive periods after `start`, (periods, sites), to each hour's mean W/m² (hours, sites).

    A period's energy is spread as a clear sky's would be, times a clearness that varies smoothly from one period
    to the next. Every sum is kept, but for one in the dead of night.
    """
    count = len(sums) * period
    moments = start % 24 + (np.arange(count * _SAMPLES_AN_HOUR) + 0.5) / _SAMPLES_AN_HOUR
    arguments = (day_of_year([start]), moments[:, None], np.asarray(latitude, float), np.asarray(longitude, float))
    sun = cos_zenith(*map(torch.tensor, arguments)).numpy().reshape(len(sums), period, _SAMPLES_AN_HOUR, -1)
    clear = (sun.clip(min=0) ** _CLEAR_SKY_POWERS[parameter]).mean(axis=2)
    clear = np.where(clear.any(axis=1, keepdims=True), clear, 1e-6 * (sun + _TWILIGHT).clip(min=0).mean(axis=2))
    energy = np.nan_to_num(sums).clip(min=0)[:, None]

    def conserving(shape: np.ndarray) -> np.ndarray:
        return shape * energy / shape.sum(axis=1, keepdims=True).clip(min=1e-30)

    def with_neighbours(values: np.ndarray) -> np.ndarray:
        padded = np.pad(values.reshape(count, -1), ((1, 1), (0, 0)))
        return (padded[:-2] + padded[1:-1] + padded[2:]).reshape(values.shape)

    hourly = conserving(clear)
    for _ in range(_SMOOTHINGS):
        hourly = conserving(clear * with_neighbours(hourly) / with_neighbours(clear).clip(min=1e-30))
    return np.where(np.isnan(sums)[:, None], np.nan, hourly / 3600).reshape(count, -1)
