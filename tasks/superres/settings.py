"""The settings of one channel's super-resolution model."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from baguan.tasks.core.settings import Settings, added
from baguan.tasks.model.settings import SuperresNetwork
from baguan.tasks.training.settings import Optimisation


class SuperresSettings(Optimisation):
    steps: NonNegativeInt = Field(description="Optimiser steps; none leaves a shared trunk as it is.")
    network: SuperresNetwork
    tile: int = Field(ge=4, description="Tokens along a tile's side; a token is 5×5 fine points at 5/2.")
    overlap: float = Field(ge=0.25, le=0.75, description="The share of a tile that its neighbour repeats.")
    tiles_per_state: int = added(1, "The tiles that training cuts from each coarse state that it reads.", ge=1)


class SynthesisSettings(Settings):
    method: Literal["superres", "bicubic"] = Field("superres", description="`bicubic` merely interpolates.")
    precision: Literal["grib", "exact"] = Field(
        description="`grib` rounds to about 1/65,536 of each field's range, which halves the archive."
    )
