import pytest
import torch

from baguan.models.muon import Muon, orthogonalised


@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (16, 16)])
def test_singular_values_become_about_one_and_the_vectors_stay(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    result = orthogonalised(((left * torch.logspace(0, -1.5, min(shape))) @ right)[None])[0]
    inner = left.T @ result @ right.T
    assert ((inner.diag() > 0.65) & (inner.diag() < 1.25)).all()
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(12, 20), (20, 12)])
def test_steps_are_those_of_torchs_own_muon(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = (start.clone().requires_grad_() for _ in range(2))
    optimisers = [
        Muon([ours], 0.1),
        torch.optim.Muon([theirs], lr=0.02, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    optimisers[0].param_groups[0]["lr"] = 0.02
    for _ in range(5):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()  # Theirs works in bfloat16.


def test_a_convolution_is_a_matrix_of_its_filters_and_an_unused_weight_stays():
    torch.manual_seed(0)
    kernel, matrix, unused = torch.zeros(6, 2, 3, 3), torch.zeros(6, 18), torch.ones(6, 18)
    kernel.grad = torch.randn_like(kernel)
    matrix.grad = kernel.grad.flatten(1)
    (optimiser := Muon([kernel, matrix, unused], 0.1)).param_groups[0]["lr"] = 1.0
    optimiser.step()
    torch.testing.assert_close(kernel.flatten(1), matrix)
    assert matrix.square().mean().sqrt() == pytest.approx(0.2, rel=0.3) and (unused == 1).all()
