"""Error against the time that training took."""

from collections.abc import Iterator

import numpy as np
import pandas as pd


def time_to_reach(error: float, seconds: np.ndarray, errors: np.ndarray) -> float:
    """When trainings of these lengths first come down to `error`, along straight lines on logarithmic axes.

    NaN if none does. If the shortest does already, its time is returned, which is then an upper bound.
    """
    order = np.argsort(seconds)
    times, logs = np.log(seconds[order]), np.log(errors[order])
    if not (reached := np.flatnonzero(logs <= np.log(error))).size:
        return np.nan
    pair = [reached[0], max(0, reached[0] - 1)]
    return float(np.exp(np.interp(np.log(error), logs[pair], times[pair])))


def speed_ups(rmse: pd.DataFrame) -> Iterator[dict[str, object]]:
    """How many times sooner each `family` of rows reaches the lowest error of the first, by variable and lead."""
    for (variable, lead), rows in rmse.dropna(subset="seconds").groupby(["variable", "lead_hours"], sort=False):
        (_, reference), *others = rows.groupby("family", sort=False)
        best = reference.loc[reference.value.idxmin()]
        for family, own in others:
            sooner = best.seconds / time_to_reach(best.value, own.seconds.to_numpy(), own.value.to_numpy())
            keys = {"variant": family, "variable": variable, "lead_hours": lead}
            yield keys | {"metric": "times sooner", "units": "1", "value": sooner}
