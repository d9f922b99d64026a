"""Which GPU each actor gets."""

import pytest

from actors.placement import place
from coppice import ConfigError, EngineConfig


def test_placement():
    def gpus(count, **settings):
        placement = place(EngineConfig(**settings), count)
        return [bundle.get("GPU", 0) for bundle in placement.bundles], placement.ranks, placement.drafter

    assert gpus(0) == gpus(2, device="cpu") == ([0], [(0, 0)], (0, 0))
    assert gpus(1) == gpus(2, drafter_gpu="shared") == ([0, 1], [(1, 0.75)], (1, 0.25))
    assert gpus(4) == ([0, 1, 1], [(1, 1)], (2, 1))
    assert gpus(2, placement="fused") == gpus(2, speculation="off") == ([0, 1], [(1, 1)], None)
    assert gpus(2, tensor_parallel_size=2) == ([0, 1, 1], [(1, 0.75), (2, 1)], (1, 0.25))
    assert gpus(3, tensor_parallel_size=2) == ([0, 1, 1, 1], [(1, 1), (2, 1)], (3, 1))
    with pytest.raises(ConfigError, match="tensor_parallel_size is 4 and no Ray node has more than 2"):
        gpus(2, tensor_parallel_size=4)
    with pytest.raises(ConfigError, match="no Ray node has a GPU"):
        gpus(0, device="cuda")
