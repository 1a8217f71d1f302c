"""The report's figures, as images that can be embedded in a page."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

_LINES: dict[str, dict[str, Any]] = {
    "forecaster": {"color": "#0b5cad", "linewidth": 2.2},
    "finetune": {"color": "#56b4e9", "linewidth": 1.2},
    "pretrain": {"color": "#009e73", "linewidth": 1.2},
    "persistence": {"color": "#d55e00", "linestyle": "--"},
    "climatology": {"color": "#666666", "linestyle": ":"},
}


def png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110, metadata={"Software": None})
    return image.getvalue()


def data_url(figure: Figure) -> str:
    return f"data:image/png;base64,{base64.b64encode(png(figure)).decode()}"


def _panels(count: int) -> tuple[Figure, list]:
    figure = Figure(figsize=(4.4 * count, 3), layout="constrained")
    panels = list(figure.subplots(1, count, squeeze=False)[0])
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, panels


def skill_curves(scores: pd.DataFrame, units: str) -> Figure:
    """RMSE and ACC against lead time, from the scores of one variable."""
    figure, panels = _panels(2)
    for panel, metric, label in zip(panels, ("rmse", "acc"), (f"RMSE ({units})", "ACC"), strict=True):
        for model, style in _LINES.items():
            rows = scores[(scores.model == model) & (scores.metric == metric)]
            panel.plot(rows.lead_hours, rows.value, label=model, marker="." if len(rows) == 1 else "", **style)
        longest = int(scores.lead_hours.max())
        panel.set_xticks(range(0, longest + 1, 12 if longest <= 96 else 24 * (1 + longest // 241)))
        panel.set_xlabel("Lead time (h)")
        panel.set_ylabel(label, parse_math=False)
    panels[0].set_ylim(bottom=0)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    return figure


def training_curves(curves: Mapping[str, list[list[float]]]) -> Figure:
    """A panel for each training, from rows of step, training loss and validation loss."""
    figure, panels = _panels(len(curves))
    for panel, (name, rows) in zip(panels, curves.items(), strict=True):
        steps, training, validation = zip(*rows, strict=True)
        panel.plot(steps, training, ".-", color="#999999", label="training")
        panel.plot(steps, validation, ".-", color="#0b5cad", label="validation")
        panel.set(title=name, xlabel="Step")
    panels[0].set_ylabel("Weighted MAE")
    panels[0].legend(frameon=False)
    return figure
