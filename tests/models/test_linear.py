import torch
import torch.nn.functional as F

from baguan.models.linear import linear


def test_a_wide_product_and_its_gradients_equal_the_plain_ones():
    torch.manual_seed(0)
    parts = [torch.randn(shape, requires_grad=True) for shape in ((2, 8, 3, 128), (160, 128), (160,))]
    results = [function(parts[0].transpose(1, 2), *parts[1:]) for function in (linear, F.linear)]
    gradients = [torch.autograd.grad(result.sin().sum(), parts) for result in results]
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)
