"""The settings of one study."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from baguan.tasks.core.settings import Settings

Scored = Literal["forecaster", "finetune", "superres", "upscaled", "interleaved"]


class Study(Settings):
    question: str = Field("", description="The heading of its section in the report.")
    kind: Literal["variants", "efficiency", "scaling", "robustness"] = Field(
        "variants", description="`efficiency` trains each for several lengths. The last two make their own."
    )
    variants: dict[str, dict[str, Any]] = Field(
        {}, max_length=50, description="Named changes; the first is the reference."
    )
    common: dict[str, Any] = Field({}, description="Changes for every variant.")
    scored: Scored = Field("forecaster", description="The model to compare. A variant may name another.")
    seeds: int = Field(3, ge=1, le=50, description="How many, counting up from the config's.")
    shares: list[Annotated[float, Field(gt=0, le=1)]] = Field(
        [1 / 64, 1 / 16, 1 / 4, 1], min_length=2, max_length=10, description="Of the steps, for `efficiency`."
    )
    equal_steps: bool = Field(True, description="Give every variant the optimiser steps of the first.")

    @field_validator("variants", mode="before")
    @classmethod
    def _without_removed(cls, variants: Any) -> Any:
        return (
            {name: one for name, one in variants.items() if one is not None}
            if isinstance(variants, dict)
            else variants
        )
