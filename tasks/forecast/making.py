"""One forecast of a finished model, from its start's analysis to checked states."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from baguan.storage.periods import format_time
from baguan.tasks.forecast.boundaries import Rim
from baguan.tasks.forecast.ensemble import mean_of, routes_to
from baguan.tasks.forecast.exported import FinishedModel
from baguan.tasks.forecast.fitness import Fitness
from baguan.tasks.forecast.rollout import Given
from baguan.tasks.forecast.supply import Supply
from baguan.tasks.forecast.writer import Forecast, States
from baguan.tasks.reporter import Reporter
from baguan.tasks.settings import Runtime


def attributes_of(model: FinishedModel, start: int) -> dict[str, Any]:
    label = model.about.stored["data"]
    title = "Baguan forecast" + (" of a SIMULATED atmosphere" if label == "simulated" else "")
    return {"title": title, "data": label, "baguan_model": model.id, "start": f"{format_time(start)}:00Z"}


def checked_states(
    leads: Sequence[int], states: Iterable[Tensor], fitness: Fitness, members: bool, reporter: Reporter
) -> States:
    """From (members, channels, rows, cols) at each lead."""
    for done, (hours, state) in enumerate(zip(leads, states, strict=True), start=1):
        fitness.require(state, hours)
        yield hours, (state if members else mean_of(state)).cpu().numpy()
        reporter.progress(done, len(leads))


@dataclass(frozen=True)
class Forecasting:
    """`driver` says which forecast gives the rim, if the model has one."""

    model: FinishedModel
    supply: Supply
    driver: Any
    runtime: Runtime

    def __call__(
        self, start: int, lead_hours: int, reporter: Reporter, members: bool = False, given: Given | None = None
    ) -> tuple[Forecast, States]:
        """States come at every multiple of the shortest model's lead."""
        model, about, step = self.model, self.model.about, min(self.model.files)
        leads, attributes = list(range(step, lead_hours + 1, step)), attributes_of(model, start)
        analyses = self.supply.series([start], reporter)
        ensemble, catalogue = model.ensemble(self.runtime), self.supply.around.recogniser.catalogue
        fitness = Fitness.of(ensemble.models[step], about.channels, about.grid, catalogue)

        # Read each time, since a state that is kept alive may be gigabytes.
        def initial() -> np.ndarray:
            return fitness.start(analyses.read([start]), f"The analysis of {format_time(start)}")

        if width := about.architecture.boundary_width:
            initial()  # A start that will be refused must not wait for the rim's download.
            times, valid = [start + lead for lead in leads], fitness.valid.cpu().numpy()
            rim = Rim(self.supply, start, times, valid, width, self.runtime, reporter)
            given, attributes["boundary"] = rim.given_by(self.driver)
        most = max(map(len, routes_to(lead_hours, list(model.files), model.pruning).values())) if members else None

        def states() -> Iterator[tuple[int, np.ndarray]]:
            made = (one[:, 0] for one in ensemble.forecast(initial(), np.array([start]), leads, given))
            yield from checked_states(leads, made, fitness, members, reporter)

        return Forecast(about.channels, about.grid, start, attributes, most, initial=lambda: initial()[0]), states()
