"""Errors at stations, of forecasts that are corrected to their heights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from baguan.tasks.observations.heights import corrected, rise_of
from baguan.tasks.observations.quantities import measurable
from baguan.tasks.observations.sites import Sites
from baguan.tasks.observations.stage import StationsJob
from baguan.tasks.verify.cases import Case, Measure, Metrics, Records, Subject


class Stations:
    """Every report counts the same. A station beside a masked point is left out."""

    def __init__(self, job: StationsJob, orography: np.ndarray | None) -> None:
        self.job, self.sites = job, Sites(job.grid, *job.places())
        self.rise = rise_of(job.sites().height.to_numpy(), self.sites, orography)

    def __call__(self, case: Case) -> Records:
        if case.lead % 6:
            return
        times, positions = np.unique(case.verified_at, return_inverse=True)
        reports, known = self.job.at(times)[positions], measurable(case.channels)
        parts = {
            name: [name] if name in case else [f"{part}{name[2:]}" for part in "uv"]
            for name in dict.fromkeys([*self.job.quantities, "t2m"])
            if name in known
        }
        corners = {name: [self.sites.corners(case.forecast(one)) for one in own] for name, own in parts.items()}
        predicted = corrected(
            {name: self.sites.blend(np.hypot(*own) if len(own) > 1 else own[0]) for name, own in corners.items()},
            self.rise,
        )
        for index, name in enumerate(self.job.quantities):
            if name in known:
                unmasked = self.sites.corners(case.valid[case.index(parts[name][0])]).all(axis=(0, 1))
                counted = unmasked & ~np.isnan(reports[..., index])
                error = np.where(counted, predicted[name] - reports[..., index], 0)
                sums = [counted.any(axis=1), *(part.sum(axis=1) for part in (counted, error, error**2))]
                subject = Subject("stations", name, known[name].variable.units, case.leads, ("stations",))
                yield subject, np.stack(sums, axis=-1)[:, None]


def metrics(sums: np.ndarray) -> Metrics:
    _, reports, error, square = np.moveaxis(sums, -1, 0)
    return {"rmse": (np.sqrt(square / reports), None), "bias": (error / reports, None)}


def measure(verification: Any, leads: Sequence[int]) -> Measure | None:
    stations = verification.stations
    return (
        Stations(stations, verification.experiment.orography()) if stations and len(stations.places()[0]) else None
    )
