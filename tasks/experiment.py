"""The data of one run: which channels, from which archives, in which periods."""

from dataclasses import dataclass

import torch

from baguan.storage.errors import BaguanError
from baguan.storage.folder import Folder
from baguan.storage.grid import Grid
from baguan.storage.periods import Period
from baguan.storage.series import Series
from baguan.storage.variables import Channel
from baguan.tasks.ingest.stage import Ingest
from baguan.tasks.settings import Runtime


@dataclass(frozen=True)
class Periods:
    synthetic: Period
    train: Period
    superres: Period
    validation: Period
    test: Period


@dataclass(frozen=True)
class Experiment:
    root: Folder
    channels: tuple[Channel, ...]
    statics: tuple[Channel, ...]
    periods: Periods
    fine: Ingest
    coarse: Ingest | None
    seed: int
    runtime: Runtime

    @property
    def grid(self) -> Grid:
        return self.fine.archive.grid

    @property
    def data_label(self) -> str:
        """`simulated` if any of the data is."""
        sources = [ingest.source for ingest in (self.fine, self.coarse) if ingest]
        return "simulated" if any(source.simulated for source in sources) else "real"

    def real(self, period: Period) -> Series:
        return self.fine.series(self.channels, period)


def choose_device(runtime: Runtime) -> torch.device:
    if runtime.device == "cuda" and not torch.cuda.is_available():
        raise BaguanError("`runtime.device` is cuda, but PyTorch sees no GPU. Set it to auto or cpu.")
    return torch.device("cuda" if runtime.device != "cpu" and torch.cuda.is_available() else "cpu")
