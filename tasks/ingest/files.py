"""The `files` source: GRIB, NetCDF and zarr that the user already has."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from baguan.storage.archive import Entry
from baguan.storage.errors import BaguanError
from baguan.storage.fingerprint import fingerprint
from baguan.storage.grid import Grid
from baguan.storage.variables import Channel
from baguan.tasks.ingest.fields import Scan
from baguan.tasks.ingest.geometry import UnusableGrid, archive_grid
from baguan.tasks.ingest.inventory import Inventory, origin_of
from baguan.tasks.ingest.raw import RawFile, scan_path
from baguan.tasks.ingest.settings import FilesSettings
from baguan.tasks.ingest.source import Deliveries, Source, Surroundings, Wanted
from baguan.tasks.ingest.user_files import matching
from baguan.tasks.reporter import Reporter

# Raise it when scans of the same file change.
_SCAN_VERSION = 3
_LONGEST_SHORT_FORECAST = 12


class FilesSource(Source):
    settings: FilesSettings

    def __init__(self, settings: FilesSettings, surroundings: Surroundings) -> None:
        super().__init__(settings, surroundings)
        self._empty_paths: list[str] = []

    def identity(self) -> dict[str, Any]:
        return {"source": "files", "name": self.settings.name}

    @cached_property
    def _files(self) -> list[RawFile]:
        paths: dict[Path, None] = {}
        for pattern in self.settings.paths:
            found = matching(pattern)
            # A run's own outputs may lie among its inputs, as under `paths: [.]`.
            own = [
                self.run.scratch,
                *(Path(self.run.root.url) / name for name in ("archives", "forecasts", "operations")),
            ]
            own = [folder for folder in own if not Path(pattern).is_relative_to(folder)]
            paths |= dict.fromkeys(path for path in found if not any(map(path.is_relative_to, own)))
            if not found:
                self._empty_paths.append(pattern)
        return [file for path in paths for file in self._scanned(path)]

    def _scanned(self, path: Path) -> list[RawFile]:
        """Scans are kept under the root for as long as the file stays untouched."""
        parts = sorted(part for part in path.rglob("*") if part.is_file()) if path.is_dir() else [path]
        stats = [(str(part.relative_to(path)), part.stat()) for part in parts]
        catalogue = [Channel(variable).to_json() for variable in self.run.recogniser.catalogue.values()]
        state = fingerprint(
            [
                _SCAN_VERSION,
                catalogue,
                self.run.recogniser.names,
                [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for _, s in stats],
            ]
        )
        scans, name = self.run.root / "scans", f"{fingerprint(str(path))}.json"
        known = scans.read_json(name)
        if known and known["state"] == state:
            return [
                RawFile(path, kind, member, known["token"], Scan.from_json(scan))
                for kind, member, scan in known["files"]
            ]
        files = scan_path(path, self.run.recogniser)
        if not files:
            return []
        if path.is_dir():  # A store may be terabytes, of which little is wanted.
            token = fingerprint([(part, s.st_size, s.st_mtime_ns) for part, s in stats])
        else:
            with path.open("rb") as stream:
                token = hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()
        for file in files:
            file.token = token
        # A failure to read may pass, as when the disk to which a zip is unpacked was full.
        unread = any(not parameter for file in files for parameter, _ in file.scan.problems)
        if not (self.run.read_only or unread):
            contents = [(file.format, file.member, file.scan.to_json()) for file in files]
            scans.write_json(name, {"state": state, "token": token, "files": contents})
        return files

    @cached_property
    def _grid(self) -> Grid:
        remembered = self.remembered_grid(self.settings.name)
        grids = self._grids_of(static=False) or ({} if remembered else self._grids_of(static=True))
        if len(grids) > 1:
            (one, here), (other, there) = list(grids.items())[:2]
            raise BaguanError(
                f"The {self.run.role} files are on different grids: {here} ({one}) and {there} ({other}). "
                "Remove one, or give an `area` and a `resolution` that both can serve."
            )
        if grids:
            grid = next(iter(grids))
            self.remember_grid(self.settings.name, grid)
            return grid
        if remembered:
            return remembered
        inventory = Inventory(self._files, Grid.whole_globe(90))
        raise self._absent([inventory.explain(channel, [], 1) for channel in self.run.wanted])

    def _grids_of(self, static: bool) -> dict[Grid, RawFile]:
        """The archive grids that the wanted fields imply, going by those in the periods if there are any."""
        channels = [channel for channel in self.run.wanted if channel.variable.static == static]
        keys = {(channel.variable.parameter, channel.level) for channel in channels}
        times = {time for channel in channels[:1] for time in self.run.wanted[channel].tolist()}
        found = {
            (file, field.geometry, field.time in times): None
            for file in self._files
            for field in file.scan.fields
            if (field.parameter, field.level) in keys
        }
        grids: dict[Grid, RawFile] = {}
        failure = None
        for file, geometry, _ in [place for place in found if place[2]] or found:
            try:
                own = file.scan.geometries[geometry].own_grid
                grids.setdefault(archive_grid(own, self.settings.area, self.settings.resolution), file)
            except UnusableGrid as error:
                failure = BaguanError(f"{file} {error}.")
            except BaguanError as error:
                failure = BaguanError(f"{file}: {error}")
        if failure and not grids:
            raise failure
        return grids

    def grid(self) -> Grid:
        return self._grid

    @cached_property
    def _inventory(self) -> Inventory:
        return Inventory(self._files, self._grid)

    def outdated(self, channel: Channel, stored: Mapping[int, Entry]) -> list[int]:
        changed = []
        for time, entry in stored.items():
            if terms := self._inventory.derive(channel, time):
                origin = origin_of(terms)
                if origin.token != entry.origin.token and origin.provisional <= entry.origin.provisional:
                    changed.append(time)
        return changed

    @property
    def is_empty(self) -> bool:
        return not self._files

    def offers(self, channel: Channel) -> bool:
        return any(self._inventory.derive(channel, time) for time in self._inventory.times(channel))

    def latest(self, channels: Sequence[Channel]) -> int | None:
        """The later steps of the newest forecast are not yet analyses."""
        if self.is_empty:
            return None
        inventory = self._inventory
        newest_first = sorted(
            (t for t in inventory.times(channels[0]) if t % self.run.step_hours == 0), reverse=True
        )
        whole = (time for time in newest_first if all(inventory.derive(channel, time) for channel in channels))
        if (newest := next(whole, None)) is None or channels[0].variable.accumulation_hours:
            return newest
        start = newest - (inventory.derive(channels[0], newest) or [])[0].copies[0].field.lead
        return start if all(inventory.derive(channel, start) for channel in channels) else newest

    def check(self, lacking: Wanted, reporter: Reporter) -> None:
        absent: list[str] = []
        gaps: list[str] = []
        longest_lead = 0
        for channel, times in lacking.items():
            derived = {time: self._inventory.derive(channel, time) for time in times.tolist()}
            if missing := [time for time, terms in derived.items() if terms is None]:
                explanation = self._inventory.explain(channel, missing, self.run.step_hours)
                (absent if len(missing) == len(self.run.wanted[channel]) else gaps).append(explanation)
            if not (channel.variable.static or channel.variable.accumulation_hours):
                leads = (terms[0].copies[0].field.lead for terms in derived.values() if terms)
                longest_lead = max(longest_lead, max(leads, default=0))
        if self.run.refreshing:  # It reports holes as it meets them.
            gaps = []
        if absent:
            raise self._absent(absent)
        if gaps and not self.settings.allow_gaps:
            raise self._absent(gaps, "Add the files, change `periods`, or set `allow_gaps: true` on the source.")
        for text in gaps:
            reporter.warn(f"Accepted as gaps: the {self.run.role} files have {text}.")
        for file in self._files if lacking else ():
            for reason in (reason for parameter, reason in file.scan.problems if not parameter):
                reporter.warn(f"{file} {reason}.")
        for pattern in self._empty_paths:
            reporter.warn(f"Nothing is at {pattern}; going on with the other files and the archive.")
        if longest_lead > _LONGEST_SHORT_FORECAST:
            reporter.warn(f"Forecasts up to +{longest_lead} h stand in for {self.run.role} analyses.")

    def _absent(self, explanations: list[str], cure: str = "") -> BaguanError:
        if not self._files:
            return BaguanError(
                f"No GRIB, NetCDF or zarr data at {', '.join(self.settings.paths)}. Check `{self.run.role}.paths`."
            )
        lines = [f"  {text}." for text in explanations[:6]]
        lines += [f"  and {len(explanations) - 6} more."] if len(explanations) > 6 else []
        lines += [f"  Nothing is at {pattern}." for pattern in self._empty_paths]
        cure = cure or "Add files that hold it, or change `variables`, `statics` or `periods`."
        return BaguanError("\n".join([f"The {self.run.role} files have", *lines, cure]))

    def deliver(self, lacking: Wanted, reporter: Reporter) -> Deliveries:
        try:
            yield self._inventory, lacking
        finally:
            self._inventory.close()
