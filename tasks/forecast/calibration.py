"""Each site's correction by lead: a robust ridge regression of the forecast's error on the forecast and the
calendar."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import safetensors.numpy
from scipy.spatial import KDTree

from baguan.storage.errors import require_format
from baguan.storage.periods import day_of_year
from baguan.storage.variables import Channel
from baguan.tasks.ingest.mesh import unit_vectors
from baguan.tasks.model.files import DESCRIPTION, WEIGHTS, Stored
from baguan.tasks.observations.quantities import limits_of

FORMAT_VERSION = 1
LEVELS = np.arange(1, 100) / 100
# Besides a variable's own forecast, these tell what kind of weather it is.
COMPANIONS = ("t2m", "msl", "ws10", "tcc", "d2m")
# What a site's constant and each other coefficient are taken to be before its reports, in errors of the first lead.
_PRIOR_CONSTANT, _PRIOR_OTHERS = 0.4, 0.17
# In usual errors: beyond the first a report counts for less, and beyond the second for nothing.
_HUBER, _WILD, _ROUNDS = 2.0, 8.0, 2
_STRICTER, _FOLDS, _STARTS_IN_A_BLOCK = (1, 4, 16, 256), 4, 28
_BY_TIME_OF_DAY = [1, 4, 5]  # Among the terms of `_design`.
# A site's spread is its own once it has many more reports than this.
_PRIOR_REPORTS = 30
_STUCK_REPORTS, _SITES_AT_ONCE = 8, 100
_SAME_PLACE_KM, _SAME_HEIGHT_M = 1, 50

# By variable: (starts, sites), at one lead.
Values = Mapping[str, np.ndarray]


def without_stuck(reports: np.ndarray, channel: Channel) -> np.ndarray:
    """(times, sites), with NaN for long runs of one value. Rain, sunshine and cloud may stay at a bound."""
    series = pd.DataFrame(reports).ffill().to_numpy()
    runs = np.cumsum(np.diff(series, axis=0, prepend=np.nan) != 0, axis=0) + len(series) * np.arange(
        series.shape[1]
    )
    lengths = np.bincount(runs.ravel(), ~np.isnan(reports).ravel())[runs]
    return np.where((lengths >= _STUCK_REPORTS) & ~np.isin(reports, channel.variable.limits), np.nan, reports)


def _design(channel: Channel, values: Values, times: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """(starts, sites, terms). `moments` (2, variables, sites) standardise its own forecast and then the
    companions."""
    own, angle = values[channel.name], 2 * np.pi * day_of_year(times)[:, None] / 365.25
    others = [own, *(values.get(name, 0 * own) * (name != channel.name) for name in COMPANIONS)]
    scaled = [
        np.nan_to_num((one - mean) / std).clip(-4, 4) for one, mean, std in zip(others, *moments, strict=True)
    ]
    # A lead of the forecasts from 00 and 12 UTC is valid at just two times of day.
    half, season = (
        np.where(times % 24 < 12, 1, -1)[:, None],
        [np.sqrt(2) * np.cos(angle), np.sqrt(2) * np.sin(angle)],
    )
    terms = np.stack(np.broadcast_arrays(1, half, *season, half * season[0], half * scaled[0], *scaled), axis=-1)
    return terms.astype(np.float32) * _size(channel, own, moments)[..., None]


def _size(channel: Channel, own: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """What a correction and its spread are in proportion to. A dry day must stay dry, and a night dark."""
    if not channel.variable.accumulation_hours:
        return np.ones_like(own)
    return own / np.hypot(*moments[:, 0])


def _moments(channel: Channel, values: Values) -> np.ndarray:
    own = values[channel.name]
    others = np.ma.masked_invalid(
        [own, *(values.get(name, 0 * own) * (name != channel.name) for name in COMPANIONS)]
    )
    return np.stack([others.mean(axis=1).filled(0), others.std(axis=1).filled(1).clip(min=1e-12)])


def _usual(errors: np.ndarray) -> float:
    """A deviation that wild values hardly move, and that is not zero for rain."""
    sizes = abs(errors[~np.isnan(errors)])
    return (
        max(1.48 * np.median(sizes), sizes.clip(max=np.quantile(sizes, 0.95)).mean(), 1e-12)
        if len(sizes)
        else np.nan
    )


def _ridge(design: np.ndarray, errors: np.ndarray, weights: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """`design` (sites, starts, terms), `errors` and `weights` (sites, starts) and `penalties` (..., terms) give the
    coefficients (..., sites, terms)."""
    weighted = (design * weights[..., None].astype(np.float32)).mT
    diagonal = penalties[..., None, :, None] * np.eye(design.shape[-1])
    return np.linalg.solve(weighted @ design + diagonal, weighted @ errors[..., None].astype("f4"))[..., 0]


def _weights(design: np.ndarray, errors: np.ndarray, penalties: np.ndarray, usual: float) -> np.ndarray:
    """Huber's, for `errors` that are NaN without a report."""
    known, errors = ~np.isnan(errors), np.nan_to_num(errors)

    def of(residuals: np.ndarray) -> np.ndarray:
        # The two reports of a day err alike, and count as one.
        return known * (abs(residuals) < _WILD * usual) / np.maximum(abs(residuals) / (_HUBER * usual), 1) / 2

    # At first, a site's usual departure does not count as wild, however large it is.
    weights = of(errors - np.ma.median(np.ma.array(errors, mask=~known), axis=1, keepdims=True).filled(0))
    for _ in range(_ROUNDS):
        weights = of(errors - np.einsum("stk,sk->st", design, _ridge(design, errors, weights, penalties)))
    return weights


def _held_out(design: np.ndarray, errors: np.ndarray, weights: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """The residuals (sites, starts, choices) that each of the `penalties` (choices, terms) leaves on fortnights
    which its fit has not seen."""
    folds, residuals = (
        np.arange(errors.shape[1]) // _STARTS_IN_A_BLOCK % _FOLDS,
        np.zeros((*errors.shape, len(penalties))),
    )
    for held in (folds == fold for fold in range(_FOLDS)):
        coefficients = _ridge(design, errors, weights * ~held, penalties).transpose(1, 2, 0)
        residuals[:, held] = errors[:, held, None] - design[:, held] @ coefficients.astype("f4")
    return residuals


def _significant(gains: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Whether `gains` (..., starts) are above zero beyond chance. Errors are alike for days and across a country,
    so each fortnight with `weights` counts once. Too few of those tell nothing, and give NaN."""
    gains, weights = (
        np.add.reduceat(one, np.arange(0, one.shape[-1], _STARTS_IN_A_BLOCK), -1) for one in (gains, weights)
    )
    blocks, count = np.ma.array(gains, mask=np.broadcast_to(weights == 0, gains.shape)), (weights > 0).sum(axis=-1)
    beyond = np.ma.filled(blocks.mean(axis=-1) * np.sqrt(count) > 2 * blocks.std(axis=-1), False)
    return np.where(count < _FOLDS, np.nan, beyond)


def _validated(design: np.ndarray, errors: np.ndarray, weights: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """The most cautious multiples of the `penalties` that the best ones do not significantly beat."""
    tried = penalties * np.array([[one, *[rest] * (len(penalties) - 1)] for one in _STRICTER for rest in _STRICTER])
    losses = np.einsum("st,stc->ct", weights, _held_out(design, errors, weights, tried) ** 2)
    beaten = _significant(losses - losses[losses.sum(axis=1).argmin()], weights.sum(axis=0)) == 1
    return tried[np.flatnonzero(~beaten)[-1]]


class FirstLead(NamedTuple):
    """Its usual error, its coefficients, and the hour of its valid times before noon. A site's own departure shows
    best where the forecast errs least, so later leads start from that."""

    usual: float
    coefficients: np.ndarray
    hour: int


def _coefficients(
    design: np.ndarray, errors: np.ndarray, usual: float, hour: int, first: FirstLead | None
) -> np.ndarray:
    """(sites, terms), from `design` (sites, starts, terms) and `errors` (sites, starts)."""
    prior = first.coefficients.copy() if first else np.zeros(design.shape[::2])
    prior[:, _BY_TIME_OF_DAY] *= bool(first and first.hour == hour)
    raw, errors = np.nan_to_num(errors), errors - np.einsum("stk,sk->st", design, prior)
    widths = (first.usual if first else usual) * np.array(
        [_PRIOR_CONSTANT, *[_PRIOR_OTHERS] * (prior.shape[1] - 1)]
    )
    parts = [slice(site, site + _SITES_AT_ONCE) for site in range(0, len(design), _SITES_AT_ONCE)]
    penalties = (usual / widths) ** 2
    weights = np.concatenate([_weights(design[own], errors[own], penalties, usual) for own in parts])
    errors, some = np.nan_to_num(errors), slice(None, None, len(parts))
    if first:
        penalties = _validated(design[some], errors[some], weights[some], penalties)
    coefficients = prior + np.concatenate(
        [_ridge(design[own], errors[own], weights[own], penalties) for own in parts]
    )
    left = np.concatenate(
        [_held_out(design[own], errors[own], weights[own], penalties[None])[..., 0] for own in parts]
    )
    # A correction that does not clearly help its site may have learned only that year's weather.
    return np.where(_significant(weights * (raw**2 - left**2), weights)[:, None] == 0, 0, coefficients)


def _widening(
    channel: Channel, values: Values, moments: np.ndarray, spread: np.ndarray | None, usual: np.ndarray
) -> np.ndarray:
    """Of the errors, beside the site's usual ones. Half of their variance goes by an ensemble's spread."""
    factor = np.sqrt(_size(channel, values[channel.name], moments).clip(min=0))
    return factor if spread is None else factor * np.sqrt((1 + np.nan_to_num(spread / usual) ** 2) / 2)


def fit_lead(
    channel: Channel,
    values: Values,
    spread: np.ndarray | None,
    times: np.ndarray,
    reports: np.ndarray,
    first: FirstLead | None,
) -> tuple[dict[str, np.ndarray], FirstLead]:
    """From forecasts and `reports` (starts, sites) at the valid `times`: the arrays of a `Calibration`, and the
    `first` to give the later leads."""
    errors, moments = reports - values[channel.name], _moments(channel, values)
    usual, design = _usual(errors), np.nan_to_num(_design(channel, values, times, moments)).swapaxes(0, 1).copy()
    coefficients = _coefficients(design, errors.T.copy(), usual, hour := int(times[0] % 12), first)
    usual_spread = (
        np.ones(len(design)) if spread is None else np.sqrt(np.nanmean(spread**2, axis=0)).clip(min=1e-12)
    )
    widening = _widening(channel, values, moments, spread, usual_spread)
    residuals = (errors - np.einsum("stk,sk->ts", design, coefficients)) / np.where(widening > 0, widening, np.nan)
    residuals = np.where(abs(residuals) < _WILD * _usual(residuals), residuals, np.nan)
    counts, pooled = (~np.isnan(residuals)).sum(axis=0), np.nanmean(abs(residuals))
    scale = (np.nansum(abs(residuals), axis=0) + _PRIOR_REPORTS * pooled) / (counts + _PRIOR_REPORTS)
    fitted = {"moments": moments, "coefficients": coefficients, "scale": scale, "spread": usual_spread}
    fitted |= {"shape": np.nanquantile(residuals / scale, LEVELS), "reports": (~np.isnan(errors)).sum(axis=0)}
    arrays = {key: np.ascontiguousarray(value, np.float32) for key, value in fitted.items()}
    return arrays, first or FirstLead(usual, coefficients, hour)


@dataclass(frozen=True)
class Calibration:
    """`sites` has site, latitude, longitude and height. `arrays` are those of `fit_lead`, as
    `VARIABLE/LEAD/NAME`."""

    sites: pd.DataFrame
    arrays: dict[str, np.ndarray]

    def files(self) -> dict[str, bytes]:
        about = {"format": FORMAT_VERSION, "sites": self.sites.to_dict("list")}
        return {DESCRIPTION: json.dumps(about).encode(), WEIGHTS: safetensors.numpy.save(self.arrays)}

    @classmethod
    def of(cls, stored: Stored) -> "Calibration":
        about = json.loads(stored.read(DESCRIPTION))
        require_format(about["format"], FORMAT_VERSION, "The calibration")
        return cls(pd.DataFrame(about["sites"]), safetensors.numpy.load(stored.read(WEIGHTS)))

    def match(self, sites: pd.DataFrame) -> np.ndarray:
        """For each of the `sites`, the number of the calibrated one at its place and height, or -1."""
        if self.sites.empty or sites.empty:
            return np.full(len(sites), -1)
        ours, theirs = (
            unit_vectors(one.latitude.to_numpy(), one.longitude.to_numpy()) for one in (self.sites, sites)
        )
        distance, nearest = KDTree(ours).query(theirs)
        apart = abs(self.sites.height.to_numpy()[nearest] - np.asarray(sites.get("height", np.nan)))
        return np.where((6371 * distance < _SAME_PLACE_KM) & ~(apart > _SAME_HEIGHT_M), nearest, -1)

    def _fitted(self, name: str, start: int, lead: int, numbers: np.ndarray) -> dict[str, np.ndarray] | None:
        """A start at 06 or 18 UTC takes the next lead or the last, which was learned at the same times of day."""
        leads: Sequence[int] = [lead + 6, lead - 6] if start % 12 else [lead]
        if start % 6 or (start % 12 and f"{name}/{lead}/shape" not in self.arrays):
            return None
        if (own := next((one for one in leads if f"{name}/{one}/shape" in self.arrays), None)) is None:
            return None
        fitted = {
            key: self.arrays[f"{name}/{own}/{key}"][numbers]
            for key in ("coefficients", "scale", "spread", "reports")
        }
        return fitted | {
            "moments": self.arrays[f"{name}/{own}/moments"][..., numbers],
            "shape": self.arrays[f"{name}/{own}/shape"],
        }

    def apply(
        self,
        channel: Channel,
        values: Values,
        spread: np.ndarray | None,
        starts: np.ndarray,
        lead: int,
        numbers: np.ndarray,
        levels: np.ndarray = LEVELS,
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """The calibrated values (starts, sites) and their quantiles (levels, starts, sites), for sites that `match`
        gave these `numbers`. Both are NaN at a site without reports. The `starts` are 12 hours apart, or more."""
        if (fitted := self._fitted(channel.name, int(starts[0]), lead, numbers)) is None:
            return None
        design = _design(channel, values, starts + lead, fitted["moments"])
        centre = values[channel.name] + np.einsum("tsk,sk->ts", design, fitted["coefficients"])
        centre = np.where((numbers >= 0) & (fitted["reports"] > 0), centre, np.nan)
        scale = fitted["scale"] * _widening(channel, values, fitted["moments"], spread, fitted["spread"])
        quantiles = centre + np.interp(levels, LEVELS, fitted["shape"])[:, None, None] * scale
        return centre.clip(*limits_of(channel)).astype("f4"), quantiles.clip(*limits_of(channel)).astype("f4")
