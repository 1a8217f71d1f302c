"""The scheduled forecasts' errors at the sites, as their reports arrive."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from baguan.storage.grid import Grid
from baguan.storage.variables import Channel
from baguan.tasks.forecast.calibration import Calibration
from baguan.tasks.forecast.localising import Localiser
from baguan.tasks.forecast.making import Forecasting
from baguan.tasks.forecast.writer import States
from baguan.tasks.ingest.user_files import matching
from baguan.tasks.observations.quantities import measurable
from baguan.tasks.observations.sites import within
from baguan.tasks.observations.station_csv import merged_reports, station_rows


@dataclass(frozen=True)
class SiteReports:
    """The user's CSV files at `patterns`, for the forecasts of the promoted model."""

    patterns: Sequence[str]
    forecasting: Forecasting

    def at(self, times: np.ndarray) -> pd.DataFrame:
        """As `merged_reports`, with heights, on the model's grid."""
        about, paths = (
            self.forecasting.model.about,
            [path for pattern in self.patterns for path in matching(pattern)],
        )
        if not paths:
            return pd.DataFrame(columns=["time"])
        rows = station_rows(list(dict.fromkeys(paths)), times, about.channels)
        reports = merged_reports(rows, [*(name for name in measurable(about.channels) if name in rows), "height"])
        return reports[within(about.grid, reports.latitude, reports.longitude)]

    def errors(
        self, start: int, states: States, channels: Sequence[Channel], grid: Grid, reports: pd.DataFrame
    ) -> Iterator[tuple[str, Channel, int, np.ndarray]]:
        """A model, a variable, a lead, and the errors at the sites that reported then."""
        stored, orography = self.forecasting.model.calibration, self.forecasting.orography()
        calibration = Calibration.of(stored) if stored else None
        for lead, state in states:
            if (own := reports[reports.time == start + lead]).empty:
                continue
            localiser = Localiser(own, channels, grid, orography, calibration)
            models = {"forecaster": localiser.at_heights(localiser.at(state)[None, :, None])}
            if localiser.calibrates:
                models["calibrated"] = localiser.calibrated(models["forecaster"], start, [lead], False, False)[0]
            for model, values in models.items():
                for channel, made in zip(localiser.channels, values[0, :, 0], strict=True):
                    if len(
                        errors := (made - own.get(channel.name, pd.Series(np.nan, own.index))).dropna().to_numpy()
                    ):
                        yield model, channel, lead, errors
