"""The settings of the evaluation."""

from typing import Literal

from pydantic import Field

from baguan.tasks.settings import Settings


class EvaluateSettings(Settings):
    period: Literal["test", "validation"] = Field(description="Score on `validation` while you tune.")
    max_lead_hours: int = Field(gt=0, multiple_of=6, description="Every 6-hour lead up to this is scored.")
