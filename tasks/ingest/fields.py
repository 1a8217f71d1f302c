"""What a scan finds in a raw file, whatever its format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from baguan.storage.variables import Catalogue, Variable, named_channel
from baguan.tasks.ingest.geometry import Geometry

ENSEMBLE = "holds ensemble members, not one analysis"
MONTHLY = "holds monthly or other time means, not values at one time"


class Field(NamedTuple):
    """One horizontal field. An accumulation covers the hours from `start` to `time`."""

    parameter: str
    level: int | None
    time: int | None
    start: int | None
    lead: int
    provisional: bool
    units: str
    geometry: int
    locator: tuple[Any, ...]


@dataclass
class Scan:
    """`problems` pairs a parameter, or "" for the whole file, with why some of it cannot be used."""

    geometries: list[Geometry] = field(default_factory=list)
    fields: list[Field] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)

    def refuse(self, parameter: str, reason: str) -> None:
        if (parameter, reason) not in self.problems:
            self.problems.append((parameter, reason))

    def to_json(self) -> dict[str, Any]:
        geometries = [[g.latitudes, g.longitudes, g.reduced_rows] for g in self.geometries]
        return {"geometries": geometries, "fields": self.fields, "problems": self.problems}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Scan":
        return cls(
            [Geometry(tuple(a), tuple(b), tuple(map(tuple, rows))) for a, b, rows in stored["geometries"]],
            [Field._make([*row[:-1], tuple(row[-1])]) for row in stored["fields"]],
            [(parameter, reason) for parameter, reason in stored["problems"]],
        )


class Match(NamedTuple):
    """`level` and `hours` are set where the name itself gives them, as `z_500` and `tp6h` do."""

    variable: Variable
    level: int | None = None
    hours: int | None = None


# Other parameters that are a catalogue variable in other units: heights, and the WMO's GRIB 2 definitions.
_OTHER_IDS = {156: "z", 162051: "z_surface", 228002: "z_surface", 228228: "tp1h", 228164: "tcc", 3073: "lcc"}
_OTHER_IDS |= {260074: "msl"}
_OTHER_NAMES = {"gh": "z", "zg": "z", "geopotential_height": "z", "tp": "tp1h"}
_NAMED_PERIODS = {"total_precipitation_6hr": "tp6h", "total_precipitation_1hr": "tp1h"}


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")


class Recogniser:
    """Tells which variable a file means by a name or an ECMWF parameter id."""

    def __init__(self, catalogue: Mapping[str, Variable]) -> None:
        self.catalogue = catalogue
        # The user's own, which overrule all others. They decide what is read from a file, as the catalogue does.
        self.names = catalogue.names if isinstance(catalogue, Catalogue) else {}
        self._ids = {number: catalogue[name] for number, name in _OTHER_IDS.items()}
        self._names = {alias: Match(catalogue[name]) for alias, name in _OTHER_NAMES.items()}
        # Reversed, so that `z` and not `z_surface` owns their shared id and name.
        for variable in reversed(list(catalogue.values())):
            if variable.param_id:
                self._ids[variable.param_id] = variable
            for name in (variable.name, variable.long_name, variable.cds_name or "", *variable.aliases):
                self._names[_plain(name)] = Match(variable)
        self._names.pop("", None)
        periods = _NAMED_PERIODS | {v.name: v.name for v in catalogue.values() if v.accumulates}
        for alias, name in periods.items():
            self._names[alias] = Match(catalogue[name], hours=catalogue[name].accumulation_hours)
        for name, ours in self.names.items():
            channel = named_channel(ours, catalogue)
            self._names[_plain(name)] = Match(channel.variable, channel.level)

    def by_id(self, param_id: int) -> Match | None:
        return Match(self._ids[param_id]) if param_id in self._ids else None

    def by_name(self, name: str) -> Match | None:
        name = _plain(name)
        if name in self._names:
            return self._names[name]
        parts = re.fullmatch(r"([a-z_]+?)_?(\d{2,4})", name)
        if parts and (base := self._names.get(parts[1])) and base.variable.on_levels:
            return Match(base.variable, level=int(parts[2]))
        return None
