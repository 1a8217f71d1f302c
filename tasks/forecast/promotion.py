"""The pinned models of one config: exported copies, which no run or cleaning touches."""

import re
from pathlib import Path

from baguan.storage.errors import BaguanError, require_format
from baguan.storage.fingerprint import fingerprint
from baguan.storage.folder import Folder
from baguan.storage.lease import Lease
from baguan.storage.projects import Project, projects_of

FORMAT_VERSION = 1
_HISTORY = "promoted.json"


class Promotions:
    def __init__(self, root: Folder, name: str) -> None:
        plain = name if re.fullmatch(r"\w[\w.-]{0,60}", name) else fingerprint(name)
        self.folder = root / "operations" / plain

    def history(self) -> list[str]:
        """Ids, the one in use last."""
        if (stored := self.folder.read_json(_HISTORY)) is None:
            return []
        require_format(stored.get("format"), FORMAT_VERSION, self.folder.locate(_HISTORY))
        return stored["models"]

    def owner(self) -> str | None:
        return (self.folder.read_json(_HISTORY) or {}).get("config")

    def location(self, model_id: str | None = None) -> str:
        """By default of the one in use."""
        if not (history := self.history()):
            raise BaguanError("No model has been promoted for this config. `baguan promote` pins one.")
        return self.folder.locate(f"models/{model_id or history[-1]}.zip")

    def promote(self, model_id: str, exported: Path, owner: str) -> None:
        with Lease(self.folder / "leases" / "promotion"):
            self.folder.put(f"models/{model_id}.zip", exported)
            history = self.history()
            self._record(history if history[-1:] == [model_id] else [*history, model_id], owner)

    def roll_back(self) -> str:
        with Lease(self.folder / "leases" / "promotion"):
            if len(history := self.history()) < 2:
                raise BaguanError("There is no earlier promoted model to go back to.")
            self._record(history[:-1], self.owner())
        return history[-2]

    def _record(self, history: list[str], owner: str | None) -> None:
        self.folder.write_json(_HISTORY, {"format": FORMAT_VERSION, "models": history, "config": owner})


def operators(root: Folder) -> dict[str, str]:
    """For each name that has a promoted model, the config that promoted it, as a path from the root."""
    owners = {name: Promotions(root, name).owner() for name in {project.name for project in projects_of(root)}}
    return {name: owner for name, owner in owners.items() if owner}


def own_promotions(root: Folder, project: Project) -> Promotions:
    """An experiment's config that states the same name must not take over another's operations."""
    promotions = Promotions(root, project.name)
    owner = promotions.owner()
    for other in projects_of(root) if owner and owner not in project.files else ():
        if other.name == project.name and owner in other.files and not other.has_gone(root):
            raise BaguanError(
                f"The operations named '{project.name}' belong to {other.file}. "
                "Give this config a `name` of its own."
            )
    return promotions


def require_none_lost(root: Folder, project: Project) -> None:
    """For a project without a promoted model: raises if it may have had one under another name."""
    promoted = operators(root)
    for other in projects_of(root):
        if other.config == project.config or promoted.get(other.name) not in other.files:
            continue
        if other.file == project.file:
            raise BaguanError(
                f"This config's scheduled forecasts go by the name '{other.name}'. Set `name: {other.name}` to "
                "continue them, or promote a model under the new name."
            )
        if not project.named and other.config in project.may_be and other.has_gone(root):
            raise BaguanError(
                f"The scheduled forecasts named '{other.name}' belong to {other.file}, which has gone. "
                f"If this config has taken its place, set `name: {other.name}`. "
                f"If not, set `name: {project.name}`."
            )
