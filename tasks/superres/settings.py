"""The settings of one channel's super-resolution model."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from baguan.tasks.settings import Settings
from baguan.tasks.training.settings import AttentionSizes, Optimisation


class SuperresNetwork(AttentionSizes):
    depths: tuple[PositiveInt, ...] = Field(min_length=1, description="Swin V2 blocks in each residual group.")
    window: PositiveInt = Field(description="Tokens along a window's side.")
    learned_channels: PositiveInt = Field(description="Learned fine-grid fields that join the statics.")
    detail_channels: PositiveInt = Field(description="Fine-grid patterns from which the residual is summed.")
    hour_of_day: bool = Field(description="Whether the network is told the hour.")


class SuperresSettings(Optimisation):
    steps: NonNegativeInt = Field(description="Optimiser steps; none leaves a shared trunk as it is.")
    network: SuperresNetwork
    tile: int = Field(ge=4, description="Tokens along a tile's side; a token is 5×5 fine points at 5/2.")
    overlap: float = Field(ge=0.25, le=0.75, description="The share of a tile that its neighbour repeats.")


class SynthesisSettings(Settings):
    method: Literal["superres", "bicubic"] = Field("superres", description="`bicubic` merely interpolates.")
    precision: Literal["grib", "exact"] = Field(
        description="`grib` rounds to about 1/65,536 of each field's range, which halves the archive."
    )
