"""Maps of fields."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from baguan.storage.grid import Grid
from baguan.storage.variables import Channel


def _draw(panel: Axes, field: np.ndarray, grid: Grid, land: np.ndarray | None, **style: object) -> AxesImage:
    west, east, south = grid.west, grid.longitudes[-1], grid.latitudes[-1]
    edges = (
        west - grid.lon_step / 2,
        east + grid.lon_step / 2,
        south - grid.lat_step / 2,
        grid.north + grid.lat_step / 2,
    )
    image = panel.imshow(field, extent=edges, aspect=_aspect(grid), interpolation="nearest", **style)  # type: ignore[arg-type]
    if land is not None and min(grid.shape) > 1 and land.min() < 0.5 < land.max():
        panel.contour(grid.longitudes, grid.latitudes, land, [0.5], colors="#222222", linewidths=0.6)
    panel.tick_params(labelsize=8)
    panel.xaxis.set_major_formatter("{x:g}°E")
    panel.yaxis.set_major_formatter("{x:g}°N")
    return image


def _aspect(grid: Grid) -> float:
    return 1 / max(0.4, np.cos(np.deg2rad(grid.latitudes.mean())))


def forecast_map(
    analysis: np.ndarray, forecast: np.ndarray, channel: Channel, grid: Grid, land: np.ndarray | None, title: str
) -> Figure:
    """The analysis, the forecast for the same time, and the error, each (rows, cols)."""
    height = np.clip(3.3 * _aspect(grid) * grid.rows * grid.lat_step / (grid.cols * grid.lon_step), 1.2, 5)
    figure = Figure(figsize=(11, height + 1.5), layout="constrained")
    panels, units = figure.subplots(1, 3, sharey=True), channel.variable.units
    low, high = np.nanpercentile(analysis, [0.5, 99.5])
    reach = np.nanpercentile(abs(forecast - analysis), 99.5) or 1
    for panel, field in zip(panels, (analysis, forecast), strict=False):
        image = _draw(panel, field, grid, land, vmin=low, vmax=high, cmap="viridis")
    errors = _draw(panels[2], forecast - analysis, grid, land, vmin=-reach, vmax=reach, cmap="RdBu_r")
    for panel, name in zip(panels, ("Analysis", "Forecast", "Forecast − analysis"), strict=True):
        panel.set_title(name, fontsize=10)
    for shown, owners, aspect in ((image, panels[:2], 50), (errors, panels[2], 25)):
        bar = figure.colorbar(shown, ax=owners, location="bottom", aspect=aspect, extend="both")
        bar.set_label(f"{channel.name} ({units})", parse_math=False)
    figure.suptitle(title, parse_math=False, fontsize=11)
    return figure
