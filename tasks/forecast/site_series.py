"""A forecast at named sites, as a CSV."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from baguan.storage.errors import BaguanError
from baguan.storage.grid import Grid
from baguan.storage.periods import Times, to_datetime64
from baguan.storage.variables import Channel
from baguan.tasks.forecast.distribution import Distribution
from baguan.tasks.forecast.hourly import hourly_sunshine, interpolated
from baguan.tasks.forecast.writer import Forecast, States, padded
from baguan.tasks.observations import cells
from baguan.tasks.observations.sites import Sites, within
from baguan.tasks.observations.spreadsheets import write_csv
from baguan.tasks.observations.tables import read_table

_MOST_SITES = 100_000
_NAMES = ("site", "name", "site_name", "station", "id", "site_id", "location")


def read_sites(path: Path, grid: Grid) -> pd.DataFrame:
    """site, latitude and longitude."""
    table = read_table(path, {"site": _NAMES, **cells.POSITION}, ("site", "latitude", "longitude"))
    if not 0 < len(table.cells) <= _MOST_SITES:
        raise BaguanError(f"{path} has {len(table.cells)} sites. It must have from 1 to {_MOST_SITES:,}.")
    latitude, longitude = cells.positions(table)
    sites = pd.DataFrame({"site": table.cells.site, "latitude": latitude, "longitude": longitude}).drop_duplicates()
    table.refuse("site", sites.site == "", "has no name")
    table.refuse("site", sites.site.duplicated(), "is there twice, in different places")
    outside = pd.Series(~within(grid, sites.latitude, sites.longitude), sites.index)
    table.refuse("site", outside, f"is off the model's grid ({grid}). Are its latitude and longitude swapped")
    return sites


def _stamps(times: Times) -> np.ndarray:
    return np.char.add(to_datetime64(times).astype(str), ":00Z")


def _to_hours(
    forecast: Forecast, leads: np.ndarray, values: np.ndarray, sites: pd.DataFrame, at: Sites
) -> np.ndarray:
    """(channels, leads, sites) to (channels, hours, sites). Sums become the hour's mean rates."""
    hours, step, result = np.arange(1, leads[-1] + 1), int(leads[0]), []
    initial = at(forecast.initial()) if forecast.initial else np.empty(0)
    for index, (channel, own) in enumerate(zip(forecast.channels, values, strict=True)):
        period = channel.variable.accumulation_hours
        if not period:
            first = np.where(np.isnan(own[0]), np.nan, initial[index]) if index < len(initial) else None
            known = (leads, own) if first is None else (np.array([0, *leads]), np.vstack([first, own]))
            result.append(interpolated(hours, *known))
            continue
        hourly, sunny = np.full((len(hours), len(sites)), np.nan), channel.variable.parameter in ("ssrd", "fdir")
        if period == 1:
            hourly[leads - 1] = own / (3600 if sunny else 1)
        elif period % step == 0 and len(sums := own[leads % period == 0]):
            places = (sites.latitude.to_numpy(), sites.longitude.to_numpy(), channel.variable.parameter)
            spread = (
                hourly_sunshine(sums, forecast.start, period, *places)
                if sunny
                else np.repeat(sums / period, period, axis=0)
            )
            hourly[: len(spread)] = spread
        result.append(hourly)
    return np.stack(result)


def _hourly_channel(channel: Channel) -> Channel:
    variable = channel.variable
    if not variable.accumulation_hours:
        return channel
    units = "W m-2" if variable.parameter in ("ssrd", "fdir") else f"{variable.units} h-1"
    return replace(channel, variable=replace(variable, units=units, accumulation_hours=1))


def write_sites(
    path: Path, forecast: Forecast, states: States, sites: pd.DataFrame, distribution: Distribution, hourly: bool
) -> None:
    """A row for each site, time, and member or quantile. Values are bilinear, and empty beside a masked point. Each
    member is brought to the sites and hours before they are combined."""
    at, count = (
        Sites(forecast.grid, sites.latitude, sites.longitude),
        len(forecast.ensemble.values) if forecast.ensemble else 1,
    )
    found = {lead: padded(at(state if forecast.ensemble else state[None]), count) for lead, state in states}
    leads, values, channels = np.array(list(found)), np.stack(list(found.values()), axis=2), distribution.channels
    spread = any(channel.variable.accumulation_hours > 1 for channel in channels)
    if hourly:
        if any(event.channel.variable.accumulation_hours for event in distribution.events):
            raise BaguanError("A threshold of a sum holds for its own period. Drop `--hourly`.")
        values = np.stack([_to_hours(forecast, leads, member, sites, at) for member in values])
        leads, channels = np.arange(1, leads[-1] + 1), [_hourly_channel(channel) for channel in channels]
    table, axis = (
        sites.merge(pd.DataFrame({"lead_hours": leads}), how="cross"),
        distribution.axis(forecast.ensemble),
    )
    table = table.merge(pd.DataFrame({axis.name: axis.values}), how="cross") if axis else table
    # To (channels, sites, leads, members or quantiles), which is the order of the rows.
    values = distribution(values).reshape(-1, len(channels), len(leads), len(sites)).transpose(1, 3, 2, 0)
    times = forecast.start + table.lead_hours.to_numpy()
    table.insert(3, "time", _stamps(times))
    for hours in sorted({forecast.mean_hours or channel.variable.accumulation_hours for channel in channels} - {0}):
        table[f"start_of_{hours}h"] = _stamps(times - hours)
    columns = {f"{c.name} ({c.variable.units})": own.ravel() for c, own in zip(channels, values, strict=True)}
    between = hourly & (spread | ~table.lead_hours.isin(list(found)))
    labels = {"interpolated": np.where(between, "yes", "no"), "model": forecast.attributes["baguan_model"]}
    labels |= {
        name: forecast.attributes[name] for name in ("start", "data", "boundary") if name in forecast.attributes
    }
    write_csv(pd.concat([table, pd.DataFrame(columns | labels)], axis=1), path, "utf-8-sig")
