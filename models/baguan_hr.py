"""The bare BaguanHR network: normalised fields in, normalised changes out."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from baguan.models.patches import PatchNetwork, PatchShape
from baguan.models.swin import SwinBlock


@dataclass(frozen=True)
class BaguanHRShape(PatchShape):
    window: tuple[int, int]
    drop_path: float


class BaguanHR(PatchNetwork):
    def __init__(self, shape: BaguanHRShape) -> None:
        super().__init__(shape)
        self.blocks = nn.ModuleList(
            SwinBlock(
                shape.width,
                shape.heads,
                shape.window,
                shifted=index % 2 == 1,
                periodic=shape.periodic,
                drop_path=shape.drop_path * index / max(1, shape.depth - 1),
            )
            for index in range(shape.depth)
        )
        self.add_head(shape.width)

    def encode(self, pieces: Iterable[Tensor], day: Tensor, hour: Tensor, chance: Tensor | None = None) -> Tensor:
        tokens = self.tokenise(pieces, day, hour)
        for index, block in enumerate(self.blocks):
            tokens = block(tokens, None if chance is None else chance[:, index])
        return tokens
