"""GRIB 1 and 2, message by message: nothing is merged, so nothing is silently dropped, and no index is
written beside the data."""

import datetime as dt
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import eccodes
import numpy as np

from baguan.storage.periods import to_hours
from baguan.storage.variables import Variable
from baguan.tasks.ingest.fields import ENSEMBLE, MONTHLY, Field, Recogniser, Scan
from baguan.tasks.ingest.geometry import Geometry, UnusableGrid

_MEAN_STREAMS = {"moda", "mnth", "edmo", "edmm", "msmm", "mmsa"}
_ENSEMBLE_STREAMS = {"enda", "elda", "enfo", "eefo", "enfh", "mmsf"}
_NEAR_SURFACE = {("u", 10): "u10", ("v", 10): "v10", ("u", 100): "u100", ("v", 100): "v100", ("t", 2): "t2m"}
_MISSING = 1e36


def _optional(message: int, key: str, kind: type = str) -> Any:
    return eccodes.codes_get(message, key, kind) if eccodes.codes_is_defined(message, key) else None


def scan_grib(path: Path, recogniser: Recogniser) -> Scan:
    scan = Scan()
    geometries: dict[str, int] = {}
    with path.open("rb") as file:
        try:
            while (message := eccodes.codes_grib_new_from_file(file)) is not None:
                try:
                    _add(message, recogniser, scan, geometries)
                finally:
                    eccodes.codes_release(message)
        except eccodes.CodesInternalError as error:
            scan.refuse("", f"is cut short or damaged ({error})")
    return scan


def _identify(message: int, recogniser: Recogniser) -> tuple[Variable, int | None] | None:
    match = recogniser.by_id(eccodes.codes_get(message, "paramId", int))
    if match is None:
        match = recogniser.by_name(eccodes.codes_get(message, "shortName"))
        if match is None or match.variable.param_id:
            return None
    variable = match.variable
    kind, level = eccodes.codes_get(message, "typeOfLevel"), eccodes.codes_get(message, "level", int)
    if kind == "isobaricInhPa":
        return (variable, level) if variable.on_levels else None
    if not variable.on_levels:
        return variable, None
    if variable.name == "z" and kind == "surface":
        return recogniser.catalogue["z_surface"], None
    if kind == "heightAboveGround" and (variable.name, level) in _NEAR_SURFACE:
        return recogniser.catalogue[_NEAR_SURFACE[variable.name, level]], None
    return None


def _add(message: int, recogniser: Recogniser, scan: Scan, geometries: dict[str, int]) -> None:
    identity = _identify(message, recogniser)
    if identity is None:
        return
    variable, level = identity
    if reason := _objection(message, variable):
        scan.refuse(variable.parameter, reason)
        return
    section = eccodes.codes_get(message, "md5GridSection")
    if section not in geometries:
        try:
            scan.geometries.append(_geometry(message))
        except UnusableGrid as error:
            scan.refuse(variable.parameter, str(error))
            return
        geometries[section] = len(scan.geometries) - 1
    run, time = _time(message, "dataDate", "dataTime"), _time(message, "validityDate", "validityTime")
    if run is None or time is None:
        return
    start = None
    if variable.accumulation_hours:
        # IFS's GRIB 1 labels its running totals as instants, and ERA5-Land's run from the start too.
        running = _optional(message, "stepType") != "accum" or _optional(message, "marsClass") == "l5"
        eccodes.codes_set(message, "stepUnits", 1)
        start = run if running else run + eccodes.codes_get(message, "startStep", int)
    place = tuple(eccodes.codes_get(message, key, int) for key in ("offset", "totalLength"))
    provisional = _optional(message, "experimentVersionNumber") == "0005"
    units = eccodes.codes_get(message, "units")
    scan.fields.append(
        Field(variable.parameter, level, time, start, time - run, provisional, units, geometries[section], place)
    )


def _objection(message: int, variable: Variable) -> str | None:
    stream = _optional(message, "marsStream")
    if variable.static:
        return None
    if stream in _MEAN_STREAMS or _optional(message, "stepType") not in ("instant", "accum"):
        return MONTHLY
    if stream in _ENSEMBLE_STREAMS or _optional(message, "number", int):
        return ENSEMBLE
    return ENSEMBLE if _optional(message, "dataType") in ("pf", "cf", "em", "es") else None


def _time(message: int, date_key: str, time_key: str) -> int | None:
    """None if it is not a whole hour."""
    date, clock = (eccodes.codes_get(message, key, int) for key in (date_key, time_key))
    moment = dt.datetime(date // 10000, date // 100 % 100, date % 100, clock // 100)
    return None if clock % 100 else int(to_hours(moment))


def _geometry(message: int) -> Geometry:
    kind = eccodes.codes_get(message, "gridType")
    if kind == "sh":
        raise UnusableGrid("holds spherical harmonics; retrieve it on a grid, such as `grid=0.1/0.1`")
    if kind not in ("regular_ll", "regular_gg", "reduced_gg", "reduced_ll"):
        raise UnusableGrid(f"is on a {kind} grid, not a latitude-longitude or Gaussian one")
    if _optional(message, "alternativeRowScanning", int):
        raise UnusableGrid("scans its rows in alternating directions")
    latitudes, longitudes = (eccodes.codes_get_array(message, key) for key in ("latitudes", "longitudes"))
    if kind.startswith("reduced"):
        return Geometry.from_points(latitudes, longitudes)

    def axis(name: str, values: np.ndarray) -> tuple[float, ...]:
        if name == "latitude" and kind == "regular_gg":
            return tuple(values.tolist())
        # Spread between the ends, since GRIB 1 rounds the increment and the error would add up.
        ends = [eccodes.codes_get(message, f"{name}Of{end}GridPointInDegrees") for end in ("First", "Last")]
        if name == "longitude" and len(values) > 1:
            direction = -1 if eccodes.codes_get(message, "iScansNegatively") else 1
            ends[1] = ends[0] + direction * ((direction * (ends[1] - ends[0])) % 360 or 360)
        return tuple(np.linspace(ends[0], ends[1], len(values)).tolist())

    return Geometry(
        axis("latitude", _as_rows(message, latitudes)[:, 0]),
        axis("longitude", _as_rows(message, longitudes)[0]),
    )


def _as_rows(message: int, values: np.ndarray) -> np.ndarray:
    if eccodes.codes_get(message, "gridType").startswith("reduced"):
        return values
    rows, cols = (eccodes.codes_get(message, key, int) for key in ("Nj", "Ni"))
    by_column = eccodes.codes_get(message, "jPointsAreConsecutive")
    return values.reshape(cols, rows).T if by_column else values.reshape(rows, cols)


def read_grib(path: Path, fields: Sequence[Field]) -> Iterator[tuple[Field, np.ndarray]]:
    """Values in the order of the field's geometry, NaN where missing."""
    with path.open("rb") as file:
        for field in sorted(fields, key=lambda field: field.locator):
            offset, length = field.locator
            file.seek(offset)
            message = eccodes.codes_new_from_message(content := file.read(length))
            try:
                yield field, _as_rows(message, _values(message, content))
            finally:
                eccodes.codes_release(message)


def _values(message: int, content: bytes) -> np.ndarray:
    packing, masked = eccodes.codes_get(message, "packingType"), eccodes.codes_get(message, "bitmapPresent")
    if packing == "grid_simple" and not masked:
        keys = ("bitsPerValue", "decimalScaleFactor", "binaryScaleFactor", "numberOfValues", "offsetBeforeData")
        bits, tens, twos, count, start = (eccodes.codes_get(message, key, int) for key in keys)
        if bits == 16 and not tens and abs(twos) < 100:
            # ERA5's packing. The product is exact, so these are ecCodes' values, in a quarter of its time.
            values = np.multiply(np.frombuffer(content, ">u2", count, start), 2.0**twos, dtype=np.float32)
            values += np.float32(eccodes.codes_get(message, "referenceValue", float))
            return values
    eccodes.codes_set(message, "missingValue", _MISSING)
    plain = packing in ("grid_simple", "grid_ccsds")
    values = eccodes.codes_get_float_array(message, "values") if plain else eccodes.codes_get_values(message)
    if masked or not plain:
        values[values >= _MISSING / 2] = np.nan
    return values
