"""Scoring the scheduled forecasts as their analyses arrive."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from baguan.models.forcing import boundary_mask
from baguan.storage.errors import require_format
from baguan.storage.folder import Folder
from baguan.storage.grid import Grid
from baguan.storage.lease import Lease
from baguan.storage.periods import format_time, now
from baguan.storage.variables import Channel
from baguan.tasks.core.jobs import Job, State
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.forecast.cycles import FORECAST, FORMAT_VERSION, NOTE, published
from baguan.tasks.forecast.initial import InitialConditions
from baguan.tasks.forecast.writer import read_netcdf
from baguan.tasks.ingest.past_forecasts import PastForecasts
from baguan.tasks.ingest.settings import OpenDataSettings
from baguan.tasks.ingest.stage import Ingest
from baguan.tasks.model.interpolation import interpolate
from baguan.tasks.observations.spreadsheets import csv_bytes, read_csv_bytes
from baguan.tasks.verify.errors import error_statistics, metrics
from baguan.tasks.verify.operational_sites import SiteReports
from baguan.tasks.verify.regions import Regions

SCORES = "scores.csv"
_COLUMNS = [
    "start",
    "model",
    "variable",
    "region",
    "lead_hours",
    "metric",
    "value",
    "units",
    "baguan_model",
    "truth",
    "data",
]
# A forecast whose analyses have not come by then stays unscored.
_SCORED_WITHIN_HOURS = 45 * 24
_RECENT_FORECASTS = 120


def read_operational_scores(operations: Folder) -> pd.DataFrame:
    if not operations.exists(SCORES):
        return pd.DataFrame(columns=_COLUMNS)
    return read_csv_bytes(operations.read(SCORES), dtype={"baguan_model": str})


def recent_scores(operations: Folder) -> pd.DataFrame:
    scores = read_operational_scores(operations)
    return scores[scores.start.isin(sorted(set(scores.start))[-_RECENT_FORECASTS:])]


@contextlib.contextmanager
def _local(folder: Folder) -> Iterator[Path]:
    """The file of a published forecast."""
    with tempfile.TemporaryDirectory(prefix="baguan-") as scratch:
        if not (path := Path(folder.locate(FORECAST))).is_absolute():
            folder.fs.get_file(folder.locate(FORECAST), str(path := Path(scratch) / FORECAST))
        yield path


class OperationalScoreJob(Job):
    """Against the source that forecasts start from, and for what that lacks, the archive that was `trained_on`."""

    stage, name = Stage.INGEST, "score forecasts"

    def __init__(
        self,
        operations: Folder,
        conditions: InitialConditions,
        trained_on: Ingest | None,
        baselines: Mapping[str, OpenDataSettings],
        sites: SiteReports | None = None,
    ) -> None:
        self.baselines, self.sites = baselines, sites
        self.operations, self.conditions, self.trained_on = operations, conditions, trained_on

    def state(self) -> State:
        return "pending"

    def run(self, reporter: Reporter) -> bool:
        with Lease(self.operations / "leases" / "scores", reporter.info):
            scores = read_operational_scores(self.operations)
            latest = self.conditions.latest() or 0
            rows = list[list[Any]]()
            for start, folder in published(self.operations, now() - _SCORED_WITHIN_HOURS).items():
                note, own = (
                    folder.read_json(NOTE),
                    scores[(scores.start == format_time(start)) & (scores.region == "all")],
                )
                require_format(note["format"], FORMAT_VERSION, folder.url)
                (step, last), channels = note["leads"], [Channel.from_json(one) for one in note["channels"]]
                scored = set(zip(own.variable, own.lead_hours, strict=True))
                leads = [lead for lead in range(step, last + 1, step) if start + lead <= latest]
                todo = [
                    (channel, lead) for channel in channels for lead in leads if (channel.name, lead) not in scored
                ]
                if todo and Grid(**note["grid"]) == self.conditions.grid:
                    rows += self._rows(start, folder, note, self._truths(start, todo, reporter), reporter)
            rows += self._site_rows(scores)
            if rows:
                scores = pd.concat([scores, pd.DataFrame(rows, columns=_COLUMNS)][scores.empty :])
                self.operations.write(SCORES, csv_bytes(scores))
                reporter.info(
                    f"Scored {len({(row[0], row[4]) for row in rows})} more leads in "
                    f"{self.operations.locate(SCORES)}."
                )
        return bool(rows)

    def _site_rows(self, scores: pd.DataFrame) -> Iterator[list[Any]]:
        """A lead is scored once, with the reports that have come by then. Only the promoted model's forecasts
        are."""
        forecasts = published(self.operations, now() - _SCORED_WITHIN_HOURS)
        if not (self.sites and forecasts):
            return
        reports, scored = (
            self.sites.at(np.arange(min(forecasts) // 6 * 6, now() + 1, 6)),
            scores[scores.region == "stations"],
        )
        for start, folder in forecasts.items():
            note, done = folder.read_json(NOTE), start + scored.lead_hours[scored.start == format_time(start)]
            due = reports[reports.time.between(start + 1, start + note["leads"][1]) & ~reports.time.isin(done)]
            if due.empty or note["baguan_model"] != self.sites.forecasting.model.id:
                continue
            channels, labels = (
                [Channel.from_json(one) for one in note["channels"]],
                [note["baguan_model"], "reports", note["data"]],
            )
            with _local(folder) as path:
                for model, channel, lead, errors in self.sites.errors(
                    start, read_netcdf(path, channels), channels, Grid(**note["grid"]), due
                ):
                    for metric, value in (("rmse", np.sqrt(np.mean(errors**2))), ("bias", errors.mean())):
                        yield [
                            format_time(start),
                            model,
                            channel.name,
                            "stations",
                            lead,
                            metric,
                            float(value),
                            channel.variable.units,
                            *labels,
                        ]

    def _truths(
        self, start: int, todo: Sequence[tuple[Channel, int]], reporter: Reporter
    ) -> dict[tuple[Channel, int], Ingest]:
        """For those that can now be scored, the source to score them against. A forecast is no truth."""
        sources = (
            [self.trained_on] if self.trained_on and self.trained_on.archive.grid == self.conditions.grid else []
        )
        if offered := self.conditions.offered(list(dict.fromkeys(channel for channel, _ in todo))):
            times = sorted({start + lead for channel, lead in todo if channel in offered})
            sources.append(self.conditions.gather(offered, [t for t in times if t % 6 == 0] or times, reporter))
        return {(c, lead): source for source in sources for c, lead in todo if source.has_analysis(c, start + lead)}

    def _fetched(
        self, start: int, channels: Sequence[Channel], leads: Sequence[int], reporter: Reporter
    ) -> dict[str, PastForecasts]:
        fetched, grid = {}, self.conditions.grid
        for name, settings in self.baselines.items() if leads else ():
            context = replace(self.conditions.writable, role=name)
            fetched[name] = PastForecasts(
                settings, context, grid, channels, np.array([start]), leads, start + leads[-1]
            )
            for job in fetched[name].jobs:
                job.run(reporter)
        return fetched

    def _rows(
        self,
        start: int,
        folder: Folder,
        note: dict[str, Any],
        truths: dict[tuple[Channel, int], Ingest],
        reporter: Reporter,
    ) -> Iterator[list[Any]]:
        if not truths:
            return
        grid, channels = self.conditions.grid, list(dict.fromkeys(channel for channel, _ in truths))
        regions, inside = Regions(grid, {}), ~boundary_mask(grid.shape, note["rim"])
        baselines = self._fetched(start, channels, sorted({lead for _, lead in truths if lead % 6 == 0}), reporter)
        with _local(folder) as path:
            for lead, state in read_netcdf(path, channels):
                rivals = {name: (past.grid, past.fields(start, lead)) for name, past in baselines.items()}
                for channel, field in zip(channels, torch.from_numpy(state), strict=True):
                    if not (source := truths.get((channel, lead))):
                        continue
                    archive = source.archive
                    truth = torch.from_numpy(archive.read(channel, [start + lead])[0])
                    models = {"forecaster": field}
                    if source.has_analysis(channel, start):
                        models["persistence"] = torch.from_numpy(archive.read(channel, [start])[0])
                    for name, (theirs, fields) in rivals.items():
                        if (own := fields.get(channel)) is not None:
                            own = own if theirs == grid else interpolate(own, theirs, grid)
                            models[name] = torch.from_numpy(own.clip(*channel.variable.limits))
                    counted = inside & ~torch.stack(list(models.values())).isnan().any(dim=0)
                    labels = [
                        channel.variable.units,
                        note["baguan_model"],
                        archive.attributes["source"],
                        note["data"],
                    ]
                    for model, values in models.items():
                        with np.errstate(invalid="ignore", divide="ignore"):
                            found = metrics(
                                error_statistics(
                                    values, truth.masked_fill(~counted, torch.nan), truth, regions
                                ).numpy()[0]
                            )
                        for name in ("rmse", "bias"):
                            yield [
                                format_time(start),
                                model,
                                channel.name,
                                "all",
                                lead,
                                name,
                                float(found[name][0]),
                                *labels,
                            ]
