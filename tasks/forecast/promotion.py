"""The pinned models of one config: exported copies, which no run or cleaning touches."""

import re
from pathlib import Path

from baguan.storage.errors import BaguanError, require_format
from baguan.storage.fingerprint import fingerprint
from baguan.storage.folder import Folder
from baguan.storage.lease import Lease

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

    def location(self) -> str:
        if not (history := self.history()):
            raise BaguanError("No model has been promoted for this config. `baguan promote` pins one.")
        return self.folder.locate(f"models/{history[-1]}.zip")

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
