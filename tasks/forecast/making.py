"""One forecast of a finished model, from its start's analysis to checked states."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from baguan.storage.errors import BaguanError
from baguan.storage.periods import format_time
from baguan.tasks.forecast.boundaries import Rim
from baguan.tasks.forecast.ensemble import mean_of, routes_to
from baguan.tasks.forecast.exported import FinishedModel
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
    leads: Sequence[int], states: Iterable[Tensor], valid: Tensor, members: bool, reporter: Reporter
) -> States:
    """From (members, channels, rows, cols) at each lead."""
    for done, (hours, state) in enumerate(zip(leads, states, strict=True), start=1):
        if not all((member.isfinite() | ~valid.to(member.device)).all() for member in state):
            raise BaguanError(f"The forecast blew up after {hours} h. Choose a shorter lead.")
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
        if about.architecture.boundary_width:
            rim = Rim(self.supply, start, [start + lead for lead in leads], self.runtime, reporter)
            given, attributes["boundary"] = rim.given_by(self.driver)
        most = max(map(len, routes_to(lead_hours, list(model.files), model.pruning).values())) if members else None

        def states() -> Iterator[tuple[int, np.ndarray]]:
            ensemble = model.ensemble(self.runtime)
            made = (one[:, 0] for one in ensemble.forecast(analyses.read([start]), np.array([start]), leads, given))
            yield from checked_states(leads, made, ensemble.models[step].valid, members, reporter)

        return Forecast(
            about.channels, about.grid, start, attributes, most, initial=lambda: analyses.read([start])[0]
        ), states()
