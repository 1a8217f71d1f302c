"""Embeddings of the day of the year and the hour of the day."""

import math

import torch
from torch import Tensor, nn

from baguan.models.choices import CalendarKind

DAYS, CYCLES = 366, 15


def harmonics(phase: Tensor, count: int) -> Tensor:
    """Sines and cosines of the first multiples of `phase` (in turns): (...,) to (..., 2 * count)."""
    angles = 2 * math.pi * phase[..., None] * torch.arange(1, count + 1, device=phase.device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


class CalendarEmbedding(nn.Module):
    """The paper's look-up tables, or smooth features for records too short to fill a table.

    A day that training never saw is read as the nearest one that it did.
    """

    seen: Tensor

    def __init__(self, width: int, kind: CalendarKind) -> None:
        super().__init__()
        self.kind = kind
        if kind == "tables":
            self.days = nn.Parameter(torch.zeros(400, width))
            self.hours = nn.Parameter(torch.zeros(30, width))
        elif kind == "harmonics":
            self.features = nn.Linear(6, width, bias=False)
        self.register_buffer("seen", torch.zeros(DAYS, dtype=torch.bool))

    def mark_seen(self, days: Tensor) -> None:
        self.seen[days] = True

    def _nearest_seen(self, day: Tensor) -> Tensor:
        apart = (day[:, None] - torch.arange(DAYS, device=day.device)).abs()
        return (torch.minimum(apart, DAYS - apart) + DAYS * ~self.seen).argmin(dim=1)

    def cycles(self, day: Tensor, hour: Tensor) -> Tensor:
        """(batch, `CYCLES`): the waves of a daily cycle, each steady and varying through the year."""
        waves = harmonics(hour / 24, 2), harmonics(self._nearest_seen(day) / 365.25, 1)
        daily, annual = (nn.functional.pad(one, (1, 0), value=1.0) for one in waves)
        return (annual[:, :, None] * daily[:, None]).flatten(1)

    def forward(self, day: Tensor, hour: Tensor) -> Tensor:
        """`day` from 0 and `hour` UTC, both (batch,), to (batch, width)."""
        if self.kind == "none":
            return torch.zeros(len(day), 1, device=day.device)
        day = self._nearest_seen(day)
        if self.kind == "tables":
            return nn.functional.embedding(day, self.days) + nn.functional.embedding(hour, self.hours)
        return self.features(torch.cat([harmonics(day / 365.25, 1), harmonics(hour / 24, 2)], dim=1))
