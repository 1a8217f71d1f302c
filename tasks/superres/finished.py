"""Finished super-resolution models, read from their files alone."""

import json
from collections.abc import Sequence

import safetensors.torch
from torch import Tensor

from baguan.models.downscaler import Downscaler
from baguan.storage.errors import require_format
from baguan.storage.grid import Grid
from baguan.storage.variables import Channel
from baguan.tasks.core.devices import choose_device, on_device
from baguan.tasks.core.settings import Runtime
from baguan.tasks.model.files import DESCRIPTION, FORMAT_VERSION, WEIGHTS, Stored
from baguan.tasks.superres.settings import SuperresSettings
from baguan.tasks.superres.stage import build_downscaler
from baguan.tasks.training.trainer import seeded


class StoredDownscaler:
    """Makes one `channel` from the coarse channels at `reads` among `channels`. `statics` (statics, rows, cols)
    are standardised, and shared by all such models."""

    def __init__(self, files: Stored, channels: Sequence[Channel], statics: Tensor, runtime: Runtime) -> None:
        self._about = about = json.loads(files.read(DESCRIPTION))
        require_format(about.get("format"), FORMAT_VERSION, "The super-resolution model")
        own, every = [Channel.from_json(one).name for one in about["channels"]], [one.name for one in channels]
        self.reads, self._index = [every.index(name) for name in own], own.index(about["target"])
        self.channel, self.settings = (
            channels[self.reads[self._index]],
            SuperresSettings(**about["inputs"]["settings"]),
        )
        self.coarse_grid, self.grid = Grid(**about["coarse_grid"]), Grid(**about["grid"])
        self._files, self._statics, self._runtime = files, statics, runtime

    def load(self) -> Downscaler:
        sizes = (len(self.reads), self._index, len(self._statics))
        model: Downscaler = seeded(0, lambda: build_downscaler(self.settings, self.coarse_grid, self.grid, *sizes))
        model.load_state_dict(safetensors.torch.load(self._files.read(WEIGHTS)))
        model.statics = self._statics.to(choose_device(self._runtime))
        return on_device(model, self._runtime).eval()
