"""How an archive's zarr group is laid out: axes, shards, tiles and codecs."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from baguan.storage.grid import Grid
from baguan.storage.periods import ORIGIN
from baguan.storage.shards import ShardCodec
from baguan.storage.variables import Variable

MAX_TIMES_PER_SHARD = 512
_SHARD_BYTES = 20e6
_CHUNK_BYTES = 250e3
_TILE_POINTS = 256
_LARGE_POINTS = 100_000

COORDINATE_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "time": {"standard_name": "time", "axis": "T"},
    "level": {"standard_name": "air_pressure", "units": "hPa", "positive": "down", "axis": "Z"},
    "latitude": {"standard_name": "latitude", "units": "degrees_north", "axis": "Y"},
    "longitude": {"standard_name": "longitude", "units": "degrees_east", "axis": "X"},
}


def _power_of_two_within(value: float, most: int) -> int:
    return min(most, 2 ** max(0, math.floor(math.log2(value))))


@dataclass(frozen=True)
class ZarrLayout:
    grid: Grid
    step_hours: int
    synthetic: bool = False

    @property
    def times_per_shard(self) -> int:
        return _power_of_two_within(_SHARD_BYTES / (4 * math.prod(self.grid.shape)), MAX_TIMES_PER_SHARD)

    def codec(self, static: bool) -> ShardCodec:
        """Large real fields take LZ4, which reads three times as fast as Zstandard and is a sixth larger."""
        rows, cols = (math.ceil(size / math.ceil(size / _TILE_POINTS)) for size in self.grid.shape)
        times = 1 if static else self.times_per_shard
        compact = self.synthetic or math.prod(self.grid.shape) < _LARGE_POINTS
        times_per_chunk = _power_of_two_within(_CHUNK_BYTES / (4 * rows * cols), times)
        return ShardCodec(self.grid.shape, (rows, cols), times, times_per_chunk, "zstd" if compact else "lz4")

    def index(self, time: Any) -> Any:
        return (time - ORIGIN) // self.step_hours

    def declare(self, group: zarr.Group, variables: Iterable[Variable], levels: list[int], length: int) -> None:
        """Create or grow the arrays. Repeating it, also after a kill half way, is harmless."""
        axes = {
            "time": np.arange(length, dtype=np.int64) * self.step_hours,
            "latitude": self.grid.latitudes,
            "longitude": self.grid.longitudes,
        }
        if levels:
            axes["level"] = np.array(levels, dtype=np.int32)
        clock = {"units": "hours since 1940-01-01 00:00:00", "calendar": "proleptic_gregorian"}
        for name, values in axes.items():
            if name not in group:
                group.create_array(
                    name,
                    shape=values.shape,
                    dtype=values.dtype,
                    chunks=(2**18 if name == "time" else 2**13,),
                    dimension_names=[name],
                    attributes=COORDINATE_ATTRIBUTES[name] | (clock if name == "time" else {}),
                )
            axis = open_array(group, name)
            axis.resize(values.shape)
            axis[:] = values
        for variable in variables:
            if variable.name not in group:
                self._create(group, variable)
        for _, array in group.arrays():
            dimensions = array.metadata.dimension_names  # type: ignore[union-attr]
            shape = tuple(len(axes[str(name)]) for name in dimensions or ())
            if array.shape != shape:
                array.resize(shape)
        consolidate(group.store)

    def _create(self, group: zarr.Group, variable: Variable) -> None:
        codec = self.codec(variable.static)
        tile, counts = codec.tile, codec.counts[1:]
        # Each axis: its name, chunk size and shard size.
        axes = [("latitude", tile[0], tile[0] * counts[0]), ("longitude", tile[1], tile[1] * counts[1])]
        if variable.on_levels:
            axes.insert(0, ("level", 1, 1))
        if not variable.static:
            axes.insert(0, ("time", codec.times_per_chunk, codec.times))
        names, chunks, shards = zip(*axes, strict=True)
        group.create_array(
            variable.name,
            shape=(*[0] * (len(axes) - 2), *self.grid.shape),
            dtype="float32",
            chunks=chunks,
            shards=shards,
            fill_value=np.nan,
            # Fields that were packed or rounded have idle low bits, which only a shuffle of bits gathers.
            compressors=[BloscCodec(cname=codec.compressor, clevel=1, shuffle="bitshuffle"), Crc32cCodec()],
            dimension_names=names,
            attributes=variable.attributes(),
        )


def open_array(group: zarr.Group, name: str) -> zarr.Array:
    array = group[name]
    assert isinstance(array, zarr.Array)
    return array


def consolidate(store: Any) -> None:
    """Only for xarray's benefit, which warns otherwise. Baguan itself never reads the consolidated copy."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        zarr.consolidate_metadata(store)
