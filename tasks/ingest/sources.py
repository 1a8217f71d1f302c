"""The kinds of source, by the name that a config gives them."""

from typing import Any

from baguan.tasks.ingest.files import FilesSource
from baguan.tasks.ingest.simulated import SimulatedSource
from baguan.tasks.ingest.source import Source, Surroundings

_KINDS: dict[str, Any] = {"files": FilesSource, "simulated": SimulatedSource}


def open_source(settings: Any, surroundings: Surroundings) -> Source:
    return _KINDS[settings.source](settings, surroundings)
