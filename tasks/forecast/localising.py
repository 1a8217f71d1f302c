"""From a model's values at sites to the sites' own: corrected to their heights, and calibrated."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from baguan.storage.grid import Grid
from baguan.storage.variables import Channel
from baguan.tasks.forecast.calibration import LEVELS, Calibration
from baguan.tasks.forecast.selection import Selection
from baguan.tasks.observations.heights import CORRECTED, corrected, rise_of
from baguan.tasks.observations.quantities import limits_of, measurable
from baguan.tasks.observations.sites import Sites


class Localiser:
    """For states of the model's `channels`. Its own `channels` are those, then their wind speeds, and then the
    `more` speeds at hub heights. `orography` is (rows, cols) in metres."""

    def __init__(
        self,
        sites: pd.DataFrame,
        channels: Sequence[Channel],
        grid: Grid,
        orography: np.ndarray | None,
        calibration: Calibration | None = None,
        more: Sequence[str] = (),
    ) -> None:
        self.at, self.calibration, self._own = Sites(grid, sites.latitude, sites.longitude), calibration, channels
        self._selection = Selection(channels, [*measurable(channels), *more])
        self.channels = self._selection.channels
        heights = np.broadcast_to(np.asarray(sites.get("height", np.nan), float), len(sites))
        self._numbers = calibration.match(sites) if calibration else np.full(len(sites), -1)
        if (
            calibration and (self._numbers >= 0).any()
        ):  # What was learned starts from the height that it was learned at.
            heights = np.where(self._numbers >= 0, calibration.sites.height.to_numpy(float)[self._numbers], heights)
        self.rise = rise_of(heights, self.at, orography)

    @property
    def calibrates(self) -> bool:
        return bool((self._numbers >= 0).any())

    @cached_property
    def corrects(self) -> np.ndarray:
        """For each site, whether any value is corrected to its height."""
        return ~np.isnan(self.rise) & any(channel.name in CORRECTED for channel in self._own)

    def at_heights(self, values: np.ndarray) -> np.ndarray:
        """(..., model's channels, leads or starts, sites) to the same with its own `channels`."""
        named = {channel.name: values[..., index, :, :] for index, channel in enumerate(self._own)}
        return self._selection(np.stack(list(corrected(named, self.rise).values()), axis=-3))

    def calibrated(
        self, members: np.ndarray, start: int, leads: Sequence[int], random: bool, as_quantiles: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """From `at_heights` (members, channels, leads, sites) to the same, and to which (channels, leads, sites)
        are calibrated. Members are shifted with their mean. `as_quantiles` gives the 99 percentiles in their place:
        where nothing is calibrated, those of the members if they are `random`, and otherwise NaN."""
        assert self.calibration is not None
        mean, spread = (
            np.ma.masked_invalid(members).mean(axis=0).filled(np.nan),
            members.std(axis=0) if random else None,
        )
        result, done = members.copy(), np.zeros(mean.shape, bool)
        if as_quantiles:
            result = np.quantile(members, LEVELS, axis=0, method="weibull").astype("f4") * (1 if random else np.nan)
        for step, lead in enumerate(leads):
            values = {channel.name: own[step, None] for channel, own in zip(self.channels, mean, strict=True)}
            for index, channel in enumerate(self.channels):
                own = None if spread is None else spread[index, step, None]
                if found := self.calibration.apply(channel, values, own, np.array([start]), lead, self._numbers):
                    shifted = (members[:, index, step] + found[0] - mean[index, step]).clip(*limits_of(channel))
                    done[index, step] = known = ~np.isnan(found[0][0])
                    result[:, index, step, known] = (found[1][:, 0] if as_quantiles else shifted)[:, known]
        names = [channel.name for channel in self.channels]
        if "t2m" in names and "d2m" in names:
            air, dew = names.index("t2m"), names.index("d2m")
            result[:, dew] = np.where(
                done[air] | done[dew], np.fmin(result[:, dew], result[:, air]) + 0 * result[:, dew], result[:, dew]
            )
        return result, done
