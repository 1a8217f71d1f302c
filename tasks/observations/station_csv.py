"""Station reports from a user's own CSV files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from baguan.storage.errors import BaguanError
from baguan.storage.variables import CATALOGUE
from baguan.tasks.ingest.units import conversion
from baguan.tasks.observations import cells
from baguan.tasks.observations.tables import Headings, Table, read_table

QUANTITIES = {"t2m": "K", "ws10": "m s-1"}
_HEADINGS: Headings = {
    **cells.POSITION,
    "station": ("station", "station_id", "id", "site", "name"),
    "time": ("time", "time_utc", "datetime", "date_time", "valid_time", "timestamp", "hour"),
    "date": ("date",),
    "t2m": ("temperature", "t2m", "temp", "air_temperature"),
    "ws10": ("wind_speed", "ws10", "windspeed", "wspd", "si10", "wind"),
}
_OTHER_UNITS = {"t2m": dict.fromkeys(("f", "°f", "degf"), (5 / 9, 459.67 * 5 / 9))}
_OTHER_UNITS["ws10"] = {"mph": (0.44704, 0), "kph": (1 / 3.6, 0), "kmh": (1 / 3.6, 0), "kts": (1852 / 3600, 0)}
_PLAUSIBLE = {"t2m": (173.15, 333.15), "ws10": (0, 120)}


def _values(table: Table, quantity: str) -> pd.Series:
    units, example = table.units[quantity], "temperature (C)" if quantity == "t2m" else "wind_speed (m/s)"
    if not units and table.headings[quantity] == "wspd":
        raise BaguanError(f"{table.path}: `wspd` may be in km/h, as Meteostat's is. Head it like `{example}`.")
    if not units and quantity == "t2m":
        units = "K" if cells.numbers(table, quantity, -100, 340).median() > 150 else "C"
    like = CATALOGUE["t2m" if quantity == "t2m" else "u10"]
    if (scaling := _OTHER_UNITS[quantity].get(units.lower()) or conversion(units, like)) is None:
        raise BaguanError(f"{table.path}: '{units}' is no unit of {table.headings[quantity]}. Write `{example}`.")
    factor, offset = scaling
    low, high = ((limit - offset) / factor for limit in _PLAUSIBLE[quantity])
    return cells.numbers(table, quantity, low, high) * factor + offset


def _times(table: Table) -> np.ndarray:
    if "time" not in table and "date" not in table:
        raise BaguanError(f"{table.path} has no `time` column. Add one, with times like 2024-01-31 06:00 in UTC.")
    for column in ("time", "date"):
        if column in table and table.units[column].upper() not in ("", "UTC", "GMT", "Z"):
            raise BaguanError(
                f"{table.path} has times in '{table.units[column]}'. Give UTC, or each time's offset."
            )
    if "date" in table and "time" in table and not table.cells.time.str.contains(r"\d{4}[-/.]|[-/.]\d{4}").any():
        return cells.hours(table, "date", clock="time")
    return cells.hours(table, "time" if "time" in table else "date")


def _reports(path: Path) -> pd.DataFrame:
    table = read_table(path, _HEADINGS, ("latitude", "longitude"))
    if not any(quantity in table for quantity in QUANTITIES):
        raise BaguanError(f"{path} has neither `temperature (C)` nor `wind_speed (m/s)`. Rename its columns.")
    latitude, longitude = cells.positions(table)
    values = {quantity: _values(table, quantity) if quantity in table else np.nan for quantity in QUANTITIES}
    station = table.cells.station.str.lower().str.lstrip("'0") if "station" in table else ""
    place = {"station": station, "latitude": latitude, "longitude": longitude, "time": _times(table)}
    return pd.DataFrame(place | values, table.cells.index).assign(file=str(path)).reset_index(names="line")


def read_station_csv(paths: Sequence[Path], times: np.ndarray) -> pd.DataFrame:
    """The reports at these times: station, latitude, longitude, time, and `QUANTITIES`."""
    reports = pd.concat((one[one.time.isin(times)] for one in map(_reports, paths)), ignore_index=True)
    grouped = reports.groupby(["station", "latitude", "longitude", "time"])[list(QUANTITIES)]
    spread = (grouped.transform("max") - grouped.transform("min")).max(axis=1)
    if (spread > 0.01).any():
        row = reports.loc[(spread > 0.01).idxmax()]
        raise BaguanError(f"{row.file}, line {row.line}: that station and time have another, different report.")
    return grouped.first().reset_index().astype({"time": np.int64})
