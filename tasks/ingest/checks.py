"""What a field must satisfy before it may enter an archive."""

import numpy as np

from baguan.storage.errors import BaguanError
from baguan.storage.grid import Grid
from baguan.storage.variables import Variable


class BadField(BaguanError):
    """A field that cannot be decoded, or whose values cannot be right."""


def checked(values: np.ndarray, variable: Variable, grid: Grid) -> np.ndarray:
    """The field as it is stored: small negative accumulations, which packing leaves, become zero."""
    lowest, highest = values.min(), values.max()
    if np.isnan(lowest):
        lowest, highest = np.nanmin(values), np.nanmax(values)
    low, high = variable.plausible
    too_low, too_high = low is not None and lowest < low, high is not None and highest > high
    if too_low or too_high or np.isinf([lowest, highest]).any():
        expected = "" if low is None or high is None else f" (expected {low:g} to {high:g})"
        raise BadField(
            f"runs from {lowest:.6g} to {highest:.6g} {variable.units}, which is implausible{expected}. "
            "Check the units and the missing value that the file states"
        )
    if not variable.accumulation_hours:
        return values
    whole_globe = grid.periodic and grid.rows * grid.lat_step >= 170 and values.size >= 1000
    if highest <= 0 and whole_globe:
        raise BadField("is zero all over the globe, as the accumulations of a forecast's step 0 are")
    return np.maximum(values, 0) if variable.limits[0] == 0 else values


def agree(first: np.ndarray, second: np.ndarray, variable: Variable) -> bool:
    """Whether two copies of a field differ by no more than different packing explains."""
    low, high = variable.plausible
    scale = 2 * np.nanmax(abs(first)) if low is None or high is None else high - low
    tolerance = 1e-5 * scale + 5e-4 * (np.nanmax(first) - np.nanmin(first))
    return np.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)
