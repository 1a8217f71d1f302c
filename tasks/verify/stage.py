"""The evaluation stage: each model is scored as its forecasts are made, and then one table joins them."""

import io
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from baguan.models.pieces import pieces_of
from baguan.storage.errors import BaguanError
from baguan.storage.periods import Period, format_time
from baguan.storage.series import Series, hold_within
from baguan.tasks.interruption import stop_point, stoppable
from baguan.tasks.jobs import OutputJob
from baguan.tasks.reporter import Reporter
from baguan.tasks.stages import Stage
from baguan.tasks.statistics.stage import Climatologies, Statistics
from baguan.tasks.verify.metrics import METRICS, Totals, per_start
from baguan.tasks.verify.predictors import Predictor
from baguan.tasks.verify.settings import EvaluateSettings

SCORES = "scores.csv"
_START_EVERY_HOURS = 12
_BATCH_BYTES, _MOST_STARTS_AT_ONCE = 8e6, 32


def read_scores(job: OutputJob) -> pd.DataFrame:
    return pd.read_csv(io.BytesIO(job.output.read(SCORES)), keep_default_na=False)


class ScoreJob(OutputJob):
    """Forecasts start at 00 and 12 UTC. A lead is scored for every start whose valid time is in the period."""

    def __init__(self, predictor: Predictor, statistics: Statistics, settings: EvaluateSettings) -> None:
        super().__init__(statistics.experiment.root, Stage.EVALUATE, predictor.name)
        self.experiment, self.predictor, self.statistics = statistics.experiment, predictor, statistics
        self.settings = settings
        self.period: Period = getattr(self.experiment.periods, settings.period)
        self.leads = predictor.leads(settings.max_lead_hours)

    def inputs(self) -> dict[str, Any]:
        return {
            "statistics": [[*job.channel.meaning(), job.output.digest()] for job in self.statistics.jobs],
            "model": self.predictor.inputs(self.period),
            "truth": self.predictor.truth(self.period).digest(),
            "leads": self.leads,
            "labels": [self.settings.period, self.experiment.data_label],
        }

    def _starts(self, truth: Series) -> np.ndarray:
        starts = truth.times[truth.times % _START_EVERY_HOURS == 0]
        starts = starts[np.any([truth.has(starts + lead) for lead in self.leads], axis=0)]
        if not len(starts):
            raise BaguanError(f"`periods.{self.settings.period}` has no 00 or 12 UTC start with a later time.")
        return starts

    def build(self, reporter: Reporter) -> None:
        experiment, truth = self.experiment, self.predictor.truth(self.period)
        hold_within([truth], experiment.runtime.memory_gb * 1e9)
        climatology = Climatologies(self.statistics, experiment.runtime.memory_gb * 1e9)
        predict = self.predictor.prepare(self.period, self.leads, truth, climatology.at)
        valid = torch.from_numpy(self.statistics.all_valid())
        latitude = torch.from_numpy(experiment.grid.latitude_weights()).float()[:, None]

        def score_piece(forecast: torch.Tensor, times: np.ndarray, piece: slice) -> torch.Tensor:
            stop_point()
            if not (forecast.isfinite() | ~valid[piece]).all():
                raise BaguanError(
                    f"`{self.predictor.name}` gave non-finite values for {format_time(times[0])} or soon after. "
                    "Retrain it with a lower learning rate."
                )
            observed, normal = (torch.from_numpy(source(times, piece)) for source in (truth.read, climatology.at))
            return per_start(forecast, observed, normal, latitude * valid[piece])

        def score(batch: np.ndarray) -> Iterator[tuple[int, torch.Tensor]]:
            for index, (lead, states) in enumerate(zip(self.leads, predict(batch), strict=True)):
                if (known := truth.has(batch + lead)).any():
                    pieces, times = pieces_of(len(valid), states[:, 0].numel()), batch[known] + lead
                    scores = [score_piece(states[:, piece].cpu()[known], times, piece) for piece in pieces]
                    yield index, torch.cat(scores, dim=2)

        at_once = int(np.clip(_BATCH_BYTES // truth.state_bytes, 1, _MOST_STARTS_AT_ONCE))
        totals = self._summed(score, self._starts(truth), at_once, reporter)
        self.output.write(SCORES, self._table(totals, climatology.has_annual_cycle).to_csv(index=False).encode())

    def _summed(
        self,
        score: Callable[[np.ndarray], Iterator[tuple[int, torch.Tensor]]],
        starts: np.ndarray,
        at_once: int,
        reporter: Reporter,
    ) -> Totals:
        totals, done, saved_at = Totals(len(self.leads), len(self.experiment.channels)), 0, time.monotonic()
        if checkpoint := self.checkpoints.latest(reporter.warn):
            tensors, notes = checkpoint
            totals.sums, totals.counts, done = tensors["sums"], tensors["counts"], notes["done"]
            reporter.info(f"Resumed after {done} of {len(starts)} starts.")

        def save() -> None:
            self.checkpoints.save(done, {"sums": totals.sums, "counts": totals.counts}, {"done": done})

        def add_up() -> None:
            nonlocal done, saved_at
            while done < len(starts):
                batch = starts[done : done + at_once]
                scores = list(score(batch))
                for lead, values in scores:
                    totals.add(lead, values)
                done += len(batch)
                if time.monotonic() - saved_at >= self.experiment.runtime.checkpoint_seconds:
                    save()
                    saved_at = time.monotonic()
                reporter.progress(done, len(starts))

        stoppable(add_up, save)
        return totals

    def _table(self, totals: Totals, annual_cycle: bool) -> pd.DataFrame:
        means = totals.means()
        return pd.DataFrame(
            {
                "model": self.predictor.name,
                "variable": channel.name,
                "region": "all",
                "lead_hours": lead,
                "metric": metric,
                "value": float(f"{means[i, m, c]:.9g}"),
                "units": channel.variable.units if metric == "rmse" else "1",
                "starts": int(totals.counts[i, m, c]),
                "period": self.settings.period,
                "climatology": "annual cycle" if annual_cycle else "mean only",
                "data": self.experiment.data_label,
            }
            for c, channel in enumerate(self.experiment.channels)
            for m, metric in enumerate(METRICS)
            for i, lead in enumerate(self.leads)
            if totals.counts[i, m, c]
        )


class ScorecardJob(OutputJob):
    def __init__(self, scored: Sequence[ScoreJob]) -> None:
        super().__init__(scored[0].root, Stage.EVALUATE, "scorecard")
        self.scored = scored

    def inputs(self) -> dict[str, Any]:
        return {job.subject: job.output.digest() for job in self.scored}

    def build(self, reporter: Reporter) -> None:
        self.output.write(SCORES, pd.concat(map(read_scores, self.scored)).to_csv(index=False).encode())
