"""Building a forecaster, and the two files that hold a finished one: enough to forecast without its run."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch

from baguan.models.baguan_hr import BaguanHR, BaguanHRShape
from baguan.models.forecaster import Forecaster
from baguan.storage.errors import require_format
from baguan.storage.grid import Grid
from baguan.storage.outputs import Output
from baguan.storage.variables import Channel
from baguan.tasks.experiment import on_device
from baguan.tasks.settings import Runtime
from baguan.tasks.training.settings import ForecasterNetwork

FORMAT_VERSION = 1
WEIGHTS, DESCRIPTION, CURVE = "model.safetensors", "model.json", "curve.json"
# The two groups of a variable's levels overlap from 400 to 600 hPa.
_UPPER_DOWN_TO, _LOWER_UP_TO = 600, 400


def channel_groups(inputs: Sequence[Channel], statics: int) -> list[list[int]]:
    """Indices into inputs and statics: each variable's upper and lower levels, the surface, the statics."""
    groups: list[list[int]] = []
    for name in dict.fromkeys(channel.variable.name for channel in inputs if channel.level):
        levels = {i: c.level for i, c in enumerate(inputs) if c.level and c.variable.name == name}
        upper = [i for i, level in levels.items() if level <= _UPPER_DOWN_TO]
        lower = [i for i, level in levels.items() if level >= _LOWER_UP_TO]
        groups += [upper] if upper == lower else [upper, lower]
    groups.append([i for i, channel in enumerate(inputs) if channel.level is None])
    groups.append(list(range(len(inputs), len(inputs) + statics)))
    return [group for group in groups if group]


def build_forecaster(
    network: ForecasterNetwork, channels: Sequence[Channel], statics: int, grid: Grid
) -> Forecaster:
    """With fresh weights and neutral statistics."""
    inputs = [channel for channel in channels if not channel.variable.output_only]
    patch = network.patch
    if patch == "auto":
        patch = 1
        while math.ceil(grid.rows / patch) * math.ceil(grid.cols / patch) > network.max_tokens:
            patch += 1
    shape = BaguanHRShape(
        grid=grid.shape,
        periodic=grid.periodic,
        groups=channel_groups(inputs, statics),
        outputs=len(channels),
        patch=patch,
        **network.model_dump(exclude={"patch", "max_tokens", "increments"}),
    )
    return Forecaster(BaguanHR(shape), len(inputs), statics)


@dataclass(frozen=True)
class StoredForecaster:
    model: Forecaster
    channels: list[Channel]
    grid: Grid
    description: dict[str, Any]


def load_forecaster(output: Output, runtime: Runtime, device: torch.device | None = None) -> StoredForecaster:
    description = json.loads(output.read(DESCRIPTION))
    require_format(description.get("format"), FORMAT_VERSION, output.folder.locate(DESCRIPTION))
    channels, grid = [Channel.from_json(c) for c in description["channels"]], Grid(**description["grid"])
    with torch.device("meta"):
        model = build_forecaster(
            ForecasterNetwork(**description["network"]), channels, len(description["statics"]), grid
        )
    weights = safetensors.torch.load(output.read(WEIGHTS))
    model.load_state_dict({name: value.clone() for name, value in weights.items()}, assign=True)
    return StoredForecaster(on_device(model, runtime, device).eval(), channels, grid, description)
