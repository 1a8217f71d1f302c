"""What a `Forecaster` asks of its network."""

from collections.abc import Iterable

from torch import Tensor, nn

from baguan.models.speed import Footprint


class Network(nn.Module):
    """From normalised fields on `grid` (rows, cols) to the normalised changes of so many `outputs`. The two halves
    work a few channels at a time, since a state may be gigabytes. It has `depth` blocks that training may drop."""

    grid: tuple[int, int]
    outputs: int
    depth: int

    def encode(
        self, pieces: Iterable[Tensor], day: Tensor, hour: Tensor, drop_path_draws: Tensor | None = None
    ) -> Tensor:
        """From consecutive `pieces` (batch, channels, rows, cols) to what `decode` reads.

        `drop_path_draws`: (batch, depth, 2) uniform numbers that decide which branches are dropped in training.
        They come from the caller so that a sample's fate does not depend on how the batch is split.
        """
        raise NotImplementedError

    def decode(self, tokens: Tensor, outputs: slice) -> Tensor:
        """The normalised changes of some outputs: (batch, outputs, rows, cols)."""
        raise NotImplementedError

    def footprint(self) -> Footprint:
        raise NotImplementedError

    def mark_seen(self, days: Tensor) -> None:
        """Tells it the days of the year, from 0, that it is trained on."""
