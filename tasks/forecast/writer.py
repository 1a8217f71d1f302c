"""A forecast as a CF dataset, written a lead at a time and put in place only when whole."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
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


def _dataset(state: np.ndarray, channels: Sequence[Channel], grid: Grid, start: int, lead: int) -> xr.Dataset:
    """One time. A variable is NaN on levels that only other variables have."""
    levels = sorted({channel.level for channel in channels if channel.level})
    variables: dict[str, xr.Variable] = {}
    for channel, field in zip(channels, state, strict=True):
        variable = channel.variable
        if variable.name not in variables:
            sizes = {"time": 1, **({"level": len(levels)} if channel.level else {})}
            empty = np.full((*sizes.values(), *grid.shape), np.nan, np.float32)
            variables[variable.name] = xr.Variable((*sizes, "latitude", "longitude"), empty, variable.attributes())
        variables[variable.name].data[(0, levels.index(channel.level)) if channel.level else 0] = field
    axes = {
        "time": to_datetime64([start + lead]).astype("datetime64[ns]"),
        **({"level": np.array(levels, np.int32)} if levels else {}),
        "latitude": grid.latitudes,
        "longitude": grid.longitudes,
    }
    coordinates: dict[str, Any] = {name: (name, axis, COORDINATE_ATTRIBUTES[name]) for name, axis in axes.items()}
    reference = to_datetime64(start).astype("datetime64[ns]")
    coordinates["forecast_reference_time"] = ((), reference, {"standard_name": "forecast_reference_time"})
    coordinates["forecast_period"] = ("time", [lead], {"standard_name": "forecast_period", "units": "hours"})
    return xr.Dataset(variables, coordinates)


def write_forecast(
    path: Path,
    states: Iterable[tuple[int, np.ndarray]],
    channels: Sequence[Channel],
    grid: Grid,
    start: int,
    attributes: dict[str, Any],
) -> None:
    """`states` gives each lead in hours and its state (channels, rows, cols)."""
    check_destination(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    clock = {"time": {"units": f"hours since {to_datetime(start)}", "dtype": "int64"}}
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        unfinished = Path(folder) / path.name
        for index, (lead, state) in enumerate(states):
            dataset = _dataset(state, channels, grid, start, lead).assign_attrs(Conventions="CF-1.11", **attributes)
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
