"""Less and less data, and the law E(D) = αD^−β + E∞ of BaguanHR's appendix E.2."""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from baguan.storage.periods import Period

HOURS_A_YEAR = 8766
# Three parameters pass through any three points, and all but any four.
FEWEST_SIZES = 5
_SIZES = 6
_EXPONENTS = np.geomspace(0.01, 10, 200)


def hours_in(period: Period) -> int:
    return sum(stop - start for start, stop in period.spans)


def _last(period: Period, hours: int) -> Period:
    spans = []
    for start, stop in reversed(period.spans):
        if hours > 0:
            spans.append((max(start, stop - hours), stop))
        hours -= stop - start
    return Period(tuple(reversed(spans)))


def shrinking(real: Period, synthetic: Period) -> list[tuple[Period, Period]]:
    """All the data, and then ever less down to a year or an eighth. The oldest synthetic data goes first."""
    total = hours_in(real) + hours_in(synthetic)
    days = np.geomspace(total, min(HOURS_A_YEAR, total / 8), _SIZES) / 24
    sizes = dict.fromkeys(24 * max(2, round(one)) for one in days)
    return [(_last(real, hours), _last(synthetic, hours - hours_in(real))) for hours in sizes]


class ScalingLaw(NamedTuple):
    alpha: float
    beta: float
    irreducible: float
    r_squared: float


def fit_scaling(years: np.ndarray, errors: np.ndarray) -> ScalingLaw | None:
    """Least squares with no negative parameter. None for too few sizes, or if the error does not fall."""
    if len(np.unique(years)) < FEWEST_SIZES:
        return None

    def linear_part(beta: float) -> tuple[np.ndarray, float]:
        return optimize.nnls(np.stack([years**-beta, np.ones_like(years, float)], axis=1), errors)

    # For a given exponent the rest is linear, so a search along that one axis cannot miss the best fit.
    near = int(np.argmin([linear_part(beta)[1] for beta in _EXPONENTS]))
    bounds = _EXPONENTS[np.clip([near - 1, near + 1], 0, len(_EXPONENTS) - 1)]
    beta = optimize.minimize_scalar(lambda beta: linear_part(beta)[1], bounds=bounds, options={"xatol": 1e-9}).x
    (alpha, irreducible), residual = linear_part(beta)
    if not np.ptp(alpha * years**-beta) > 1e-9 * np.mean(errors):
        return None
    return ScalingLaw(
        float(alpha), float(beta), float(irreducible), float(1 - residual**2 / np.var(errors) / len(errors))
    )
