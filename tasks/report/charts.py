"""A chart is a row of small panels. Each is an image of its own, so that a narrow screen can stack them."""

import base64
import colorsys
import io
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image

Styles = Mapping[str, dict[str, Any]]

# In inches, of which a page shows 100 pixels each. The images are finer, for dense screens.
PANEL_WIDTH, _PANEL_HEIGHT, _SHOWN_DPI, DPI = 3.6, 2.6, 100, 150
_OWN_STYLES: Styles = {
    "forecaster": {"color": "#0b5cad", "linewidth": 2.2, "zorder": 3},
    "calibrated": {"color": "#009e73", "linewidth": 2.2, "zorder": 3},
    "ensemble": {"color": "#6a3d9a", "linewidth": 2},
    "dressed": {"color": "#8c510a", "linestyle": "--"},
    "finetune": {"color": "#56b4e9", "linewidth": 1.2},
    "pretrain": {"color": "#b5cf6b", "linewidth": 1.2},
    "persistence": {"color": "#d55e00", "linestyle": "--"},
    "climatology": {"color": "#777777", "linestyle": ":"},
    "superres": {"color": "#17becf", "linewidth": 2},
    "bicubic": {"color": "#fb9a99", "linestyle": "--"},
    "analysis": {"color": "#000000", "linewidth": 1.2},
}
_OTHER_COLOURS = ("#cc79a7", "#e69f00", "#b2182b", "#637939", "#393b79", "#e7298a")
_DASHES = {"--": "6 3", ":": "2 3", "-.": "8 3 2 3"}


def styles_of(models: Iterable[str]) -> Styles:
    """A model looks the same in every chart, and no two have one colour."""
    others = (model for model in dict.fromkeys(models) if model not in _OWN_STYLES)
    # The golden angle keeps each further hue far from those before it.
    further = (to_hex(colorsys.hsv_to_rgb(0.382 * turn % 1, 0.7, 0.8)) for turn in itertools.count(1))
    looks = zip(others, itertools.chain(_OTHER_COLOURS, further), itertools.cycle(("-", "-.")), strict=False)
    return {**_OWN_STYLES, **{model: {"color": colour, "linestyle": dashes} for model, colour, dashes in looks}}


def image_of(figure: Figure) -> Image.Image:
    (canvas := FigureCanvasAgg(figure)).draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def data_url(image: Image.Image) -> str:
    """A palette makes a PNG a third of the size."""
    image.quantize(method=Image.Quantize.FASTOCTREE).save(file := io.BytesIO(), "png", compress_level=4)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


class Chart(NamedTuple):
    """Its legend is of the panels' labelled lines."""

    panels: list[Axes]
    title: str = ""

    def _lines(self) -> dict[str, Any]:
        lines = {str(line.get_label()): line for panel in self.panels for line in panel.lines}
        return {label: line for label, line in lines.items() if not label.startswith("_")}

    def _images(self) -> list[Image.Image]:
        return [image_of(panel.figure) for panel in self.panels]  # type: ignore[arg-type]

    def for_page(self) -> dict[str, Any]:
        """As the macro `chart` takes it."""
        images = [
            {
                "url": data_url(image),
                "width": image.width * _SHOWN_DPI // DPI,
                "name": panel.get_title() or panel.get_ylabel(),
            }
            for panel, image in zip(self.panels, self._images(), strict=True)
        ]
        legend = [
            {"label": label, "colour": to_hex(line.get_color()), "dashes": _DASHES.get(line.get_linestyle(), "")}
            for label, line in self._lines().items()
        ]
        return {"title": self.title, "legend": legend, "images": images}

    def png(self) -> bytes:
        """The panels side by side, under the title or the legend."""
        images, lines = self._images(), self._lines()
        width, above = sum(image.width for image in images), Figure(dpi=DPI)
        above.set_size_inches(width / DPI, 0.35)
        if self.title:
            above.text(0.5, 0.5, self.title, ha="center", va="center", fontsize=11, parse_math=False)
        else:
            above.legend(lines.values(), lines, loc="center", ncols=4, frameon=False, fontsize=9)
        head = image_of(above)
        sheet = Image.new("RGB", (width, head.height + max(image.height for image in images)), "white")
        sheet.paste(head)
        for image, left in zip(
            images, itertools.accumulate((one.width for one in images), initial=0), strict=False
        ):
            sheet.paste(image, (left, head.height))
        sheet.save(file := io.BytesIO(), "png", compress_level=4)
        return file.getvalue()


def axes_within(width: float, height: float, margins: tuple[float, float, float, float], dpi: int = DPI) -> Axes:
    """On a figure of its own. The margins, left, bottom, right and top, are in inches, since a layout engine would
    draw every figure twice."""
    left, bottom, right, top = margins
    place = (left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height)
    axes = Figure(figsize=(width, height), dpi=dpi).add_axes(place)
    axes.tick_params(labelsize=8)
    return axes


def panel(title: str, across: str, up: str) -> Axes:
    """For curves, with the labels of its axes."""
    axes = axes_within(PANEL_WIDTH, _PANEL_HEIGHT, (0.7, 0.48, 0.15, 0.3))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_title(title, fontsize=10, parse_math=False, y=1)
    axes.set_xlabel(across, fontsize=9)
    axes.set_ylabel(up, fontsize=9, parse_math=False)
    return axes
