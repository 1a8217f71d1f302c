"""An archive: fields on one grid in a zarr group, beside a ledger of which ones are complete.

zarr alone returns fill values for what is absent, so only the ledger says what is there. A ledger page
covers one channel over a run of whole shards, and is written after them.
"""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
import zarr

from baguan.storage.errors import BaguanError, DamagedData, NotReady, require_format
from baguan.storage.fingerprint import canonical_json, digest_field, fingerprint
from baguan.storage.folder import Folder
from baguan.storage.grid import Grid
from baguan.storage.lease import Lease
from baguan.storage.periods import Times, describe_times
from baguan.storage.variables import Channel
from baguan.storage.zarr_layout import MAX_TIMES_PER_SHARD, ORIGIN, ZarrLayout, open_array

FORMAT_VERSION = 1
# A static field is filed under this one time.
STATIC_TIME = ORIGIN
_DESCRIPTION = "archive.json"


class Origin(NamedTuple):
    """Where a field came from. `token` changes whenever the field would have to be made again."""

    token: str
    label: str
    provisional: bool = False


class Entry(NamedTuple):
    digest: str
    origin: Origin


class Archive:
    """Ledger pages are read once, so an instance sees one consistent state until `reload`."""

    def __init__(self, folder: Folder, grid: Grid, step_hours: int, attributes: dict[str, Any]) -> None:
        self.folder = folder
        self.grid = grid
        self.step_hours = step_hours
        self.attributes = attributes
        self.layout = ZarrLayout(grid, step_hours)
        self.data = folder / "data.zarr"
        self._pages: dict[tuple[str, int], dict[int, Entry]] = {}
        self._arrays: dict[str, zarr.Array] = {}

    @classmethod
    def open(cls, folder: Folder) -> "Archive | None":
        description = folder.read_json(_DESCRIPTION)
        if description is None:
            return None
        require_format(description.get("format"), FORMAT_VERSION, folder.url)
        return cls(folder, Grid(**description["grid"]), description["step_hours"], description["attributes"])

    def reload(self) -> None:
        self._pages.clear()
        self._arrays.clear()
        self.__dict__.pop("_description", None)

    @cached_property
    def _description(self) -> dict[str, Any]:
        empty = {"format": FORMAT_VERSION, "variables": {}, "levels": [], "length": 1}
        description = self.folder.read_json(_DESCRIPTION) or empty
        require_format(description.get("format"), FORMAT_VERSION, self.folder.url)
        return description

    def declare(self, channels: Sequence[Channel], last_time: int) -> None:
        """Make room for these channels up to a time. Call it before writing them."""
        with Lease(self.folder / "leases" / "layout") as lease:
            self.reload()
            known = self._description
            variables = {channel.variable.name: channel.variable for channel in channels}
            for name, variable in variables.items():
                if known["variables"].get(name, variable.units) != variable.units:
                    raise BaguanError(
                        f"{self.data.url} holds '{name}' in {known['variables'][name]}, not {variable.units}. "
                        "Give the new variable another name."
                    )
            new_levels = sorted({c.level for c in channels if c.level} - set(known["levels"]))
            wanted = {
                "format": FORMAT_VERSION,
                "grid": self.grid.to_json(),
                "step_hours": self.step_hours,
                "attributes": self.attributes,
                "variables": known["variables"] | {name: v.units for name, v in variables.items()},
                "levels": known["levels"] + new_levels,
                "length": max(known["length"], int(self.layout.index(last_time)) + 1),
            }
            axes = ["time", "latitude", "longitude", *(["level"] if wanted["levels"] else [])]
            metadata = ["zarr.json", *(f"{name}/zarr.json" for name in (*axes, *variables))]
            if wanted == known and all(map(self.data.exists, metadata)):
                return
            group = self._group("a")
            group.attrs.update({"Conventions": "CF-1.11", "baguan_format": FORMAT_VERSION, **self.attributes})
            self.layout.declare(group, variables.values(), wanted["levels"], wanted["length"])
            lease.check()
            self.folder.write_json(_DESCRIPTION, wanted)
            self.reload()

    def entry(self, channel: Channel, time: int) -> Entry | None:
        return self._page(channel, self._page_number(time)).get(time)

    def ledger(self, channel: Channel) -> dict[int, Entry]:
        """Every entry of a channel, in the order of time."""
        numbers = sorted(
            int(name.removesuffix(".json")) for name in (self.folder / "ledger" / channel.name).names()
        )
        return {time: entry for number in numbers for time, entry in sorted(self._page(channel, number).items())}

    def stored(self, channel: Channel, times: Times) -> dict[int, Entry]:
        """The entries among `times` whose shard is really there."""
        name = channel.variable.name
        if name not in self._description["variables"] or not self.data.exists(f"{name}/zarr.json"):
            return {}
        found: dict[int, Entry] = {}
        for shard, run in self.by_shard(times):
            entries = {time: entry for time in run if (entry := self.entry(channel, time))}
            if entries and self._shard_exists(channel, shard):
                found |= entries
        return found

    def digest(self, channel: Channel, times: Times) -> str:
        """Identifies the content of these fields, wherever it came from."""
        times = np.asarray(times).tolist()
        return fingerprint([times, [entry.digest for entry in self._entries(channel, times)]])

    def write(self, channel: Channel, times: Times, fields: np.ndarray, origins: Sequence[Origin]) -> None:
        """Store `fields` (time, rows, cols), adding to or replacing what is there."""
        position = {time: i for i, time in enumerate(np.asarray(times).tolist())}
        # Adding zero turns -0.0 into 0.0, and NaNs get one bit pattern, so that equal values digest equal.
        fields = np.where(np.isnan(fields), np.float32(np.nan), fields.astype(np.float32) + np.float32(0))
        for shard, run in self.by_shard(times):
            entries = {t: Entry(digest_field(fields[position[t]]), origins[position[t]]) for t in run}
            self._write_shard(channel, shard, entries, fields[[position[time] for time in run]])

    def _write_shard(self, channel: Channel, shard: int, new: dict[int, Entry], fields: np.ndarray) -> None:
        number, shard_times = self._page_number(next(iter(new))), self._shard_times(shard)
        with self._page_lease(channel, number) as lease:
            self._pages.pop((channel.name, number), None)
            page = self._page(channel, number)
            kept = [time for time in self.stored(channel, shard_times) if time not in new]
            # Whatever is about to change leaves the ledger first, so a kill cannot leave a false entry.
            if outdated := page.keys() & set(shard_times) - set(kept):
                page = {time: entry for time, entry in page.items() if time not in outdated}
                self._save_page(channel, number, page)
            block = np.full((len(shard_times), *self.grid.shape), np.nan, np.float32)
            if kept:
                block[self._offsets(kept)] = self._verified(channel, kept, leased=True)
            else:  # zarr reads a shard before it writes one, and would choke on a damaged one.
                self.data.delete(self._shard_key(channel, shard))
            block[self._offsets(list(new))] = fields
            # Opened afresh: with a stale shape, times that another run has appended would be cut off.
            self._arrays.pop(channel.variable.name, None)
            array, first = self._array(channel), shard * self.layout.times_per_shard
            if channel.variable.static:
                array[...] = block[0]
            else:
                block = block[: array.shape[0] - first]
                place: Any = (slice(first, first + len(block)), *self._level(channel))
                array[place] = block
            lease.check()
            self._save_page(channel, number, page | new)

    def read(self, channel: Channel, times: Times) -> np.ndarray:
        """(time, rows, cols), each field checked against its digest."""
        times = np.asarray(times).tolist()
        position = {time: i for i, time in enumerate(sorted(set(times)))}
        blocks = [self._verified(channel, run) for _, run in self.by_shard(list(position))]
        fields = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        return fields if list(position) == times else fields[[position[time] for time in times]]

    def read_window(self, channel: Channel, time: int, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Some rows and columns of one field, decoding only the tiles that hold them."""
        self._entries(channel, [time])
        window = self._decode(channel, (self.layout.index(time), *self._level(channel), rows, cols))
        if window is None or np.isnan(window).all():  # Damaged, absent, or only masked: the whole field tells.
            return self._verified(channel, [time])[0][np.ix_(rows, cols)]
        return window

    def _verified(self, channel: Channel, run: list[int], leased: bool = False) -> np.ndarray:
        entries = self._entries(channel, run)
        if channel.variable.static:
            fields = self._decode(channel, (slice(None), slice(None)))
            fields = None if fields is None else fields[None]
        else:
            indices = self.layout.index(np.array(run))
            fields = self._decode(channel, (slice(int(indices[0]), int(indices[-1]) + 1), *self._level(channel)))
            if fields is not None and len(fields) > len(run):
                fields = fields[indices - indices[0]]
        if fields is not None and [digest_field(field) for field in fields] == [e.digest for e in entries]:
            return fields
        if leased:
            self._condemn(channel, run)
        # A refresh may have swapped the shard between the reads of its index and of its tiles.
        with self._page_lease(channel, self._page_number(run[0])):
            self._arrays.pop(channel.variable.name, None)
            return self._verified(channel, run, leased=True)

    def _decode(self, channel: Channel, selection: Any) -> np.ndarray | None:
        array = self._array(channel)
        try:
            return np.asarray(array.oindex[selection])
        except (ValueError, RuntimeError):  # A checksum or the decompressor objects.
            return None

    def _condemn(self, channel: Channel, run: list[int]) -> NoReturn:
        """Strike a damaged shard from the ledger, so that the next run rebuilds it."""
        number = self._page_number(run[0])
        when = "" if channel.variable.static else f" at {describe_times(run, self.step_hours)}"
        what = f"{channel.name}{when} in {self.data.url}"
        expected = self._entries(channel, run)
        del self._pages[channel.name, number]
        page = self._page(channel, number)
        if [page.get(time) for time in run] != expected:
            raise DamagedData(f"Another run changed {what} while this one read it. Run the command again.")
        lost = set(self._shard_times(self.layout.index(run[0]) // self.layout.times_per_shard))
        self._save_page(channel, number, {time: entry for time, entry in page.items() if time not in lost})
        raise DamagedData(f"{what} is damaged or absent. `baguan run` will now rebuild it.")

    def _entries(self, channel: Channel, times: list[int]) -> list[Entry]:
        entries = [self.entry(channel, time) for time in times]
        if absent := [time for time, entry in zip(times, entries, strict=True) if entry is None]:
            when = "" if channel.variable.static else f" at {describe_times(absent, self.step_hours)}"
            raise NotReady(f"{self.data.url} has no {channel.name}{when}.")
        return [entry for entry in entries if entry]

    def by_shard(self, times: Times) -> Iterator[tuple[int, list[int]]]:
        ordered = np.sort(np.asarray(times, dtype=np.int64))
        shards, first = np.unique(self.layout.index(ordered) // self.layout.times_per_shard, return_index=True)
        for shard, run in zip(shards.tolist(), np.split(ordered, first[1:]), strict=False):
            yield shard, run.tolist()

    def _shard_times(self, shard: int) -> range:
        hours = self.layout.times_per_shard * self.step_hours
        return range(ORIGIN + shard * hours, ORIGIN + (shard + 1) * hours, self.step_hours)

    def _offsets(self, times: list[int]) -> np.ndarray:
        return self.layout.index(np.array(times)) % self.layout.times_per_shard

    def _level(self, channel: Channel) -> tuple[int, ...]:
        return () if channel.level is None else (self._description["levels"].index(channel.level),)

    def _shard_exists(self, channel: Channel, shard: int) -> bool:
        if channel.level is not None and channel.level not in self._description["levels"]:
            return False
        return self.data.exists(self._shard_key(channel, shard))

    def _shard_key(self, channel: Channel, shard: int) -> str:
        leading = () if channel.variable.static else (shard, *self._level(channel))
        return "/".join(map(str, (channel.variable.name, "c", *leading, 0, 0)))

    def _group(self, mode: Any) -> zarr.Group:
        options = self.data.storage_options or None
        return zarr.open_group(self.data.url, mode=mode, storage_options=options, use_consolidated=False)

    def _array(self, channel: Channel) -> zarr.Array:
        name = channel.variable.name
        if name not in self._arrays:
            try:
                self._arrays[name] = open_array(self._group("r+"), name)
            except (KeyError, FileNotFoundError) as error:
                raise NotReady(f"{self.data.url} has lost '{name}'. `baguan run` rebuilds it.") from error
        return self._arrays[name]

    def _page_number(self, time: int) -> int:
        return self.layout.index(time) // MAX_TIMES_PER_SHARD

    def _page_lease(self, channel: Channel, number: int) -> Lease:
        return Lease(self.folder / "leases" / f"{channel.name}-{number}")

    def _page(self, channel: Channel, number: int) -> dict[int, Entry]:
        key = (channel.name, number)
        if key not in self._pages:
            try:
                rows = json.loads(self.folder.read(f"ledger/{channel.name}/{number}.json"))
                self._pages[key] = {time: Entry(digest, Origin(*origin)) for time, digest, *origin in rows}
            except (FileNotFoundError, ValueError, TypeError):  # An unreadable page vouches for nothing.
                self._pages[key] = {}
        return self._pages[key]

    def _save_page(self, channel: Channel, number: int, page: dict[int, Entry]) -> None:
        rows = [[time, entry.digest, *entry.origin] for time, entry in sorted(page.items())]
        self.folder.write(f"ledger/{channel.name}/{number}.json", canonical_json(rows).encode())
        self._pages[channel.name, number] = page
