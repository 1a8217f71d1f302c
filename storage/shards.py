"""Encoding and decoding zarr's shards: Blosc tiles with checksums, followed by their index.

The bytes are what zarr's own sharding codec reads and writes. Going through it costs more for each tile
than the decompression does, and holds the interpreter's lock meanwhile.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import google_crc32c
import numpy as np
from numcodecs import blosc

# Shards are spread over threads instead; Blosc's own pool admits one caller at a time.
blosc.use_threads = False

_ABSENT = 2**64 - 1
# From a start and an end, as a slice has them, to those bytes of the shard.
ReadRange = Callable[[int, int | None], bytes]


class BrokenShard(Exception):
    pass


def _sealed(data: bytes) -> list[bytes]:
    return [data, google_crc32c.value(data).to_bytes(4, "little")]


def _unsealed(sealed: memoryview) -> bytes:
    data = bytes(sealed[:-4])
    if len(sealed) < 4 or _sealed(data)[1] != sealed[-4:]:
        raise BrokenShard
    return data


@dataclass(frozen=True)
class ShardCodec:
    """A shard holds `times` fields of `shape`, in chunks of `times_per_chunk` fields of one `tile`."""

    shape: tuple[int, int]
    tile: tuple[int, int]
    times: int
    times_per_chunk: int
    compressor: Literal["lz4", "zstd"]

    @property
    def counts(self) -> tuple[int, int, int]:
        down, across = (math.ceil(size / tile) for size, tile in zip(self.shape, self.tile, strict=True))
        return self.times // self.times_per_chunk, down, across

    def _area(self, down: int, across: int) -> tuple[slice, slice]:
        rows, cols = self.tile
        return slice(down * rows, (down + 1) * rows), slice(across * cols, (across + 1) * cols)

    def encode(self, fields: Mapping[int, np.ndarray]) -> memoryview:
        """From float32 fields by their offset in the shard. The others read as NaN."""
        index, size = np.full((*self.counts, 2), _ABSENT, "<u8"), 0
        chunk = np.empty((self.times_per_chunk, *self.tile), "<f4")
        # Only the part that is written ever takes memory.
        most = math.prod(self.counts) * (chunk.nbytes + blosc.MAX_OVERHEAD + 4) + index.nbytes + 4
        content = np.empty(most, np.uint8).data

        def append(data: bytes) -> int:
            nonlocal size
            for part in _sealed(data):
                content[size : size + len(part)] = part
                size += len(part)
            return len(data) + 4

        for group in sorted({offset // self.times_per_chunk for offset in fields}):
            for down, across in np.ndindex(self.counts[1:]):
                area = self._area(down, across)
                for offset, place in enumerate(chunk, start=group * self.times_per_chunk):
                    tile = fields[offset][area] if offset in fields else place[:0, :0]
                    if tile.shape != self.tile:
                        place.fill(np.nan)
                    place[: tile.shape[0], : tile.shape[1]] = tile
                packed = blosc.compress(chunk, self.compressor.encode(), 1, blosc.BITSHUFFLE)
                index[group, down, across] = size, append(packed)
        append(index.tobytes())
        return content[:size]

    def _chunks(
        self, read: ReadRange, keys: Iterable[tuple[int, ...]]
    ) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
        """Chunks that lie side by side are fetched in one read."""
        raw_index = _unsealed(memoryview(read(-(16 * math.prod(self.counts) + 4), None)))
        if len(raw_index) != 16 * math.prod(self.counts):
            raise BrokenShard
        index = np.frombuffer(raw_index, "<u8").reshape(*self.counts, 2)
        runs: list[list[tuple[int, int, tuple[int, ...]]]] = []
        for (start, size), key in sorted((index[key].tolist(), key) for key in keys):
            if start == _ABSENT:
                raise BrokenShard
            if not runs or runs[-1][-1][1] != start:
                runs.append([])
            runs[-1].append((start, start + size, key))
        for run in runs:
            first = run[0][0]
            data = memoryview(read(first, run[-1][1]))
            for start, end, key in run:
                chunk = np.empty((self.times_per_chunk, *self.tile), "<f4")
                blosc.decompress(_unsealed(data[start - first : end - first]), chunk)
                yield key, chunk

    def decode(self, read: ReadRange, offsets: Sequence[int], out: np.ndarray) -> None:
        """Into `out` (offsets, rows, cols)."""
        wanted: dict[int, list[tuple[np.ndarray, int]]] = {}
        for field, offset in zip(out, offsets, strict=True):
            group, place = divmod(offset, self.times_per_chunk)
            wanted.setdefault(group, []).append((field, place))
        keys = itertools.product(wanted, *map(range, self.counts[1:]))
        for (group, down, across), chunk in self._chunks(read, keys):
            for field, place in wanted[group]:
                target = field[self._area(down, across)]
                target[:] = chunk[place, : target.shape[0], : target.shape[1]]

    def decode_window(self, read: ReadRange, offset: int, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """(len(rows), len(cols)) of one field, from only the tiles that hold them."""
        group, place = divmod(offset, self.times_per_chunk)
        (downs, rows), (acrosses, cols) = np.divmod(rows, self.tile[0]), np.divmod(cols, self.tile[1])
        keys = [(group, down, across) for down in set(downs.tolist()) for across in set(acrosses.tolist())]
        window = np.empty((len(rows), len(cols)), np.float32)
        for (_, down, across), chunk in self._chunks(read, keys):
            own = downs == down, acrosses == across
            window[np.ix_(*own)] = chunk[place].take(rows[own[0]], axis=0).take(cols[own[1]], axis=1)
        return window
