"""What a config has on show under its root: models, reports and forecasts. Nothing else can be reached through
it."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from baguan.storage.folder import Folder
from baguan.storage.outputs import Output
from baguan.storage.projects import projects_of
from baguan.storage.usage import Uses
from baguan.tasks.forecast.promotion import Promotions

FORECASTS = "forecasts"
_START = r"\d{4}-\d\d-\d\dT\d\d"


def forecast_prefix(name: str) -> str:
    """Of the files of a config's forecasts on request."""
    return re.sub(r"[^\w.-]", "_", name) + "-"


class Published(NamedTuple):
    """`files` are by their addresses within the results, and `page` is one of those."""

    start: str
    model: str
    scheduled: bool
    page: str | None
    files: list[str]


@dataclass(frozen=True)
class Results:
    root: Folder
    name: str

    @property
    def operations(self) -> Folder:
        return Promotions(self.root, self.name).folder

    def _places(self) -> set[str]:
        projects = (project for project in projects_of(self.root) if project.name == self.name)
        return {place for project in projects for place in Uses(project.folder(self.root)).places()}

    def reports(self) -> list[dict[str, Any]]:
        """Newest first, each with its `address`, `date` and `model`, or the name of its `study`."""
        found = []
        for place in (place for place in self._places() if place.startswith("report/")):
            if manifest := (output := Output(self.root / place, place)).manifest():
                inputs, page = (
                    manifest["inputs"],
                    next(name for name in manifest["files"] if name.endswith(".html")),
                )
                about = {"model": inputs.get("subject", {}).get("model"), "study": inputs.get("study")}
                found.append(about | {"address": f"{place}/{page}", "date": output.finished_at()})
        return sorted(found, key=lambda one: one["date"], reverse=True)

    def models(self) -> list[dict[str, Any]]:
        """Newest first, each with its `id`, its `date` and whether it is `promoted`."""
        from baguan.tasks.graph.models import stored_models  # PyTorch takes seconds to import.

        places, promotions = self._places(), Promotions(self.root, self.name)
        history = promotions.history()
        dates = {name: self.root.fs.modified(promotions.location(name)) for name in history}
        for name, stored in stored_models(self.root).items():
            if "/".join(stored.output.folder.url.split("/")[-2:]) in places:
                dates[name] = stored.output.finished_at()
        ordered = sorted(dates, key=dates.__getitem__, reverse=True)
        return [{"id": name, "date": dates[name], "promoted": [name] == history[-1:]} for name in ordered]

    def _requested(self) -> dict[str, list[str]]:
        """The files of each forecast that was made on request, by their common stem."""
        pattern, stems = (
            rf"({re.escape(forecast_prefix(self.name))}{_START}-\d+h(-[0-9a-f]+)?)\.(nc|html)",
            defaultdict(list),
        )
        for name in (self.root / FORECASTS).names():
            if match := re.fullmatch(pattern, name):
                stems[match[1]].append(name)
        return stems

    def _scheduled(self, start: str) -> dict[str, Any] | None:
        """Its note, which appears last."""
        return (
            (self.operations / FORECASTS / start).read_json("forecast.json")
            if re.fullmatch(_START, start)
            else None
        )

    def forecasts(self, first: int, count: int) -> tuple[list[Published], int]:
        """So many of them, from the `first` newest on, and the number of all."""
        requested, skip = self._requested(), len(forecast_prefix(self.name))
        every = [(name, "") for name in (self.operations / FORECASTS).names() if re.fullmatch(_START, name)]
        every += [(stem[skip : skip + 13], stem) for stem in requested]
        found = []
        for start, stem in sorted(every, reverse=True)[first : first + count]:
            if stem:
                note, files = (
                    (self.root / FORECASTS).read_json(f"{stem}.json") or {},
                    [f"requested/{name}" for name in requested[stem]],
                )
            elif note := self._scheduled(start):
                files = [f"scheduled/{start}/{name}" for name in note["files"]]
            else:
                continue
            page = next((file for file in files if file.endswith(".html")), None)
            found.append(Published(start, note.get("baguan_model", ""), not stem, page, files))
        return found, len(every)

    def missed(self) -> list[dict[str, Any]]:
        """The notes of the last ten missed cycles."""
        return [
            (self.operations / "missed").read_json(name) for name in (self.operations / "missed").names()[:-11:-1]
        ]

    def file(self, address: str) -> tuple[Folder, str] | None:
        """The folder and name of a file or zarr store, only if it is one of those listed."""
        match address.split("/"):
            case ["report", place, name] if address in (report["address"] for report in self.reports()):
                folder = self.root / "report" / place
            case ["requested", name] if any(name in files for files in self._requested().values()):
                folder = self.root / FORECASTS
            case ["scheduled", start, name] if (
                name in (self._scheduled(start) or {}).get("files", ()) and name[0] != "."
            ):
                folder = self.operations / FORECASTS / start
            case ["scores.csv" as name] if self.operations.exists(name):
                folder = self.operations
            case _:
                return None
        # Whoever may write to a shared root could link to any file of the server's user.
        return None if folder.is_local and Path(folder.locate(name)).is_symlink() else (folder, name)
