import pytest
import torch

from coppice.models.linear import Dense


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_products_of_any_length_on_cpu_are_right_and_need_few_kernels(monkeypatch):
    torch.manual_seed(0)
    weight, x, seen = torch.randn(24, 16), torch.randn(300, 16), set()
    (dense := Dense(weight)).settle()
    product = torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda x, *rest: seen.add(len(x)) or product(x, *rest))
    for rows in range(1, len(x) + 1):
        torch.testing.assert_close(dense(None, x[:rows], 3), x[:rows] @ weight[3:].T)
    assert 0 < len(seen) < 20
