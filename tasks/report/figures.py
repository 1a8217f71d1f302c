"""The report's curves."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.ticker import LogLocator, MaxNLocator

from baguan.tasks.report.charts import Chart, Styles, panel
from baguan.tasks.report.units import unit_of


def lead_curves(metrics: Sequence[tuple[str, pd.DataFrame]], styles: Styles, title: str = "") -> Chart:
    """A panel for each of the `metrics`, which are a name and its scores."""
    panels = []
    for name, scores in metrics:
        longest, units = int(scores.lead_hours.max()), scores.units.iloc[0]
        panels.append(axes := panel("", "Lead time (h)", name if units == "1" else f"{name} ({units})"))
        for model, rows in scores.groupby("model", sort=False):
            axes.plot(
                rows.lead_hours, rows.value, label=model, marker="." if len(rows) < 5 else "", **styles[model]
            )
        every = next(
            (hours for hours in (1, 6, 12, 24, 48, 72, 168) if longest <= 6 * hours), 24 * (longest // 120 + 1)
        )
        axes.set_xticks(range(0, longest + 1, every))
        axes.yaxis.set_major_locator(MaxNLocator(5))
        axes.ticklabel_format(axis="y", scilimits=(-2, 4), useOffset=False)
        if name not in ("ACC", "Bias"):
            axes.set_ylim(0, 1.08 * scores.value.max() or 1)
    return Chart(panels, title)


def spectra(table: pd.DataFrame, styles: Styles) -> Chart:
    """Of one variable: a panel for each lead, with the analysis of the same times."""
    panels, unit = [], unit_of(table.variable.iloc[0], table.units.iloc[0][1:-2])
    for lead, own in table.groupby("lead_hours"):
        title = f"Forecasts at {lead} h" if lead else "Synthetic data (superres)"
        panels.append(axes := panel(title, "Wavelength (km)", f"Variance in ({unit.label})²"))
        for model, rows in own.groupby("model", sort=False):
            axes.plot(rows.wavelength_km, rows.power * unit.factor**2, label=model, **styles[model])
        axes.plot(
            rows.wavelength_km,
            rows.analysis_power * unit.factor**2,
            label="analysis",
            **styles["analysis"],
            zorder=4,
        )
        axes.set(xscale="log", yscale="log" if table.analysis_power.max() > 0 else "linear")
        axes.set_xlim(table.wavelength_km.max(), table.wavelength_km.min())
        wide = table.wavelength_km.max() > 100 * table.wavelength_km.min()
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if wide else (1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    return Chart(panels)


def plume(
    leads: np.ndarray, values: np.ndarray, ranks: pd.DataFrame, title: str, units: str, styles: Styles
) -> Chart:
    """`values` (leads, 1 + members) hold the analysis and the members at one place, and `ranks` a rank
    histogram."""
    axes, histogram = (
        panel("", "Lead time (h)", units),
        panel("All points and leads", "Members below the analysis", "Share"),
    )
    analysis, members, colour = values[:, 0], values[:, 1:], styles["ensemble"]["color"]
    low, high = np.quantile(members, [0.1, 0.9], axis=1, method="weibull")
    axes.fill_between(leads, low, high, color=colour, alpha=0.15)
    axes.plot(leads, members, color=colour, linewidth=0.7)[0].set_label("members")
    axes.plot(leads, analysis, label="analysis", **styles["analysis"])
    axes.ticklabel_format(axis="y", useOffset=False)
    shares = ranks.groupby(ranks.metric.str.removeprefix("rank_").astype(int)).value.mean()
    histogram.bar(shares.index, shares, color=colour)
    histogram.axhline(1 / len(shares), color="#666666", linestyle=":")
    return Chart([axes, histogram], title)


def training_curves(curves: Mapping[str, list[list[float]]]) -> Chart:
    """A panel for each training, from rows of step, training loss and validation loss."""
    panels = []
    for name, rows in curves.items():
        steps, training, validation = zip(*rows, strict=True)
        panels.append(axes := panel(name, "Step", "Loss (normalised)"))
        axes.plot(steps, training, ".-", color="#999999", label="training")
        axes.plot(steps, validation, ".-", color="#0b5cad", label="validation")
        axes.locator_params(nbins=5)
    return Chart(panels)
