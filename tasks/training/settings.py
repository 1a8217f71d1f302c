"""The settings of the trainer, and of the forecaster and its three stages."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from baguan.tasks.core.settings import Settings, added, as_list
from baguan.tasks.core.user_code import UserCode
from baguan.tasks.model.settings import DecoderSettings, ForecasterNetwork, Share


class Optimisation(Settings):
    steps: PositiveInt = Field(description="Optimiser steps.")
    batch: PositiveInt = Field(description="Samples in a step, over all devices.")
    optimiser: Literal["adamw", "muon"] = Field(description="With `muon`, AdamW keeps all but the weight matrices.")
    learning_rate: PositiveFloat = Field(description="The peak learning rate.")
    final_learning_rate: NonNegativeFloat = Field(description="Where the cosine schedule ends.")
    schedule: Literal["cosine", "constant"] = Field(description="The schedule after the warm-up.")
    warmup: Share = Field(description="The share of the steps over which the rate rises linearly.")
    betas: tuple[Share, Share] = Field(description="AdamW's betas.")
    weight_decay: NonNegativeFloat = Field(description="Applied to matrices, not to biases or norms.")
    clip: PositiveFloat = Field(description="The largest norm of the gradient.")
    validations: PositiveInt = Field(description="How often the validation loss is measured.")
    validation_samples: PositiveInt = Field(description="At most so many, spread over the period.")
    keep: Literal["best", "last"] = Field(description="The best in validation, the starting ones too, or the last.")


class RolloutSettings(Optimisation):
    horizon: PositiveInt = Field(description="The most 6-hour steps that a state is carried forward.")
    buffer: PositiveInt = Field(description="States in the replay buffer of each slot of the batch.")
    weighted: bool = Field(True, description="Weigh the k-th step by 1/k.")
    replacement: Literal["random", "fifo"] = Field("random", description="Which state of the buffer is advanced.")


class EnsembleSettings(Optimisation):
    members: int = Field(ge=0, le=100, description="Of a forecast; 0 leaves the stage out. It trains with two.")
    unroll: PositiveInt = Field(description="The steps of each forecast that it learns from.")
    single_steps: Share = Field(description="The share of the training, at its start, that is of single steps.")
    horizon: PositiveInt = Field(description="The steps of a forecast in validation.")

    @field_validator("members")
    @classmethod
    def _several(cls, members: int) -> int:
        if members == 1:
            raise ValueError("an ensemble has at least two")
        return members


class BaguanSettings(Settings):
    """What only the Baguan recipe has."""

    decoder: DecoderSettings
    pretraining: Literal["siamese", "mae", "none"] = Field(description="Siamese MAE, plain MAE, or no first stage.")
    mask_ratio: float = Field(gt=0, lt=1, description="The share of the target frame's patches that is hidden.")
    leads: Annotated[list[Literal[1, 6, 24]], BeforeValidator(as_list)] = Field(
        min_length=1, description="In hours; each gets a model of its own."
    )
    iterations: dict[PositiveInt, PositiveInt] = Field(
        description="For each lead, the most steps that are unrolled."
    )
    members: int = Field(ge=1, le=64, description="The most combinations of leads in the ensemble.")
    extra_steps: NonNegativeInt = Field(description="How many more steps than the shortest a combination may take.")
    downstream: Annotated[list[Literal["regional", "interleaved", "subseasonal"]], BeforeValidator(as_list)] = (
        Field(description="Further models to make from these.")
    )
    regional: Optimisation
    interleaved: Optimisation
    subseasonal: Optimisation

    @property
    def uses_fine_source(self) -> bool:
        return bool({"regional", "interleaved"} & set(self.downstream))

    @field_validator("leads", "downstream")
    @classmethod
    def _in_order(cls, values: list[Any]) -> list[Any]:
        return sorted(set(values))

    @model_validator(mode="after")
    def _leads_suffice(self) -> "BaguanSettings":
        if lacking := set(self.leads) - set(self.iterations):
            raise ValueError(f"`iterations` has nothing for the lead {lacking.pop()}")
        if self.uses_fine_source and 6 not in self.leads:
            raise ValueError("the regional and the interleaved model need 6 among `leads`")
        return self


class ForecasterSettings(Settings):
    network: ForecasterNetwork
    partitions: PositiveInt = Field(description="Months are dealt to so many parts; each slot reads one.")
    reuse_samples: bool = Field(
        False, description="Repeat a batch while the next is late. No run then repeats exactly."
    )
    insolation: bool = Field(False, description="Give it each step's computed sunshine as an input.")
    history: int = added(1, "The input times, 6 hours apart.", ge=1, le=8)
    loss: UserCode | None = added(None, "A loss of your own, as MODULE:FUNCTION, in place of the MAE.")
    pretrain: Optimisation
    finetune: Optimisation
    rollout: RolloutSettings

    @model_validator(mode="after")
    def _every_partition_is_read(self) -> "ForecasterSettings":
        for name in ("pretrain", "finetune", "rollout"):
            if getattr(self, name).batch % self.partitions:
                raise ValueError(f"`{name}.batch` must be a multiple of `partitions` ({self.partitions})")
        return self
