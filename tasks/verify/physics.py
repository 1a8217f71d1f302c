"""Whether fields that were super-resolved one by one still fit together: Table 7 of BaguanHR."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from baguan.storage.grid import Grid
from baguan.tasks.core.interruption import stop_point
from baguan.tasks.verify.cases import Case, Measure, Metrics, Records, Subject
from baguan.tasks.verify.spectra import EARTH_RADIUS_KM

_EARTH_ROTATION = 7.292115e-5
_GAS_CONSTANT_VAPOUR, _MOLAR_MASS_RATIO, _KAPPA = 461.52, 0.62196, 2 / 7
# At the triple point, and how the heat of evaporation falls with temperature (J/kg/K).
_TRIPLE_POINT, _VAPOUR_PRESSURE, _HEAT, _HEAT_SLOPE = 273.16, 611.2, 2.50084e6, 2359.3
# Geostrophy fails near the equator, and the grid's own differences near the poles.
_BALANCED_LATITUDES = (10, 85)

Diagnostic = Callable[[Callable[[str], np.ndarray]], np.ndarray]


def relative_humidity(t: np.ndarray, q: np.ndarray, hectopascals: float) -> np.ndarray:
    """Over liquid water, from the Clausius-Clapeyron equation with constant heat capacities."""
    heat = _HEAT - _HEAT_SLOPE * (t - _TRIPLE_POINT)
    exponent = (_HEAT / _TRIPLE_POINT - heat / t + _HEAT_SLOPE * np.log(_TRIPLE_POINT / t)) / _GAS_CONSTANT_VAPOUR
    vapour = 100 * hectopascals * q / (_MOLAR_MASS_RATIO + (1 - _MOLAR_MASS_RATIO) * q)
    return vapour / (_VAPOUR_PRESSURE * np.exp(exponent))


def potential_temperature(t: np.ndarray, hectopascals: float) -> np.ndarray:
    return t * (1000 / hectopascals) ** _KAPPA


def geostrophic_speed(z: np.ndarray, grid: Grid) -> np.ndarray:
    """In m/s from geopotential (..., rows, cols), by centred differences."""
    latitudes = np.where(
        abs(grid.latitudes).clip(*_BALANCED_LATITUDES) == abs(grid.latitudes), grid.latitudes, np.nan
    )
    angle, metres_a_degree = np.deg2rad(latitudes)[:, None], np.deg2rad(1e3 * EARTH_RADIUS_KM)
    along = (np.roll(z, -1, axis=-1) - np.roll(z, 1, axis=-1)) / 2 if grid.periodic else np.gradient(z, axis=-1)
    slope = np.hypot(along / (grid.lon_step * np.cos(angle)), np.gradient(z, axis=-2) / grid.lat_step)
    return slope / metres_a_degree / abs(2 * _EARTH_ROTATION * np.sin(angle))


def _diagnostics(grid: Grid, levels: Sequence[int], case: Case) -> Iterator[tuple[str, Diagnostic]]:
    def having(*names: str) -> list[int]:
        own = [c.level for c in case.channels if c.level and c.variable.name == names[0]]
        return [p for p in own if (not levels or p in levels) and all(f"{name}_{p}" in case for name in names)]

    for p in having("t", "q"):
        yield f"rh_{p}", lambda read, p=p: relative_humidity(read(f"t_{p}"), read(f"q_{p}"), p)  # type: ignore[misc]
    for p in having("z") if min(grid.shape) > 1 else ():
        yield f"geostrophic_{p}", lambda read, p=p: geostrophic_speed(read(f"z_{p}"), grid)  # type: ignore[misc]
    for layer in itertools.pairwise(having("t")):
        yield (
            f"dtheta_{layer[1]}_{layer[0]}",
            lambda read, layer=layer: np.subtract(*(potential_temperature(read(f"t_{p}"), p) for p in layer)),  # type: ignore[misc]
        )


def correlations(one: np.ndarray, other: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """Pearson's, of each pair of fields (starts, rows, cols) over the points that both have. NaN if one is flat."""
    weights = ~np.isnan(one + other) * row_weights[:, None]

    def mean(values: np.ndarray) -> np.ndarray:
        return np.nansum(values * weights, axis=(1, 2), keepdims=True) / weights.sum(axis=(1, 2), keepdims=True)

    with np.errstate(invalid="ignore", divide="ignore"):
        one, other = one - mean(one), other - mean(other)
        return (mean(one * other) / np.sqrt(mean(one**2) * mean(other**2)))[:, 0, 0]


def physics(grid: Grid, levels: Sequence[int], case: Case) -> Records:
    for name, diagnose in _diagnostics(grid, levels, case):
        stop_point()
        values = correlations(diagnose(case.forecast), diagnose(case.analysis), grid.latitude_weights())
        yield (
            Subject("physics", name, "1", case.leads, ("all",)),
            np.stack([np.ones_like(values), values], -1)[:, None],
        )


def metrics(sums: np.ndarray) -> Metrics:
    return {"correlation": (sums[..., 1] / sums[..., 0], None)}


def measure(verification: Any, leads: Sequence[int]) -> Measure | None:
    return (
        partial(physics, verification.experiment.grid, verification.settings.physics_levels)
        if leads == [0]
        else None
    )
