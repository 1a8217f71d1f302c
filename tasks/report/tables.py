"""The report's tables, as rows of text."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from baguan.storage.variables import Channel
from baguan.tasks.report.numbers import rounded
from baguan.tasks.report.units import converted, unit_for

_LEADS = (0, 6, 12, 24, 48, 72, 120, 168, 240)
_DIAGNOSTICS = {"rh": "Relative humidity", "geostrophic": "Geostrophic wind speed", "dtheta": "Δθ"}


SECTION = "section.json"


class Cell(NamedTuple):
    """`verdict` is better or worse only where the interval excludes zero."""

    text: str
    small: str = ""
    verdict: str = ""
    hint: str = ""
    interval: str = ""


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[Cell]]


def shown_leads(scores: pd.DataFrame) -> list[int]:
    leads = sorted(set(scores.lead_hours))
    return [lead for lead in leads if lead in _LEADS or lead == leads[-1] or lead == leads[0]]


def _compared(value: float, row: pd.Series | None) -> Cell:
    if row is None or not (reference := value - row.difference) > 0:
        return Cell(rounded(value))
    change, low, high = (f"{100 * one / reference:+.1f}%" for one in (row.difference, row.low, row.high))
    verdict = "better" if row.high < 0 else "worse" if row.low > 0 else ""
    interval = "" if pd.isna(row.low) else f"{low[:-1]} to {high}"
    return Cell(rounded(value), change, verdict, f"{rounded(reference)} for {row.reference}", interval)


def comparison(
    scores: pd.DataFrame,
    differences: pd.DataFrame,
    channels: Sequence[Channel],
    model: str,
    reference: str,
    region: str,
    metric: str = "rmse",
) -> Table:
    """A model's score and its change from the reference's, by channel and lead."""

    def own(table: pd.DataFrame, metric: str) -> pd.DataFrame:
        return table[(table.model == model) & (table.metric == metric) & (table.region == region)]

    rmse = own(scores, metric).set_index(["variable", "lead_hours"]).value.to_dict()
    against = dict(
        own(differences[differences.reference == reference], metric)
        .set_index(["variable", "lead_hours"])
        .iterrows()
    )
    horizons, leads = own(scores, "skill_horizon").set_index("variable").value, shown_leads(own(scores, metric))
    rows = []
    for channel in (channel for channel in channels if any((channel.name, lead) in against for lead in leads)):
        keys = [(channel.name, lead) for lead in leads]
        cells = [_compared(rmse[key], against.get(key)) if key in rmse else Cell("") for key in keys]
        if reference == "climatology":
            cells.append(
                Cell(f"{horizons[channel.name]:.0f} h" if channel.name in horizons else f"after {leads[-1]} h")
            )
        rows.append([Cell(channel.name, unit_for(channel).label), *cells])
    header = ["Variable", *(f"{lead} h" if lead else "RMSE" for lead in leads)]
    header += ["Falls to climatology"] * (reference == "climatology")
    return Table(f"{model} against {reference}" + f", {region}" * (region != "all"), header, rows)


def subseasonal(scores: pd.DataFrame) -> Table:
    own = scores[scores.model.str.startswith("subseasonal") & (scores.region == "all")]
    value = own.set_index(["variable", "lead_hours", "model", "metric"]).value
    ours, held, normal = "subseasonal", "subseasonal_persistence", "subseasonal_climatology"
    columns = [("temporal_correlation", [held]), ("acc", [held]), ("rmse", [held, normal])]
    rows, units = [], dict(own.query("metric == 'rmse'")[["variable", "units"]].to_numpy())
    for name, lead in dict.fromkeys(zip(own.variable, own.lead_hours, strict=True)):
        figures = [
            [rounded(value.get((name, lead, m, metric), math.nan)) for m in (ours, *rest)]
            for metric, rest in columns
        ]
        weeks = f"weeks {lead // 168 - 1}–{lead // 168}"
        rows.append(
            [
                Cell(name, f"{weeks}, {units[name]}"),
                *(Cell(first, f"({', '.join(rest)})") for first, *rest in figures),
            ]
        )
    return Table("", ["Variable", "Temporal correlation", "Pattern correlation", "RMSE"], rows)


def physics(scores: pd.DataFrame) -> Table:
    table = scores[scores.metric == "correlation"].pivot(index="variable", columns="model", values="value")
    rows = []
    for name, own in table.iterrows():
        kind, *levels = str(name).split("_")
        rows.append([Cell(_DIAGNOSTICS[kind], f"{'–'.join(levels)} hPa"), *(Cell(f"{value:.4f}") for value in own)])
    return Table("", ["Diagnostic", *table.columns], rows)


def track_errors(scores: pd.DataFrame) -> Table:
    errors = scores[(scores.metric == "track_error") & (scores.region != "all")]
    leads, rows = shown_leads(errors), []
    for (region, model), own in errors.groupby(["region", "model"]):
        cells = {row.lead_hours: Cell(f"{row.value:.0f}", f"({row.starts})") for row in own.itertuples()}
        rows.append([Cell(region, model), *(cells.get(lead, Cell("")) for lead in leads)])
    return Table("", ["Mean track error in km (cases)", *(f"{lead} h" for lead in leads)], rows)


def read_section(text: str | bytes) -> dict[str, Any]:
    section = json.loads(text)
    tables = [
        Table(title, header, [[Cell(*cell) for cell in row] for row in rows])
        for title, header, rows in section["tables"]
    ]
    return section | {"tables": tables}


def mean_rmse(title: str, scores: pd.DataFrame) -> Table:
    """The forecaster's beside persistence's, by variable and lead, from a scorecard's or the daily scores."""
    own = converted(scores[(scores.metric == "rmse") & scores.region.isin(["all", "stations"])], "value")
    means = own.groupby(["variable", "region", "model", "lead_hours"]).value.mean().to_dict()
    ours, rows = own[own.model.isin(["forecaster", "calibrated"])], []
    leads = shown_leads(ours)
    for name, region, model, units in ours[["variable", "region", "model", "units"]].drop_duplicates().to_numpy():
        where = "" if region == "all" else " at sites, calibrated" if model == "calibrated" else " at sites"
        pairs = ([means.get((name, region, one, lead)) for one in (model, "persistence")] for lead in leads)
        cells = [
            Cell("" if value is None else rounded(value), f"({rounded(held)})" if held else "")
            for value, held in pairs
        ]
        rows.append([Cell(name + where, units), *cells])
    return Table(
        f"{title} That of persistence is in brackets.", ["Variable", *(f"{lead} h" for lead in leads)], rows
    )
