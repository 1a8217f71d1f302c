"""Finding space, level and time among the coordinates of a NetCDF or zarr variable."""

import numpy as np
import xarray as xr

from baguan.tasks.ingest.geometry import Geometry, UnusableGrid

_LATITUDES = ("latitude", "lat", "lats", "nav_lat")
_LONGITUDES = ("longitude", "lon", "lons", "long", "nav_lon")
_LEVELS = ("level", "pressure_level", "isobaricinhpa", "plev", "lev", "levels", "pressure", "levelist")
_STEPS = ("step", "prediction_timedelta", "forecast_hour", "forecast_period", "lead_time")
_STARTS = ("forecast_reference_time", "init_time", "reftime")


def _find(data: xr.DataArray, names: tuple[str, ...], standard_name: str) -> xr.DataArray | None:
    for coordinate in data.coords.values():
        if str(coordinate.name).lower() in names or coordinate.attrs.get("standard_name") == standard_name:
            return coordinate
    return None


def _degrees(coordinate: xr.DataArray) -> np.ndarray:
    """A float32 0.1 is read as the 0.1 that was meant."""
    values = coordinate.values
    return values.astype(str).astype(float) if values.dtype == np.float32 else values.astype(float)


def horizontal(data: xr.DataArray) -> tuple[tuple[str, ...], Geometry]:
    """The horizontal dimensions, latitude first, and their geometry."""
    latitude, longitude = _find(data, _LATITUDES, "latitude"), _find(data, _LONGITUDES, "longitude")
    if latitude is None or longitude is None:
        raise UnusableGrid("has no latitude and longitude coordinates")
    if latitude.ndim != 1 or longitude.ndim != 1:
        raise UnusableGrid("is on a curvilinear grid or a single point, not a latitude-longitude grid")
    if latitude.dims == longitude.dims:
        return (str(latitude.dims[0]),), Geometry.from_points(latitude.values, longitude.values)
    geometry = Geometry(tuple(_degrees(latitude).tolist()), tuple(_degrees(longitude).tolist()))
    return (str(latitude.dims[0]), str(longitude.dims[0])), geometry


def pressure_levels(data: xr.DataArray) -> xr.Variable | None:
    """In hPa. Model levels and heights do not count."""
    level = _find(data, _LEVELS, "air_pressure")
    if level is None or "model" in str(level.attrs.get("long_name", "")).lower():
        return None
    units = str(level.attrs.get("units", "Pa" if level.max() > 1100 else "hPa")).lower()
    per_hectopascal = {
        "pa": 100,
        "hpa": 1,
        "hectopascal": 1,
        "mb": 1,
        "mbar": 1,
        "millibar": 1,
        "millibars": 1,
    }
    return xr.Variable(level.dims, level.values / per_hectopascal[units]) if units in per_hectopascal else None


def hours(coordinate: xr.DataArray) -> xr.Variable:
    """Dates as hours since 1970 and durations as hours, to the nearest minute; NaN where there is none."""
    values = coordinate.values
    if values.dtype.kind == "M":
        values = values - np.datetime64("1970-01-01")
    if values.dtype.kind == "m":
        values = np.round(values / np.timedelta64(1, "m")) / 60
    return xr.Variable(coordinate.dims, values)


def times_and_leads(data: xr.DataArray) -> tuple[xr.Variable | None, xr.Variable | None]:
    """Valid times, and hours since the forecast's start where the file gives them."""
    dates = {str(name).lower(): c for name, c in data.coords.items() if c.dtype.kind == "M"}
    step = _find(data, _STEPS, "forecast_period")
    leads = None if step is None else hours(step)
    if not dates:
        return None, None
    main = hours(dates.get("valid_time", dates.get("time", next(iter(dates.values())))))
    start = next((dates[name] for name in _STARTS if name in dates and len(dates) > 1), None)
    # Beside a reference time, as in Baguan's own forecasts, `time` is already the valid time.
    if start is not None and leads is None:
        return main, main - hours(start)
    return main if leads is None or start is not None or "valid_time" in dates else main + leads, leads
