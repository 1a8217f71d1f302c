"""Regular latitude-longitude grids: north first, longitudes ascending."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

# GRIB 1 keeps coordinates in thousandths of a degree.
TOLERANCE_DEGREES = 1.5e-3


@dataclass(frozen=True)
class Grid:
    """All in degrees. `west` is the first longitude from 0 when periodic, otherwise in [-180, 180)."""

    north: float
    west: float
    lat_step: float
    lon_step: float
    rows: int
    cols: int

    @classmethod
    def canonical(cls, north: float, west: float, lat_step: float, lon_step: float, rows: int, cols: int) -> "Grid":
        """The one spelling of a grid, so that equal grids compare and fingerprint equal."""
        if abs(cols * lon_step - 360) < lon_step / 10:
            lon_step = 360 / cols
            west = (west + TOLERANCE_DEGREES) % lon_step - TOLERANCE_DEGREES
            west = 0 if abs(west) < TOLERANCE_DEGREES else west
        else:
            west = (west + 180) % 360 - 180
        north, west = (round(float(value), 6) + 0.0 for value in (north, west))
        return cls(north, west, round(float(lat_step), 10), round(float(lon_step), 10), int(rows), int(cols))

    @classmethod
    def whole_globe(cls, step: float) -> "Grid":
        return cls.canonical(90, 0, step, step, int(180 / step + 1e-6) + 1, round(360 / step))

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.cols

    @property
    def periodic(self) -> bool:
        return abs(self.cols * self.lon_step - 360) < 1e-4

    @property
    def latitudes(self) -> np.ndarray:
        return np.round(self.north - self.lat_step * np.arange(self.rows), 6) + 0.0

    @property
    def longitudes(self) -> np.ndarray:
        return np.round(self.west + self.lon_step * np.arange(self.cols), 6) + 0.0

    def latitude_weights(self) -> np.ndarray:
        """cos(latitude) with mean one, shape (rows,): equation 11 of BaguanHR."""
        weights = np.cos(np.deg2rad(self.latitudes)).clip(min=0)
        return weights / weights.mean()

    def positions_of(self, other: "Grid") -> tuple[np.ndarray, np.ndarray]:
        """The fractional row and column indices, on this grid, of the other's rows and columns."""
        rows = (self.north - other.latitudes) / self.lat_step
        centre = self.west + self.lon_step * (self.cols - 1) / 2
        other_centre = other.west + other.lon_step * (other.cols - 1) / 2
        turns = round((centre - other_centre) / 360)
        return rows, (other.longitudes + 360 * turns - self.west) / self.lon_step

    def covers(self, other: "Grid", margin: float) -> bool:
        """Whether every point of the other lies within `margin` cells of this grid."""
        rows, cols = self.positions_of(other)
        inside_rows = rows[0] >= -margin and rows[-1] <= self.rows - 1 + margin
        inside_cols = self.periodic or (cols[0] >= -margin and cols[-1] <= self.cols - 1 + margin)
        return bool(inside_rows and inside_cols)

    def inside(self, boundary: int) -> "Grid":
        """Without so many rows and columns at each edge."""
        corner = (self.north - boundary * self.lat_step, self.west + boundary * self.lon_step)
        return Grid.canonical(
            *corner, self.lat_step, self.lon_step, self.rows - 2 * boundary, self.cols - 2 * boundary
        )

    @property
    def area(self) -> tuple[float, float, float, float]:
        """North, west, south and east."""
        return self.north, self.west, float(self.latitudes[-1]), float(self.longitudes[-1])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        south, east = self.latitudes[-1], self.longitudes[-1]
        steps = "×".join(dict.fromkeys(f"{step:g}°" for step in (self.lat_step, self.lon_step)))
        return f"{steps}, {self.rows}×{self.cols}, area {self.north:g}/{self.west:g}/{south:g}/{east:g}"
