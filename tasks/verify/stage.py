"""The evaluation of one model: its forecasts are measured as they are made, and only statistics are kept."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy

from baguan.models.forcing import boundary_mask
from baguan.models.pieces import pieces_of
from baguan.storage.errors import BaguanError
from baguan.storage.periods import format_time
from baguan.storage.series import Series, hold_within
from baguan.tasks.core.interruption import stop_point, stoppable
from baguan.tasks.core.jobs import Cost
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.ingest.experiment import ExperimentJob
from baguan.tasks.model.routes import mean_of
from baguan.tasks.statistics.stage import Statistics
from baguan.tasks.verify.cases import Case
from baguan.tasks.verify.predictors import Predictor
from baguan.tasks.verify.records import START_EVERY_HOURS, RecordWriter
from baguan.tasks.verify.verification import Verification

_EXAMPLE, _EXAMPLE_LEAD = "example.safetensors", 24
_PLUME = "plume.safetensors"
_BATCH_BYTES, _MOST_STARTS_AT_ONCE = 8e6, 32
# Of one start, lead, channel and region, with a share for extremes and spectra.
_RECORD_BYTES = 48
EVALUATION_KEYS = ("variables", "periods.test", "evaluate", "baguan.members", "baguan.extra_steps")


class ScoreJob(ExperimentJob):
    """Forecasts start at 00 and 12 UTC. A lead is scored for every start whose valid time is in the period."""

    setting_keys = EVALUATION_KEYS

    def __init__(self, predictor: Predictor, statistics: Statistics, verification: Verification) -> None:
        super().__init__(statistics.experiment, Stage.EVALUATE, predictor.name)
        self.predictor, self.statistics = predictor, statistics
        self.verification, self.period = verification, verification.period
        self.leads = predictor.leads(verification.leads)
        # Records span all leads, so that those of a model with only some line up with the others'.
        self.recorded = self.leads if self.leads == [0] else verification.leads

    def _truth(self) -> Series:
        return self.predictor.truth(self.verification.analyses(self.statistics), self.period)

    def inputs(self) -> dict[str, Any]:
        return {
            "statistics": [[*job.channel.meaning(), job.output.digest()] for job in self.statistics.jobs],
            "model": self.predictor.inputs(self.period),
            "truth": self._truth().digest(),
            "period": str(self.period),
            "leads": [self.leads, self.recorded],
            **self.verification.inputs(self.leads, self.predictor.tracked),
        }

    def cost(self) -> Cost:
        experiment = self.experiment
        verification = self.verification
        starts = len(self.period.times(START_EVERY_HOURS))
        cost = self.predictor.cost(starts, self.leads[-1])
        cost.kept = (
            _RECORD_BYTES * starts * len(self.recorded) * len(experiment.channels) * len(verification.regions.names)
        )
        cost.host_memory = experiment.held_bytes(verification.settings.period) + 6 * experiment.state_bytes
        return cost

    def _starts(self, truth: Series) -> np.ndarray:
        starts = self.predictor.starts(truth.times[truth.times % START_EVERY_HOURS == 0], self.period)
        starts = starts[np.any([truth.has(starts + lead) for lead in self.leads], axis=0)]
        if not len(starts):
            raise BaguanError(
                f"`periods.{self.verification.settings.period}` has no 00 or 12 UTC start of `{self.subject}` "
                "with a later time to verify it at. Make it longer."
            )
        return starts

    def build(self, reporter: Reporter) -> None:
        channels = self.predictor.channels(self.period)
        truth = replace(self._truth(), channels=channels)
        writer, starts = RecordWriter(self.output, self.checkpoints, self.period), self._starts(truth)
        if writer.resume(reporter.warn):
            reporter.info(f"Resumed after {(starts <= writer.done).sum()} of {len(starts)} starts.")
        measure = self._measurer(truth, starts, writer)
        at_once = int(np.clip(_BATCH_BYTES // truth.state_bytes, 1, _MOST_STARTS_AT_ONCE))

        def work() -> None:
            saved_at = time.monotonic()
            for chunk in writer.chunks[writer.number :]:
                rest = np.intersect1d(starts[starts > writer.done], chunk)
                for first in range(0, len(rest), at_once):
                    measure(batch := rest[first : first + at_once])
                    writer.done = int(batch[-1])
                    if time.monotonic() - saved_at >= self.experiment.runtime.checkpoint_seconds:
                        writer.save()
                        saved_at = time.monotonic()
                    reporter.progress(int((starts <= writer.done).sum()), len(starts))
                writer.close_chunk()
            writer.close()

        stoppable(work, writer.save)

    def _measurer(self, truth: Series, starts: np.ndarray, writer: RecordWriter) -> Callable[[np.ndarray], None]:
        budget, channels = self.experiment.runtime.memory_gb * 1e9, truth.channels
        statistics = replace(self.statistics, jobs=[job for job in self.statistics.jobs if job.channel in channels])
        hold_within([truth], budget)
        climatology, valid = self.verification.climatology(statistics), statistics.all_valid()
        valid &= ~boundary_mask(self.experiment.grid.shape, self.verification.boundary_width).numpy()
        predict = self.predictor.prepare(self.period, self.leads, truth, climatology)
        measures = self.verification.measures(self.leads, self.predictor.tracked, self.predictor.families)
        verified = [lead for lead in self.leads if truth.has(starts + lead).any()]
        pictured_lead = max((lead for lead in verified if lead <= _EXAMPLE_LEAD), default=verified[0])
        pictured_start = starts[truth.has(starts + pictured_lead)][0]

        def measure(batch: np.ndarray) -> None:
            forecasts, plume = predict(batch), dict[str, np.ndarray]()
            for lead in self.leads:
                stop_point()
                if not any(truth.has(batch + later).any() for later in self.leads if later >= lead):
                    return
                states, known = next(forecasts), truth.has(batch + lead)
                if states is None or not known.any():
                    continue
                members, states = (states, mean_of(states)) if states.ndim == 5 else (None, states)
                times = np.where(known, batch + lead, batch[known][0] + lead)
                sources = (truth.read, climatology, members, self.predictor.random)
                case = Case(batch, lead, tuple(self.recorded), channels, states, valid, times, *sources)
                self._require_finite(case)
                for subject, records in (pair for one in measures for pair in one(case)):
                    writer.add(subject, batch[known], lead, records[known])
                if lead == pictured_lead and pictured_start in batch:
                    self._keep_example(case, int(np.searchsorted(batch, pictured_start)))
                if case.random and pictured_start in batch and truth.has([pictured_start + lead])[0]:
                    self._extend_plume(case, int(np.searchsorted(batch, pictured_start)), plume)
                del states, members, sources, case

        return measure

    def _require_finite(self, case: Case) -> None:
        for piece in () if self.predictor.has_holes else pieces_of(len(case.channels), case.states[:, 0].numel()):
            if not (np.isfinite(case.states[:, piece].cpu().numpy()) | ~case.valid[piece]).all():
                raise BaguanError(
                    f"`{self.subject}` gave non-finite values for {format_time(case.starts[0] + case.lead)} or "
                    "soon after. Retrain it with a lower learning rate."
                )

    def _keep_example(self, case: Case, row: int) -> None:
        fields = {name: case.forecast(name)[row] for name in self.verification.pictured if name in case}
        moment = {"start and lead": np.array([case.starts[row], case.lead])}
        self.output.write(_EXAMPLE, safetensors.numpy.save(fields | moment))

    def _extend_plume(self, case: Case, row: int, plume: dict[str, np.ndarray]) -> None:
        """At the valid point nearest the middle, a row for each lead: the lead, the analysis and the members."""
        assert case.members is not None
        for name in self.verification.pictured:
            points = np.argwhere(case.valid[index := case.index(name)])
            down, across = points[((points - np.array(case.valid.shape[1:]) // 2) ** 2).sum(axis=1).argmin()]
            values = [
                case.lead,
                case.analysis(name)[row, down, across],
                *case.members[:, row, index, down, across].tolist(),
            ]
            plume[name] = np.array([*plume.get(name, ()), values])
            plume[f"{name} place"] = np.array([case.starts[row], down, across])
        self.output.write(_PLUME, safetensors.numpy.save(plume))

    def plume(self) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(self.output.read(_PLUME))

    def example(self) -> tuple[int, int, dict[str, np.ndarray]]:
        """The first start that could be verified a day ahead, that lead, and the pictured fields."""
        fields = safetensors.numpy.load(self.output.read(_EXAMPLE))
        start, lead = fields.pop("start and lead").tolist()
        return start, lead, fields
