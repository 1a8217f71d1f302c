"""Options of the networks that a config names. They stand apart so that reading one needs no torch."""

from typing import Literal

CalendarKind = Literal["tables", "harmonics", "none"]
