"""Station reports from a user's own CSV files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from baguan.storage.errors import BaguanError
from baguan.storage.variables import CATALOGUE
from baguan.tasks.ingest.units import conversion
from baguan.tasks.observations import cells, clocks
from baguan.tasks.observations.tables import Headings, Table, read_table

QUANTITIES = {"t2m": "K", "ws10": "m s-1"}
_HEADINGS: Headings = {
    **cells.POSITION,
    **clocks.HEADINGS,
    "station": ("station", "station_id", "id", "site", "name"),
    "t2m": ("temperature", "t2m", "temp", "air_temperature"),
    "ws10": ("wind_speed", "ws10", "windspeed", "wspd", "si10", "wind"),
}
_OTHER_UNITS = {"t2m": dict.fromkeys(("f", "°f", "degf"), (5 / 9, 459.67 * 5 / 9))}
_OTHER_UNITS["ws10"] = {"mph": (0.44704, 0), "kph": (1 / 3.6, 0), "kmh": (1 / 3.6, 0), "kts": (1852 / 3600, 0)}
_PLAUSIBLE = {"t2m": (173.15, 333.15), "ws10": (0, 120)}
# In the file's own units. Within it, a run of nines is a reading: 99 °F is, and -99 °F or 99.9 knots is not.
_NINES_COUNT = {"t2m": (-98, 100), "ws10": (0, 98)}


def _values(table: Table, quantity: str) -> tuple[pd.Series, bool]:
    """In SI units, and whether the file's units had to be assumed."""
    units, example = table.units[quantity], "temperature (C)" if quantity == "t2m" else "wind_speed (m/s)"
    if not units and table.headings[quantity] == "wspd":
        raise BaguanError(f"{table.path}: `wspd` may be in km/h, as Meteostat's is. Head it like `{example}`.")
    if not units and quantity == "t2m":
        values = cells.numbers(table, quantity, -100, 340, usual=(-98, 98))
        units = "K" if values.median() > 150 else "C"
        if units == "C":
            table.refuse(
                quantity, values > 60, "is too high for °C. If it is Fahrenheit, head it `temperature (F)`"
            )
    like = CATALOGUE["t2m" if quantity == "t2m" else "u10"]
    if (scaling := _OTHER_UNITS[quantity].get(units.lower()) or conversion(units, like)) is None:
        raise BaguanError(f"{table.path}: '{units}' is no unit of {table.headings[quantity]}. Write `{example}`.")
    factor, offset = scaling
    low, high = ((limit - offset) / factor for limit in _PLAUSIBLE[quantity])
    least, most = _NINES_COUNT[quantity]
    values = cells.numbers(table, quantity, low, high, usual=(max(low, least), min(high, most)))
    return values * factor + offset, not table.units[quantity] and units != "K"


def _reports(path: Path, times: np.ndarray) -> pd.DataFrame:
    table = read_table(path, _HEADINGS, ("latitude", "longitude"))
    if not any(quantity in table for quantity in QUANTITIES):
        raise BaguanError(f"{path} has neither `temperature (C)` nor `wind_speed (m/s)`. Rename its columns.")
    latitude, longitude = cells.positions(table)
    station = table.cells.station.str.lower().str.lstrip("'0") if "station" in table else ""
    columns = {"station": station, "latitude": latitude, "longitude": longitude}
    columns["time"] = clocks.report_times(table, times)
    for quantity in QUANTITIES:
        values, assumed = _values(table, quantity) if quantity in table else (np.nan, False)
        columns |= {quantity: values, f"{quantity}_assumed": assumed}
    reports = pd.DataFrame(columns, table.cells.index).assign(file=str(path)).reset_index(names="line")
    return reports[reports.time.isin(times)].astype({"time": np.int64})


def station_rows(paths: Sequence[Path], times: np.ndarray) -> pd.DataFrame:
    """As `read_station_csv`, but with each row's `file` and `line` and, as `t2m_assumed` and `ws10_assumed`,
    whether the file left the units open."""
    return pd.concat((_reports(path, times) for path in paths), ignore_index=True)


def merged_reports(rows: pd.DataFrame) -> pd.DataFrame:
    """One for each station and time."""
    grouped = rows.groupby(["station", "latitude", "longitude", "time"])[list(QUANTITIES)]
    spread = (grouped.transform("max") - grouped.transform("min")).max(axis=1)
    if (spread > 0.01).any():
        row = rows.loc[(spread > 0.01).idxmax()]
        raise BaguanError(f"{row.file}, line {row.line}: that station and time have another, different report.")
    return grouped.first().reset_index()


def read_station_csv(paths: Sequence[Path], times: np.ndarray) -> pd.DataFrame:
    """The reports at these times: station, latitude, longitude, time, and `QUANTITIES`."""
    return merged_reports(station_rows(paths, times))
