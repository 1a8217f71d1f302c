"""NetCDF files and zarr stores, in the layouts that the CDS, cfgrib and CF tools write."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from baguan.storage.periods import to_datetime64
from baguan.tasks.ingest import cf_axes
from baguan.tasks.ingest.cf_accumulations import inferred_starts, stated_starts
from baguan.tasks.ingest.fields import ENSEMBLE, MONTHLY, Field, Match, Recogniser, Scan
from baguan.tasks.ingest.geometry import UnusableGrid

_MEMBER_NAMES = ("number", "realization", "member", "ensemble", "ens")
_BATCH_BYTES = 200e6


class _Refusal(Exception):
    """The message completes a sentence that begins with the file's name."""


def recognise(dataset: xr.Dataset, recogniser: Recogniser) -> dict[str, Match]:
    """The data variables that we know, by their names and failing that by their attributes."""
    named = {str(name): match for name in dataset.data_vars if (match := recogniser.by_name(str(name)))}
    # A derived variable, such as an anomaly, often keeps the attributes of the one beside it.
    taken = {match.variable.parameter for match in named.values()}
    for name, data in dataset.data_vars.items():
        if "GRIB_paramId" in data.attrs:
            match = recogniser.by_id(int(data.attrs["GRIB_paramId"]))
        else:
            match = recogniser.by_name(str(data.attrs.get("long_name", "")))
        if match and name not in named and match.variable.parameter not in taken:
            named[str(name)] = match
    return named


def scan_dataset(dataset: xr.Dataset, recogniser: Recogniser, skip_padding: bool = True) -> Scan:
    """Skipping the empty fields that pad some layouts means reading all of such a variable."""
    scan = Scan()
    for name, match in recognise(dataset, recogniser).items():
        try:
            _add(dataset, name, match, recogniser, scan, skip_padding)
        except (_Refusal, UnusableGrid) as refusal:
            scan.refuse(match.variable.parameter, str(refusal))
    return scan


def _add(
    dataset: xr.Dataset, name: str, match: Match, recogniser: Recogniser, scan: Scan, skip_padding: bool
) -> None:
    data, variable = dataset[name], match.variable
    plane, geometry = cf_axes.horizontal(data)
    sizes = {str(dim): size for dim, size in data.sizes.items() if dim not in plane}
    indices = list(np.ndindex(*sizes.values()))
    if not indices:
        return

    def read(position: int) -> np.ndarray:
        return data.variable.isel(dict(zip(sizes, indices[position], strict=True))).values

    def per_field(values: xr.Variable) -> np.ndarray:
        return values.set_dims(sizes).transpose(*sizes).values.ravel()

    times, leads = cf_axes.times_and_leads(data)
    levels = cf_axes.pressure_levels(data) if variable.on_levels else None
    if variable.on_levels and levels is None and not match.level:
        # ERA5 calls the orography `z` too. Unlike a pressure level, it does not change.
        if variable.name != "z" or not np.allclose(read(0), read(-1), rtol=0, atol=5, equal_nan=True):
            raise _Refusal(f"has '{name}' without pressure levels; add the coordinate, or name it like z_500")
        variable = recogniser.catalogue["z_surface"]
    expver = data.coords["expver"].variable if "expver" in data.coords else xr.Variable((), 1)
    if variable.static:
        indices = [next((index for i, index in enumerate(indices) if not np.isnan(read(i)).all()), indices[0])]
        chosen = dict(zip(sizes, indices[0], strict=True))
        time = None if times is None else int(times.isel(chosen, missing_dims="ignore"))
        place = (name, *indices[0])
        units = str(data.attrs.get("units", ""))
        scan.fields.append(Field(variable.name, None, time, None, 0, False, units, len(scan.geometries), place))
        scan.geometries.append(geometry)
        return
    times = _checked_times(dataset, data, times)
    explained = {dim for axis in (times, levels, expver) if axis is not None for dim in axis.dims}
    if unknown := [dim for dim, size in sizes.items() if size > 1 and dim not in explained]:
        raise _Refusal(f"has '{name}' along the unknown dimension '{unknown[0]}'")

    valid = per_field(times)
    level = per_field(levels if levels is not None else xr.Variable((), match.level or 0))
    usable = (valid == np.round(valid)) & (level == np.round(level))
    if skip_padding and (times.ndim > 1 or "expver" in sizes):
        usable &= per_field(data.variable.notnull().any(plane))
    kept = np.flatnonzero(usable)
    valid, level = valid[kept].astype(np.int64), level[kept].astype(np.int64)
    lead = None if leads is None else per_field(leads)[kept].astype(np.int64)
    provisional = np.isin(per_field(expver)[kept].astype(str), ("5", "5.0", "0005"))
    starts: list[int | None] = [None] * len(kept)
    if variable.accumulation_hours and len(kept):
        stated = times - match.hours if match.hours else stated_starts(dataset, data, times)
        ecmwf = "GRIB_paramId" in data.attrs or "grib_to_netcdf" in str(dataset.attrs.get("history"))
        step = geometry.own_grid.lat_step
        found = per_field(stated)[kept] if stated is not None else None
        if found is None:
            found = inferred_starts(valid, lead, lambda i: read(kept[i]), step, ecmwf)
        if found is None:
            raise _Refusal(
                f"does not say over which hours '{name}' is accumulated; give it time bounds, or an "
                "attribute such as `accumulation_hours = 6`"
            )
        starts = found.astype(np.int64).tolist()
    units, number = str(data.attrs.get("units", "")), len(scan.geometries)
    scan.geometries.append(geometry)
    lead_list = [0] * len(kept) if lead is None else lead.tolist()
    rows = zip(kept.tolist(), level.tolist(), valid.tolist(), starts, lead_list, provisional.tolist(), strict=True)
    scan.fields += [
        Field(variable.parameter, hpa or None, time, start, ahead, early, units, number, (name, *indices[i]))
        for i, hpa, time, start, ahead, early in rows
    ]


def _checked_times(dataset: xr.Dataset, data: xr.DataArray, times: xr.Variable | None) -> xr.Variable:
    """The valid times, if the variable is one analysis at single moments."""
    members = any(data.sizes.get(name, 1) > 1 for name in _MEMBER_NAMES)
    if members or data.attrs.get("GRIB_dataType") in ("pf", "cf", "em", "es"):
        raise _Refusal(ENSEMBLE)
    if int(data.attrs.get("GRIB_totalNumber", 0)) > 1:
        raise _Refusal(ENSEMBLE)
    if (
        re.search(r'"(moda|mnth|edmo|edmm)"', str(dataset.attrs.get("history")))
        or str(data.attrs.get("GRIB_stepType")).startswith("avg")
        or re.search(r"time: *mean", str(data.attrs.get("cell_methods")))
        or (times is None and "date" in data.dims)
    ):
        raise _Refusal(MONTHLY)
    if times is None:
        raise _Refusal(f"has no time coordinate in the standard calendar for '{data.name}'")
    moments = to_datetime64(np.unique(np.nan_to_num(times.values)))
    if len(moments) > 1 and (moments == moments.astype("datetime64[M]")).all():
        raise _Refusal(MONTHLY)
    return times


def read_dataset(dataset: xr.Dataset, fields: Sequence[Field]) -> Iterator[tuple[Field, np.ndarray]]:
    """Values in the order of the field's geometry. Neighbouring times are read together, since a
    compressed chunk often holds many."""
    by_name: dict[str, list[Field]] = defaultdict(list)
    for field in fields:
        by_name[field.locator[0]].append(field)
    for name, wanted in by_name.items():
        data = dataset[name]
        plane, _ = cf_axes.horizontal(data)
        others = [dim for dim in data.dims if dim not in plane]
        if not others:
            yield wanted[0], data.variable.transpose(*plane).values
            continue
        indices = np.array([field.locator[1:] for field in wanted])
        axis = int(np.argmax([len(np.unique(column)) for column in indices.T]))
        span = max(1, int(_BATCH_BYTES // (8 * np.prod([data.sizes[dim] for dim in plane]))))
        batches: dict[tuple[int, ...], list[Field]] = defaultdict(list)
        for field, index in zip(wanted, indices.tolist(), strict=True):
            index[axis] //= span
            batches[tuple(index)].append(field)
        for key, batch in batches.items():
            along = sorted({field.locator[1 + axis] for field in batch})
            selection: dict[object, object] = dict(zip(others, key, strict=True))
            selection[others[axis]] = along
            if "zarr" not in str(dataset.encoding.get("engine")) or along[-1] - along[0] < len(along):
                # The NetCDF library is far slower at strides than at whole runs.
                selection[others[axis]] = slice(along[0], along[-1] + 1)
                along = list(range(along[0], along[-1] + 1))
            block = data.variable.isel(selection).load().transpose(others[axis], *plane).values
            for field in batch:
                yield field, block[along.index(field.locator[1 + axis])]
