import gc
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any is imported

from tests import checkpoints

gc.set_threshold(20_000)  # imports make millions of objects, and free none

# The files that take about a minute or more, longest first, so that parallel workers end together.
SLOWEST = "compiling executor deployment clients learning lossless kernels smollm2 page exact_kernels training doctor"


def pytest_addoption(parser):
    parser.addoption("--as-sm86", action="store_true", help="on a Hopper GPU, run the kernels that an RTX A6000 gets")


def pytest_configure(config):
    if config.getoption("--as-sm86"):
        if not torch.cuda.is_available():
            raise pytest.UsageError("--as-sm86 needs a GPU")
        from coppice_kernels.fused.as_sm86 import run_as_sm86

        run_as_sm86(whole_gpu=False)


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(SLOWEST.split())}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="module", autouse=True)
def settled_heap():
    """Each collection would otherwise spend a second on the objects that torch and transformers made on import."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family) is a random target saved by transformers, with a random drafter."""
    made = {}

    def make(family):
        if family not in made:
            made[family] = checkpoints.make_tiny(family, tmp_path_factory.mktemp(family))
        return made[family]

    return make


@pytest.fixture(scope="session")
def hybrid(tiny):
    return tiny("hybrid")
