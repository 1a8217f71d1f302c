"""The data of one run: which channels, from which archives, in which periods."""

from dataclasses import dataclass
from typing import TypeVar

import torch

from baguan.models.speed import Speed, accelerate
from baguan.storage.errors import BaguanError
from baguan.storage.folder import Folder
from baguan.storage.grid import Grid
from baguan.storage.periods import Period, Periods
from baguan.storage.series import Series
from baguan.storage.variables import Channel
from baguan.tasks.ingest.stage import Ingest
from baguan.tasks.settings import Runtime

Model = TypeVar("Model", bound=torch.nn.Module)


@dataclass(frozen=True)
class Experiment:
    """`fine` is on the grid that is forecast. Under the Baguan recipe that is the coarse source."""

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


def on_device(model: Model, runtime: Runtime, device: torch.device | None = None) -> Model:
    """Moved to the device, and made as fast and lean as the runtime settings ask."""
    device = device or choose_device(runtime)
    gpu = device.type == "cuda"
    bfloat16 = gpu and torch.cuda.is_bf16_supported(False) if runtime.bfloat16 == "auto" else runtime.bfloat16
    accelerate(model, Speed(bfloat16, runtime.recompute, gpu if runtime.compile == "auto" else runtime.compile))
    return model.to(device)
