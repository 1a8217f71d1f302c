"""Latitude-weighted sums over the whole grid and over named areas."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from baguan.storage.errors import BaguanError
from baguan.storage.grid import TOLERANCE_DEGREES, Grid
from baguan.tasks.ingest.geometry import Area, format_area, span

# WeatherBench 2's.
_BELTS: dict[str, Area] = {"north": (90, 0, 20, 360), "tropics": (20, 0, -20, 360), "south": (-20, 0, -90, 360)}


def _members(grid: Grid, area: Area) -> tuple[np.ndarray, np.ndarray]:
    north, west, south, _ = area
    slack = TOLERANCE_DEGREES
    rows = (grid.latitudes <= north + slack) & (grid.latitudes >= south - slack)
    return rows, (grid.longitudes - west + slack) % 360 <= span(area) + 2 * slack


class Regions:
    """A grid that goes around the globe also gets the three belts of latitude."""

    def __init__(self, grid: Grid, named: Mapping[str, Area]) -> None:
        belts = {name: area for name, area in _BELTS.items() if grid.periodic and _members(grid, area)[0].any()}
        members = {
            name: _members(grid, area) for name, area in {"all": (90, 0, -90, 360), **belts, **named}.items()
        }
        for name, (rows, cols) in members.items():
            if not (rows.any() and cols.any()):
                raise BaguanError(
                    f"`evaluate.regions.{name}` ({format_area(named[name])}) holds no point of the grid ({grid}). "
                    "The order is north/west/south/east."
                )
        self.names = tuple(members)
        down, across = (torch.from_numpy(np.stack(axis, axis=1)) for axis in zip(*members.values(), strict=True))
        self._rows, self._cols = down * torch.from_numpy(grid.latitude_weights())[:, None], across.float()

    def sums(self, fields: Tensor) -> Tensor:
        """(..., rows, cols) to (..., regions), in float64."""
        return ((fields.float() @ self._cols).double() * self._rows).sum(dim=-2)
