"""An ensemble's scores, against the library `scores`."""

import numpy as np
import pytest
import torch
import xarray as xr
from scores import probability
from scores.continuous import mse
from scores.plotdata import rank_histogram

from baguan.storage.grid import Grid
from baguan.tasks.verify import brier, probabilistic
from baguan.tasks.verify.regions import Regions

GRID = Grid(70, 0, 5, 5, 12, 30)
REGIONS = Regions(GRID, {})
WEIGHTS = xr.DataArray(np.cos(np.deg2rad(GRID.latitudes)), dims="y")


def drawn(members, rain=False):
    """A truth that is like any member, and missing at the same points of every start."""
    fields = np.random.default_rng(members).normal(size=(members + 1, 20, *GRID.shape)).astype(np.float32)
    fields = fields.clip(min=0) if rain else fields
    fields[0, :, 3, :9] = np.nan
    return xr.DataArray(fields[1:], dims=["member", "start", "y", "x"]), xr.DataArray(
        fields[0], dims=["start", "y", "x"]
    )


def ours(members, truth):
    sums = probabilistic.probabilistic_statistics(torch.tensor(members.values), torch.tensor(truth.values), REGIONS)
    return {name: float(value[0]) for name, (value, _) in probabilistic.metrics(sums.numpy().sum(axis=0)).items()}


@pytest.mark.parametrize("rain", [False, True])
@pytest.mark.parametrize("count", [2, 10])
def test_the_crps_ranks_spread_and_brier_score_are_the_librarys(count, rain):
    members, truth = drawn(count, rain)
    found = ours(members, truth)
    crps = probability.crps_for_ensemble(members, truth, "member", method="fair", weights=WEIGHTS)
    assert found["crps_fair"] == pytest.approx(float(crps), rel=1e-5)
    ranks = rank_histogram(members, truth, "member", weights=WEIGHTS)
    np.testing.assert_allclose([found[f"rank_{rank}"] for rank in range(count + 1)], ranks, rtol=1e-4)
    variance = members.var("member", ddof=1).where(truth.notnull()).weighted(WEIGHTS).mean() * (count + 1) / count
    square = mse(members.mean("member"), truth, weights=WEIGHTS)
    assert found["spread_skill"] == pytest.approx(float(variance / square) ** 0.5, rel=1e-5)
    sums = brier.brier_statistics(members.values, truth.values, 0.5, True, REGIONS).sum(axis=0)
    expected = probability.brier_score_for_ensemble(
        members, truth, "member", 0.5, weights=WEIGHTS, fair_correction=False
    )
    assert brier.metrics(sums)["brier"][0][0] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("count", [10, 30])
def test_a_perfect_ensemble_has_the_right_spread_and_its_band_holds_four_fifths(count):
    members, truth = drawn(count)
    found, (low, high) = ours(members, truth), members.quantile([0.1, 0.9], "member", method="weibull")
    inside = ((low <= truth) & (truth <= high)).where(truth.notnull()).weighted(WEIGHTS).mean()
    assert found["coverage_10_90"] == pytest.approx(float(inside), abs=1e-3)
    assert found["coverage_10_90"] == pytest.approx(0.8, abs=0.02) and found["spread_skill"] == pytest.approx(
        1, abs=0.03
    )
