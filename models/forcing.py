"""Inputs that do not come from the state: the coming step's sunshine, and the weather at a region's boundary."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baguan.models.solar import cos_zenith

_SUN_SAMPLES = 6


def boundary_mask(shape: tuple[int, int], width: int, device: torch.device | None = None) -> Tensor:
    """(rows, cols): true in the outer `width` rows and columns."""
    mask = torch.ones(shape, dtype=torch.bool, device=device)
    mask[width : shape[0] - width, width : shape[1] - width] = False
    return mask


@dataclass(frozen=True)
class Insolation:
    latitudes: tuple[float, ...]
    longitudes: tuple[float, ...]

    def __call__(self, day: Tensor, hour: Tensor, lead_hours: int) -> Tensor:
        """(batch, 1, rows, cols): the mean at the top of the atmosphere during the lead, scaled to about ±1."""
        north, east = (
            torch.tensor(axis).to(day.device, non_blocking=True) for axis in (self.latitudes, self.longitudes)
        )
        day, hour = day[:, None, None, None], hour[:, None, None, None]
        moments = (hour + lead_hours * (sample + 0.5) / _SUN_SAMPLES for sample in range(_SUN_SAMPLES))
        suns = (cos_zenith(day, moment, north[:, None], east).clamp(min=0) for moment in moments)
        return 3 * sum(suns, next(suns)) / _SUN_SAMPLES - 0.75
