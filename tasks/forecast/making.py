"""One forecast of a finished model, from its start's analysis to checked states."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baguan.storage.errors import BaguanError
from baguan.storage.periods import Times, format_time
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.settings import Runtime
from baguan.tasks.forecast.boundaries import Boundary
from baguan.tasks.forecast.initial import Analyses, InitialConditions
from baguan.tasks.forecast.settings import Product
from baguan.tasks.forecast.writer import Forecast, States, member_axis
from baguan.tasks.model.exported import FinishedModel
from baguan.tasks.model.files import WEIGHTS
from baguan.tasks.model.fitness import Fitness
from baguan.tasks.model.rollout import Forcing, read_history
from baguan.tasks.model.routes import Ensemble, mean_of, routes_to


def attributes_of(model: FinishedModel, start: int | None = None) -> dict[str, Any]:
    label = model.about.stored["data"]
    title = "Baguan forecast" + (" of a SIMULATED atmosphere" if label == "simulated" else "")
    attributes = {"title": title, "data": label, "baguan_model": model.notes.get("forecaster", model.id)}
    attributes |= {"baguan_ensemble": model.main.digest(WEIGHTS)} if model.about.architecture.noise else {}
    attributes |= {} if start is None else {"start": f"{format_time(start)}:00Z"}
    return attributes | ({"boundary_width": width} if (width := model.about.architecture.boundary_width) else {})


def model_with_members(model: FinishedModel, product: Product) -> FinishedModel:
    """The routes through Baguan's several leads are members too, but they are no measure of the error."""
    if model.about.architecture.noise or (product.members and len(model.files) > 1):
        return model
    if not model.ensemble_model and model.calibration and product.sites and not product.members:
        return model  # Its past errors at the sites give the quantiles.
    if not model.ensemble_model:
        raise BaguanError(
            "This model is deterministic, so it has no members, quantiles or probabilities. "
            "Under the BaguanHR recipe, "
            "add `ensemble: {members: 10}` to its config and run that."
        )
    return replace(model.ensemble_model, notes=model.notes | {"forecaster": model.id})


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
        return Fitness.of(self.ensemble.main, about.channels, about.grid, catalogue)

    def orography(self) -> np.ndarray | None:
        """(rows, cols) in metres. None if the model has none, or does not say how it was standardised."""
        about = self.model.about
        if not (moments := about.stored.get("orography") or self.model.notes.get("orography")):
            return None
        return self.ensemble.main.statics[about.statics.index("z_surface")].cpu().numpy() * moments[1] + moments[0]

    def land(self) -> np.ndarray | None:
        """(rows, cols) from 0 to 1, if the model has a mask."""
        if "lsm" not in (names := self.model.about.statics):
            return None
        standardised = self.ensemble.main.statics[names.index("lsm")].cpu().numpy()
        return (standardised - standardised.min()) / (np.ptp(standardised) or 1)

    def of_members(self, product: Product) -> "Forecasting":
        """With the model that gives the members which a product asks for."""
        return replace(self, model=model_with_members(self.model, product), loaded=None)

    def leads(self, lead_hours: int) -> list[int]:
        """Every multiple of the shortest model's lead."""
        return list(range(step := min(self.model.files), lead_hours + 1, step))

    def input_times(self, starts: Sequence[int]) -> np.ndarray:
        return np.unique(np.array(starts)[:, None] + self.model.about.architecture.input_hours)

    def analyses(self, starts: Sequence[int], reporter: Reporter, more: Times = ()) -> Analyses:
        """Raises unless there is one at each time that these starts need, and at `more`."""
        try:
            return self.conditions.series(np.union1d(self.input_times(starts), np.array(more, int)), reporter)
        except BaguanError as error:
            if (hours := -self.model.about.architecture.input_hours[0]) == 0:
                raise
            raise type(error)(
                f"This model needs the analyses of each start and of {hours} hours before. {error}"
            ) from None

    def initial(self, analyses: Analyses, starts: Sequence[int]) -> np.ndarray:
        """As `read_history` gives it, and refused if an analysis has a hole."""

        def whole(times: np.ndarray) -> np.ndarray:
            states = analyses.read(times)
            for time, state in zip(times, states, strict=True):
                self.fitness.start(state[None], f"The analysis of {format_time(time)}")
            return states

        return read_history(whole, np.array(starts), self.ensemble.main)

    def boundary(self, start: int, leads: Sequence[int], reporter: Reporter) -> Boundary:
        times, width = [start + lead for lead in leads], self.model.about.architecture.boundary_width
        return Boundary(
            self.conditions, start, times, self.fitness.valid.cpu().numpy(), width, self.runtime, reporter
        )

    def most_members(self, lead_hours: int) -> int:
        if self.model.about.architecture.noise:
            return self.model.pruning.members
        return max(map(len, routes_to(lead_hours, list(self.model.files), self.model.pruning).values()))

    def __call__(
        self, start: int, lead_hours: int, reporter: Reporter, members: bool = False, forcing: Forcing | None = None
    ) -> tuple[Forecast, States]:
        """From the analysis at `start`, in hours since 1970: the forecast's labels, and its lazy states.
        Those are (channels, rows, cols) in physical units, at every multiple of the shortest model's lead."""
        about, leads, attributes = self.model.about, self.leads(lead_hours), attributes_of(self.model, start)
        # Read each time, since a state that is kept alive may be gigabytes.
        initial = partial(self.initial, self.analyses([start], reporter), [start])
        if about.architecture.boundary_width:
            initial()  # A start that will be refused must not wait for the boundary's download.
            _, edges, attributes["boundary"] = (boundary := self.boundary(start, leads, reporter)).resolved(
                self.driver
            )
            forcing = as_forcing([boundary.whole(edges, attributes["boundary"])], boundary.times)

        def states() -> Iterator[tuple[int, np.ndarray]]:
            made = (one[:, 0] for one in self.ensemble.forecast(initial(), np.array([start]), leads, forcing))
            yield from checked_states(leads, made, self.fitness, members, reporter)

        def newest() -> np.ndarray:
            return initial()[0, -1] if about.architecture.history > 1 else initial()[0]

        axis = member_axis(self.most_members(lead_hours)) if members else None
        forecast = Forecast(
            about.channels, about.grid, start, attributes, axis, initial=newest, orography=self.orography
        )
        return replace(
            forecast, calibration=self.model.calibration, random=bool(about.architecture.noise)
        ), states()


def as_forcing(boundaries: Sequence[np.ndarray], first_times: Sequence[int]) -> Forcing:
    """From each start's states (times, inputs, rows, cols), and the valid times of the first start's."""
    return lambda times: torch.from_numpy(np.stack([own[first_times.index(int(times[0]))] for own in boundaries]))
