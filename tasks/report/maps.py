"""Maps of fields and of cyclone tracks."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from baguan.storage.grid import Grid
from baguan.storage.variables import Channel
from baguan.tasks.report.figures import Styles

_WIDTH, _COAST = 11.6, "#222222"
_SIGNED = ("u", "v", "u10", "v10", "u100", "v100")


@cache
def _coastlines() -> np.ndarray:
    """(points, 2) longitudes and latitudes, with NaN between lines. The file holds Natural Earth's 1:50 million
    coastline (public domain) in hundredths of a degree."""
    with resources.files(__package__).joinpath("coastlines.npy").open("rb") as file:
        stored = np.load(file)
    return np.where(stored == np.iinfo(stored.dtype).min, np.nan, stored / 100)


def _edges(grid: Grid) -> tuple[float, float, float, float]:
    across, down = grid.lon_step / 2, grid.lat_step / 2
    return grid.west - across, grid.longitudes[-1] + across, grid.latitudes[-1] - down, grid.north + down


def _degrees(value: float, letters: str) -> str:
    return f"{abs(value):g}°{letters[int(value < 0)] if value % 180 else ''}"


@dataclass(frozen=True)
class Atlas:
    """A simulated world has the coasts of its own `land` mask, if any; a real one has the Earth's."""

    grid: Grid
    simulated: bool
    land: np.ndarray | None

    def _frame(self, panel: Axes, edges: tuple[float, float, float, float]) -> None:
        west, east, south, north = edges
        if not self.simulated:
            longitude, latitude = _coastlines().T
            turns = np.arange((west + 180) // 360, (east + 180) // 360 + 1)
            panel.plot(
                (longitude + 360 * turns[:, None]).ravel(),
                np.tile(latitude, len(turns)),
                color=_COAST,
                linewidth=0.5,
            )
        elif (land := self.land) is not None and min(land.shape) > 1 and land.min() < 0.5 < land.max():
            panel.contour(self.grid.longitudes, self.grid.latitudes, land, [0.5], colors=_COAST, linewidths=0.5)
        panel.set(xlim=(west, east), ylim=(max(south, -90), min(north, 90)), aspect=_aspect(edges))
        panel.tick_params(labelsize=8)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 3, 5, 6, 9, 10]))
        panel.xaxis.set_major_formatter(lambda value, _: _degrees((value + 180) % 360 - 180, "EW"))
        panel.yaxis.set_major_formatter(lambda value, _: _degrees(value, "NS"))

    def _row(self, count: int, title: str) -> tuple[Figure, list[Axes], float]:
        """Panels side by side above room for colour bars, and the height of an inch."""
        west, east, south, north = edges = _edges(self.grid)
        height = 1.6 + min(5, (_WIDTH - 0.7) / count / 1.04 * _aspect(edges) * (north - south) / (east - west))
        figure, inch = Figure(figsize=(_WIDTH, height)), 1 / height
        layout = {"left": 0.05, "right": 0.99, "bottom": inch, "top": 1 - 0.6 * inch, "wspace": 0.05}
        figure.suptitle(title, y=1 - 0.08 * inch, parse_math=False, fontsize=11)
        return figure, list(figure.subplots(1, count, sharey=True, gridspec_kw=layout)), inch

    def _draw(self, panel: Axes, name: str, field: np.ndarray, grid: Grid, style: Mapping[str, Any]) -> AxesImage:
        west, east, south, north = _edges(grid)
        turn = 360 * round(((self.grid.longitudes.mean()) - grid.longitudes.mean()) / 360)
        stride = max(1, grid.cols // 800)
        for shift in (-360, 360, 0) if grid.periodic and not self.grid.periodic else (turn,):
            extent = (west + shift, east + shift, south, north)
            image = panel.imshow(field[::stride, ::stride], extent=extent, interpolation="nearest", **style)
        panel.set_title(name, fontsize=10)
        self._frame(panel, _edges(self.grid))
        return image

    def forecast(self, analysis: np.ndarray, forecast: np.ndarray, channel: Channel, title: str) -> Figure:
        """The analysis, the forecast for the same time, and the error, each (rows, cols)."""
        (figure, panels, inch), scale = self._row(3, title), _scale(analysis, channel)
        self._draw(panels[0], "Analysis", analysis, self.grid, scale)
        image = self._draw(panels[1], "Forecast", forecast, self.grid, scale)
        errors = self._draw(
            panels[2], "Forecast − analysis", forecast - analysis, self.grid, _about_zero(forecast - analysis)
        )
        _colour_bar(figure, image, (0.15, 0.5 * inch, 0.42, 0.13 * inch), channel)
        _colour_bar(figure, errors, (0.71, 0.5 * inch, 0.26, 0.13 * inch), channel)
        return figure

    def side_by_side(self, fields: Mapping[str, tuple[np.ndarray, Grid]], channel: Channel, title: str) -> Figure:
        """On the colour scale of the last."""
        (figure, panels, inch), scale = self._row(len(fields), title), _scale([*fields.values()][-1][0], channel)
        for panel, (name, (field, grid)) in zip(panels, fields.items(), strict=True):
            image = self._draw(panel, name, field, grid, scale)
        _colour_bar(figure, image, (0.3, 0.5 * inch, 0.44, 0.13 * inch), channel)
        return figure

    def storm(self, best: pd.DataFrame, tracks: pd.DataFrame, styles: Styles, title: str) -> Figure:
        """One storm's best track, and every model's track from each start."""
        middle = best.longitude.iloc[len(best) // 2]

        def east(rows: pd.DataFrame) -> pd.Series:
            return (rows.longitude - middle + 180) % 360 - 180 + middle

        figure = Figure(figsize=(5.7, 4.4))
        panel = figure.subplots(gridspec_kw={"left": 0.1, "right": 0.98, "bottom": 0.07, "top": 0.92})
        lines = {"best track": panel.plot(east(best), best.latitude, "o-", color="#b2182b", markersize=4)[0]}
        for (model, _), rows in tracks.assign(start=tracks.start.where(tracks.lead_hours > 0, "")).groupby(
            ["model", "start"]
        ):
            style: dict[str, Any] = styles[model] | {"linewidth": 1, "marker": ".", "markersize": 4}
            lines[model] = panel.plot(east(rows), rows.latitude, **style)[0]
        points = pd.concat([tracks, tracks.assign(longitude=tracks.best_longitude, latitude=tracks.best_latitude)])
        self._frame(
            panel,
            (east(points).min() - 6, east(points).max() + 6, points.latitude.min() - 4, points.latitude.max() + 4),
        )
        panel.legend(lines.values(), lines, fontsize=8)
        panel.set_title(title, fontsize=10, parse_math=False)
        return figure


def _aspect(edges: tuple[float, float, float, float]) -> float:
    return 1 / max(0.4, np.cos(np.deg2rad((edges[2] + edges[3]) / 2)))


def _about_zero(field: np.ndarray) -> dict[str, Any]:
    reach = np.nanpercentile(abs(field), 99.5) or 1
    return {"vmin": -reach, "vmax": reach, "cmap": "RdBu_r"}


def _scale(field: np.ndarray, channel: Channel) -> dict[str, Any]:
    if channel.variable.name in _SIGNED:
        return _about_zero(field) | {"cmap": "PuOr_r"}
    low, high = np.nanpercentile(field, [0.5, 99.5])
    wet = channel.variable.limits[0] == 0 and channel.variable.units != "J m-2"
    return {
        "vmin": low,
        "vmax": high,
        "cmap": "YlGnBu" if wet else "plasma" if channel.variable.units == "K" else "viridis",
    }


def _colour_bar(
    figure: Figure, image: AxesImage, place: tuple[float, float, float, float], channel: Channel
) -> None:
    bar = figure.colorbar(
        image, cax=figure.add_axes(place), orientation="horizontal", extend="both", ticks=MaxNLocator(6)
    )
    bar.ax.tick_params(labelsize=8)
    bar.set_label(f"{channel.name} ({channel.variable.units})", parse_math=False, fontsize=9)
