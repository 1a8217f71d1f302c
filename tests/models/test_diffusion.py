import pytest
import torch

from baguan.models.diffusion import Diffusion

EVERYWHERE = torch.ones(1, 12, 16, dtype=torch.bool)


def diffused(field, valid=EVERYWHERE, periodic=False, rate=0.25):
    diffusion = Diffusion(1, periodic)
    diffusion.rate.data.fill_(rate)
    return diffusion(field[None, None], valid, slice(1))[0, 0].detach()


@pytest.mark.parametrize("rate", [0.25, -0.25])
def test_a_checkerboard_loses_the_rate_and_a_long_wave_next_to_nothing(rate):
    board = (-1.0) ** (torch.arange(12)[:, None] + torch.arange(16))
    torch.testing.assert_close(diffused(board, periodic=True, rate=rate)[2:-2], 0.75 * board[2:-2])
    wave = torch.sin(torch.arange(16) * torch.pi / 4).expand(12, 16)
    assert 0 < (diffused(wave, periodic=True, rate=rate) - wave).abs().max() < 0.25 / 100


@pytest.mark.parametrize("periodic", [False, True])
def test_nothing_is_lost_or_crosses_a_coast_or_an_edge(periodic):
    sea = EVERYWHERE.clone()
    sea[0, 3:7, 5:9] = False
    flat = torch.where(sea[0], 1.0, 100.0)
    assert torch.equal(diffused(flat, sea, periodic), flat)
    spike = torch.zeros(12, 16)
    spike[0, 0] = 1
    after = diffused(spike, periodic=periodic)
    assert after.sum() == pytest.approx(1) and not after[-1].any() and after[:, -1].any() == periodic
