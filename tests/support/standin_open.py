"""The services that need no account, serving a simulated atmosphere in their own encodings."""

import json
import re
from dataclasses import dataclass
from functools import cache

import eccodes
import numpy as np
import xarray as xr
from standin import StandIn, atmosphere, channel_of, hours, running_total

from baguan.storage.grid import Grid
from baguan.storage.periods import to_datetime64
from baguan.storage.variables import CATALOGUE, PAPER_LEVELS, Channel, parse_channels
from baguan.tasks.ingest.grib_writer import GribEncoder
from baguan.tasks.ingest.units import GRAVITY

OPEN_SURFACE = {"2t": "t2m", "2d": "d2m", "10u": "u10", "10v": "v10", "100u": "u100", "100v": "v100", "tp": "tp6h"}
OPEN_SURFACE |= {name: name for name in ("msl", "sp", "tcc", "lcc", "tcw", "tcwv", "lsm")} | {
    "z": "z_surface",
    "ssrd": "ssrd6h",
}


def _date(stamp):
    return hours(f"{stamp[:4]}-{stamp[4:6]}-{stamp[6:8]}", stamp[8:10] or 0)


class OpenData(StandIn):
    """GRIB 2 with CCSDS packing and an index. A patch across the date line stands in for the globe."""

    def __init__(self):
        super().__init__()
        self.unpublished = set()

    def answer(self, method, path, headers, body):
        pattern = r"/\d{8}/\d\dz/ifs/(0p1|0p25)/(oper|scda)/(\d{10})0000-(\d+)h-\2-fc(-sfc|-pl|)\.(index|grib2)"
        resolution, stream, stamp, step, kind, suffix = re.fullmatch(pattern, path).groups()
        run = _date(stamp)
        right_stream = "scda" if run % 12 and stamp < "20260512" else "oper"
        if run in self.unpublished or stream != right_stream or bool(kind) != (resolution == "0p1"):
            return 404, b""
        return 200, _open_data_files(0.1 if resolution == "0p1" else 0.25, run, int(step), kind)[suffix]


@cache
def _open_data_files(spacing, run, step, kind):
    grid = Grid(11, 179, spacing, spacing, round(2 / spacing) + 1, round(2 / spacing) + 1)
    world, data, index = atmosphere(grid, False), b"", []
    surface = [(name, Channel(CATALOGUE[ours])) for name, ours in OPEN_SURFACE.items()]
    aloft = [
        (name, Channel(CATALOGUE[name.replace("gh", "z")], level))
        for name in ("gh", "u", "v", "t", "q")
        for level in PAPER_LEVELS
    ]
    for name, channel in {"-sfc": surface, "-pl": aloft, "": aloft + surface}[kind]:
        keys = {"packingType": "grid_ccsds"} | ({"paramId": 156} if name == "gh" else {})
        with GribEncoder(channel, grid, 2, **keys) as encoder:
            if name in ("tp", "ssrd"):
                message = encoder.encode(running_total(world, name, run, step), run, step, 0)
            else:
                message = encoder.encode(
                    world.field(channel, run + step) / (GRAVITY if name == "gh" else 1), run, step
                )
        place = {"levtype": "pl", "levelist": str(channel.level)} if channel.level else {"levtype": "sfc"}
        index.append(
            {"type": "fc", "step": str(step), "param": name, **place, "_offset": len(data), "_length": len(message)}
        )
        data += message
    return {"grib2": data, "index": "\n".join(map(json.dumps, index)).encode()}


@dataclass(frozen=True)
class GaussianGrid:
    """Stands in for a `Grid` where the simulated atmosphere is sampled on Gaussian latitudes."""

    half_rows: int
    lat_step: float

    @property
    def latitudes(self):
        return np.array(list(eccodes.codes_get_gaussian_latitudes(self.half_rows)))

    @property
    def longitudes(self):
        return np.arange(4 * self.half_rows) * 90 / self.half_rows

    @property
    def shape(self):
        return 2 * self.half_rows, 4 * self.half_rows


class Ncar(StandIn):
    """GRIB 1 files under d113001's names. N48 stands in for N1280."""

    grid = GaussianGrid(48, 1.875)
    levels = (500, 850)

    def answer(self, method, path, headers, body):
        pattern = r"/(ec\.oper\.(an|fc)\.(pl|sfc))/(\d{6})/\1\.(\d{3})_(\d{3})_(\w+)\.regn1280(sc|uv)\.(\4\d+)\.grb"
        _, kind, levtype, _, table, number, name, wind, stamp = re.fullmatch(pattern, path).groups()
        number = int(number) + (0 if table == "128" else 1000 * int(table))
        assert (wind == "uv") == (name in "uv") and len(stamp) == (10 if levtype == "pl" else 8)
        return 200, _ncar_file(kind, number, self.levels if levtype == "pl" else (0,), _date(stamp))


@cache
def _ncar_file(kind, number, levels, time):
    gaussian, data = Ncar.grid, b""
    world, north = atmosphere(gaussian, False), gaussian.latitudes[0]
    frame = Grid(north, 0, 2 * north / (gaussian.shape[0] - 1), gaussian.lat_step, *gaussian.shape)
    for level in levels:
        channel = channel_of("param_id", number, level)
        with GribEncoder(channel, frame, dataRepresentationType=4, N=gaussian.half_rows) as encoder:
            if kind == "fc":
                pairs = [(run, step) for run in (time, time + 12) for step in (6, 12)]
                data += b"".join(
                    encoder.encode(running_total(world, channel.variable.parameter, *pair), *pair) for pair in pairs
                )
            else:
                times = [time] if level else range(time, time + 24, 6)
                data += b"".join(encoder.encode(world.field(channel, when), when) for when in times)
    return data


class Bucket(StandIn):
    """A folder over HTTP, as a public bucket serves it."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def answer(self, method, path, headers, body):
        file = self.folder / path.lstrip("/")
        return (200, file.read_bytes()) if file.is_file() else (404, b"")


def arco_dataset(grid, times, names, levels=PAPER_LEVELS):
    """As ARCO-ERA5 is: hourly, CDS names, statics along time, and no hint of how long accumulations are."""
    world, variables = atmosphere(grid, True), {}
    for variable in (CATALOGUE[name] for name in names):
        name = "geopotential_at_surface" if variable.name == "z_surface" else variable.cds_name
        channels = parse_channels([variable.name], levels, static=variable.static)
        if variable.accumulation_hours:
            values = np.float32([[world.hourly(variable.parameter, time)] for time in times])
        else:
            values = np.float32([[world.field(channel, time) for channel in channels] for time in times])
        data = xr.DataArray(
            values, dims=("time", "level", "latitude", "longitude"), attrs={"units": variable.units}
        )
        variables[name] = data if variable.on_levels else data.squeeze("level")
    axes = {
        "level": list(levels),
        "latitude": grid.latitudes.astype("f4"),
        "longitude": grid.longitudes.astype("f4"),
    }
    return xr.Dataset(variables, {"time": to_datetime64(times).astype("datetime64[ns]"), **axes})
