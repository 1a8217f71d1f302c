"""The report's curves, as images that can be embedded in a page."""

import base64
import io
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

Styles = Mapping[str, dict[str, Any]]

_OWN_STYLES: Styles = {
    "forecaster": {"color": "#0b5cad", "linewidth": 2.2, "zorder": 3},
    "ensemble": {"color": "#6a3d9a", "linewidth": 2},
    "dressed": {"color": "#8c510a", "linestyle": "--"},
    "finetune": {"color": "#56b4e9", "linewidth": 1.2},
    "pretrain": {"color": "#009e73", "linewidth": 1.2},
    "persistence": {"color": "#d55e00", "linestyle": "--"},
    "climatology": {"color": "#666666", "linestyle": ":"},
    "regional": {"color": "#0b5cad", "linewidth": 2.2, "zorder": 3},
    "superres": {"color": "#0b5cad", "linewidth": 2},
    "bicubic": {"color": "#d55e00", "linestyle": "--"},
    "analysis": {"color": "#000000", "linewidth": 1.2},
}
_OTHER_COLOURS = ("#cc79a7", "#e69f00", "#b2182b", "#7f9a00")
_PANELS_IN_A_ROW = 4


def styles_of(models: Iterable[str]) -> Styles:
    """A model looks the same in every figure."""
    others = (model for model in dict.fromkeys(models) if model not in _OWN_STYLES)
    looks = itertools.cycle(itertools.product(("-", "-."), _OTHER_COLOURS))
    return {
        **_OWN_STYLES,
        **{m: {"linestyle": dashes, "color": c} for m, (dashes, c) in zip(others, looks, strict=False)},
    }


def png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100, metadata={"Software": None}, pil_kwargs={"compress_level": 4})
    return image.getvalue()


def data_url(image: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(image).decode()}"


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    """With margins in inches, since a layout engine would draw every figure twice."""
    across, down = min(count, _PANELS_IN_A_ROW), math.ceil(count / _PANELS_IN_A_ROW)
    width, height = max(6.4, min(11.6, 3.9 * across)), 2.9 * down + 0.5
    figure = Figure(figsize=(width, height))
    margins = {"left": 0.8 / width, "right": 1 - 0.15 / width, "bottom": 0.55 / height, "top": 1 - 0.75 / height}
    layout = figure.add_gridspec(down, across, wspace=0.12 * across, hspace=0.45, **margins)
    panels = [figure.add_subplot(layout[index]) for index in range(count)]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8)
        panel.grid(alpha=0.25)
    return figure, panels


def _label(panel: Axes, title: str, across: str, up: str) -> None:
    panel.set_title(title, fontsize=10, parse_math=False)
    panel.set_xlabel(across, fontsize=9)
    panel.set_ylabel(up, fontsize=9, parse_math=False)


def _with_legend(figure: Figure) -> Figure:
    lines = {line.get_label(): line for panel in figure.axes for line in panel.lines}
    named = {str(label): line for label, line in lines.items() if not str(label).startswith("_")}
    columns = int(figure.get_figwidth() / 1.5)
    figure.legend(named.values(), named, loc="upper center", ncols=columns, frameon=False, fontsize=9, borderpad=0)
    return figure


def lead_curves(panels: Sequence[tuple[str, str, pd.DataFrame]], styles: Styles) -> Figure:
    """Each panel is a title, the name of its metric, and that metric's scores."""
    figure, axes = _panels(len(panels))
    for panel, (title, name, scores) in zip(axes, panels, strict=True):
        for model, rows in scores.groupby("model", sort=False):
            panel.plot(
                rows.lead_hours, rows.value, label=model, marker="." if len(rows) < 5 else "", **styles[model]
            )
        longest, units = int(scores.lead_hours.max()), scores.units.iloc[0]
        every = next(
            (hours for hours in (1, 6, 12, 24, 48, 72, 168) if longest <= 6 * hours), 24 * (longest // 120 + 1)
        )
        panel.set_xticks(range(0, longest + 1, every))
        panel.yaxis.set_major_locator(MaxNLocator(5))
        panel.ticklabel_format(axis="y", scilimits=(-3, 5), useOffset=False)
        _label(panel, title, "Lead time (h)", name if units == "1" else f"{name} ({units})")
        if name not in ("ACC", "Bias"):
            panel.set_ylim(0, 1.08 * scores.value.max() or 1)
    return _with_legend(figure)


def spectra(table: pd.DataFrame, styles: Styles) -> Figure:
    """Of one variable: a panel for each lead, with the analysis of the same times."""
    figure, panels = _panels(table.lead_hours.nunique())
    for panel, (lead, own) in zip(panels, table.groupby("lead_hours"), strict=True):
        for model, rows in own.groupby("model", sort=False):
            panel.plot(rows.wavelength_km, rows.power, label=model, **styles[model])
        panel.plot(rows.wavelength_km, rows.analysis_power, label="analysis", **styles["analysis"], zorder=4)
        panel.set(xscale="log", yscale="log" if table.analysis_power.max() > 0 else "linear")
        panel.set_xlim(table.wavelength_km.max(), table.wavelength_km.min())
        wide = table.wavelength_km.max() > 100 * table.wavelength_km.min()
        panel.xaxis.set_major_locator(LogLocator(subs=(1,) if wide else (1, 3)))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.minorticks_off()
        title = f"Forecasts at {lead} h" if lead else "Synthetic data (superres)"
        _label(panel, title, "Wavelength (km)", f"Variance in {table.units.iloc[0][:-1]}²")
    return _with_legend(figure)


def plume(rows: np.ndarray, ranks: pd.DataFrame, title: str, units: str, styles: Styles) -> Figure:
    """`rows` hold the lead, the analysis and the members at one place, and `ranks` a rank histogram."""
    figure, (panel, histogram) = _panels(2)
    leads, analysis, members = rows[:, 0], rows[:, 1], rows[:, 2:]
    colour = styles["ensemble"]["color"]
    low, high = np.quantile(members, [0.1, 0.9], axis=1, method="weibull")
    panel.fill_between(leads, low, high, color=colour, alpha=0.15)
    panel.plot(leads, members, color=colour, linewidth=0.7)[0].set_label("members")
    panel.plot(leads, analysis, label="analysis", **styles["analysis"])
    panel.ticklabel_format(axis="y", useOffset=False)
    _label(panel, title, "Lead time (h)", units)
    shares = ranks.groupby(ranks.metric.str.removeprefix("rank_").astype(int)).value.mean()
    histogram.bar(shares.index, shares, color=colour)
    histogram.axhline(1 / len(shares), color="#666666", linestyle=":")
    _label(histogram, "All points and leads", "Members below the analysis", "Share")
    return _with_legend(figure)


def training_curves(curves: Mapping[str, list[list[float]]]) -> Figure:
    """A panel for each training, from rows of step, training loss and validation loss."""
    figure, panels = _panels(len(curves))
    for panel, (name, rows) in zip(panels, curves.items(), strict=True):
        steps, training, validation = zip(*rows, strict=True)
        panel.plot(steps, training, ".-", color="#999999", label="training")
        panel.plot(steps, validation, ".-", color="#0b5cad", label="validation")
        panel.locator_params(nbins=5)
        _label(panel, name, "Step", "Loss (normalised)")
    return _with_legend(figure)


def site_maps(scores: pd.DataFrame, title: str) -> Figure:
    """A panel for each model, from rows of `sites.csv` for one variable and lead."""
    models = scores.groupby("model", sort=False)
    figure, panels = _panels(len(models))
    centre, largest = scores.longitude.iloc[0], scores.rmse.quantile(0.98)
    for axes, (model, own) in zip(panels, models, strict=False):
        east = (own.longitude - centre + 180) % 360 - 180 + centre
        dots = axes.scatter(
            east,
            own.latitude,
            c=own.rmse,
            s=min(60, 4000 / len(own)),
            vmin=0,
            vmax=largest,
            cmap="YlOrRd",
            edgecolors="0.4",
            linewidths=0.3,
        )
        axes.set_title(str(model), fontsize=10, parse_math=False)
        axes.set_aspect(1 / max(0.2, math.cos(math.radians(own.latitude.mean()))), adjustable="datalim")
        figure.colorbar(dots, ax=axes)
    figure.suptitle(f"{title} ({scores.units.iloc[0]}), by longitude and latitude", parse_math=False)
    return figure
