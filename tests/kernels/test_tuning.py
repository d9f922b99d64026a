"""Tuned tilings in the kernels."""

import pytest
import torch

from coppice_kernels import exact_ops, fused, reference, tuning
from coppice_kernels.fused import products
from coppice_kernels.twelve_bits import pack_twelve_bits
from tests.kernels.matrices import assert_close_by_column
from tests.kernels.twins import GPU, randn


@pytest.fixture
def launched(monkeypatch):
    """The tiling of each product."""
    tilings, launch = [], products._launch

    def noted(x, weight, out, tiling, *others):
        tilings.append(tiling._asdict())
        launch(x, weight, out, tiling, *others)

    monkeypatch.setattr(products, "_launch", noted)
    monkeypatch.setattr(tuning, "winners", {})
    return tilings


def test_a_winner_serves_its_own_case_and_never_an_exact_product(launched):
    weight = pack_twelve_bits(randn(100, 640, dtype=torch.bfloat16))
    x = randn(19, 640, dtype=torch.bfloat16 if GPU else torch.float16)
    exact = exact_ops(fused, prefill=False)
    with tuning.trying() as cases:
        fused.packed_product(x, weight)
        before = exact.packed_product(x, weight)
    (case,) = cases
    winner = next(one for one in case.candidates if one["outputs"] != case.tiling["outputs"])
    tuning.winners[case.name] = winner
    assert_close_by_column(fused.packed_product(x, weight), reference.packed_product(x.float(), weight))
    assert torch.equal(exact.packed_product(x, weight), before)
    fused.packed_product(x[:18], weight)
    assert launched[2:] == [winner, launched[1], case.tiling]
