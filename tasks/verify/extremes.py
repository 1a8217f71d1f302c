"""Events beyond a threshold or a local percentile: whether they are forecast, and the error where they happen."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from baguan.storage.series import Series
from baguan.storage.variables import Channel
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.ingest.experiment import Experiment, ExperimentJob
from baguan.tasks.verify.cases import Case, Measure, Metrics, Records, Subject
from baguan.tasks.verify.regions import Regions
from baguan.tasks.verify.settings import Extreme

_BINS, _THRESHOLDS = 128, "percentiles.safetensors"


def local_percentiles(series: Series, percents: Sequence[float], reporter: Reporter) -> np.ndarray:
    """(percents, rows, cols) of a series of one channel, to within 1/128 of each point's range. Two passes and a
    histogram for each point, since 7 years of one 0.1° field are 265 GB."""
    shape = series.archive.grid.shape
    low, high = np.full((2, *shape), np.nan, np.float32)
    for times, states in series.blocks():
        low, high = np.fmin(low, np.fmin.reduce(states[:, 0])), np.fmax(high, np.fmax.reduce(states[:, 0]))
        reporter.progress(int(np.searchsorted(series.times, times[-1])) + 1, 2 * len(series))
    low, width = low.ravel(), np.maximum(high - low, 1e-30).ravel() / _BINS
    counts = np.zeros((_BINS, low.size), np.min_scalar_type(len(series)))
    for times, states in series.blocks():
        for field in states.reshape(len(states), -1):
            points = np.flatnonzero(~np.isnan(field))
            counts[((field - low) / width)[points].astype(int).clip(max=_BINS - 1), points] += 1
        reporter.progress(len(series) + int(np.searchsorted(series.times, times[-1])) + 1, 2 * len(series))
    wanted = np.array(percents)[:, None] / 100 * counts.sum(axis=0)
    bins_below = np.zeros_like(wanted)
    for count in counts:
        bins_below += np.where(wanted > 0, wanted / np.maximum(count, 1e-9), 0).clip(max=1)
        wanted -= count
    return (low + width * bins_below).reshape(-1, *shape).astype(np.float32)


class PercentilesJob(ExperimentJob):
    """Of each point, over all real training times."""

    def __init__(self, experiment: Experiment, channel: Channel, percents: Sequence[float]) -> None:
        super().__init__(experiment, Stage.EVALUATE, f"percentiles_{channel.name}")
        self.channel, self.percents = channel, sorted(set(percents))

    def _series(self) -> Series:
        return self.experiment.fine.series([self.channel], self.experiment.periods.train)

    def inputs(self) -> dict[str, Any]:
        return {"training data": self._series().digest(), "percentiles": self.percents}

    def build(self, reporter: Reporter) -> None:
        fields = local_percentiles(self._series(), self.percents, reporter)
        self.output.write(_THRESHOLDS, safetensors.numpy.save({"fields": fields}))

    def threshold(self, percent: float) -> np.ndarray:
        return safetensors.numpy.load(self.output.read(_THRESHOLDS))["fields"][self.percents.index(percent)]


def extreme_statistics(
    forecast: np.ndarray, truth: np.ndarray, threshold: np.ndarray | float, above: bool, regions: Regions
) -> np.ndarray:
    """Fields (starts, rows, cols), the truth NaN where points do not count, to (starts, regions, statistics)."""
    predicted, observed = (field >= threshold if above else field < threshold for field in (forecast, truth))
    counted = ~np.isnan(truth)
    squares = np.where(counted, (forecast - truth) ** 2 * observed, 0)
    parts = [predicted & observed, (predicted & counted) | observed, observed, squares]
    sums = [regions.sums(torch.from_numpy(part)).numpy() for part in parts]
    return np.stack([np.ones_like(sums[0]), *sums], axis=-1)


def metrics(sums: np.ndarray) -> Metrics:
    _, hits, either, observed, squares = np.moveaxis(sums, -1, 0)
    return {"threat_score": (hits / either, "1"), "rmse": (np.sqrt(squares / observed), None)}


class Extremes:
    def __init__(self, events: Mapping[str, Extreme], jobs: Mapping[str, PercentilesJob], regions: Regions) -> None:
        self.events, self.regions = events, regions
        self.thresholds = {
            name: jobs[event.variable].threshold(event.percentile) if event.percentile else float(event.limit)
            for name, event in events.items()
        }

    def __call__(self, case: Case) -> Records:
        for name, event in self.events.items():
            if event.variable in case:
                units = case.channels[case.index(event.variable)].variable.units
                fields = case.forecast(event.variable), case.analysis(event.variable)
                yield (
                    Subject("extremes", event.variable, units, case.leads, self.regions.names, name),
                    extreme_statistics(*fields, self.thresholds[name], event.above is not None, self.regions),
                )


def measure(verification: Any, leads: Sequence[int]) -> Measure | None:
    return None if leads == [0] else Extremes(verification.extremes, verification.percentiles, verification.regions)
