"""What a customer gets of a forecast: a format, some variables, an area or sites. It appears only when whole."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import netCDF4
import numpy as np
import zarr

from baguan.storage.errors import BaguanError
from baguan.storage.grid import Grid
from baguan.storage.variables import Channel
from baguan.tasks.forecast.distribution import Distribution
from baguan.tasks.forecast.grib2 import write_grib2
from baguan.tasks.forecast.settings import Product
from baguan.tasks.forecast.site_series import read_sites, write_sites
from baguan.tasks.forecast.writer import Forecast, States, write_netcdf, write_zarr
from baguan.tasks.ingest.geometry import crop

_FORMATS = {".nc": "nc", ".zarr": "zarr", ".grib2": "grib2", ".grib": "grib2", ".grb2": "grib2", ".csv": "csv"}


def format_of(path: Path, others: Sequence[str] = ()) -> str:
    """Raises if a forecast may not be put there. `others` are the suffixes that the caller writes itself."""
    if path.suffix.lower() not in _FORMATS:
        raise BaguanError(
            f"`--out` must end in {', '.join(['.nc', '.zarr', '.grib2', *others])} or .csv, not '{path.name}'."
        )
    if path.is_dir() and any(path.iterdir()) and not is_forecast(path):
        raise BaguanError(f"{path} is a folder that holds no forecast of Baguan's. Choose another `--out`.")
    return _FORMATS[path.suffix.lower()]


def is_forecast(path: Path) -> bool:
    """Whether Baguan wrote this NetCDF file or zarr store as a forecast."""
    if path.is_file():
        with contextlib.suppress(OSError), netCDF4.Dataset(path) as file:
            return "baguan_model" in file.ncattrs()
    return (path / "zarr.json").exists() and "baguan_model" in zarr.open_group(path, mode="r").attrs


class ProductWriter:
    """Making one checks the product against the model, before anything is fetched or run."""

    def __init__(self, product: Product, channels: Sequence[Channel], grid: Grid) -> None:
        self.product, self.distribution = product, Distribution(product, channels)
        self.grid = crop(grid, product.area) if product.area else grid
        self.sites = read_sites(Path(product.sites), grid) if product.sites else None
        rows, cols = (positions.round().astype(int) for positions in grid.positions_of(self.grid))
        self._window = (..., rows[:, None], cols % grid.cols) if product.area else (...,)

    def select(self, states: np.ndarray) -> np.ndarray:
        """From the model's (..., channels, rows, cols) to the product's variables and area."""
        return self.distribution(np.asarray(states[self._window]))

    def selected(self, forecast: Forecast, states: States) -> tuple[Forecast, States]:
        chosen = ((lead, self.select(state)) for lead, state in states)
        own = self.distribution
        return replace(
            forecast, channels=own.channels, grid=self.grid, ensemble=own.axis(forecast.ensemble)
        ), chosen

    def write(self, path: Path, forecast: Forecast, states: States) -> None:
        kind = self.product.format
        if forecast.mean_hours and (kind == "grib2" or self.product.hourly):
            raise BaguanError(
                "Two-week means are written as they are, to .nc, .zarr or .csv. Choose such an `--out`."
            )
        if self.product.sites and path.exists() and path.samefile(self.product.sites):
            raise BaguanError(f"{path} is the list of sites. Choose another `--out`.")
        with appearing_whole(path) as unfinished:
            if self.sites is not None:
                write_sites(unfinished, forecast, states, self.sites, self.product)
            elif kind == "grib2":
                write_grib2(unfinished, *self.selected(forecast, states), self.distribution.events)
            else:
                (write_netcdf if kind == "nc" else write_zarr)(unfinished, *self.selected(forecast, states))


@contextlib.contextmanager
def appearing_whole(path: Path) -> Iterator[Path]:
    """Gives a place for a file or folder, which replaces `path` once it is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        yield (unfinished := Path(folder) / path.name)
        if path.is_dir():
            shutil.move(path, Path(folder) / "replaced")
        unfinished.replace(path)
