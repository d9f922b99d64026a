"""The 8-bit format of keys and values, and each kernel that writes or reads it against its torch twin."""

import random
import sys

import pytest
import torch

from coppice_kernels import fused, reference
from coppice_kernels.fused.softmax import Tiling
from coppice_kernels.int8_kv import Int8Kv
from tests.checkpoints import DEVICE
from tests.kernels.twins import GPU, HEADS, KV_HEADS, check, coded, each_dtype, ints, laid_out, paged, queries, randn

HEAD_DIM = 256 if GPU else 32


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    random.seed(0)


def steps_apart(kv, wanted):
    """The largest error, in units of the distance between two codes."""
    step = wanted.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((kv.decode(torch.float32) - wanted).abs() / step).max().item()


def test_a_number_comes_back_within_half_a_step_at_any_size():
    x = randn(5, 300, 64) * torch.tensor([0, 1e-20, 1e-3, 1, 1e30], device=DEVICE)[:, None, None]
    kv = Int8Kv.encode(x)
    assert 0.49 < steps_apart(kv, x) < 0.501
    assert not kv.decode(torch.float32)[0].any()
    assert kv.nbytes == 5 * 300 * (64 + 4)


@each_dtype
@pytest.mark.parametrize(("heads", "dim"), [(HEADS, HEAD_DIM), (0, 16)])
def test_rotate_store(dtype, heads, dim):
    """A number midway between two codes may get either, so the kernel is held to the twin's unquantised result."""
    qkv, angles = randn(5, heads + 2 * KV_HEADS + 1, dim, dtype=dtype)[:, :-1], randn(5, dim // 4)
    qkv[2] = 0
    turns = (randn(dim), randn(dim), 1e-6, angles.cos(), angles.sin())
    locations = ints([3, -1, 0, 8, 4])
    before = coded(randn(2, KV_HEADS, 9, dim))
    wanted = before.decode(torch.float32)
    queries = reference.rotate_store(qkv.float(), *turns, wanted, locations)
    for ops, rows in ((fused, qkv), (reference, qkv.float())):
        kv = Int8Kv(before.words.clone(), before.scales.clone())
        torch.testing.assert_close(ops.rotate_store(rows, *turns, kv, locations).to(dtype), queries.to(dtype))
        assert steps_apart(kv, wanted) < 0.501


def test_commit_kv():
    kv, scratch = (coded(randn(5, 2, KV_HEADS, rows, HEAD_DIM)) for rows in (20, 7))
    check("commit_kv", kv, scratch, ints([0, 6, 3, 3]), ints([19, 0, 7, -1]))
    assert torch.equal(kv.decode(torch.float32)[:, :, :, [19, 0, 7]], scratch.decode(torch.float32)[:, :, :, [0, 6, 3]])


def check_tree_attention(dtype, dim, nodes, lengths, window, tolerance=None):
    slots, rows = laid_out(nodes, lengths)
    kv, pages = paged(lengths[::-1], dtype, head_dim=dim)  # the scales of unwritten locations are NaN
    count = len(rows.tokens)
    q, gate = queries(count, dim, dtype), randn(count, HEADS * dim, dtype=dtype)
    scratch = coded(randn(2, KV_HEADS, count + 3, dim))
    trees = (slots, rows.positions, rows.mask)
    check("tree_attention", q, gate, coded(kv), scratch, pages, *trees, window, tolerance=tolerance)


def check_prefill_attention(dtype, dim, spans, tolerance=None):
    kv, pages = paged([start + count for _, start, _, count in sorted(spans)], dtype, head_dim=dim)
    counts = [span[3] for span in spans]
    q, gate = queries(sum(counts), dim, dtype), randn(sum(counts), HEADS * dim, dtype=dtype)
    check("prefill_attention", q, gate, coded(kv), pages, ints(spans), max(counts), tolerance=tolerance)


@each_dtype
@pytest.mark.parametrize(
    ("nodes", "lengths", "window"),
    [(1, [0, 63, 130], 0), (7, [200], 0), (35, [3], 0), (5, [5, 140], 70)]
    + ([(64, [9001], 0), (32, [131_077], 0), (16, [777] * 40, 0), (16, [5000], 2048)] if GPU else []),
)
def test_tree_attention(dtype, nodes, lengths, window):
    check_tree_attention(dtype, HEAD_DIM, nodes, lengths, window)


@each_dtype
def test_prefill_attention(dtype):
    spans = [(1, 0, 0, 13), (0, 60, 13, 15), (2, 128, 28, 1), *([(3, 131_000, 29, 200)] if GPU else [])]
    check_prefill_attention(dtype, HEAD_DIM, spans)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16] if GPU else [torch.float16], ids=str)
@pytest.mark.parametrize("dim", [16, 64, 128] if GPU else [16, 64])
def test_attention_with_other_head_sizes(dtype, dim, monkeypatch):
    """On CPU, the larger is in the four pieces that the 27B's heads have on workstation cards."""
    tiling = Tiling(16, 16, 4, 1, pieces=4, resident=2, pinned=2)
    for module in ("attention", "prefill_attention") if dim == 64 and not GPU else ():
        monkeypatch.setattr(sys.modules[f"coppice_kernels.fused.{module}"], "choose_tiling", lambda *_, **__: tiling)
    tolerance = 3e-3 if dtype == torch.float16 else None
    check_tree_attention(dtype, dim, 5, [70], 0, tolerance)
    check_prefill_attention(dtype, dim, [(0, 70, 0, 5)], tolerance)
