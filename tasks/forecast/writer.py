"""A forecast as a CF dataset in NetCDF or zarr, written a lead at a time."""

import contextlib
import shutil
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

from baguan.storage.errors import BaguanError
from baguan.storage.grid import Grid
from baguan.storage.periods import to_datetime, to_datetime64, to_hours
from baguan.storage.variables import Channel
from baguan.storage.zarr_layout import COORDINATE_ATTRIBUTES, consolidate

# Each lead in hours, and its state (channels, rows, cols).
States = Iterable[tuple[int, np.ndarray]]


@dataclass(frozen=True)
class Forecast:
    """With `members`, states have them along a first axis. With `mean_hours`, they are means up to their time."""

    channels: Sequence[Channel]
    grid: Grid
    start: int
    attributes: dict[str, Any]
    members: int | None = None
    mean_hours: int = 0
    # The input channels at the start.
    initial: Callable[[], np.ndarray] | None = None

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
        for name, variable in {channel.variable.name: channel.variable for channel in self.channels}.items():
            own = ["forecast_reference_time", "forecast_period"]
            # Periods differ between variables, so each length has a time coordinate of its own to carry the bounds.
            if hours := self.mean_hours or variable.accumulation_hours:
                own.append(clock := f"time_{hours}h")
                about = {"long_name": f"End of the {hours}-hour period", "bounds": f"{clock}_bounds"}
                coordinates[clock] = ("time", axes["time"], about)
                coordinates[f"{clock}_bounds"] = (
                    ("time", "bounds"),
                    _moments([[self.start + lead - hours, self.start + lead]]),
                )
            variables[name].encoding["coordinates"] = " ".join(own)
        return xr.Dataset(variables, coordinates, {"Conventions": "CF-1.11", **self.attributes})


def _moments(times: Any) -> np.ndarray:
    return to_datetime64(times).astype("datetime64[ns]")


def _clocks(dataset: xr.Dataset, start: int) -> dict[Hashable, dict[str, Any]]:
    names = [name for name, axis in dataset.coords.items() if axis.dtype.kind == "M" and "time" in axis.dims]
    return {name: {"units": f"hours since {to_datetime(start)}", "dtype": "int64"} for name in names}


def write_zarr(path: Path, forecast: Forecast, states: States) -> None:
    for index, (lead, state) in enumerate(states):
        dataset = forecast.dataset(lead, state)
        how: dict[str, Any] = {"append_dim": "time"} if index else {"encoding": _clocks(dataset, forecast.start)}
        dataset.to_zarr(path, consolidated=False, **how)
    consolidate(path)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    """The NetCDF library loses the system's reason for a failed write, or calls it a lack of permission."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise BaguanError(
            f"There is no room on the disk for {path.name}, or the disk has failed ({error}; "
            f"{shutil.disk_usage(path.parent).free:,} bytes are free). Make room, or write it elsewhere."
        ) from None


def write_netcdf(path: Path, forecast: Forecast, states: States) -> None:
    for index, (lead, state) in enumerate(states):
        dataset = forecast.dataset(lead, state)
        if index == 0:
            for data in dataset.data_vars.values():
                data.encoding |= {"zlib": True, "complevel": 1}
            with _explained(path):
                dataset.to_netcdf(path, unlimited_dims=["time"], encoding=_clocks(dataset, forecast.start))
            continue
        with _explained(path), netCDF4.Dataset(path, "a") as file:
            for name, one in dataset.variables.items():
                if "time" in one.dims:
                    file[str(name)][index] = (
                        to_hours(one.values[0]) - forecast.start if one.dtype.kind == "M" else one.values[0]
                    )


def read_netcdf(path: Path, channels: Sequence[Channel]) -> States:
    """What `write_netcdf` was given, without members."""
    with xr.open_dataset(path, decode_timedelta=False, cache=False) as dataset:
        for index, lead in enumerate(dataset.forecast_period.values.tolist()):
            fields = (dataset[c.variable.name][index].sel({"level": c.level} if c.level else {}) for c in channels)
            yield lead, np.stack([field.values for field in fields])
