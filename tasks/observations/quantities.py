"""What can be measured at a site and held against a forecast, and how a file's column of it is read."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from baguan.storage.errors import BaguanError
from baguan.storage.variables import CATALOGUE, Channel, Variable
from baguan.tasks.ingest.units import conversion
from baguan.tasks.observations import cells
from baguan.tasks.observations.tables import Table

WIND_HEIGHTS = (10, 100)
OTHER_HEADINGS = {
    "d2m": ("dew_point", "dewpoint", "dwpt"),
    "msl": ("mslp", "slp", "sea_level_pressure", "mean_sea_level_pressure"),
    "sp": ("station_pressure", "surface_pressure"),
    "tcc": ("cloud_cover",),
    "ws100": ("wind_speed_100m",),
}
OTHER_UNITS = {"K": dict.fromkeys(("f", "°f", "degf"), (5 / 9, 459.67 * 5 / 9))}
OTHER_UNITS["m s-1"] = {"mph": (0.44704, 0), "kph": (1 / 3.6, 0), "kmh": (1 / 3.6, 0), "kts": (1852 / 3600, 0)}
OTHER_UNITS |= {"1": dict.fromkeys(("okta", "oktas"), (1 / 8, 0)), "m": {"in": (0.0254, 0)}}


def wind_speed(height: int) -> Channel:
    return Channel(Variable(f"ws{height}", f"{height} metre wind speed", "m s-1"))


def measurable(channels: Sequence[Channel]) -> dict[str, Channel]:
    """The channels, and the wind speeds that they give."""
    own = {channel.name: channel for channel in channels}
    speeds = (wind_speed(height) for height in WIND_HEIGHTS if {f"u{height}", f"v{height}"} <= own.keys())
    return own | {speed.name: speed for speed in speeds if speed.name not in own}


def is_speed(name: str) -> bool:
    return name[:2] == "ws" and name[2:].isdecimal()


def limits_of(channel: Channel) -> tuple[float, float]:
    return (0, np.inf) if is_speed(channel.name) else channel.variable.limits


def measurements(table: Table, channel: Channel) -> pd.Series:
    """In the channel's units. Radiation in W/m² is the mean over the variable's period."""
    variable, units = channel.variable, table.units[channel.name]
    if not units and variable.parameter in ("tp", "ssrd", "fdir"):
        example = "mm" if variable.parameter == "tp" else "W/m2"
        raise BaguanError(
            f"{table.path} states no units for {channel.name}. Head it like `{channel.name} ({example})`."
        )
    scaling = OTHER_UNITS.get(variable.units, {}).get(units.lower()) or conversion(units, variable)
    if variable.units == "J m-2" and units and conversion(units, Variable("", "", "W m-2")):
        scaling = (3600 * variable.accumulation_hours, 0)
    if scaling is None:
        raise BaguanError(f"{table.path}: '{units}' is no unit of {channel.name}, which is in {variable.units}.")
    (factor, offset), (low, high) = scaling, (0, 120) if is_speed(channel.name) else channel.plausible
    # A pyranometer reads a little below zero at night.
    low = (
        -30 * 3600 * variable.accumulation_hours
        if variable.units == "J m-2" and variable.name in CATALOGUE
        else low
    )
    low, high = ((limit - offset) / factor for limit in (low, high))
    # 999 hPa and 999 W/m² are readings, and a wind or a rain of 99.9 is not.
    usual = (max(low, -98), high if variable.units in ("Pa", "J m-2") else min(high, 98 if high < 998 else 998))
    return (cells.numbers(table, channel.name, low, high, usual=usual) * factor + offset).clip(*limits_of(channel))
