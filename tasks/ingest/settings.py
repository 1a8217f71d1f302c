"""The settings of each kind of source."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, field_validator

from baguan.tasks.ingest.geometry import Area
from baguan.tasks.settings import Settings


def as_list(value: Any) -> Any:
    """A lone value stands for a list of one."""
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


class SourceSettings(Settings):
    area: Area | None = Field(None, description="North/west/south/east in degrees; by default everything.")
    resolution: PositiveFloat | None = Field(
        None, description="In degrees; by default the source's own. A coarser one is the cell mean."
    )
    allow_gaps: bool = Field(False, description="Accept missing times. No sample spans a gap.")

    @field_validator("area", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        edges = value.split("/") if isinstance(value, str) else value
        if isinstance(edges, list | tuple) and len(edges) != 4:
            raise ValueError("write the area as north/west/south/east, such as 60/-10/40/20")
        return edges

    @field_validator("area")
    @classmethod
    def _ordered(cls, area: Area | None) -> Area | None:
        if area and not (-90 <= area[2] < area[0] <= 90 and max(abs(area[1]), abs(area[3])) <= 360):
            raise ValueError("the order is north/west/south/east, with north above south")
        return area


class FilesSettings(SourceSettings):
    source: Literal["files"]
    paths: Annotated[list[str], BeforeValidator(as_list)] = Field(
        min_length=1, description="Files, folders or globs."
    )
    name: str = Field(description="Identifies the archive; by default the config's name.")


class DeliveredSettings(SourceSettings):
    keep_raw: bool = Field(False, description="Keep the raw files in the scratch folder once ingested.")


class SimulatedSettings(DeliveredSettings):
    source: Literal["simulated"]
    resolution: PositiveFloat = Field(description="In degrees.")
    seed: int = Field(0, ge=0, description="Chooses the terrain and the weather.")
    like: Literal["era5", "ifs"] = Field(
        description="`era5` is slightly biased and has no `sst` over land; `ifs` has a placeholder there."
    )


AnySourceSettings = Annotated[FilesSettings | SimulatedSettings, Field(discriminator="source")]
