"""A forecast for people: one self-contained page, or one map."""

import base64
import collections
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from PIL import Image

from baguan.storage.variables import Channel
from baguan.tasks.forecast.calibration import Calibration
from baguan.tasks.forecast.making import Forecasting
from baguan.tasks.forecast.selection import Selection
from baguan.tasks.forecast.site_series import at_sites
from baguan.tasks.forecast.writer import Forecast, States
from baguan.tasks.observations.quantities import measurable
from baguan.tasks.report.meteograms import meteograms
from baguan.tasks.report.pages import render
from baguan.tasks.report.tables import Table
from baguan.tasks.report.weather_maps import WeatherMaps

_USUAL = ("t2m", "tp6h", "ws10", "tcc", "ws100", "ssrd6h", "tcwv", "msl")
_USUALLY_SHOWN, _MOST_VARIABLES, _MOST_LEADS, _MOST_METEOGRAMS = 4, 8, 40, 50


def _webp(image: Image.Image) -> str:
    """A tenth of the size of a PNG, of which a page would hold a hundred or more."""
    image.save(file := io.BytesIO(), "webp", quality=80, method=1)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"


@dataclass(frozen=True)
class ForecastPage:
    """`name` is the config's. The `sites` are by default those that the model is calibrated for. `scores` gives the
    model's most recent ones."""

    forecasting: Forecasting
    name: str
    scores: Callable[[], Table | None]
    sites: pd.DataFrame | None = None
    variables: Sequence[str] = ()
    area: tuple[float, float, float, float] | None = None
    units: list[str] = field(default_factory=list)
    timezone: str | None = None

    def _channels(self, forecast: Forecast) -> list[Channel]:
        if self.variables:
            return Selection(forecast.channels, self.variables).channels[:_MOST_VARIABLES]
        known = measurable(forecast.channels)
        return [known[name] for name in dict.fromkeys([*_USUAL, *known]) if name in known][:_USUALLY_SHOWN]

    def _sites(self, forecast: Forecast) -> pd.DataFrame | None:
        if self.sites is not None or not forecast.calibration:
            return self.sites
        sites = Calibration.of(forecast.calibration).sites
        unclear = sites.site.duplicated(keep=False) | (sites.site == "")
        return sites.assign(site=sites.site.mask(unclear, sites.site + " #" + (sites.index + 1).astype(str)))

    def _time(self, hours: int) -> str:
        return f"{pd.Timestamp(hours, unit='h', tz='UTC').tz_convert(self.timezone or 'UTC'):%a %d %b %Y %H:%M %Z}"

    def _maps(self, forecast: Forecast, leads: Sequence[int]) -> WeatherMaps:
        land = self.forecasting.land() if forecast.attributes["data"] == "simulated" else None
        return WeatherMaps(forecast, self._channels(forecast), leads, self.area, self.units, land)

    def write_png(self, path: Path, forecast: Forecast, states: States, leads: Sequence[int]) -> None:
        """The first variable at the last of the `leads`."""
        collections.deque((maps := self._maps(forecast, leads[-1:])).watching(states), 0)
        label = ", SIMULATED" * (forecast.attributes["data"] == "simulated")
        model = forecast.attributes["baguan_model"][:8]
        title = f"{self._time(forecast.start + leads[-1])}, +{leads[-1]} h, model {model}{label}"
        next(maps.frames(maps.channels[0], [title], self._sites(forecast))).save(path, "png")

    def write_html(self, path: Path, forecast: Forecast, states: States, leads: Sequence[int]) -> None:
        shown = leads[:: -1 - (len(leads) - 1) // _MOST_LEADS][::-1]
        maps, sites, at_each = self._maps(forecast, shown), self._sites(forecast), []
        if sites is None:
            collections.deque(maps.watching(states), 0)
        else:
            found = at_sites(forecast, maps.watching(states), first := sites[:_MOST_METEOGRAMS])
            linear = [channel for channel in maps.channels if channel.variable.units != "degree"]
            at_each = (
                list(meteograms(self.forecasting, forecast, found, first, linear, self.units, self.timezone))
                if linear
                else []
            )
        titles = [f"{self._time(forecast.start + lead)}, +{lead} h" for lead in shown]
        page = render(
            "forecast.html",
            name=self.name,
            about=forecast.attributes,
            start=self._time(forecast.start),
            titles=titles,
            maps={channel.name: list(map(_webp, maps.frames(channel, titles, sites))) for channel in maps.channels},
            isobars=maps.isobars,
            meteograms=at_each,
            sites=0 if sites is None else len(sites),
            scores=self.scores(),
            simulated=forecast.attributes["data"] == "simulated",
            best_case=False,
        )
        path.write_bytes(page)
