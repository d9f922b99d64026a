"""The check at a first start: it passes right kernels, names a wrong one, and is remembered."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from coppice import ConfigError
from coppice.pair import resolve
from coppice.workers import kernel_check, twins
from coppice.workers.group import load_drafter
from coppice.workers.kernel_check import check_once, run_beside_twins
from coppice.workers.target import TargetWorker
from coppice_kernels import fused, reference
from tests.checkpoints import DEVICE, ROOT
from tests.drafts import trained, with_mtp_head


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path):
    monkeypatch.setattr(kernel_check, "_SPANS", (66, 3))
    monkeypatch.setattr(twins, "_MOST_TWIN_WEIGHTS", 2**12)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def target_of(model, device="cpu", **settings):
    return TargetWorker(resolve(model.config(tree_nodes=8, **settings)), torch.device(device))


@pytest.fixture(scope="module")
def target(hybrid):
    return target_of(hybrid, quantization="fp8")


def spoilt(name, written=None):
    """The twins, but one gives a wrong last row: in its result, or in the argument that it writes."""

    def wrong(*arguments):
        result = getattr(reference, name)(*arguments)
        tensor = next(twins.tensors(result if written is None else arguments[written]))
        tensor[-1] += 1 + tensor.nan_to_num(0, 0, 0).abs().max()
        return result

    return SimpleNamespace(**vars(reference) | {name: wrong})


@pytest.mark.parametrize(
    ("name", "written"),
    [
        *((name, None) for name in ("packed_product", "packed_silu_mul", "tree_attention", "prefill_attention")),
        *((name, None) for name in ("tree_delta", "prefill_delta", "tree_conv", "accept", "sample")),
        *(("commit_delta", 0), ("commit_kv", 0), ("rotate_store", 6)),
    ],
)
def test_a_wrong_kernel_stops_every_start_by_name(target, name, written):
    for _ in range(2):
        with pytest.raises(ConfigError, match=f"the kernel {name} is wrong"):
            check_once(target, spoilt(name, written), "a card")


def drafter_of(kind, model, folder, device="cpu"):
    if kind == "own head":
        config = trained(drafter_quantization="int4")
    elif kind == "weaver":
        config = model.config(drafter_head=str(ROOT / "tests/data/weaver/rotary"), tree_nodes=8)
        config = replace(config, tensor_parallel_size=2)  # its table is then in host memory
    elif kind == "both":
        config = with_mtp_head(model, folder / "mtp")[0].config(speculation="both", tree_nodes=8)
        config = replace(config, drafter_quantization="int4")
    else:
        config = with_mtp_head(model, folder / "mtp")[0].config(speculation="mtp", drafter=None, tree_nodes=8)
    return load_drafter(resolve(replace(config, copy_drafts=True)), torch.device(device))


@pytest.mark.parametrize(
    ("kind", "name", "written"),
    [
        *(("own head", name, None) for name in ("packed_product", "top_k", "build_tree", "find_copy", "clues")),
        *(("own head", "rescore", 0), ("own head", "tally_copies", 0), ("own head", "add_copy_path", None)),
        *(("weaver", "score_candidates", None), ("weaver", "list_children", 0), ("mtp", "tree_attention", None)),
        ("both", "mix_children", None),
    ],
)
def test_a_wrong_kernel_of_the_drafters_stops_the_start_too(hybrid, tmp_path, kind, name, written):
    with pytest.raises(ConfigError, match=f"the kernel {name} is wrong"):
        check_once(drafter_of(kind, hybrid, tmp_path), spoilt(name, written), "a card")


def test_the_drafter_learns_nothing_from_its_check(hybrid, tmp_path):
    drafter, tallies = drafter_of("own head", hybrid, tmp_path), []

    def tally_copies(tally, *others):
        reference.tally_copies(tally, *others)
        tallies.append(int(tally.sum()))

    run_beside_twins(drafter, SimpleNamespace(**vars(reference) | {"tally_copies": tally_copies}))
    assert tallies[1] > 0 and not drafter.sources[-1].tally.any() and not drafter.cursor.any()


def test_a_pass_is_remembered_for_that_card_alone(target):
    check_once(target, reference, "a card")
    check_once(target, spoilt("add_norm"), "a card")
    with pytest.raises(ConfigError, match="add_norm"):
        check_once(target, spoilt("add_norm"), "another card")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "some"),
    [
        ("hybrid", {"quantization": "fp8", "kv_cache_dtype": "int8"}, {"packed_product", "tree_delta"}),
        ("hybrid", {"exact": True}, {"walk_delta", "commit_delta", "dense_product"}),
        ("kimi", {}, {"latent_attention", "route", "expert_product"}),
    ],
)
def test_the_real_kernels_pass(tiny, family, settings, some):
    assert some <= run_beside_twins(target_of(tiny(family), DEVICE, **settings), fused)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "one"), [("own head", "rescore"), ("weaver", "list_children"), ("mtp", "top_k"), ("both", "mix_children")]
)
def test_the_drafters_real_kernels_pass(hybrid, tmp_path, kind, one):
    assert {one, "add_copy_path"} <= run_beside_twins(drafter_of(kind, hybrid, tmp_path, DEVICE), fused)
