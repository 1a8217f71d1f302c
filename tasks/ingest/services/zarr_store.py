"""Any CF zarr store, local or in a bucket, such as ARCO-ERA5 or WeatherBench 2."""

import contextlib
import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import xarray as xr

from baguan.storage.errors import BaguanError
from baguan.storage.grid import Grid
from baguan.storage.periods import Period
from baguan.storage.variables import Channel
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.ingest import cf_axes
from baguan.tasks.ingest.cf import scan_dataset
from baguan.tasks.ingest.cf_meaning import recognise
from baguan.tasks.ingest.datasets import open_dataset
from baguan.tasks.ingest.fields import Match, describe_held
from baguan.tasks.ingest.geometry import UnusableGrid, archive_grid
from baguan.tasks.ingest.inventory import Inventory
from baguan.tasks.ingest.raw import RawFile
from baguan.tasks.ingest.services.offers import OfferingSource
from baguan.tasks.ingest.services.orders import grouped
from baguan.tasks.ingest.services.transfer import Transient, retrying
from baguan.tasks.ingest.settings import RetrySettings, ZarrSettings
from baguan.tasks.ingest.source import Deliveries, Wanted

_BATCH_BYTES = 500e6
_PUBLIC_GOOGLE_STORAGE = "https://storage.googleapis.com/"


@contextlib.contextmanager
def network_failures(url: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError, ValueError, RuntimeError, ImportError) as error:
        raise BaguanError(f"The zarr store {url} cannot be read ({error}). Check `url` and `anonymous`.") from None
    except aiohttp.ClientResponseError as error:
        if error.status in (401, 403):
            raise BaguanError(f"The zarr store {url} is not public. Check `url` and `anonymous`.") from None
        raise Transient(f"HTTP {error.status}") from None
    except (aiohttp.ClientError, OSError) as error:
        raise Transient(type(error).__name__) from None


def open_store(url: str, anonymous: bool, retries: RetrySettings) -> xr.Dataset:
    address, options = url, dict[str, Any]()
    if url.startswith("gs://") and anonymous:
        address = url.replace("gs://", _PUBLIC_GOOGLE_STORAGE)
    if address.startswith("s3://"):
        options = {"storage_options": {"anon": anonymous}}
    elif address.startswith("http"):
        timeout = aiohttp.ClientTimeout(sock_connect=retries.timeout_seconds, sock_read=retries.timeout_seconds)
        options = {"storage_options": {"client_kwargs": {"timeout": timeout, "trust_env": True}}}

    def attempt() -> xr.Dataset:
        with network_failures(url):
            return open_dataset(address, "zarr", **options)

    # Someone is waiting for this first contact, so it gives up early.
    brief = retries.model_copy(update={"retries": min(retries.retries, 2)})
    return retrying(attempt, f"The zarr store {url}", brief, Reporter())


class ZarrSource(OfferingSource):
    title = "the zarr store"
    step_hours = 1
    settings: ZarrSettings

    def identity(self) -> dict[str, Any]:
        return {"source": "zarr", "name": self.settings.name or self.settings.url.rstrip("/")}

    @cached_property
    def _dataset(self) -> xr.Dataset:
        return open_store(self.settings.url, self.settings.anonymous, self.settings)

    @cached_property
    def _matches(self) -> dict[str, Match]:
        return recognise(self._dataset, self.context.recogniser)

    def holdings(self) -> str:
        doubts = "".join(f" It {match.doubt}." for match in self._matches.values() if match.doubt)
        held = describe_held(list(map(str, self._dataset.data_vars)))
        return f" It holds {held}; `names` can say which variable one of them is.{doubts}"

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        """The store's variables that may give each parameter."""
        matches = {name: match for name, match in self._matches.items() if not match.doubt}
        names = grouped((match.variable.parameter, name) for name, match in matches.items())
        for name in names["z"]:
            if not matches[name].level and cf_axes.pressure_levels(self._dataset[name]) is None:
                names["z_surface"].append(name)
        return names

    @cached_property
    def _grid(self) -> Grid:
        if remembered := self.remembered_grid(self.identity()["name"]):
            return remembered
        names = [name for channel in self.context.wanted for name in self._names[channel.variable.parameter]]
        try:
            own = cf_axes.horizontal(self._dataset[names[0]] if names else self._dataset)[1].own_grid  # type: ignore[arg-type]
            grid = archive_grid(own, self.settings.area, self.settings.resolution)
        except BaguanError as error:
            joint = " " if isinstance(error, UnusableGrid) else ": "
            raise BaguanError(f"The zarr store {self.settings.url}{joint}{error}") from None
        self.remember_grid(self.identity()["name"], grid)
        return grid

    def _stated_end(self, key: str) -> int | None:
        stated = self._dataset.attrs.get(key)
        return Period.parse([str(stated)]).spans[0][1] - 1 if stated else None

    @cached_property
    def _clock(self) -> tuple[str, np.ndarray]:
        """The time dimension, and its values in hours."""
        for name in ("valid_time", "time"):
            if name in self._dataset.coords and (axis := self._dataset[name]).dtype.kind == "M" and axis.ndim == 1:
                return str(axis.dims[0]), cf_axes.hours(axis).values
        raise BaguanError(f"The zarr store {self.settings.url} has no `time` dimension in the standard calendar.")

    @cached_property
    def _bounds(self) -> list[str]:
        times = [axis for axis in self._dataset.coords.values() if axis.dtype.kind == "M"]
        return [name for axis in times if (name := axis.attrs.get("bounds")) in self._dataset.variables]

    def dates(self, channel: Channel) -> tuple[int, int] | None:
        variable, hours = channel.variable, self._clock[1]
        first, last = int(hours.min()), int(hours.max())
        # ARCO-ERA5's axis runs from 1900 into the future, and attributes tell which part is filled.
        if start := self._dataset.attrs.get("valid_time_start"):
            first = max(first, Period.parse([str(start)]).spans[0][0])
        last = min(last, self._stated_end("valid_time_stop_era5t") or self._stated_end("valid_time_stop") or last)
        spacing = np.diff(np.sort(hours)).min(initial=24)
        offered = False
        for name in self._names[variable.parameter]:
            data, match = self._dataset[name], self._matches[name]
            levels = cf_axes.pressure_levels(data)
            if channel.level:
                offered |= channel.level in (levels.values if levels is not None else [match.level])
            elif variable.accumulation_hours:
                period = data.attrs.get("accumulation_hours") or match.hours
                if period:
                    offered |= variable.accumulation_hours % period == 0 and (
                        period == variable.accumulation_hours or spacing <= period
                    )
                else:
                    # Unlabelled values at long intervals are ERA5's hourly ones, unless the store is so fine
                    # that they may be running totals, or has bounds. Reading the first of them settles it.
                    hourly = cf_axes.horizontal(data)[1].own_grid.lat_step > 0.24 and not self._bounds
                    offered |= spacing == 1 or variable.accumulation_hours == 1 or not hourly
            else:
                offered = True
        return (first, last) if offered else None

    def may_be_final(self, time: int) -> bool:
        return time <= (self._stated_end("valid_time_stop") or time)

    def transfer_bytes(self, wanted: Wanted) -> float:
        """As if a chunk held all levels and the whole globe at one time, and were compressed to half."""
        if "://" not in self.settings.url:
            return 0
        fields: dict[str, int] = {}
        for channel, times in wanted.items():
            for name in self._names[channel.variable.parameter]:
                fields[name] = max(fields.get(name, 0), len(times) * max(1, channel.variable.accumulation_hours))
        arrays = self._dataset
        return sum(
            n * arrays[name].nbytes / arrays[name].sizes.get(self._clock[0], 1) / 2 for name, n in fields.items()
        )

    def deliver(self, lacking: Wanted, reporter: Reporter) -> Deliveries:
        """All levels of a variable are read together, since a chunk often holds them all."""
        for channels in grouped((channel.variable.parameter, channel) for channel in lacking).values():
            times = np.unique(np.concatenate([lacking[channel] for channel in channels]))
            subset = self._subset(channels)
            hours = max(channel.variable.accumulation_hours for channel in channels)
            dimension, axis = self._clock
            per_time = sum(v.nbytes / v.sizes.get(dimension, 1) for v in subset.data_vars.values()) * (1 + hours)
            for batch in np.array_split(
                times, min(len(times), max(1, math.ceil(len(times) * per_time / _BATCH_BYTES)))
            ):
                asked = np.array([self.static_time(channels[0])]) if channels[0].variable.static else batch
                needed = np.flatnonzero(np.isin(axis, asked[:, None] - np.arange(hours + 1)))
                if channels[0].variable.static and not len(needed):
                    needed = np.array([np.abs(axis - asked[0]).argmin()])
                loaded = retrying(
                    lambda: self._load(subset.isel({dimension: needed}, missing_dims="ignore")),  # noqa: B023
                    self.title.capitalize(),
                    self.settings,
                    reporter,
                )
                part = {channel: np.intersect1d(lacking[channel], batch) for channel in channels}
                yield Inventory([self._scanned(loaded)], self.grid()), {c: t for c, t in part.items() if len(t)}

    def _subset(self, channels: list[Channel]) -> xr.Dataset:
        """Lazily: the variables, levels and area that these channels need."""
        dataset, grid = self._dataset, self.grid()
        names = self._names[channels[0].variable.parameter]
        subset = dataset[[*names, *self._bounds]]
        for name in names:
            levels = cf_axes.pressure_levels(subset[name])
            if levels is not None and levels.ndim:
                subset = subset.isel({levels.dims[0]: np.isin(levels.values, [c.level or 0 for c in channels])})
        plane, geometry = cf_axes.horizontal(subset[names[0]])
        if len(plane) == 2:
            margin = grid.lat_step / 2 + 2 * geometry.own_grid.lat_step
            latitudes, longitudes = np.array(geometry.latitudes), np.array(geometry.longitudes)
            rows = (latitudes <= grid.north + margin) & (latitudes >= grid.latitudes[-1] - margin)
            cols = (longitudes - grid.west + margin) % 360 <= grid.longitudes[-1] - grid.west + 2 * margin
            subset = subset.isel(dict(zip(plane, (rows, cols), strict=True)))
        return subset

    def _load(self, subset: xr.Dataset) -> xr.Dataset:
        with network_failures(self.settings.url):
            return subset.compute()

    def _scanned(self, loaded: xr.Dataset) -> RawFile:
        scan = scan_dataset(loaded, self.context.recogniser, whole=self._matches)
        if (final := self._stated_end("valid_time_stop")) is not None:
            scan.fields = [field._replace(provisional=(field.time or 0) > final) for field in scan.fields]
        return RawFile(Path(self.settings.url.rstrip("/").rpartition("/")[2]), "zarr", None, "", scan, loaded)
