"""A finished model, with xarray in and out."""

import datetime as dt
import os
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from baguan.storage.errors import BaguanError
from baguan.tasks.config.loading import checked, default_runtime
from baguan.tasks.core.failures import reworded
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.settings import Runtime
from baguan.tasks.forecast.downscaling import Downscaling
from baguan.tasks.forecast.hindcast import hindcast_of, is_range, parse_starts
from baguan.tasks.forecast.initial import GivenConditions
from baguan.tasks.forecast.making import Forecasting, model_with_members
from baguan.tasks.forecast.products import ProductWriter, format_of
from baguan.tasks.forecast.settings import Product
from baguan.tasks.forecast.writer import gathered
from baguan.tasks.graph.destinations import require_harmless
from baguan.tasks.graph.downscale import downscaling_of
from baguan.tasks.graph.forecast import inputs_among, parse_lead, parse_origin, scratch_context
from baguan.tasks.graph.models import open_model
from baguan.tasks.ingest.unarchived import Data, Unarchived
from baguan.tasks.model.custom import require_trusted
from baguan.tasks.model.exported import FinishedModel
from baguan.tasks.model.routes import Ensemble

Time = str | dt.date | np.datetime64
Duration = str | int | dt.timedelta | np.timedelta64


_IN_PYTHON = {
    r"`--(?!trust|no-)(\w+) ": r"`\1=",
    r"`--(\w+)`": r"`\1`",
    r"say so with `names: {ITS_NAME: .*?}`": "rename it",
}


class _Warnings(Reporter):
    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)


def _duration_text(duration: Duration) -> str:
    if isinstance(duration, dt.timedelta | np.timedelta64):
        return f"{pd.Timedelta(duration) / pd.Timedelta(hours=1):g}h"
    return str(duration)


def _time_text(time: Any) -> str:
    if isinstance(time, str):
        return time
    if not isinstance(time, dt.date | np.datetime64):
        raise BaguanError(f"`init` has {time!r}, which is no time. Write one such as '2024-03-01T00'.")
    moment = pd.Timestamp(time)
    return (moment.tz_convert(None) if moment.tzinfo else moment).isoformat()


class Model:
    """A forecaster, with its super-resolution models if it has any. `baguan.load` makes one.

    Data is an xarray Dataset or the path of GRIB, NetCDF or zarr. It is recognised, converted and checked as in the
    ingest, so the order of its variables, dimensions and latitudes does not matter. Results are in ERA5's SI units.
    """

    def __init__(self, finished: FinishedModel, runtime: Runtime) -> None:
        self._finished, self._runtime, about = finished, runtime, finished.about
        self._networks: dict[str, Ensemble] = {}
        self.id, self.history = finished.id, about.architecture.history
        self.variables = [channel.name for channel in about.channels]
        self.inputs = [channel.name for channel in inputs_among(about.channels)]
        self.latitude, self.longitude = about.grid.latitudes, about.grid.longitudes

    def __repr__(self) -> str:
        return f"<baguan.Model {self.id}: {', '.join(self.variables)} on {self._finished.about.grid}>"

    def _loaded(self, finished: FinishedModel) -> Ensemble:
        if finished.id not in self._networks:
            self._networks[finished.id] = finished.ensemble(self._runtime)
        return self._networks[finished.id]

    @cached_property
    def _downscaling(self) -> Downscaling:
        return downscaling_of(self._finished, self._runtime)

    @reworded(_IN_PYTHON)
    def forecast(
        self,
        analyses: Data,
        lead: Duration = "72h",
        init: Time | Iterable[Time] | None = None,
        *,
        every: Duration = "12h",
        variables: str | Sequence[str] = (),
        members: bool = False,
        quantiles: float | Sequence[float] = (),
        probabilities: str | Sequence[str] = (),
        boundary: Data | None = None,
        max_lead_hours: int = 0,
        out: str | os.PathLike[str] | None = None,
    ) -> xr.Dataset:
        """Forecast from one start, or from many.

        Args:
            analyses: Holds `inputs` on the model's grid, or on a finer one that covers it, at the `history` times
                up to each start.
            lead: How far ahead, such as "72h", "3d" or a number of hours.
            init: The start in UTC; by default the last time of `analyses`. A list of times, or a range such as
                "2024-01/2024-03", makes a hindcast.
            every: The time between the starts of a range.
            variables: Only these; by default all, with wind speed and direction.
            members: Give the ensemble's members, along `member`.
            quantiles: Give its quantiles, such as [0.1, 0.5, 0.9], along `quantile`.
            probabilities: Give its probabilities of events in SI units, such as "t2m<273.15".
            boundary: For a model that has one: another model's forecast, or what `--boundary` takes. By default
                the later times of `analyses`, which is hindsight.
            max_lead_hours: Forecasts up to this lead may stand in for analyses.
            out: A .zarr or .nc for a hindcast that does not fit in memory. The same call continues an interrupted
                one.

        Returns:
            Each variable as (time, [level,] latitude, longitude), where `time` is the valid time. A hindcast has
            (init_time, lead_time) in its place.
        """
        finished, about, reporter = self._finished, self._finished.about, _Warnings()
        init = init.values if isinstance(init, xr.DataArray) else init
        init = init[()] if isinstance(init, np.ndarray) else init
        several = isinstance(init, Iterable) and not isinstance(init, str)
        text = None if init is None else ",".join(map(_time_text, init if several else [init]))  # type: ignore[arg-type]
        product = checked(
            Product,
            "the arguments",
            format=format_of(Path(out)) if out else "nc",
            variables=variables,
            members=members,
            quantiles=np.ravel(quantiles).tolist(),
            probabilities=probabilities,
        )
        if product.format not in ("nc", "zarr"):
            raise BaguanError("`out` must end in .zarr or .nc.")
        writer, hours = (
            ProductWriter(product, about.channels, about.grid),
            parse_lead(_duration_text(lead), min(finished.files)),
        )
        finished = model_with_members(finished, product) if product.of_ensemble else finished
        with tempfile.TemporaryDirectory(prefix="baguan-") as scratch:
            context = scratch_context(finished, Path(scratch))
            given = Unarchived(analyses, context.recogniser, "`analyses`")
            conditions = GivenConditions(given, about.grid, inputs_among(about.channels), context, max_lead_hours)
            if isinstance(boundary, xr.Dataset):
                driver: Any = Unarchived(boundary, context.recogniser, "`boundary`").forecasts
            else:
                driver = boundary and parse_origin("forecasts", "`boundary`", os.fspath(boundary))
            forecasting, step = (
                Forecasting(finished, conditions, driver, self._runtime, lambda: self._loaded(finished)),
                context.step_hours,
            )
            starts = (
                [conditions.latest()]
                if text is None
                else parse_starts(text, parse_lead(_duration_text(every), step, "every"), step)
            )
            if not (several or is_range(text or "")):
                if out:
                    raise BaguanError("`out` is for hindcasts. Write one forecast with xarray's `to_netcdf`.")
                return gathered(*writer.selected(*forecasting(starts[0], hours, reporter, product.of_ensemble)))
            hindcast = hindcast_of(forecasting, starts, hours, writer, reporter)
            if not out:
                return hindcast.dataset(reporter)
            source = analyses.encoding.get("source") if isinstance(analyses, xr.Dataset) else os.fspath(analyses)
            require_harmless(Path(out), None, {"analyses": source})
            hindcast.write(Path(out), reporter)
        return xr.open_dataset(
            out, engine="zarr" if product.format == "zarr" else None, chunks={}, decode_timedelta=True
        )

    @reworded(_IN_PYTHON)
    def downscale(self, coarse: Data) -> xr.Dataset:
        """Super-resolve analyses or forecasts.

        Args:
            coarse: Holds all `variables` on the coarse grid that the model was trained with, or on a finer one.

        Returns:
            Each variable on the model's grid, laid out as by `forecast`: along `time` for analyses or one forecast,
            and along (init_time, lead_time) for several forecasts.
        """
        return self._downscaling.dataset(coarse, self._finished.catalogue(), _Warnings())


def load(path: str | os.PathLike[str], *, device: str = "auto", trust_code: bool = False) -> Model:
    """Open a finished model. Its weights are read when they are first needed.

    Args:
        path: An exported file, a model's folder, or the weights file that a run prints. It may be an s3:// URL.
        device: "cpu", "cuda", or "auto" for a GPU if there is one.
        trust_code: Allow a model with a network of its own to run that network's code.
    """
    settings = default_runtime().model_dump() | {"device": device, "trust_code": trust_code}
    finished, runtime = open_model(os.fspath(path), "`baguan.load`"), checked(Runtime, "the arguments", **settings)
    require_trusted(finished.about.architecture.network.custom, runtime)
    return Model(finished, runtime)
