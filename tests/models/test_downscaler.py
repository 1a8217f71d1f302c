import numpy as np
import pytest
import torch

from baguan.models.swin2sr import departures_of
from baguan.storage.errors import BaguanError
from baguan.storage.grid import Grid
from baguan.tasks.config.loading import load_config
from baguan.tasks.model.interpolation import aligned_axes, fill_missing, interpolate
from baguan.tasks.superres.stage import build_downscaler

PAPER = load_config("paper").superres
SMALL = load_config("demo").superres.model_copy(update={"tile": 8})
PAIRS = {
    "global 5/2": (Grid.whole_globe(5), Grid.whole_globe(2)),
    "global 2": (Grid.whole_globe(6), Grid.whole_globe(3)),
    "regional 4, offset": (Grid(59.625, 170.375, 1, 1, 20, 23), Grid(60, 170, 0.25, 0.25, 79, 90)),
    "region of a globe": (Grid.whole_globe(2.5), Grid(61, -33, 1, 1, 53, 67)),
}
MIDNIGHT = torch.tensor([0])


def wave(grid, number=3):
    latitude, longitude = np.deg2rad(grid.latitudes)[:, None], np.deg2rad(grid.longitudes)
    return (np.cos(latitude) ** 2 * np.sin(number * longitude + 2 * latitude)).astype(np.float32)


def test_bicubic_puts_a_short_wave_in_its_place():
    coarse, fine = Grid.whole_globe(0.25), Grid.whole_globe(0.1)
    assert np.abs(interpolate(wave(coarse, 40), coarse, fine) - wave(fine, 40)).max() < 1e-3


@pytest.mark.parametrize("pair", PAIRS)
def test_an_untrained_model_is_bicubic_however_it_is_tiled(pair):
    coarse, fine = PAIRS[pair]
    fields = np.random.default_rng(0).normal(size=(2, 2, *coarse.shape)).astype(np.float32)
    result = build_downscaler(SMALL, coarse, fine, 2, 1, 0).downscale(
        torch.from_numpy(fields), MIDNIGHT.repeat(2), 0.25
    )
    np.testing.assert_allclose(result, interpolate(fields[:, 1], coarse, fine), atol=1e-4)


@pytest.mark.parametrize("pair", ["global 5/2", "region of a globe"])
def test_tiles_that_disagree_leave_no_seam(pair, monkeypatch):
    coarse, fine = PAIRS[pair]
    model = build_downscaler(SMALL, coarse, fine, 1, 0, 0)
    torch.manual_seed(0)
    # The worst case: each tile is off by its own constant, so that butted tiles would jump by up to 1.
    monkeypatch.setattr(
        model.network, "forward", lambda coarse, rough, place, hour, head: torch.rand(len(place), 1, 1, 1).round()
    )
    result = model.downscale(torch.zeros(1, 1, *coarse.shape), MIDNIGHT, SMALL.overlap)[0].numpy()
    around = np.hstack([result, result[:, :1]]) if fine.periodic else result
    assert np.ptp(result) > 0.9
    assert max(np.abs(np.diff(around, axis=axis)).max() for axis in (0, 1)) < 0.25


def test_tiled_and_whole_inference_agree_with_a_real_network():
    coarse, fine = PAIRS["region of a globe"]
    torch.manual_seed(0)
    tiled = build_downscaler(SMALL, coarse, fine, 1, 0, 0)
    torch.nn.init.normal_(tiled.network.upsample.weight, std=0.1)
    whole = build_downscaler(SMALL.model_copy(update={"tile": 99}), coarse, fine, 1, 0, 0)
    whole.load_state_dict(tiled.state_dict())
    field = torch.from_numpy(wave(coarse, 9))[None, None]
    expected = whole.downscale(field, MIDNIGHT, 0.25).numpy()
    detail = np.abs(expected - interpolate(field.numpy()[0], coarse, fine)).mean()
    assert np.abs(tiled.downscale(field, MIDNIGHT, 0.25).numpy() - expected).mean() < 0.05 * detail


def test_the_paper_model_has_the_papers_strides_and_about_fifty_million_weights():
    with torch.device("meta"):
        model = build_downscaler(PAPER, Grid.whole_globe(0.25), Grid.whole_globe(0.1), 82, 0, 6)
    assert (model.network.coarse_stem.stride, model.network.place_stem.stride) == ((2, 2), (5, 5))
    assert 45e6 < sum(parameter.numel() for parameter in model.parameters()) < 55e6


def test_a_model_that_starts_from_a_trunk_gives_its_heads_fields():
    coarse, fine = PAIRS["global 2"]
    trunk, own = (build_downscaler(SMALL, coarse, fine, 3, target, 0) for target in (None, 1))
    for tensor in (trunk.network.upsample.weight, trunk.network.upsample.bias, trunk.scale):
        torch.nn.init.normal_(tensor)
    own.start_from(trunk.state_dict())
    tiles = (torch.randn(2, 3, 14, 14), torch.tensor([[0, 0], [3, 5]]), MIDNIGHT.repeat(2))
    torch.testing.assert_close(own(*tiles), trunk(*tiles, torch.tensor([1, 1])), atol=1e-4, rtol=1e-4)


def test_departures_are_those_from_a_pooled_mean():
    fields = torch.randn(2, 3, 7, 9)
    pooled = torch.nn.functional.avg_pool2d(fields, 3, stride=1)
    torch.testing.assert_close(departures_of(fields), fields[..., 1:-1, 1:-1] - pooled)


def test_missing_points_take_their_nearest_value_across_the_meridian():
    field = np.array([[np.nan, np.nan, np.nan, 1, 2]], np.float32)
    assert fill_missing(field.copy(), periodic=True)[0, 0] == 2
    assert fill_missing(field[None], periodic=False)[0, 0, 0] == 1


@pytest.mark.parametrize(
    ("fine", "cause"),
    [
        (Grid(50, 0, 1, 1, 5, 5), "small ratio"),
        (Grid(50, 0, 0.37, 0.37, 9, 9), "small ratio"),
        (Grid(60, 0, 0.5, 0.5, 9, 9), "cover"),
    ],
)
def test_grids_that_do_not_pair_are_refused(fine, cause):
    with pytest.raises(BaguanError, match=cause):
        aligned_axes(Grid(50, 0, 1, 1, 10, 10), fine, 8)
