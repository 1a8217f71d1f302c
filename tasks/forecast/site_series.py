"""A forecast at named sites, as a CSV."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from baguan.storage.errors import BaguanError
from baguan.storage.grid import Grid
from baguan.storage.periods import Times, to_datetime64
from baguan.storage.variables import Channel
from baguan.tasks.forecast.calibration import Calibration
from baguan.tasks.forecast.distribution import Distribution
from baguan.tasks.forecast.hourly import hourly_sunshine, interpolated
from baguan.tasks.forecast.localising import Localiser
from baguan.tasks.forecast.settings import Product
from baguan.tasks.forecast.site_units import conversions
from baguan.tasks.forecast.writer import Forecast, States, padded
from baguan.tasks.observations import cells, heights
from baguan.tasks.observations.quantities import is_speed
from baguan.tasks.observations.sites import Sites, within
from baguan.tasks.observations.spreadsheets import write_csv
from baguan.tasks.observations.tables import read_table

_MOST_SITES = 100_000
_NAMES = ("site", "name", "site_name", "station", "id", "site_id", "location")


def read_sites(path: Path, grid: Grid) -> pd.DataFrame:
    """site, latitude, longitude, and the height in metres if the file has any."""
    table = read_table(
        path, {"site": _NAMES, **cells.POSITION, **heights.HEADINGS}, ("site", "latitude", "longitude")
    )
    if not 0 < len(table.cells) <= _MOST_SITES:
        raise BaguanError(f"{path} has {len(table.cells)} sites. It must have from 1 to {_MOST_SITES:,}.")
    latitude, longitude = cells.positions(table)
    columns = {"site": table.cells.site, "latitude": latitude, "longitude": longitude}
    sites = pd.DataFrame(
        columns | ({"height": heights.heights_in(table)} if "height" in table else {})
    ).drop_duplicates()
    table.refuse("site", sites.site == "", "has no name")
    table.refuse("site", sites.site.duplicated(), "is there twice, in different places")
    outside = pd.Series(~within(grid, sites.latitude, sites.longitude), sites.index)
    table.refuse("site", outside, f"is off the model's grid ({grid}). Are its latitude and longitude swapped")
    return sites


def _stamps(times: Times, zone: str | None) -> np.ndarray:
    if zone:
        distinct, positions = np.unique(times, return_inverse=True)
        local = pd.to_datetime(distinct, unit="h", utc=True).tz_convert(zone)
        return np.array([moment.isoformat(timespec="minutes") for moment in local])[positions]
    return np.char.add(to_datetime64(times).astype(str), ":00Z")


def _to_hours(
    forecast: Forecast,
    leads: np.ndarray,
    values: np.ndarray,
    sites: pd.DataFrame,
    initial: Mapping[str, np.ndarray],
) -> np.ndarray:
    """(channels, leads, sites) to (channels, hours, sites). Sums become the hour's mean rates."""
    hours, step, result = np.arange(1, leads[-1] + 1), int(leads[0]), []
    for channel, own in zip(forecast.channels, values, strict=True):
        period = channel.variable.accumulation_hours
        if not period:
            first = np.where(np.isnan(own[0]), np.nan, initial[channel.name]) if channel.name in initial else None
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


def _initial(forecast: Forecast, localiser: Localiser) -> dict[str, np.ndarray]:
    """The start's values at the sites, of the variables that are inputs or follow from them."""
    if not forecast.initial:
        return {}
    inputs = localiser.at(forecast.initial())
    values = np.full((len(forecast.channels), 1, inputs.shape[-1]), np.nan, np.float32)
    values[: len(inputs), 0] = inputs
    named = zip(localiser.channels, localiser.at_heights(values)[:, 0], strict=True)
    return {channel.name: own for channel, own in named if not np.isnan(own).all()}


def _calibrated_names(done: np.ndarray, channels: Sequence[Channel], shown: Collection[str]) -> np.ndarray:
    """(channels, leads, sites) to the names (leads, sites) of those that are shown."""
    names = np.full(done.shape[1:], "", object)
    for channel, own in zip(channels, done, strict=True):
        names[own & (channel.name in shown)] += f" {channel.name}"
    return np.char.strip(names.astype(str))


def at_sites(forecast: Forecast, states: States, sites: pd.DataFrame) -> dict[int, np.ndarray]:
    """For each lead, (members, channels, sites). Values are bilinear, and NaN beside a masked point."""
    at, axis = Sites(forecast.grid, sites.latitude, sites.longitude), forecast.ensemble
    return {lead: padded(at(state), len(axis.values)) if axis else at(state[None]) for lead, state in states}


def write_sites(path: Path, forecast: Forecast, states: States, sites: pd.DataFrame, product: Product) -> None:
    write_csv(site_table(forecast, at_sites(forecast, states, sites), sites, product), path, "utf-8-sig")


def site_table(
    forecast: Forecast, found: Mapping[int, np.ndarray], sites: pd.DataFrame, product: Product
) -> pd.DataFrame:
    """From what `at_sites` has `found`, a row for each site, time, and member or quantile. Each member is brought
    to the sites and hours before they are combined."""
    distribution, hourly = Distribution(product, forecast.channels), product.hourly
    shown = [event.channel.name for event in distribution.events] or [one.name for one in distribution.channels]
    calibration = Calibration.of(forecast.calibration) if forecast.calibration else None
    orography = forecast.orography() if "height" in sites or calibration else None
    localiser = Localiser(
        sites, forecast.channels, forecast.grid, orography, calibration, list(filter(is_speed, shown))
    )
    initial = _initial(forecast, localiser) if hourly else {}
    leads, values = np.array(list(found)), localiser.at_heights(np.stack(list(found.values()), axis=2))
    as_quantiles, done = bool(product.quantiles or product.probabilities), None
    if localiser.calibrates:
        values, done = localiser.calibrated(values, forecast.start, list(found), forecast.random, as_quantiles)
        # Speeds are calibrated as such, and so no longer follow from their components.
        forecast = replace(forecast, channels=localiser.channels)
        chosen = product if product.probabilities else product.model_copy(update={"variables": shown})
        distribution = Distribution(chosen, localiser.channels)
    elif as_quantiles and calibration and not forecast.random:
        raise BaguanError(
            f"This model has quantiles only at the sites that it was calibrated for, and {product.sites} has none "
            "of them."
        )
    values, channels = values[:, : len(forecast.channels)], distribution.channels
    spread = any(channel.variable.accumulation_hours > 1 for channel in channels)
    if hourly:
        if any(event.channel.variable.accumulation_hours for event in distribution.events):
            raise BaguanError("A threshold of a sum holds for its own period. Drop `--hourly`.")
        values = np.stack([_to_hours(forecast, leads, member, sites, initial) for member in values])
        leads, channels = np.arange(1, leads[-1] + 1), [_hourly_channel(channel) for channel in channels]
    table = sites.drop(columns="height", errors="ignore").merge(pd.DataFrame({"lead_hours": leads}), how="cross")
    axis = distribution.axis(forecast.ensemble)
    table = table.merge(pd.DataFrame({axis.name: axis.values}), how="cross") if axis else table
    # To (channels, sites, leads, members or quantiles), which is the order of the rows.
    values = distribution(values).reshape(-1, len(channels), len(leads), len(sites)).transpose(1, 3, 2, 0)
    times, a_site = forecast.start + table.lead_hours.to_numpy(), len(table) // len(sites)
    table.insert(3, "time", _stamps(times, product.timezone))
    for hours in sorted({forecast.mean_hours or channel.variable.accumulation_hours for channel in channels} - {0}):
        table[f"start_of_{hours}h"] = _stamps(times - hours, product.timezone)
    columns, chosen_units = {}, conversions(product.units)
    for channel, own in zip(channels, values, strict=True):
        label, factor, offset = chosen_units.get(channel.variable.units, (channel.variable.units, 1, 0))
        columns[f"{channel.name} ({label})"] = own.ravel() * factor + offset
    between = hourly & (spread | ~table.lead_hours.isin(list(found)))
    labels = {"interpolated": np.where(between, "yes", "no"), "model": forecast.attributes["baguan_model"]}
    labels |= {
        name: forecast.attributes[name] for name in ("start", "data", "boundary") if name in forecast.attributes
    }
    if "height" in sites or localiser.corrects.any():
        labels["height_corrected"] = np.where(localiser.corrects, "yes", "no").repeat(a_site)
    if calibration:
        names = (
            _calibrated_names(done, localiser.channels, shown)
            if done is not None
            else np.full((len(found), len(sites)), "")
        )
        labels["calibrated"] = names[
            np.searchsorted(list(found), table.lead_hours), np.arange(len(sites)).repeat(a_site)
        ]
    return pd.concat([table, pd.DataFrame(columns | labels)], axis=1)
