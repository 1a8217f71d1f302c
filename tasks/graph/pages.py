"""What a forecast's page shows besides the forecast: its sites, and its model's scores."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from baguan.storage.errors import BaguanError
from baguan.storage.outputs import Output
from baguan.tasks.config.loading import checked
from baguan.tasks.forecast.making import Forecasting
from baguan.tasks.forecast.promotion import Promotions
from baguan.tasks.forecast.selection import Selection
from baguan.tasks.forecast.settings import Product
from baguan.tasks.forecast.site_series import read_sites
from baguan.tasks.graph.models import stored_models
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.ingest.geometry import crop
from baguan.tasks.model.exported import FinishedModel, read_entry
from baguan.tasks.observations.sites import within
from baguan.tasks.observations.spreadsheets import read_csv_bytes
from baguan.tasks.report.numbers import BEST_CASE_NOTE
from baguan.tasks.report.tables import Table, mean_rmse
from baguan.tasks.verify.operational import recent_scores
from baguan.tasks.verify.scorecard import SCORES

if TYPE_CHECKING:
    from baguan.tasks.report.forecast_page import ForecastPage

PAGES = (".html", ".png")


def _scores(pipeline: Pipeline | None, model: FinishedModel) -> Table | None:
    """Of its scheduled forecasts if any has been scored, and otherwise of its scorecard."""
    if pipeline:
        daily = recent_scores(Promotions(pipeline.root, pipeline.project.name).folder)
        if len(daily := daily[daily.baguan_model == model.id]):
            return mean_rmse(f"RMSE of this model's last {daily.start.nunique()} scheduled forecasts.", daily)
    if not isinstance(model.main, Output):
        table = read_entry(model.main.location, SCORES)  # type: ignore[attr-defined]
    else:
        stored = stored_models(pipeline.root).get(model.id) if pipeline else None
        table = stored.scorecard.read(SCORES) if stored and stored.scorecard else None
    if not table:
        return None
    scores = read_csv_bytes(table)
    caveat = f" {BEST_CASE_NOTE}" * bool((scores.boundary != "none").any())
    return mean_rmse(f"RMSE on the {scores.period.iloc[0]} period.{caveat}", scores)


def page_of(pipeline: Pipeline | None, forecasting: Forecasting, options: dict[str, Any]) -> "ForecastPage":
    """`options` are keys of a `Product`. Without `sites`, it has those of the config's scheduled products."""
    from baguan.tasks.report.forecast_page import ForecastPage  # Matplotlib takes a second to import.

    if extra := [key for key in ("members", "quantiles", "probabilities", "hourly") if options.get(key)]:
        raise BaguanError(f"A page or a map takes no `--{extra[0]}`. A page shows the sites' bands unasked.")
    about, model = forecasting.model.about, forecasting.model
    area = checked(Product, "the options", format="nc", area=options.get("area")).area
    own = checked(Product, "the options", format="csv", **options | {"area": None, "sites": "any"})
    Selection(about.channels, own.variables)
    products = [one for one in pipeline.config.operations.products.values() if one.sites] if pipeline else []
    paths = [options["sites"]] if options.get("sites") else list(dict.fromkeys(str(one.sites) for one in products))
    sites = None
    if paths:
        sites = pd.concat(read_sites(Path(path), about.grid) for path in paths).drop_duplicates("site")
        sites = sites[within(crop(about.grid, area) if area else about.grid, sites.latitude, sites.longitude)]
    return ForecastPage(
        forecasting,
        pipeline.project.name if pipeline else model.notes.get("name", ""),
        partial(_scores, pipeline, model),
        sites.reset_index(drop=True) if sites is not None and len(sites) else None,
        own.variables,
        area,
        own.units or next((one.units for one in products if one.units), []),
        own.timezone or next((one.timezone for one in products if one.timezone), None),
    )
