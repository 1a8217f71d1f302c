"""One forecast on an operator's request: by which model, and to where under the root."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from baguan.storage.periods import format_time
from baguan.tasks.config.schema import Config
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.forecast.products import ProductWriter
from baguan.tasks.forecast.settings import Product
from baguan.tasks.forecast.writer import read_netcdf
from baguan.tasks.graph.forecast import Options, forecast_start, forecasting_of, make_forecast, parse_lead
from baguan.tasks.graph.models import PROMOTED, chosen_model, own_model, promotions_of, stored_models
from baguan.tasks.graph.pages import page_of
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.graph.results import FORECASTS, forecast_prefix
from baguan.tasks.training.lineage import place_of

FORMAT_VERSION = 1


class Delivery(NamedTuple):
    """`page` is the name of the forecast's page among the root's `FORECASTS`, if it has one."""

    model: str
    location: str
    page: str | None = None


def _deciding(config: Config) -> dict[str, Any]:
    """The settings that set one of a config's models apart from another."""
    own = {
        key: value for key, value in config.shareable().items() if key not in ("evaluate", "initial", "boundary")
    }
    return own | {
        "name": None,
        "calibration": None,
        "start_from": config.start_from,
        "width": config.boundary.width,
    }


def usual_model(pipeline: Pipeline, served: Config, reporter: Reporter) -> str | None:
    """As `--model` takes it, for a request that names none. `served` is the config without the request's
    changes."""
    if _deciding(pipeline.config) != _deciding(served):
        return None
    if promotions_of(pipeline).history():
        return PROMOTED
    if own_model(pipeline):
        return None
    used = set(pipeline.uses.places())
    made = {
        name: one.output
        for name, one in stored_models(pipeline.root).items()
        if place_of(one.output.folder.url) in used
    }
    if not made:
        return None
    newest = max(made, key=lambda name: made[name].finished_at())
    reporter.warn(f"No model is promoted, and none has just the config's settings. Taking its newest, {newest}.")
    return newest


def deliver_forecast(
    pipeline: Pipeline, init: str, lead: str, out: str | None, choice: str | None, reporter: Reporter
) -> Delivery:
    """Without `out`, to a NetCDF file and a page under the root. `choice` is as for `chosen_model`."""
    options = Options(model=choice)
    if out:
        make_forecast(pipeline, init, lead, path := Path(out).expanduser(), reporter, options)
        return Delivery(chosen_model(pipeline, choice).id, str(path.resolve()))
    pipeline.project.register(pipeline.root)
    with tempfile.TemporaryDirectory(prefix="baguan-") as scratch:
        forecasting, folder = forecasting_of(pipeline, options, Path(scratch)), pipeline.root / FORECASTS
        model, page, hours = (
            forecasting.model,
            page_of(pipeline, forecasting, {}),
            parse_lead(lead, min(forecasting.model.files)),
        )
        start = forecast_start(init, forecasting.conditions, pipeline.config.operations.max_age_hours, reporter)
        forecast, states = forecasting(start, hours, reporter)
        data, html = Path(scratch, "forecast.nc"), Path(scratch, "forecast.html")
        ProductWriter(Product(format="nc"), forecast.channels, forecast.grid).write(data, forecast, states)
        page.write_html(html, forecast, read_netcdf(data, forecast.channels), forecasting.leads(hours))
        name = f"{forecast_prefix(pipeline.project.name)}{format_time(start)}-{hours}h"
        # Another model's forecast of the same start stays as it is.
        if folder.exists(f"{name}.nc") and (folder.read_json(f"{name}.json") or {}).get("baguan_model") != model.id:
            name += f"-{model.id}"
        folder.put(f"{name}.nc", data)
        folder.put(f"{name}.html", html)
        folder.write_json(f"{name}.json", {"format": FORMAT_VERSION, **forecast.attributes})
    return Delivery(model.id, folder.locate(f"{name}.nc"), f"{name}.html")
