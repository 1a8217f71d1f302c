"""One forecast of a finished model, from its start's analysis to checked states."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baguan.storage.periods import format_time
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.settings import Runtime
from baguan.tasks.forecast.boundaries import Boundary
from baguan.tasks.forecast.initial import Analyses, InitialConditions
from baguan.tasks.forecast.writer import Forecast, States
from baguan.tasks.model.exported import FinishedModel
from baguan.tasks.model.fitness import Fitness
from baguan.tasks.model.rollout import Forcing
from baguan.tasks.model.routes import Ensemble, mean_of, routes_to


def attributes_of(model: FinishedModel, start: int | None = None) -> dict[str, Any]:
    label = model.about.stored["data"]
    title = "Baguan forecast" + (" of a SIMULATED atmosphere" if label == "simulated" else "")
    attributes = {"title": title, "data": label, "baguan_model": model.id}
    attributes |= {} if start is None else {"start": f"{format_time(start)}:00Z"}
    return attributes | ({"boundary_width": width} if (width := model.about.architecture.boundary_width) else {})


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
    # Gives the model's networks, if its owner keeps them loaded.
    loaded: Callable[[], Ensemble] | None = None

    @cached_property
    def ensemble(self) -> Ensemble:
        return self.loaded() if self.loaded else self.model.ensemble(self.runtime)

    @cached_property
    def fitness(self) -> Fitness:
        about, catalogue = self.model.about, self.conditions.context.recogniser.catalogue
        return Fitness.of(self.ensemble.models[min(self.model.files)], about.channels, about.grid, catalogue)

    def leads(self, lead_hours: int) -> list[int]:
        """Every multiple of the shortest model's lead."""
        return list(range(step := min(self.model.files), lead_hours + 1, step))

    def initial(self, analyses: Analyses, starts: Sequence[int]) -> np.ndarray:
        """(starts, inputs, rows, cols), refused if one has a hole."""
        states = analyses.read(starts)
        for start, state in zip(starts, states, strict=True):
            self.fitness.start(state[None], f"The analysis of {format_time(start)}")
        return states

    def boundary(self, start: int, leads: Sequence[int], reporter: Reporter) -> Boundary:
        times, width = [start + lead for lead in leads], self.model.about.architecture.boundary_width
        return Boundary(
            self.conditions, start, times, self.fitness.valid.cpu().numpy(), width, self.runtime, reporter
        )

    def most_members(self, lead_hours: int) -> int:
        return max(map(len, routes_to(lead_hours, list(self.model.files), self.model.pruning).values()))

    def __call__(
        self, start: int, lead_hours: int, reporter: Reporter, members: bool = False, forcing: Forcing | None = None
    ) -> tuple[Forecast, States]:
        """From the analysis at `start`, in hours since 1970: the forecast's labels, and its lazy states.
        Those are (channels, rows, cols) in physical units, at every multiple of the shortest model's lead."""
        about, leads, attributes = self.model.about, self.leads(lead_hours), attributes_of(self.model, start)
        # Read each time, since a state that is kept alive may be gigabytes.
        initial = partial(self.initial, self.conditions.series([start], reporter), [start])
        if about.architecture.boundary_width:
            initial()  # A start that will be refused must not wait for the boundary's download.
            _, edges, attributes["boundary"] = (boundary := self.boundary(start, leads, reporter)).resolved(
                self.driver
            )
            forcing = as_forcing([boundary.whole(edges, attributes["boundary"])], boundary.times)

        def states() -> Iterator[tuple[int, np.ndarray]]:
            made = (one[:, 0] for one in self.ensemble.forecast(initial(), np.array([start]), leads, forcing))
            yield from checked_states(leads, made, self.fitness, members, reporter)

        most = self.most_members(lead_hours) if members else None
        return Forecast(about.channels, about.grid, start, attributes, most, initial=lambda: initial()[0]), states()


def as_forcing(boundaries: Sequence[np.ndarray], first_times: Sequence[int]) -> Forcing:
    """From each start's states (times, inputs, rows, cols), and the valid times of the first start's."""
    return lambda times: torch.from_numpy(np.stack([own[first_times.index(int(times[0]))] for own in boundaries]))
