"""Hindcasts at sites, the calibration that is learned from them, and each site's scores."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy

from baguan.models.forcing import boundary_mask
from baguan.storage.errors import BaguanError
from baguan.storage.series import hold_within
from baguan.tasks.core.devices import choose_device
from baguan.tasks.core.jobs import Cost, listed
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.forecast.calibration import COMPANIONS, Calibration, FirstLead, fit_lead, without_stuck
from baguan.tasks.forecast.localising import Localiser
from baguan.tasks.ingest.experiment import ExperimentJob
from baguan.tasks.observations.spreadsheets import csv_bytes
from baguan.tasks.observations.stage import StationsJob
from baguan.tasks.statistics.stage import Statistics
from baguan.tasks.verify.predictors import Predictor
from baguan.tasks.verify.records import START_EVERY_HOURS
from baguan.tasks.verify.references import References
from baguan.tasks.verify.verification import Verification

SITES, POOLED = "sites.csv", "pooled.csv"
_BATCH_BYTES, _MOST_STARTS_AT_ONCE = 8e6, 32
_BAND = np.array([0.1, 0.9])


def _reports(job: StationsJob, times: np.ndarray) -> dict[str, np.ndarray]:
    """Each (times, sites), without the runs of a stuck sensor; NaN beyond the job's period."""
    every = job.period.times(6)
    stored, rows = job.at(every), np.searchsorted(every, times).clip(max=len(every) - 1)
    return {
        name: np.where(
            (every[rows] == times)[:, None], without_stuck(stored[..., index], job.measurable[name])[rows], np.nan
        )
        for index, name in enumerate(job.quantities)
        if name in job.measurable and not np.isnan(stored[..., index]).all()
    }


class SiteHindcastJob(ExperimentJob):
    """A model's forecasts from 00 and 12 UTC at the sites of `reports`, over their period and corrected to their
    heights. They do not depend on what was reported."""

    def __init__(
        self,
        predictor: Predictor,
        statistics: Statistics,
        verification: Verification,
        reports: StationsJob,
        label: str,
    ) -> None:
        super().__init__(statistics.experiment, Stage.EVALUATE, f"{label}_{predictor.name}")
        self.predictor, self.statistics, self.verification, self.reports = (
            predictor,
            statistics,
            verification,
            reports,
        )
        self.period, self.leads = (
            reports.period,
            [lead for lead in predictor.leads(verification.leads) if lead % 6 == 0],
        )

    def _names(self) -> list[str]:
        return [name for name in self.reports.measurable if name in (*self.reports.quantities, *COMPANIONS)]

    def inputs(self) -> dict[str, Any]:
        return {
            "statistics": [job.output.digest() for job in self.statistics.jobs],
            "model": self.predictor.inputs(self.period),
            "truth": self.experiment.real(self.period).digest(),
            "sites": self.reports.sites().drop(columns="site").to_json(),
            "orography": self.experiment.orography_moments(),
            "variables": self._names(),
            "leads": self.leads,
            "boundary": self.verification.boundary_width,
        }

    def cost(self) -> Cost:
        return self.predictor.cost(len(self.period.times(START_EVERY_HOURS)), self.leads[-1])

    def build(self, reporter: Reporter) -> None:
        experiment, predictor, sites = self.experiment, self.predictor, self.reports.sites()
        every, channels = self.period.times(START_EVERY_HOURS), predictor.channels(self.verification.period)
        truth = replace(experiment.real(self.period), channels=channels)
        starts = predictor.starts(np.intersect1d(every, truth.times), self.period)[: len(every) * bool(len(sites))]
        localiser = Localiser(sites, channels, experiment.grid, experiment.orography())
        chosen = {one.name: index for index, one in enumerate(localiser.channels) if one.name in self._names()}
        found = np.full(
            (1 + predictor.random, len(self.leads), len(chosen), len(every), len(sites)), np.nan, np.float32
        )
        statistics = replace(self.statistics, jobs=[job for job in self.statistics.jobs if job.channel in channels])
        valid = (
            statistics.all_valid() & ~boundary_mask(experiment.grid.shape, self.verification.boundary_width).numpy()
        )
        hold_within([truth] * bool(len(starts)), experiment.runtime.memory_gb * 1e9)
        normal = References(
            truth, self.verification.climatology(statistics), valid, choose_device(experiment.runtime)
        ).normal
        predict, counted = (
            predictor.prepare(self.period, self.leads, truth, normal),
            localiser.at.corners(valid).all(axis=(1, 2)),
        )
        size = int(np.clip(_BATCH_BYTES // truth.state_bytes, 1, _MOST_STARTS_AT_ONCE))
        for first in range(0, len(starts), size):
            batch = starts[first : first + size]
            for step, states in enumerate(predict(batch)):
                if states is not None:
                    values = np.where(counted, localiser.at(states.cpu().numpy()), np.nan).astype(np.float32)
                    members = localiser.at_heights(values.reshape(-1, *values.shape[-3:]).swapaxes(1, 2))[
                        :, list(chosen.values())
                    ]
                    summary = np.stack([members.mean(axis=0), members.std(axis=0)])
                    found[:, step][:, :, np.searchsorted(every, batch)] = summary[: len(found)]
            reporter.progress(first + len(batch), len(starts))
        for step, lead in enumerate(self.leads):
            arrays = {
                f"{kind} {name}": np.ascontiguousarray(own[step, index])
                for kind, own in zip(("mean", "spread"), found, strict=False)
                for index, name in enumerate(chosen)
            }
            self.output.write(f"{lead}h.safetensors", safetensors.numpy.save(arrays))

    def at(self, lead: int) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """By variable, the forecasts (starts, sites) and, of a random ensemble, the members' spread."""
        arrays = safetensors.numpy.load(self.output.read(f"{lead}h.safetensors"))
        mean, spread = ({key.split()[1]: own for key, own in arrays.items() if key[0] == kind} for kind in "ms")
        return mean, spread


def _by_lead(job: StationsJob, leads: Sequence[int]) -> Iterator[tuple[int, np.ndarray, dict[str, np.ndarray]]]:
    """Each lead, the starts, and the reports (starts, sites) at their valid times."""
    starts = job.period.times(START_EVERY_HOURS)
    times = np.unique(starts[:, None] + np.array(leads))
    reports = _reports(job, times)
    for lead in leads:
        yield lead, starts, {name: own[np.searchsorted(times, starts + lead)] for name, own in reports.items()}


class CalibrationJob(ExperimentJob):
    uses = ("baguan.tasks.forecast",)

    def __init__(self, hindcast: SiteHindcastJob) -> None:
        super().__init__(hindcast.experiment, Stage.EVALUATE, f"calibration_{hindcast.predictor.name}")
        self.hindcast = hindcast

    def inputs(self) -> dict[str, Any]:
        return {"hindcasts": self.hindcast.output.digest(), "measurements": self.hindcast.reports.output.digest()}

    def build(self, reporter: Reporter) -> None:
        job, arrays, first = self.hindcast.reports, dict[str, np.ndarray](), dict[str, FirstLead]()
        if (sites := job.sites()).empty:
            raise BaguanError(
                f"`calibration.paths` has no report at 00, 06, 12 or 18 UTC in `periods.validation` ({job.period}) "
                f"on the grid ({job.grid}). Check its times, latitudes and longitudes."
            )
        for lead, starts, reports in _by_lead(job, self.hindcast.leads):
            values, spread = self.hindcast.at(lead)
            for name, seen in reports.items():
                if name not in values or np.isnan(seen - values[name]).all():
                    continue
                with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of sites without reports.
                    fitted, earliest = fit_lead(
                        job.measurable[name], values, spread.get(name), starts + lead, seen, first.get(name)
                    )
                if np.isfinite(fitted["shape"]).all():
                    first[name] = earliest
                    arrays |= {f"{name}/{lead}/{key}": value for key, value in fitted.items()}
        if first:
            reporter.info(f"Calibrated {listed(list(first))} at {len(sites)} sites.")
        else:
            reporter.warn(
                f"`{self.hindcast.predictor.name}` has no forecast of what was measured in {job.period}, and is "
                "not calibrated."
            )
        for name, data in Calibration(sites, arrays).files().items():
            self.output.write(name, data)


def calibrated_name(model: str) -> str:
    return "calibrated" if model == "forecaster" else f"{model}_calibrated"


class SiteScoresJob(ExperimentJob):
    """Of each site, and pooled for the calibrated models. All are held to the reports that all have a forecast for.
    Where a site has no calibration, a calibrated model has the height correction alone."""

    def __init__(self, hindcasts: Sequence[SiteHindcastJob], calibrations: Mapping[str, CalibrationJob]) -> None:
        super().__init__(hindcasts[0].experiment, Stage.EVALUATE, "site_scores")
        self.hindcasts, self.calibrations, self.reports = hindcasts, calibrations, hindcasts[0].reports

    def inputs(self) -> dict[str, Any]:
        return {
            job.name: job.output.digest() for job in (self.reports, *self.hindcasts, *self.calibrations.values())
        }

    def _forecasts(
        self, lead: int, starts: np.ndarray, names: Sequence[str], calibrations: Mapping[str, Calibration]
    ) -> dict[str, Any]:
        """By variable and model, the values (starts, sites) and the ends of their band, or None."""
        found: dict[str, Any] = {name: {} for name in names}
        for job in (job for job in self.hindcasts if lead in job.leads):
            (values, spread), model = job.at(lead), job.predictor.name
            numbers = calibrations[model].match(self.reports.sites()) if model in calibrations else None
            for name in (name for name in names if name in values and not np.isnan(values[name]).all()):
                found[name][model], channel = (values[name], None), self.reports.measurable[name]
                if numbers is not None and (
                    own := calibrations[model].apply(
                        channel, values, spread.get(name), starts, lead, numbers, _BAND
                    )
                ):
                    found[name][calibrated_name(model)] = np.where(np.isnan(own[0]), values[name], own[0]), own[1]
        return found

    def build(self, reporter: Reporter) -> None:
        calibrations = {model: Calibration.of(job.output) for model, job in self.calibrations.items()}
        sites, sums = self.reports.sites(), []
        for lead, starts, reports in _by_lead(self.reports, self.hindcasts[0].leads) if len(sites) else ():
            for name, models in self._forecasts(lead, starts, list(reports), calibrations).items():
                counted = ~np.isnan([reports[name], *(values for values, _ in models.values())]).any(axis=0)
                for model, (values, band) in models.items():
                    errors, (low, high) = (
                        np.where(counted, values - reports[name], 0),
                        band if band is not None else (np.nan, np.nan),
                    )
                    totals = {
                        "reports": counted,
                        "error": errors,
                        "square": errors**2,
                        "banded": counted & ~np.isnan(low),
                    }
                    totals["covered"] = counted & (low <= reports[name]) & (reports[name] <= high)
                    labels = {
                        "model": model,
                        "variable": name,
                        "lead_hours": lead,
                        "starts": np.any(counted, axis=1).sum(),
                    }
                    labels["units"] = self.reports.measurable[name].variable.units
                    sums.append(sites.assign(**labels, **{key: own.sum(axis=0) for key, own in totals.items()}))
        keys, totalled = (
            ["model", "variable", "lead_hours", "units", "starts"],
            ["reports", "error", "square", "banded", "covered"],
        )
        table = pd.concat(sums) if sums else sites.reindex(columns=[*sites, *keys, *totalled])
        table = table[table.reports > 0]
        self.output.write(SITES, csv_bytes(_finished(table).drop(columns="starts")))
        pooled = _finished(
            table[table.model.astype(str).str.endswith("calibrated")]
            .groupby(keys, sort=False)[totalled]
            .sum()
            .reset_index()
        )
        pooled = (
            pooled.drop(columns="reports")
            .melt(keys, var_name="metric")
            .dropna(subset="value")
            .assign(region="stations")
        )
        self.output.write(
            POOLED, csv_bytes(pooled.assign(units=pooled.units.mask(pooled.metric == "coverage_10_90", "1")))
        )


def _finished(sums: pd.DataFrame) -> pd.DataFrame:
    metrics = {
        "rmse": (sums.square / sums.reports) ** 0.5,
        "bias": sums.error / sums.reports,
        "coverage_10_90": sums.covered / sums.banded,
    }
    return sums.drop(columns=["error", "square", "banded", "covered"]).assign(**metrics)
