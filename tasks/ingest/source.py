"""What the ingest stage asks of a source."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from baguan.storage.archive import Entry
from baguan.storage.folder import Folder
from baguan.storage.grid import Grid
from baguan.storage.variables import Channel
from baguan.tasks.ingest.fields import Recogniser
from baguan.tasks.ingest.inventory import Inventory
from baguan.tasks.jobs import Reporter

# The times wanted of each channel; a static channel has the one `STATIC_TIME`.
Wanted = dict[Channel, np.ndarray]


@dataclass(frozen=True)
class Surroundings:
    """What a source knows of the run. With `read_only`, as under `plan`, it must write nothing."""

    role: str
    root: Folder
    scratch: Path
    recogniser: Recogniser
    wanted: Wanted
    step_hours: int
    read_only: bool = False


class Source(ABC):
    simulated: ClassVar[bool] = False

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """With the grid and the time step, this identifies the archive. Never paths, periods or keys."""

    @abstractmethod
    def grid(self) -> Grid: ...

    def outdated(self, channel: Channel, stored: Mapping[int, Entry]) -> list[int]:
        """The stored times of which the source now has another version. It must not use the network."""
        return []

    @abstractmethod
    def check(self, lacking: Wanted, reporter: Reporter) -> None:
        """Raise, before any long work, if what the archive lacks cannot be had."""

    @abstractmethod
    def deliver(self, lacking: Wanted, reporter: Reporter) -> Iterator[tuple[Inventory, Wanted]]:
        """Raw files, each with the part of `lacking` that they are for. When the iterator is resumed, that
        part has been stored."""
