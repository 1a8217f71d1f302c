"""What a regional model is given at its boundary: another forecast, or in hindsight the analyses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from baguan.models.forcing import boundary_mask
from baguan.storage.errors import BaguanError
from baguan.storage.grid import Grid
from baguan.storage.periods import format_time
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.settings import Runtime
from baguan.tasks.forecast.initial import InitialConditions, NotPublished
from baguan.tasks.forecast.settings import DrivingModelSettings, ForecastFilesSettings
from baguan.tasks.ingest.forecast_files import ForecastFiles, reading_grid
from baguan.tasks.ingest.geometry import Geometry
from baguan.tasks.ingest.inventory import Inventory
from baguan.tasks.ingest.past_forecasts import covering
from baguan.tasks.ingest.regrid import Regridder
from baguan.tasks.ingest.services.opendata import OpenDataForecast, longest_lead
from baguan.tasks.ingest.settings import FilesSettings, OpenDataSettings
from baguan.tasks.ingest.stage import wanted_fields
from baguan.tasks.ingest.user_files import matching
from baguan.tasks.model.exported import open_exported
from baguan.tasks.model.fitness import Fitness
from baguan.tasks.model.holes import completed, interpolated_with_holes
from baguan.tasks.model.rollout import input_hours
from baguan.tasks.model.routes import mean_of


def default_driver(initial: Any) -> Any:
    """The forecasts that come with a source of analyses, if any do."""
    if isinstance(initial, FilesSettings):
        return ForecastFilesSettings(source="files", paths=initial.paths)
    return initial if isinstance(initial, OpenDataSettings) else None


def _regridded(field: np.ndarray, theirs: Grid, ours: Grid, valid: np.ndarray) -> np.ndarray:
    if theirs.lat_step > 1.01 * ours.lat_step or theirs.lon_step > 1.01 * ours.lon_step:
        return interpolated_with_holes(field, theirs, ours, has_coast=not valid.all())
    return (
        field
        if theirs == ours
        else Regridder(Geometry(tuple(theirs.latitudes), tuple(theirs.longitudes)), ours, False)(field)
    )


@dataclass(frozen=True)
class Boundary:
    """For a forecast from `start` that steps to each of `times`. All is fetched before the model runs.

    `valid` (channels, rows, cols) is where the model has values, and `width` is its boundary's.
    """

    conditions: InitialConditions
    start: int
    times: Sequence[int]
    valid: np.ndarray
    width: int
    runtime: Runtime
    reporter: Reporter

    def resolved(self, driver: Any) -> tuple[Any, np.ndarray, str]:
        """What gives the boundary, with its `states` and label. Without a `driver` it is the source's own forecasts
        or, in hindsight, its analyses, for which it is None."""
        own = driver or default_driver(self.conditions.settings)
        files = isinstance(own, ForecastFilesSettings)
        try:
            opened = self._opened(own.paths) if files else own
            return opened, *(self.states(opened) if own else self._analyses())
        except NotPublished as unpublished:
            if driver or not files:
                raise
            if (self.conditions.latest() or 0) < self.times[-1]:
                raise NotPublished(
                    f"{unpublished} This model needs a forecast at its boundary: give `--boundary`."
                ) from None
        return None, *self._analyses()

    def whole(self, states: np.ndarray, label: str) -> np.ndarray:
        """(times, inputs, rows, cols), refused if the boundary has a hole."""
        grid, cure = self.conditions.grid, "Mend it, or give another with `--boundary` or `boundary.forecasts`."
        boundary = boundary_mask(grid.shape, self.width).numpy()
        for time, state in zip(self.times, states, strict=True):
            what = f"At +{time - self.start} h the boundary, from {label},"
            completed(state, self.conditions.inputs, self.valid, grid, what, cure, boundary)
        return states

    def _analyses(self) -> tuple[np.ndarray, str]:
        if (self.conditions.latest() or 0) < self.times[-1]:
            raise BaguanError(
                f"This model needs the weather at its boundary up to {format_time(self.times[-1])}, and there is "
                "no analysis of "
                "it yet. Give a forecast with `--boundary` or `boundary.forecasts`, such as `opendata`."
            )
        self.reporter.warn("The boundary comes from analyses. That is hindsight, and a best case.")
        return self.conditions.series(self.times, self.reporter).read(self.times), "analyses (best case)"

    def states(self, driver: Any) -> tuple[np.ndarray, str]:
        """(times, inputs, rows, cols), and a label that says what they are."""
        states = np.empty((len(self.times), len(self.conditions.inputs), *self.conditions.grid.shape), np.float32)
        if isinstance(driver, DrivingModelSettings):
            return states, self._from_model(driver.path, states)
        if isinstance(driver, ForecastFiles):
            self._from_files(driver, states)
            return states, "a forecast from files"
        self._from_open_data(driver, states)
        return states, f"the {driver.model.upper()} forecast of ECMWF open data"

    def _read(self, inventory: Inventory, wanted: dict[Any, Any], states: np.ndarray, what: str) -> None:
        for channel, times in wanted.items():
            fields = inventory.read(
                channel, {t: terms for t in map(int, times) if (terms := inventory.derive(channel, t))}
            )
            if lacking := [time for time in times if time not in fields]:
                raise NotPublished(
                    f"{what} no {channel.name} at +{lacking[0] - self.start} h from {format_time(self.start)}."
                )
            index = self.conditions.inputs.index(channel)
            for time, field in fields.items():
                states[self.times.index(time), index] = _regridded(
                    field, inventory.grid, self.conditions.grid, self.valid[index]
                )

    def _opened(self, patterns: Sequence[str]) -> ForecastFiles:
        paths = [path for pattern in patterns for path in matching(pattern)]
        return ForecastFiles(paths, self.conditions.context.recogniser, f"The files at {', '.join(patterns)} have")

    def _from_files(self, forecasts: ForecastFiles, states: np.ndarray) -> None:
        files = forecasts.of(self.start)
        inventory = Inventory(files, reading_grid(files, self.conditions.grid, "The boundary's forecast"))
        self._read(inventory, dict.fromkeys(self.conditions.inputs, self.times), states, forecasts.subject)

    def _from_open_data(self, settings: OpenDataSettings, states: np.ndarray) -> None:
        if self.times[-1] - self.start > (last := longest_lead(settings.model, self.start)) or any(
            t % 6 for t in self.times
        ):
            raise BaguanError(
                f"Open data gives a boundary every 6 hours, up to {last} h from this start. Choose another lead or "
                "start."
            )
        wanted = wanted_fields(self.conditions.inputs, np.array(self.times))
        context = replace(self.conditions.writable, role="boundary", wanted=wanted, refreshing=True)
        source = OpenDataForecast(
            covering(settings, self.conditions.grid, settings.model == "aifs"), context, self.start
        )
        if lacking := [channel.name for channel in wanted if not source.offers(channel)]:
            raise BaguanError(
                f"Open data has no {', '.join(lacking)} for the boundary. Choose another `boundary.forecasts`."
            )
        for inventory, part in source.deliver(wanted, self.reporter):
            self._read(inventory, part, states, "ECMWF open data has")

    def _from_model(self, path: str, states: np.ndarray) -> str:
        model, conditions = open_exported(path), self.conditions
        about, names = model.about, [channel.name for channel in model.about.channels]
        lacking = [channel.name for channel in conditions.inputs if channel.name not in names]
        for wrong, problem in (
            (lacking, f"does not forecast {', '.join(lacking)}"),
            (about.architecture.boundary_width, "needs a boundary itself"),
            (
                not about.grid.covers(conditions.grid, 0.5),
                f"does not cover this model's grid, being on {about.grid}",
            ),
            (
                any((time - self.start) % min(model.files) for time in self.times),
                f"steps only by {min(model.files)} h",
            ),
        ):
            if wrong:
                raise BaguanError(f"The driving model {path} {problem}. Choose another.")
        inputs = [channel for channel in about.channels if not channel.variable.output_only]
        outer = conditions.on(about.grid, inputs)
        ensemble, catalogue = model.ensemble(self.runtime), conditions.context.recogniser.catalogue
        fitness = Fitness.of(
            ensemble.models[min(model.files)], about.channels, about.grid, catalogue, f"The driving model {path}"
        )
        times = self.start + input_hours(ensemble.main)
        analyses = outer.series(times, self.reporter).read(times)
        for time, state in zip(times, analyses, strict=True):
            fitness.start(state[None], f"The analysis of {format_time(time)} for the driving model")
        initial = analyses[None] if len(times) > 1 else analyses
        leads = [time - self.start for time in self.times]
        for ours, lead, members in zip(
            states, leads, ensemble.forecast(initial, np.array([self.start]), leads), strict=True
        ):
            fitness.require(members[:, 0], lead)
            theirs = mean_of(members)[0].cpu().numpy()
            for index, channel in enumerate(conditions.inputs):
                ours[index] = _regridded(
                    theirs[names.index(channel.name)], about.grid, conditions.grid, self.valid[index]
                )
        return f"the forecast of the Baguan model {model.id}"
