"""The sizes of the networks, which a stored model records."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from baguan.models.choices import CalendarKind
from baguan.storage.grid import Grid
from baguan.tasks.core.settings import Settings, added
from baguan.tasks.core.user_code import UserCode

Share = Annotated[float, Field(ge=0, lt=1)]


class AttentionSizes(Settings):
    width: PositiveInt = Field(description="Of each token.")
    heads: PositiveInt = Field(description="Attention heads.")

    @model_validator(mode="after")
    def _heads_divide_width(self) -> "AttentionSizes":
        if self.width % self.heads:
            raise ValueError(f"`width` ({self.width}) must be a multiple of `heads` ({self.heads})")
        return self


class ForecasterNetwork(AttentionSizes):
    patch: PositiveInt | Literal["auto"] = Field(
        description="Grid points along a token's side. `auto`: the smallest that keeps to `max_tokens`."
    )
    max_tokens: PositiveInt = Field(description="Used by `patch: auto`.")
    overlap: float = Field(
        ge=0, le=0.5, description="The share of a patch, rounded down, over which outputs blend."
    )
    depth: PositiveInt = Field(description="Swin V2 blocks, or the ViT blocks of Baguan's encoder.")
    window: tuple[PositiveInt, PositiveInt] = Field(description="Rows and columns of tokens in a window.")
    token_width: PositiveInt = Field(description="The width of each variable's token.")
    group_queries: PositiveInt = Field(description="Queries for each group of variables.")
    ensemble_queries: PositiveInt = Field(description="Queries across the groups.")
    drop_path: Share = Field(description="The chance of dropping a branch of the last block.")
    calendar: CalendarKind = Field(description="Day and hour tables, smooth features, or nothing.")
    increments: Literal["state", "own"] = Field(
        description="Scale increments and the loss by the state's deviation, or by the increments' own."
    )
    last_row: Literal["pad", "copy"] = Field(
        description="A row beyond whole patches is padded to a patch, or copies its neighbour's increment."
    )
    stem: bool = added(False, "A convolution makes the tokens, in place of the hierarchical embedding.")
    prenorm: bool = added(False, "A block's norms come before its branches, not after them as in Swin V2.")
    conditioned: bool = added(False, "The calendar scales and shifts the norms of every block.")
    mlp_ratio: int = added(4, "The hidden width of a block's MLP, as a multiple of `width`.", ge=1)
    synthetic_offset: bool = added(False, "Learn how the synthetic years' climate differs, and leave it out.")
    custom: UserCode | None = added(None, "A network of your own, as MODULE:CLASS, in place of the transformer.")
    options: dict[str, Any] = added({}, "Further arguments of `custom`.")

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


class DecoderSettings(AttentionSizes):
    depth: PositiveInt = Field(description="Cross-self blocks.")
    shortcut: bool = Field(description="Each token starts from the first frame's at its place, not from nothing.")


class Architecture(Settings):
    """All that a stored model needs, besides its channels and grid, to be built again."""

    recipe: Literal["baguanhr", "baguan"] = "baguanhr"
    network: ForecasterNetwork
    decoder: DecoderSettings | None = None
    lead_hours: int = 6
    role: Literal["forecast", "siamese", "mae", "regional", "subseasonal"] = "forecast"
    boundary_width: NonNegativeInt = 0
    insolation: bool = False
    history: int = added(1)
    # The numbers that set an ensemble's member apart at each step.
    noise: int = added(0)
    # The grid of a coarse model that runs interleaved on a finer one.
    interleaves: Grid | None = None

    @property
    def input_hours(self) -> list[int]:
        """Of its input times, from the start and ascending."""
        return [self.lead_hours * back for back in range(1 - self.history, 1)]

    def changed(self, **changes: Any) -> "Architecture":
        return self.model_copy(update=changes)


class SuperresNetwork(AttentionSizes):
    depths: tuple[PositiveInt, ...] = Field(min_length=1, description="Swin V2 blocks in each residual group.")
    window: PositiveInt = Field(description="Tokens along a window's side.")
    learned_channels: PositiveInt = Field(description="Learned fine-grid fields that join the statics.")
    detail_channels: PositiveInt = Field(description="Fine-grid patterns from which the residual is summed.")
    hour_of_day: bool = Field(description="Whether the network is told the hour.")
