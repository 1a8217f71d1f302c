"""A forecast as GRIB 2, in ECMWF's parameter tables."""

import contextlib
from pathlib import Path
from typing import Any

import eccodes

from baguan.storage.errors import BaguanError
from baguan.storage.grid import Grid
from baguan.storage.variables import Channel
from baguan.tasks.forecast.selection import WIND_HEIGHTS
from baguan.tasks.forecast.writer import Forecast, States
from baguan.tasks.ingest.grib_writer import GribEncoder

# A forecast, from no process of ECMWF's own.
_KEYS = {"typeOfProcessedData": 1, "typeOfGeneratingProcess": 2, "generatingProcessIdentifier": 255}
_EASTWARD_WIND, _HEIGHT_ABOVE_GROUND = 165, 103
_WINDS = {
    f"{name}{height}": {
        "paramId": _EASTWARD_WIND,
        "parameterNumber": number,
        "typeOfFirstFixedSurface": _HEIGHT_ABOVE_GROUND,
        "scaledValueOfFirstFixedSurface": height,
    }
    for name, number in (("wd", 0), ("ws", 1))
    for height in WIND_HEIGHTS
}


def _encoder(channel: Channel, grid: Grid) -> GribEncoder:
    keys: dict[str, Any] = _KEYS | ({} if channel.variable.param_id else _WINDS.get(channel.name, {}))
    if channel.variable.param_id or "paramId" in keys:
        with contextlib.suppress(eccodes.CodesInternalError):
            return GribEncoder(channel, grid, 2, **keys)
    raise BaguanError(
        f"{channel.name} has no `param_id` that GRIB 2 knows. Leave it out of the variables to write."
    )


def write_grib2(path: Path, forecast: Forecast, states: States) -> None:
    with contextlib.ExitStack() as stack, path.open("wb") as file:
        encoders = [stack.enter_context(_encoder(channel, forecast.grid)) for channel in forecast.channels]
        for lead, state in states:
            for channel, encoder, field in zip(forecast.channels, encoders, state, strict=True):
                # A sum that began before the start, as an hourly model's first ones do, has no range of steps.
                if (hours := channel.variable.accumulation_hours) <= lead:
                    file.write(encoder.encode(field, forecast.start, lead, lead - hours if hours else None))
