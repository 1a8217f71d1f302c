"""Pages show hPa, °C and mm, where files keep SI units."""

from typing import NamedTuple

import pandas as pd

from baguan.storage.variables import CATALOGUE, Channel
from baguan.tasks.forecast.site_units import conversions

USUAL = ["C", "hPa", "mm"]
_LABELS = {"m s-1": "m/s", "kg m-2": "kg/m²", "J m-2": "J/m²", "m2 s-2": "m²/s²", "kg kg-1": "kg/kg"}


class Unit(NamedTuple):
    """A value is shown times `factor` plus `offset`, and a difference times `factor` alone."""

    label: str
    factor: float = 1
    offset: float = 0


def unit_of(name: str, units: str, chosen: list[str] | None = None) -> Unit:
    """Of a variable's values in `units`. Of the lengths, only rain is in mm."""
    known = conversions(USUAL) | conversions(chosen or [])
    if units in known and (units != "m" or (name in CATALOGUE and CATALOGUE[name].parameter == "tp")):
        return Unit(*known[units])
    return Unit(_LABELS.get(units, units))


def unit_for(channel: Channel, chosen: list[str] | None = None) -> Unit:
    return unit_of(channel.name, channel.variable.units, chosen)


def converted(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """A table with `variable` and `units`, whose `columns` hold errors or other differences."""
    pairs = list(zip(table.variable, table.units, strict=True))
    known = {(name, units): unit_of(str(name), str(units)) for name, units in set(pairs)}
    factors = pd.Series([known[pair].factor for pair in pairs], table.index, float)
    labels = pd.Series([known[pair].label for pair in pairs], table.index, str)
    return table.assign(units=labels, **{column: table[column] * factors for column in columns})
