"""What every stage's settings have in common."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Runtime(Settings):
    """How the work is done. None of it changes what is computed, so none of it is fingerprinted."""

    device: Literal["auto", "cpu", "cuda"] = Field(description="`auto` takes a GPU if there is one.")
    micro_batch: PositiveInt | None = Field(
        description="Samples on the device at once; gradients accumulate up to `batch`. Empty: no limit."
    )
    memory_gb: NonNegativeFloat = Field(description="Host memory that a task may fill with its data.")
    check_disk: bool = Field(True, description="Refuse to start a run that will clearly not fit on the disk.")
    checkpoint_seconds: NonNegativeFloat = Field(description="Time between checkpoints.")
    replay_checkpoint_gb: PositiveFloat = Field(
        description="Larger replay buffers are not checkpointed but regenerated, which is not bit-exact."
    )
