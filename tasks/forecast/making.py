"""One forecast of a finished model, from its start's analysis to checked states."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from baguan.storage.periods import format_time
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.settings import Runtime
from baguan.tasks.forecast.boundaries import Boundary
from baguan.tasks.forecast.initial import InitialConditions
from baguan.tasks.forecast.writer import Forecast, States
from baguan.tasks.model.exported import FinishedModel
from baguan.tasks.model.fitness import Fitness
from baguan.tasks.model.rollout import Forcing
from baguan.tasks.model.routes import mean_of, routes_to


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
    """`driver` says which forecast gives the boundary, if the model has one."""

    model: FinishedModel
    conditions: InitialConditions
    driver: Any
    runtime: Runtime

    def __call__(
        self, start: int, lead_hours: int, reporter: Reporter, members: bool = False, forcing: Forcing | None = None
    ) -> tuple[Forecast, States]:
        """From the analysis at `start`, in hours since 1970: the forecast's labels, and its lazy states.
        Those are (channels, rows, cols) in physical units, at every multiple of the shortest model's lead."""
        model, about, step = self.model, self.model.about, min(self.model.files)
        leads, attributes = list(range(step, lead_hours + 1, step)), attributes_of(model, start)
        analyses = self.conditions.series([start], reporter)
        ensemble, catalogue = model.ensemble(self.runtime), self.conditions.context.recogniser.catalogue
        fitness = Fitness.of(ensemble.models[step], about.channels, about.grid, catalogue)

        # Read each time, since a state that is kept alive may be gigabytes.
        def initial() -> np.ndarray:
            return fitness.start(analyses.read([start]), f"The analysis of {format_time(start)}")

        if width := about.architecture.boundary_width:
            initial()  # A start that will be refused must not wait for the boundary's download.
            times, valid = [start + lead for lead in leads], fitness.valid.cpu().numpy()
            boundary = Boundary(self.conditions, start, times, valid, width, self.runtime, reporter)
            forcing, attributes["boundary"] = boundary.forcing_from(self.driver)
        most = max(map(len, routes_to(lead_hours, list(model.files), model.pruning).values())) if members else None

        def states() -> Iterator[tuple[int, np.ndarray]]:
            made = (one[:, 0] for one in ensemble.forecast(initial(), np.array([start]), leads, forcing))
            yield from checked_states(leads, made, fitness, members, reporter)

        return Forecast(about.channels, about.grid, start, attributes, most, initial=lambda: initial()[0]), states()
