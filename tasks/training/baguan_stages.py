"""The stages that only the Baguan recipe has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from baguan.models.forecaster import Forecaster
from baguan.storage.series import Series, hold_within
from baguan.tasks.core.jobs import Cost
from baguan.tasks.core.stages import Stage
from baguan.tasks.model.files import WEIGHTS, load_forecaster
from baguan.tasks.model.outer import OuterModel
from baguan.tasks.model.settings import Architecture
from baguan.tasks.statistics.fortnights import FORTNIGHT_HOURS, fortnights_in
from baguan.tasks.training.baguan_objectives import Iterated, Masked, Regional
from baguan.tasks.training.objectives import SingleStep, multiples
from baguan.tasks.training.samples import Samples, spread
from baguan.tasks.training.settings import BaguanSettings, Optimisation
from baguan.tasks.training.stage import ForecasterJob, TrainingSetup

_CALIBRATION_FORTNIGHTS = 24


class MaskedJob(ForecasterJob):
    own_keys = ("baguan.pretraining", "baguan.mask_ratio", "baguan.leads")

    def __init__(self, setup: TrainingSetup, architecture: Architecture, recipe: BaguanSettings) -> None:
        super().__init__(
            Stage.PRETRAIN, setup, architecture.changed(role=recipe.pretraining, lead_hours=recipe.leads[0])
        )
        self.recipe = recipe

    @property
    def offsets(self) -> Sequence[int]:
        return self.recipe.leads

    def inputs(self) -> dict[str, Any]:
        return super().inputs() | {"leads": self.recipe.leads, "mask ratio": self.recipe.mask_ratio}

    def objective(self, model: Forecaster, samples: Samples, validation: Series) -> SingleStep:
        return Masked(
            model, samples, validation, self.optimisation.validation_samples, self.offsets, self.recipe.mask_ratio
        )


class IteratedJob(ForecasterJob):
    own_keys = ("baguan.leads", "baguan.iterations")
    reuses_samples = False

    def __init__(self, setup: TrainingSetup, previous: ForecasterJob, iterations: int) -> None:
        optimisation = Optimisation(**setup.settings.rollout.model_dump(include=set(Optimisation.model_fields)))
        super().__init__(
            Stage.ROLLOUT, setup, previous.architecture, previous, None, previous.subject, optimisation
        )
        self.iterations = iterations

    @property
    def offsets(self) -> Sequence[int]:
        return multiples(self.architecture.lead_hours, self.iterations)

    def inputs(self) -> dict[str, Any]:
        return super().inputs() | {"iterations": self.iterations}

    def cost(self) -> Cost:
        cost = super().cost()
        return replace(cost, flops=cost.flops * (2 + self.iterations) / 2)

    def objective(self, model: Forecaster, samples: Samples, validation: Series) -> SingleStep:
        settings = self.optimisation
        return Iterated(model, samples, validation, settings.validation_samples, self.iterations, settings.steps)


class InterleavedJob(ForecasterJob):
    """Fine-tunes the coarse model of `previous` on the fine grid of `setup`, from single steps upwards."""

    own_keys = ("periods.superres", "baguan.interleaved")
    reuses_samples = False

    def __init__(self, setup: TrainingSetup, previous: IteratedJob, optimisation: Optimisation) -> None:
        architecture = previous.architecture.changed(interleaves=previous.experiment.grid)
        super().__init__(Stage.DOWNSTREAM, setup, architecture, previous, None, "interleaved", optimisation)
        self.coarse = previous

    @property
    def offsets(self) -> Sequence[int]:
        return self.coarse.offsets

    def objective(self, model: Forecaster, samples: Samples, validation: Series) -> SingleStep:
        settings = self.optimisation
        return Iterated(
            model, samples, validation, settings.validation_samples, len(self.offsets), settings.steps, fewest=1
        )


class RegionalJob(ForecasterJob):
    """`setup` is of the fine source, and `outer` trains the coarse 6-hour model."""

    own_keys = ("periods.superres", "baguan.regional")

    def __init__(self, setup: TrainingSetup, outer: ForecasterJob, optimisation: Optimisation) -> None:
        architecture = outer.architecture.changed(role="regional")
        super().__init__(Stage.DOWNSTREAM, setup, architecture, subject="regional", optimisation=optimisation)
        self.outer = outer

    def _coarse(self) -> Series:
        return self.outer.experiment.real(self.experiment.periods.train | self.experiment.periods.validation)

    def _paired(self, fine: Series) -> Series:
        return replace(fine, times=np.intersect1d(fine.times, self._coarse().times))

    def training_series(self) -> list[Series]:
        return [self._paired(series) for series in super().training_series()]

    def validation_series(self) -> Series:
        return self._paired(super().validation_series())

    def inputs(self) -> dict[str, Any]:
        return super().inputs() | {
            "coarse model": self.outer.output.digest(WEIGHTS),
            "coarse data": self._coarse().digest(),
        }

    def outer_model(self) -> OuterModel:
        return OuterModel(
            load_forecaster(self.outer.output, self.experiment.runtime, self.ranks.device),
            self.outer.experiment.grid,
        )

    def objective(self, model: Forecaster, samples: Samples, validation: Series) -> SingleStep:
        hold_within([coarse := self._coarse()], self.experiment.runtime.memory_gb * 1e9)
        return Regional(
            model, samples, validation, self.optimisation.validation_samples, self.outer_model(), coarse
        )


class SubseasonalJob(ForecasterJob):
    """From the last two weeks' mean anomaly to that of a later two weeks, with the encoder of `previous`."""

    own_keys = ("baguan.subseasonal",)

    def __init__(
        self, setup: TrainingSetup, previous: ForecasterJob, lead_hours: int, optimisation: Optimisation
    ) -> None:
        architecture = previous.architecture.changed(role="subseasonal", lead_hours=lead_hours)
        last_week = 2 * lead_hours // FORTNIGHT_HOURS
        subject = f"weeks_{last_week - 1}_{last_week}"
        super().__init__(Stage.DOWNSTREAM, setup, architecture, previous, None, subject, optimisation)

    def training_series(self) -> list[Series]:
        return [fortnights_in(self.statistics, "train")]

    def validation_series(self) -> Series:
        return fortnights_in(self.statistics, "validation")

    def calibrate(self, model: Forecaster) -> None:
        """Anomalies have no mean and no bounds."""
        (series,), valid = self.training_series(), self.statistics.all_valid()
        times = spread(series.times, _CALIBRATION_FORTNIGHTS)
        squares = [np.nanmean(np.where(valid, series.read([time])[0], np.nan) ** 2, axis=(1, 2)) for time in times]
        deviation = np.sqrt(np.nanmean(squares, axis=0))[:, None, None]
        model.std = torch.from_numpy(np.fmax(deviation, 1e-4 * self.statistics.normalisation[1]))
        model.scale = model.std.clone()
