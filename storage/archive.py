"""An archive: fields on one grid in a zarr group, beside a ledger of which ones are complete.

zarr alone returns fill values for what is absent, so only the ledger says what is there. A ledger page
covers one channel over a run of whole shards, and is written after them.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import zarr

from baguan.storage.errors import BaguanError, DamagedData, NotReady, require_format
from baguan.storage.fingerprint import canonical_json, digest_bytes, digest_field, fingerprint
from baguan.storage.folder import Folder
from baguan.storage.grid import Grid
from baguan.storage.lease import Lease
from baguan.storage.periods import ORIGIN, Times, describe_times
from baguan.storage.shards import BrokenShard, ReadRange
from baguan.storage.threads import overlapped
from baguan.storage.variables import Channel, Variable
from baguan.storage.zarr_layout import MAX_TIMES_PER_SHARD, ZarrLayout

FORMAT_VERSION = 1
# A static field is filed under this one time.
STATIC_TIME = ORIGIN
_DESCRIPTION = "archive.json"


class Origin(NamedTuple):
    """Where a field came from. `token` changes whenever the field would have to be made again."""

    token: str
    label: str
    provisional: bool = False

    @property
    def lead(self) -> int:
        """In hours, if the field is a forecast, as the label then says."""
        match = self.label.endswith("h") and re.search(r" \+(\d+)h$", self.label)
        return int(match[1]) if match else 0


class Entry(NamedTuple):
    digest: str
    origin: Origin


def _canonical(field: np.ndarray) -> np.ndarray:
    """Without -0.0, and with one bit pattern for NaN, so that equal values digest equal."""
    field = np.ascontiguousarray(field, np.float32)
    lowest = field.min()
    # As an integer, -0.0 is the lowest there is. Looking for it takes far less than a copy does.
    if lowest > 0 or not (np.isnan(lowest) or field.view(np.int32).min() == -(2**31)):
        return field
    field = field + np.float32(0)
    if np.isnan(lowest):
        field[np.isnan(field)] = np.nan
    return field


class Archive:
    """Ledger pages are read once, so an instance sees one consistent state until `reload`."""

    def __init__(self, folder: Folder, grid: Grid, step_hours: int, attributes: dict[str, Any]) -> None:
        self.folder = folder
        self.grid = grid
        self.step_hours = step_hours
        self.attributes = attributes
        self.layout = ZarrLayout(grid, step_hours, str(attributes.get("data")).startswith("synthetic"))
        self.data = folder / "data.zarr"
        self._pages: dict[tuple[str, int], dict[int, Entry]] = {}
        # Each of 82 super-resolution models asks for the same digests of all 82 channels.
        self._digests: dict[tuple[str, str], str] = {}
        self._struck: dict[tuple[Channel, int], str] = {}

    @classmethod
    def open(cls, folder: Folder) -> "Archive | None":
        description = folder.read_json(_DESCRIPTION)
        if description is None:
            return None
        require_format(description.get("format"), FORMAT_VERSION, folder.url)
        return cls(folder, Grid(**description["grid"]), description["step_hours"], description["attributes"])

    def reload(self) -> None:
        self._pages.clear()
        self._digests = {}
        with contextlib.suppress(AttributeError):
            del self._description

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

    def attributes_of(self, variable: str) -> dict[str, Any] | None:
        """Of a variable's array, or None if there is none."""
        if variable not in self._description["variables"]:
            return None
        stored = self.data.read_json(f"{variable}/zarr.json") or {}
        return {"units": self._description["variables"][variable]} | stored.get("attributes", {})

    def drop(self, variable: str) -> None:
        """Remove a variable on all levels, its ledger first, so that a kill leaves nothing vouched for."""
        with Lease(self.folder / "leases" / "layout"):
            self.reload()
            for channel in self.channels():
                if channel.variable.name == variable:
                    (self.folder / "ledger" / channel.name).delete_all()
            (self.data / variable).delete_all()
            kept = {name: units for name, units in self._description["variables"].items() if name != variable}
            self.folder.write_json(_DESCRIPTION, self._description | {"variables": kept})
            self.reload()

    def channels(self) -> list[Channel]:
        """All that it has room for, as far as reading them needs to know."""
        channels = []
        for name in (self.folder / "ledger").names():
            base, _, level = (name, "", "") if name in self._description["variables"] else name.rpartition("_")
            dimensions = (self.data.read_json(f"{base}/zarr.json") or {}).get("dimension_names", ["time"])
            variable = Variable(base, base, self._description["variables"][base], static="time" not in dimensions)
            channels.append(Channel(variable, int(level) if level else None))
        return channels

    def entry(self, channel: Channel, time: int) -> Entry | None:
        return self._page(channel, self._page_number(time)).get(time)

    def listed(self, channel: Channel, times: Times) -> dict[int, Entry]:
        """The entries among `times`, by the ledger alone."""
        times = np.asarray(times, np.int64)
        numbers = (self.layout.index(times) // MAX_TIMES_PER_SHARD).tolist()
        pages = {number: self._page(channel, number) for number in set(numbers)}
        return {
            t: entry for t, number in zip(times.tolist(), numbers, strict=True) if (entry := pages[number].get(t))
        }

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
        listed = self.listed(channel, np.sort(np.asarray(times, np.int64)))
        shards = (self.layout.index(np.array(list(listed), np.int64)) // self.layout.times_per_shard).tolist()
        distinct = list(dict.fromkeys(shards))
        there = dict(zip(distinct, overlapped(partial(self._shard_exists, channel), distinct), strict=True))
        return {time: entry for (time, entry), shard in zip(listed.items(), shards, strict=True) if there[shard]}

    def digest(self, channel: Channel, times: Times) -> str:
        """Identifies the content of these fields, wherever it came from."""
        times, known = np.asarray(times, np.int64), self._digests
        if (key := (channel.name, digest_bytes(times.tobytes()))) not in known:
            hours = times.tolist()
            known[key] = fingerprint([hours, [entry.digest for entry in self._entries(channel, hours)]])
        return known[key]

    def write(
        self, channel: Channel, times: Times, fields: Iterable[np.ndarray], origins: Sequence[Origin]
    ) -> None:
        """Store `fields`, each (rows, cols), adding to or replacing what is there."""
        given = dict(
            zip(np.asarray(times).tolist(), zip(map(_canonical, fields), origins, strict=True), strict=True)
        )
        for shard, run in self.by_shard(times):
            entries = {time: Entry(digest_field(given[time][0]), given[time][1]) for time in run}
            self._write_shard(channel, shard, entries, {time: given[time][0] for time in run})

    def _write_shard(
        self, channel: Channel, shard: int, new: dict[int, Entry], fields: dict[int, np.ndarray]
    ) -> None:
        number, shard_times = self._page_number(next(iter(new))), self._shard_times(shard)
        with self._page_lease(channel, number) as lease:
            page = self._read_page(channel, number)
            self._pages[channel.name, number], self._digests = page, {}
            kept = [time for time in self.stored(channel, shard_times) if time not in new]
            # Whatever is about to change leaves the ledger first, so a kill cannot leave a false entry.
            if outdated := page.keys() & set(shard_times) - set(kept):
                page = {time: entry for time, entry in page.items() if time not in outdated}
                self._save_page(channel, number, page)
            if kept:
                old = np.empty((len(kept), *self.grid.shape), np.float32)
                self._read_verified(channel, kept, old, leased=True)
                fields = fields | dict(zip(kept, old, strict=True))
            by_offset = dict(zip(self._offsets(list(fields)), fields.values(), strict=True))
            content = self.layout.codec(channel.variable.static).encode(by_offset)
            self.data.write(self._shard_key(channel, shard), content)
            lease.check()
            self._save_page(channel, number, page | new)

    def link(self, donor: "Archive", channel: Channel, run: list[int]) -> bool:
        """Take the shard of these times from an archive of the same layout, without copying its bytes.

        False if this one has such a shard already. So one that was found damaged is never linked again, but copied,
        which checks the donor's.
        """
        number, shard = self._page_number(run[0]), int(self.layout.index(run[0])) // self.layout.times_per_shard
        entries = donor.stored(channel, self._shard_times(shard))
        with self._page_lease(channel, number) as lease:
            page = self._read_page(channel, number)
            if page.keys() & set(self._shard_times(shard)):
                return False
            if not self.data.link(self._shard_key(channel, shard), donor.data, donor._shard_key(channel, shard)):
                return False
            lease.check()
            self._save_page(channel, number, page | entries)
        return True

    def read(self, channel: Channel, times: Times, out: np.ndarray | None = None) -> np.ndarray:
        """(time, rows, cols), each field checked against its digest."""
        times = np.asarray(times, dtype=np.int64)
        out = np.empty((len(times), *self.grid.shape), np.float32) if out is None else out
        shards = self.layout.index(times) // self.layout.times_per_shard
        for shard in np.unique(shards):
            own = np.flatnonzero(shards == shard)
            if own[-1] - own[0] + 1 == len(own):
                self._read_verified(channel, times[own].tolist(), out[own[0] : own[-1] + 1])
            else:
                out[own] = self.read(channel, times[own])
        return out

    def read_window(self, channel: Channel, time: int, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Some rows and columns of one field, decoding only the tiles that hold them."""
        self._entries(channel, [time])
        try:
            with self._ranges(channel, time) as read:
                return self.layout.codec(False).decode_window(read, self._offsets([time])[0], rows, cols)
        except (BrokenShard, FileNotFoundError):
            return self.read(channel, [time])[0][np.ix_(rows, cols)]

    def _ranges(self, channel: Channel, time: int) -> contextlib.AbstractContextManager[ReadRange]:
        shard = self.layout.index(time) // self.layout.times_per_shard
        return self.data.ranges_of(self._shard_key(channel, shard))

    def _read_verified(self, channel: Channel, run: list[int], out: np.ndarray, leased: bool = False) -> None:
        expected = [entry.digest for entry in self._entries(channel, run)]
        with contextlib.suppress(BrokenShard, FileNotFoundError), self._ranges(channel, run[0]) as read:
            self.layout.codec(channel.variable.static).decode(read, self._offsets(run), out)
            if [digest_field(field) for field in out] == expected:
                return
        if leased:
            self._condemn(channel, sorted(set(run)))
        # A refresh may have swapped the shard between the reads of its index and of its tiles.
        with self._page_lease(channel, self._page_number(run[0])):
            self._read_verified(channel, run, out, leased=True)

    def _condemn(self, channel: Channel, run: list[int]) -> NoReturn:
        """Strike a damaged shard from the ledger, so that the next run rebuilds it."""
        number = self._page_number(run[0])
        when = "" if channel.variable.static else f" at {describe_times(run, self.step_hours)}"
        what = f"{channel.name}{when} in {self.data.url}"
        expected = self._entries(channel, run)
        page = self._read_page(channel, number)
        if [page.get(time) for time in run] != expected:
            raise DamagedData(f"Another run changed {what} while this one read it. Run the command again.")
        lost = set(self._shard_times(self.layout.index(run[0]) // self.layout.times_per_shard))
        message = f"{what} is damaged or absent. `baguan run` will now rebuild it."
        self._struck |= {(channel, time): message for time in lost & page.keys()}
        self._save_page(channel, number, {time: entry for time, entry in page.items() if time not in lost})
        raise DamagedData(message)

    def _entries(self, channel: Channel, times: list[int]) -> list[Entry]:
        entries = self.listed(channel, times)
        if absent := [time for time in times if time not in entries]:
            if message := self._struck.get((channel, absent[0])):  # By another thread, a moment ago.
                raise DamagedData(message)
            when = "" if channel.variable.static else f" at {describe_times(absent, self.step_hours)}"
            raise NotReady(f"{self.data.url} has no {channel.name}{when}.")
        return [entries[time] for time in times]

    def by_shard(self, times: Times) -> Iterator[tuple[int, list[int]]]:
        ordered = np.sort(np.asarray(times, dtype=np.int64))
        shards, first = np.unique(self.layout.index(ordered) // self.layout.times_per_shard, return_index=True)
        for shard, run in zip(shards.tolist(), np.split(ordered, first[1:]), strict=False):
            yield shard, run.tolist()

    def _shard_times(self, shard: int) -> range:
        hours = self.layout.times_per_shard * self.step_hours
        return range(ORIGIN + shard * hours, ORIGIN + (shard + 1) * hours, self.step_hours)

    def _offsets(self, times: list[int]) -> list[int]:
        return (self.layout.index(np.array(times)) % self.layout.times_per_shard).tolist()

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

    def _page_number(self, time: int) -> int:
        return self.layout.index(time) // MAX_TIMES_PER_SHARD

    def _page_lease(self, channel: Channel, number: int) -> Lease:
        return Lease(self.folder / "leases" / f"{channel.name}-{number}")

    def _page(self, channel: Channel, number: int) -> dict[int, Entry]:
        key = (channel.name, number)
        if key not in self._pages:
            # Not overwritten: another thread may have saved a newer page while this one was read.
            self._pages.setdefault(key, self._read_page(channel, number))
        return self._pages[key]

    def _read_page(self, channel: Channel, number: int) -> dict[int, Entry]:
        try:
            rows = json.loads(self.folder.read(f"ledger/{channel.name}/{number}.json"))
            return {time: Entry(digest, Origin(*origin)) for time, digest, *origin in rows}
        except (FileNotFoundError, ValueError, TypeError):  # An unreadable page vouches for nothing.
            return {}

    def _save_page(self, channel: Channel, number: int, page: dict[int, Entry]) -> None:
        rows = [[time, entry.digest, *entry.origin] for time, entry in sorted(page.items())]
        self.folder.write(f"ledger/{channel.name}/{number}.json", canonical_json(rows).encode())
        self._pages[channel.name, number], self._digests = page, {}
