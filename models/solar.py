"""The height of the sun, from Spencer's (1971) Fourier series."""

import math

import torch
from torch import Tensor


def cos_zenith(day: Tensor, hour: Tensor, latitude: Tensor, longitude: Tensor) -> Tensor:
    """Negative below the horizon. The `day` of the year from 0, the `hour` UTC with its fraction and perhaps beyond
    24, and degrees north and east all broadcast together."""
    year = 2 * math.pi * (day + (hour - 12) / 24) / 365.25

    def series(constant: float, *waves: tuple[float, float]) -> Tensor:
        terms = (a * torch.cos(n * year) + b * torch.sin(n * year) for n, (a, b) in enumerate(waves, start=1))
        return sum(terms, torch.full_like(year, constant))

    declination = series(0.006918, (-0.399912, 0.070257), (-0.006758, 0.000907), (-0.002697, 0.00148))
    sundial_ahead = series(0.000075, (0.001868, -0.032077), (-0.014615, -0.040849))
    from_noon, north = math.pi * (hour / 12 - 1) + torch.deg2rad(longitude) + sundial_ahead, torch.deg2rad(latitude)
    return north.sin() * declination.sin() + north.cos() * declination.cos() * from_noon.cos()
