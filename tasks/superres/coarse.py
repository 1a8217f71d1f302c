"""The coarse fields as super-resolution sees them: without holes, and aligned with the fine grid."""

import numpy as np

from baguan.storage.errors import BaguanError
from baguan.storage.periods import Period
from baguan.storage.series import Series
from baguan.tasks.ingest.experiment import Experiment
from baguan.tasks.model.interpolation import fill_missing


def coarse_series(experiment: Experiment, period: Period) -> Series:
    assert experiment.coarse is not None
    series = experiment.coarse.series(experiment.channels, period)
    series.repair = lambda fields: fill_missing(fields, series.archive.grid.periodic)
    return series


def paired_series(experiment: Experiment, period: Period, channel: int | None = None) -> tuple[Series, Series]:
    """Every coarse channel and one fine channel, or all, at the times that both archives have."""
    channels = experiment.channels if channel is None else [experiment.channels[channel]]
    coarse, fine = coarse_series(experiment, period), experiment.fine.series(channels, period)
    coarse.times = fine.times = np.intersect1d(coarse.times, fine.times)
    if not len(fine):
        raise BaguanError(f"The coarse and fine archives share no time in {period}. Change `periods`.")
    return coarse, fine
