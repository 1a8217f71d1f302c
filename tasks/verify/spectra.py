"""How a field's variance is spread over wavelengths along the circles of latitude."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import fft

from baguan.storage.grid import Grid
from baguan.tasks.verify.cases import Case, Records, Subject

EARTH_RADIUS_KM = 6371.0
_LEADS = (0, 6, 24, 72)
_FEWEST_COLUMNS = 8


def wavelengths_km(grid: Grid) -> np.ndarray:
    """Of 1, 2, ... waves in a row, at the grid's area-weighted mean circumference."""
    shrink = np.average(np.cos(np.deg2rad(grid.latitudes)), weights=grid.latitude_weights())
    return np.deg2rad(grid.cols * grid.lon_step) * EARTH_RADIUS_KM * shrink / np.arange(1, grid.cols // 2 + 1)


def row_spectra(fields: np.ndarray, periodic: bool) -> np.ndarray:
    """(..., cols) to the variance in each of 1, 2, ... waves. A row with ends loses its trend and is tapered."""
    cols = fields.shape[-1]
    fields = fields - fields.mean(axis=-1, keepdims=True)
    if not periodic:
        ramp, taper = np.arange(cols) - (cols - 1) / 2, np.hanning(cols + 1)[:-1]
        fields = (fields - (fields @ ramp)[..., None] * ramp / (ramp @ ramp)) * taper / np.sqrt(np.mean(taper**2))
    power = 2 * abs(fft.rfft(fields, norm="forward")[..., 1:]) ** 2
    power[..., -1] /= 2 - cols % 2  # The shortest wave of an even row has no mirror image.
    return power


def spectra(grid: Grid, boundary_width: int, names: Sequence[str], case: Case) -> Records:
    """Of the forecast and of its analysis, over the rows without a missing point inside the boundary. For a random
    ensemble the forecast is one member, since their mean is smooth by design."""
    case = replace(case, states=case.members[0]) if case.random and case.members is not None else case
    grid = grid.inside(boundary_width)
    leads = tuple(lead for lead in case.leads if lead in _LEADS)
    for name in names if case.lead in leads and grid.cols >= _FEWEST_COLUMNS else ():
        if name not in case:
            continue
        fields = np.stack([case.forecast(name), case.analysis(name)])[
            ..., boundary_width : boundary_width + grid.rows, boundary_width : boundary_width + grid.cols
        ]
        whole = ~np.isnan(fields[1]).any(axis=-1)
        weights = whole * grid.latitude_weights()
        weights /= weights.sum(axis=1, keepdims=True).clip(min=1e-30)
        power = np.einsum(
            "fsrk,sr->skf", row_spectra(np.where(whole[..., None], fields, 0), grid.periodic), weights
        )
        count = np.broadcast_to(whole.any(axis=1)[:, None, None], (*power.shape[:2], 1))
        units = case.channels[case.index(name)].variable.units
        yield Subject("spectra", name, units, leads), np.concatenate([count, power], axis=-1)
