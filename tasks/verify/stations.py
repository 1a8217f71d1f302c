"""Errors of temperature and wind speed at stations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from baguan.tasks.observations.agreement import MADE_FROM
from baguan.tasks.observations.sites import Sites
from baguan.tasks.observations.stage import StationsJob
from baguan.tasks.observations.station_csv import QUANTITIES
from baguan.tasks.verify.cases import Case, Measure, Metrics, Records, Subject


class Stations:
    """Every report counts the same. A station beside a masked point is left out."""

    def __init__(self, job: StationsJob) -> None:
        self.job, self.sites = job, Sites(job.grid, *job.places())

    def __call__(self, case: Case) -> Records:
        if case.lead % 6:
            return
        times, positions = np.unique(case.verified_at, return_inverse=True)
        reports = self.job.at(times)[positions]
        for index, (quantity, units) in enumerate(QUANTITIES.items()):
            if not all(name in case for name in MADE_FROM[quantity]):
                continue
            corners = [self.sites.corners(case.forecast(name)) for name in MADE_FROM[quantity]]
            predicted = self.sites.blend(np.hypot(*corners) if len(corners) > 1 else corners[0])
            unmasked = self.sites.corners(case.valid[case.index(MADE_FROM[quantity][0])]).all(axis=(0, 1))
            counted = unmasked & ~np.isnan(reports[..., index])
            error = np.where(counted, predicted - reports[..., index], 0)
            sums = [counted.any(axis=1), *(part.sum(axis=1) for part in (counted, error, error**2))]
            yield Subject("stations", quantity, units, case.leads, ("stations",)), np.stack(sums, axis=-1)[:, None]


def metrics(sums: np.ndarray) -> Metrics:
    _, reports, error, square = np.moveaxis(sums, -1, 0)
    return {"rmse": (np.sqrt(square / reports), None), "bias": (error / reports, None)}


def measure(verification: Any, leads: Sequence[int]) -> Measure | None:
    return Stations(verification.stations) if verification.stations else None
