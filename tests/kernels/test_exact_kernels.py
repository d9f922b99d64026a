"""The kernels behind `exact`: each agrees with its twin, and gives a row the same bits in any company."""

import inspect
from itertools import pairwise

import numpy as np
import pytest
import torch

from coppice_kernels import exact_ops, fused, reference
from coppice_kernels.int8_kv import Int8Kv, tensors_of
from coppice_kernels.layouts import PAGE_SIZE, DeltaStash
from coppice_kernels.orders import WALK, plan_walk, segment_bounds
from coppice_kernels.twelve_bits import pack_twelve_bits
from tests.checkpoints import DEVICE
from tests.kernels.matrices import awkward_matrix, random_packed
from tests.kernels.twins import (
    GPU,
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    check,
    coded,
    delta_inputs,
    each_dtype,
    each_tensor,
    empty_stash,
    ints,
    laid_out,
    paged,
    path_to,
    queries,
    randn,
)

ROUNDS, PREFILL = (exact_ops(fused, prefill=prefill) for prefill in (False, True))
each_set = pytest.mark.parametrize("prefill", [False, True], ids=["rounds", "prefill"])
each_cache = pytest.mark.parametrize("int8", [False, True], ids=["exact cache", "int8 cache"])


@pytest.fixture(autouse=True)
def products_as_on_a_gpu(monkeypatch):
    """Triton's interpreter multiplies with numpy, which on some processors rounds by a row's place in its tile."""
    matmul = np.matmul
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: matmul(a, b, dtype=np.float64).astype(dtype))


def twins(prefill):
    return tuple(exact_ops(ops, prefill=prefill) for ops in (fused, reference))


@each_set
@pytest.mark.parametrize("ops", [fused, reference], ids=["fused", "reference"])
def test_a_replacement_takes_the_arguments_of_what_it_replaces(ops, prefill):
    for name, replacement in ops.exact_replacements(prefill).items():
        wanted = list(inspect.signature(getattr(ops, name)).parameters)
        assert list(inspect.signature(replacement).parameters)[: len(wanted)] == wanted


def check_product(name, weight, inputs, dtype, prefill, *more):
    ours, twin = (getattr(ops, name) for ops in twins(prefill))
    counts = (1, 16, 17, 40, 64, 130, 600) if GPU else (3, 17)
    x = randn(max(counts) + 3, inputs, dtype=dtype)
    whole = ours(x, weight, *more)
    for count in counts:
        assert torch.equal(ours(x[3 : 3 + count], weight, *more), whole[3 : 3 + count]), f"{count} rows"
    wanted = twin(x[:3], weight, *more).float()
    assert (whole[:3] - wanted).norm() < wanted.norm() * (2e-2 if dtype == torch.bfloat16 else 1e-4)


@each_set
@each_dtype
@pytest.mark.parametrize("format", ["bf12", "int4", "fp8", "fp4"] if GPU else ["int4"])
def test_packed_products(format, dtype, prefill):
    for outputs, inputs in [(5120, 6144), (34816, 5120)] if GPU and dtype == torch.bfloat16 else [(192, 1056)]:
        if format == "bf12":
            weight = pack_twelve_bits(
                awkward_matrix(outputs, inputs) if outputs < 2**13 else randn(outputs, inputs).bfloat16()
            )
        else:
            weight = random_packed(outputs, inputs, format, 16 if format == "fp4" else 128)
        check_product("packed_product", weight, inputs, dtype, prefill)
        check_product("packed_silu_mul", weight, inputs, dtype, prefill)


@each_set
@each_dtype
def test_dense_products(dtype, prefill):
    inputs = 5120 if GPU else 72
    weight = randn(104, inputs, dtype=dtype)
    check_product("thin_product", weight, inputs, dtype, prefill)
    check_product("dense_product", weight, inputs, dtype, prefill, torch.float32)
    check_product("dense_product", weight.T.contiguous().T, inputs, dtype, prefill)


@each_dtype
def test_an_ordered_product_covers_every_row_and_output(dtype):
    """More tiles of rows than run together, and a last one that is not full."""
    x, weight = randn(2400 if GPU else 300, 64, dtype=dtype), randn(200, 64, dtype=dtype)
    check("dense_product", x, weight, twins=twins(True))


def test_a_longer_context_only_adds_segments():
    short, long = segment_bounds(5000), segment_bounds(2**20)
    assert long[: len(short)] == short and short[-2] < 5000 <= short[-1]
    assert all(bound % PAGE_SIZE == 0 for bound in long) and len(long) < 150


@each_cache
@each_dtype
@pytest.mark.parametrize(
    ("nodes", "lengths"),
    [(9, [0, 188]), (35, [60])] + ([(64, [1080, 3, 4150]), (32, [32_825]), (128, [315])] if GPU else []),
)
def test_a_node_attends_as_it_would_once_its_ancestors_are_in_the_cache(dtype, int8, nodes, lengths):
    """The deepest paths cross from a row's recent keys into a new segment."""
    slots, rows = laid_out(nodes, lengths, deepest=31)
    kv, pages = paged([length + 32 for length in lengths[::-1]], dtype)
    count = len(rows.tokens)
    q, gate = queries(count, HEAD_DIM, dtype), randn(count, HEADS * HEAD_DIM, dtype=dtype)
    scratch = randn(2, KV_HEADS, count, HEAD_DIM, dtype=dtype)
    if int8:
        kv, scratch = coded(kv), coded(scratch)
    trees = (slots, rows.positions, rows.mask)
    whole = check("tree_attention", q, gate, kv, scratch, pages, *trees, 0, twins=twins(False))

    alone = torch.ones(1, 1, 1, dtype=torch.int8, device=DEVICE)
    longer = torch.cat([pages, pages], dim=1)  # as with a greater max_model_len
    for row in range(count) if GPU else rows.positions.view(-1, nodes).argmax(1) + torch.arange(0, count, nodes):
        tree, node = divmod(int(row), nodes)
        ancestors = tree * nodes + ints(path_to(rows.mask[tree], node)[:-1])
        positions = rows.positions[ancestors]
        locations = pages[slots[tree], positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        for cached, fresh in zip(tensors_of(kv), tensors_of(scratch), strict=True):
            cached[:, :, locations] = fresh[:, :, ancestors]
        own = [held[:, :, row, None].repeat_interleave(16, 2) for held in tensors_of(scratch)]
        one = (q[row, None], gate[row, None], kv, Int8Kv(*own) if int8 else own[0], longer)
        out = ROUNDS.tree_attention(*one, slots[tree, None].clone(), rows.positions[row, None].clone(), alone, 0)
        assert torch.equal(out[0], whole[row]), f"row {row}"


def pieces(length):
    """A prompt's starts and ends, when it is cut between pages."""
    return pairwise([0, 64, *([192, 640] if GPU else []), length])


@each_cache
@each_dtype
def test_a_prompt_attends_the_same_wherever_it_is_cut(dtype, int8):
    length = 901 if GPU else 71
    kv, pages = paged([length], dtype)
    kv, q = coded(kv) if int8 else kv, queries(length, HEAD_DIM, dtype)
    whole = check("prefill_attention", q, None, kv, pages, ints([(0, 0, 0, length)]), length, twins=twins(True))
    for start, end in pieces(length):
        out = PREFILL.prefill_attention(q[start:end], None, kv, pages, ints([(0, start, 0, end - start)]), length)
        assert torch.equal(out, whole[start:end])


@each_dtype
def test_a_prompt_recurs_the_same_wherever_it_is_cut(dtype):
    length = 901 if GPU else 71
    qkv, gates, states = delta_inputs(length, 1, dtype, 10)
    in_pieces = states.clone()
    spans = ints([(0, 0, 0, length)])
    tolerance = 1e-3 if dtype == torch.float32 else None
    whole = check("prefill_delta", qkv, gates, states, spans, length, twins=twins(True), tolerance=tolerance)
    for start, end in pieces(length):
        own = gates._replace(a=gates.a[start:end], b=gates.b[start:end])
        out = PREFILL.prefill_delta(qkv[start:end], own, in_pieces, ints([(0, start, 0, end - start)]), length)
        assert torch.equal(out, whole[start:end])
    assert torch.equal(in_pieces, states)


@pytest.mark.parametrize(("nodes", "deepest"), [(1, 0), (2, 1), (16, 3), (32, 31), (256, 15)])
def test_a_walk_reaches_every_node_along_its_own_path(nodes, deepest):
    _, rows = laid_out(nodes, [0] * 8, deepest)
    for mask, (count, *steps) in zip(rows.mask, plan_walk(rows.mask, deepest).tolist(), strict=True):
        path, saved, reached = [], [], set()
        for step in steps[:count]:
            node = step % WALK.RESTORE
            path = [*(saved if step & WALK.RESTORE else path), node]
            saved = path if step & WALK.SAVE else saved
            assert path == path_to(mask, node)
            reached.add(node)
        assert len(reached) == nodes


def test_a_walk_repeats_nothing_where_every_branch_leaves_the_trunk():
    parents = [0, 0, 1, 2, 3, 0, 5, 2, 1, 3]
    mask = torch.eye(len(parents), dtype=torch.int8)
    for node, parent in enumerate(parents):
        mask[node] |= mask[parent].clone()
    assert plan_walk(mask[None], 4)[0, 0] == len(parents)


@each_dtype
@pytest.mark.parametrize("nodes", [32, 100] if GPU else [7])
def test_a_path_recurs_as_it_would_token_by_token(dtype, nodes):
    slots, rows = laid_out(nodes, [0, 0], 31)
    qkv, gates, states = delta_inputs(2 * nodes, 2, dtype, 10)
    stash = empty_stash(2 * nodes, dtype)
    whole = check("walk_delta", qkv, gates, states, slots, plan_walk(rows.mask, 31), stash)
    one_step = plan_walk(rows.mask[:1, :1, :1], 0)
    slot = slots[1:].clone()
    for node in (int(rows.positions[nodes:].argmax()), nodes - 1):
        path = [nodes + one for one in path_to(rows.mask[1], node)]
        at_once, by_token = states[None].clone(), states[None].clone()
        layers = DeltaStash(*(tensor[None] for tensor in stash))
        committing = (layers, slot, ints([path]), ints([len(path)]))
        check("commit_delta", at_once, *committing, twins=twins(False), tolerance=2e-4)
        for row in path:
            own = empty_stash(1, dtype)
            own_gates = gates._replace(a=gates.a[row:], b=gates.b[row:])
            out = fused.walk_delta(qkv[row, None], own_gates, by_token[0], slot, one_step, own)
            assert torch.equal(out[0], whole[row])
            ROUNDS.commit_delta(by_token, each_tensor(own, lambda tensor: tensor[None]), slot, ints([[0]]), ints([1]))
        assert torch.equal(by_token, at_once) and not torch.equal(at_once[0], states)
