"""From the height of the model's ground to that of a site."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from baguan.storage.variables import GRAVITY
from baguan.tasks.observations import cells
from baguan.tasks.observations.sites import Sites
from baguan.tasks.observations.tables import Headings, Table

HEADINGS: Headings = {"height": ("height", "elevation", "altitude", "elev", "alt", "station_height")}
CORRECTED = ("t2m", "d2m", "sp")
# In K/m: the standard atmosphere's, and the dew point's in well-mixed air.
_LAPSE_RATES = {"t2m": 0.0065, "d2m": 0.0018}
_GAS_CONSTANT, _USUAL_TEMPERATURE = 287.05, 288.15
_METRES = dict.fromkeys(("", "m", "masl", "m asl", "metres", "meters"), 1.0) | dict.fromkeys(("ft", "feet"), 0.3048)


def heights_in(table: Table) -> pd.Series:
    """In metres above the sea; NaN where a row has none."""
    if (factor := _METRES.get(table.units["height"].lower())) is None:
        table.refuse("height", table.cells.height != "", "is not headed `height (m)` or `height (ft)`")
    return cells.numbers(table, "height", -450 / (factor or 1), 8900 / (factor or 1), usual=(-98, 9000)) * (
        factor or 1
    )


def rise_of(heights: np.ndarray, at: Sites, orography: np.ndarray | None) -> np.ndarray:
    """How far each site lies above the `orography` (rows, cols), in metres; NaN if either is unknown."""
    return np.asarray(heights, float) - (np.nan if orography is None else at(orography))


def corrected(values: Mapping[str, np.ndarray], rise: np.ndarray) -> dict[str, np.ndarray]:
    """Each variable is (..., sites), in SI units."""
    rise, result = np.nan_to_num(rise).astype(np.float32), dict(values)
    result |= {name: values[name] - rate * rise for name, rate in _LAPSE_RATES.items() if name in values}
    if "d2m" in values and "t2m" in values:
        result["d2m"] = np.where(rise > 0, np.minimum(result["d2m"], result["t2m"]), result["d2m"])
    if "sp" in values:
        mean = (values["t2m"] + result["t2m"]) / 2 if "t2m" in values else _USUAL_TEMPERATURE
        result["sp"] = values["sp"] * np.exp(-GRAVITY * rise / (_GAS_CONSTANT * mean))
    return result
