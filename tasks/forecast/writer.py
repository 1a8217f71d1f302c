"""A forecast as a CF dataset, written a lead at a time and put in place only when whole."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

from baguan.storage.errors import BaguanError
from baguan.storage.grid import Grid
from baguan.storage.periods import to_datetime, to_datetime64
from baguan.storage.variables import Channel
from baguan.storage.zarr_layout import COORDINATE_ATTRIBUTES, consolidate


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in (".nc", ".zarr"):
        raise BaguanError(f"`--out` must end in .nc or .zarr, not '{path.name}'.")
    if path.is_dir() and any(path.iterdir()) and not _is_forecast_store(path):
        raise BaguanError(f"{path} is a folder that holds no forecast of Baguan's. Choose another `--out`.")


def _is_forecast_store(path: Path) -> bool:
    return (path / "forecast_reference_time" / "zarr.json").exists() and "baguan_model" in (
        path / "zarr.json"
    ).read_text(encoding="utf-8")


@dataclass(frozen=True)
class Forecast:
    """With `members`, states have them along a first axis. With `mean_hours`, they are means up to their time."""

    channels: Sequence[Channel]
    grid: Grid
    start: int
    attributes: dict[str, Any]
    members: int | None = None
    mean_hours: int = 0

    def dataset(self, lead: int, state: np.ndarray) -> xr.Dataset:
        """One time. A variable is NaN on levels that only others have, and for members that a lead lacks."""
        levels = sorted({channel.level for channel in self.channels if channel.level})
        variables: dict[str, xr.Variable] = {}
        for index, channel in enumerate(self.channels):
            variable, optional = channel.variable, {"member": self.members, "level": channel.level and len(levels)}
            sizes = {"time": 1, **{name: size for name, size in optional.items() if size}}
            if variable.name not in variables:
                empty = np.full((*sizes.values(), *self.grid.shape), np.nan, np.float32)
                attributes = variable.attributes() | ({"cell_methods": "time: mean"} if self.mean_hours else {})
                variables[variable.name] = xr.Variable((*sizes, "latitude", "longitude"), empty, attributes)
            place = {
                "time": 0,
                "member": slice(len(state)),
                "level": levels.index(channel.level) if channel.level else 0,
            }
            variables[variable.name].data[tuple(place[name] for name in sizes)] = state[..., index, :, :]
        axes = {
            "time": _moments([self.start + lead]),
            **({"level": np.array(levels, np.int32)} if levels else {}),
            "latitude": self.grid.latitudes,
            "longitude": self.grid.longitudes,
        }
        coordinates: dict[str, Any] = {
            name: (name, axis, COORDINATE_ATTRIBUTES[name]) for name, axis in axes.items()
        }
        coordinates["forecast_reference_time"] = (
            (),
            _moments(self.start),
            {"standard_name": "forecast_reference_time"},
        )
        coordinates["forecast_period"] = ("time", [lead], {"standard_name": "forecast_period", "units": "hours"})
        if self.members:
            coordinates["member"] = ("member", np.arange(self.members), {"standard_name": "realization"})
        comment = (
            {"comment": f"Each value is the mean of the {self.mean_hours} h up to its time."}
            if self.mean_hours
            else {}
        )
        return xr.Dataset(variables, coordinates, {"Conventions": "CF-1.11", **self.attributes, **comment})


def _moments(times: Any) -> np.ndarray:
    return to_datetime64(times).astype("datetime64[ns]")


def write_forecast(path: Path, forecast: Forecast, states: Iterable[tuple[int, np.ndarray]]) -> None:
    """`states` gives each lead in hours and its state (channels, rows, cols)."""
    check_destination(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    clock = {"time": {"units": f"hours since {to_datetime(forecast.start)}", "dtype": "int64"}}
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        unfinished = Path(folder) / path.name
        for index, (lead, state) in enumerate(states):
            dataset = forecast.dataset(lead, state)
            if path.suffix.lower() == ".zarr":
                how: dict[str, Any] = {"append_dim": "time"} if index else {"encoding": clock}
                dataset.to_zarr(unfinished, consolidated=False, **how)
            elif index == 0:
                packing = {name: {"zlib": True, "complevel": 1} for name in dataset.data_vars}
                dataset.to_netcdf(unfinished, unlimited_dims=["time"], encoding=clock | packing)
            else:
                with netCDF4.Dataset(unfinished, "a") as file:
                    file["time"][index] = file["forecast_period"][index] = lead
                    for name, data in dataset.data_vars.items():
                        file[str(name)][index] = data.values[0]
        if unfinished.is_dir():
            consolidate(unfinished)
        if path.is_dir():
            shutil.move(path, Path(folder) / "replaced")
        unfinished.replace(path)
