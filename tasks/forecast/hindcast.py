"""Forecasts from many past starts, made in batches."""

import math
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from baguan.storage.errors import BaguanError
from baguan.storage.periods import ORIGIN, Period, format_time, parse_time
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.forecast.hindcast_store import Hindcast
from baguan.tasks.forecast.making import Forecasting, as_forcing, attributes_of
from baguan.tasks.forecast.products import ProductWriter
from baguan.tasks.forecast.writer import member_axis, padded
from baguan.tasks.ingest.forecast_files import ForecastFiles
from baguan.tasks.model.fitness import Fitness
from baguan.tasks.model.rollout import Forcing
from baguan.tasks.model.routes import mean_of

_BATCH_BYTES, _MOST_AT_ONCE = 8e6, 32


def is_range(init: str) -> bool:
    """A year or a month stands for all of its starts, as it does in `periods`."""
    return bool(re.search(r"[/,]|^\d{4}(-\d\d?)?$", init.strip()))


def parse_starts(init: str, every_hours: int, step_hours: int) -> list[int]:
    """In hours since 1970 and ascending, from one time, or from inclusive ranges and times between commas."""
    starts: set[int] = set()
    for text in init.split(","):
        first, stop = Period.parse([text]).spans[0] if is_range(text) else (parse_time(text), parse_time(text) + 1)
        if first % step_hours or first < ORIGIN:
            raise BaguanError(f"`--init {text}` must be at 00, 06, 12 or 18 UTC, in 1940 or later.")
        starts.update(range(first, stop, every_hours))
    return sorted(starts)


def _require_fit(fitness: Fitness, members: Tensor, starts: Sequence[int], lead: int) -> None:
    """Of (members, starts, channels, rows, cols). All at once is quicker, and one by one finds the start."""
    try:
        fitness.require(members.flatten(0, 1), lead)
    except BaguanError:
        for start, own in zip(starts, members.unbind(1), strict=True):
            replace(fitness, subject=f"The forecast from {format_time(start)}").require(own, lead)


def _described(driver: Any) -> Any:
    """A data set in memory is never taken for the same."""
    return uuid.uuid4().hex if isinstance(driver, ForecastFiles) else repr(driver)


def hindcast_of(
    forecasting: Forecasting, starts: list[int], lead_hours: int, product: ProductWriter, reporter: Reporter
) -> Hindcast:
    """Raises now unless every start has its analysis, and the last its boundary. The states are made later."""
    about, leads, attributes = (
        forecasting.model.about,
        forecasting.leads(lead_hours),
        attributes_of(forecasting.model),
    )
    bounded, driver = about.architecture.boundary_width, None
    if bounded:
        driver, _, attributes["boundary"] = forecasting.boundary(starts[-1], leads, reporter).resolved(
            forecasting.driver
        )
    analyses = forecasting.analyses(
        starts, reporter, np.add.outer(starts, leads).ravel() if bounded and not driver else ()
    )
    members = product.product.of_ensemble
    axis = product.distribution.axis(member_axis(forecasting.most_members(lead_hours))) if members else None

    def forcing_of(batch: Sequence[int]) -> Forcing:
        boundaries = [forecasting.boundary(start, leads, reporter) for start in batch]
        states = [
            one.whole(one.states(driver)[0] if driver else analyses.read(one.times), attributes["boundary"])
            for one in boundaries
        ]
        return as_forcing(states, boundaries[0].times)

    def make(batch: Sequence[int]) -> Iterator[np.ndarray]:
        forcing = forcing_of(batch) if bounded else None
        made = forecasting.ensemble.forecast(forecasting.initial(analyses, batch), np.array(batch), leads, forcing)
        for lead, states in zip(leads, made, strict=True):
            _require_fit(forecasting.fitness, states, batch, lead)
            chosen = product.select((states if members else mean_of(states)).cpu().numpy())
            yield padded(chosen, len(axis.values)).swapaxes(0, 1) if axis else chosen

    def inputs() -> list[object]:
        return [attributes, forecasting.model.id, analyses.digest(), driver and _described(forecasting.driver)]

    batch = int(np.clip(_BATCH_BYTES // (4 * len(about.channels) * math.prod(about.grid.shape)), 1, _MOST_AT_ONCE))
    return Hindcast(
        product.distribution.channels, product.grid, starts, leads, attributes, make, inputs, batch, axis
    )
