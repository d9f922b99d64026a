"""Each Triton kernel against its torch twin: at the 27B's head sizes on a GPU, and small in the interpreter."""

import inspect
import random
import sys

import pytest
import torch

from coppice_kernels import Ops, fused, reference
from coppice_kernels.fused.softmax import Tiling
from coppice_kernels.layouts import PAGE_SIZE, Adjustments, DeltaStash, History, Noise
from tests.checkpoints import DEVICE
from tests.kernels.twins import (
    DTYPES,
    GPU,
    HEAD_DIM,
    HEADS,
    KEY_DIM,
    KEY_HEADS,
    KV_HEADS,
    VALUE_DIM,
    VALUE_HEADS,
    check,
    coded,
    delta_inputs,
    each_dtype,
    empty_stash,
    ints,
    laid_out,
    paged,
    path_to,
    randn,
    random_trees,
)

CHANNELS = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
VOCABULARY = 248320 if GPU else 4500


def test_twins_share_their_signatures():
    assert fused.__all__ == reference.__all__
    operations = [name for name in vars(Ops) if not name.startswith("_")]
    assert sorted(reference.__all__) == sorted([*operations, *Ops.__annotations__])
    for name in operations:
        assert inspect.signature(getattr(fused, name)) == inspect.signature(getattr(reference, name))


@each_dtype
def test_pointwise(dtype):
    width = 5120 if GPU else 72
    for residual in (None, randn(3, width)):
        check("add_norm", randn(3, width, dtype=dtype), residual, randn(width), 1e-6)
    check("silu_mul", randn(3, 2 * 1100, dtype=dtype))
    gate = randn(3, VALUE_HEADS * VALUE_DIM + 32, dtype=dtype)[:, 32:]
    check("gated_norm", randn(3, VALUE_HEADS, VALUE_DIM, dtype=dtype), gate, randn(VALUE_DIM), 1e-6)


@each_dtype
@pytest.mark.parametrize(
    ("heads", "normed", "half"), [(HEADS, True, HEAD_DIM // 8), (HEADS, False, HEAD_DIM // 2), (0, True, HEAD_DIM // 2)]
)
def test_rotate_store(dtype, heads, normed, half):
    qkv, angles = randn(5, heads + 2 * KV_HEADS + 1, HEAD_DIM, dtype=dtype)[:, :-1], randn(5, half)
    norms = (randn(HEAD_DIM), randn(HEAD_DIM)) if normed else (None, None)
    check(
        "rotate_store",
        qkv,
        *norms,
        1e-6,
        angles.cos(),
        angles.sin(),
        randn(2, KV_HEADS, 9, HEAD_DIM, dtype=dtype),
        ints([3, -1, 0, 8, 4]),
    )


@each_dtype
def test_commit_kv(dtype):
    kv, scratch = (randn(5, 2, KV_HEADS, rows, HEAD_DIM, dtype=dtype) for rows in (20, 7))
    check("commit_kv", kv, scratch, ints([0, 6, 3, 3]), ints([19, 0, 7, -1]))


@each_dtype
@pytest.mark.parametrize(
    ("nodes", "lengths", "window"),
    [
        (1, [0, 63, 200], 0),
        (1, [500], 0),
        (7, [64, 1], 0),
        (64, [129], 0),
        (75, [65, 3], 0),
        (16, [300], 70),
        (16, [5, 140], 8),
    ]
    + ([(64, [9001], 0), (32, [131_077], 0), (16, [777] * 40, 0), (16, [5000], 2048)] if GPU else []),
)
def test_tree_attention(dtype, nodes, lengths, window):
    slots, rows = laid_out(nodes, lengths)
    kv, pages = paged(lengths[::-1], dtype)
    count = len(rows.tokens)
    gate = None if window else randn(count, HEADS * HEAD_DIM + 16, dtype=dtype)[:, 16:]
    q, scratch = 2 * randn(count, HEADS, HEAD_DIM, dtype=dtype), randn(2, KV_HEADS, count + 3, HEAD_DIM, dtype=dtype)
    check("tree_attention", q, gate, kv, scratch, pages, slots, rows.positions, rows.mask, window)


@each_dtype
def test_prefill_attention(dtype):
    spans = [(1, 0, 0, 63), (0, 70, 63, 75), (2, 128, 138, 1), *([(3, 1999, 139, 500)] if GPU else [])]
    kv, pages = paged([start + count for _, start, _, count in sorted(spans)], dtype)
    rows = sum(span[3] for span in spans)
    q, gate = 2 * randn(rows, HEADS, HEAD_DIM, dtype=dtype), randn(rows, HEADS * HEAD_DIM, dtype=dtype)
    check("prefill_attention", q, gate, kv, pages, ints(spans), max(span[3] for span in spans))


@each_dtype
@pytest.mark.parametrize("start", [0, 126, 300])
def test_a_short_turn_splits_its_keys(dtype, start):
    """With splits to spare, and with one that starts among the turn's own rows."""
    kv, pages = paged([start + 5], dtype)
    q, gate = 2 * randn(5, HEADS, HEAD_DIM, dtype=dtype), randn(5, HEADS * HEAD_DIM, dtype=dtype)
    check("prefill_attention", q, gate, kv, pages, ints([(0, start, 0, 5)]), 5)


@pytest.mark.gpu
def test_prefill_attention_at_128k():
    kv, pages = paged([131_200], torch.bfloat16)
    q = 2 * randn(200, HEADS, HEAD_DIM, dtype=torch.bfloat16)
    check("prefill_attention", q, None, kv, pages, ints([(0, 131_000, 0, 200)]), 200)


@pytest.mark.parametrize("dim", [64, 128] if GPU else [32])
def test_attention_with_other_head_sizes(dim, monkeypatch):
    """On CPU, in the pieces that workstation cards use."""
    dtype, tiling = DTYPES[-1], Tiling(16, 16, 4, 1, pieces=2, resident=2, pinned=1)
    for module in () if GPU else ("attention", "prefill_attention"):
        monkeypatch.setattr(sys.modules[f"coppice_kernels.fused.{module}"], "choose_tiling", lambda *_, **__: tiling)
    slots, rows = laid_out(5, [150])
    kv, pages = paged([150], dtype, head_dim=dim)
    q, scratch = 2 * randn(5, HEADS, dim, dtype=dtype), randn(2, KV_HEADS, 5, dim, dtype=dtype)
    gate = randn(5, HEADS * dim, dtype=dtype)
    for window in (0, 100):
        check("tree_attention", q, gate, kv, scratch, pages, slots, rows.positions, rows.mask, window)
    check("prefill_attention", q, gate, kv, pages, ints([(0, 70, 0, 5)]), 5)


@each_dtype
@pytest.mark.parametrize("nodes", [1, 13])
def test_conv_and_its_commit(dtype, nodes):
    slots, rows = laid_out(nodes, [4, 9, 2])
    x, tails = randn(3 * nodes, CHANNELS + 16, dtype=dtype)[:, :CHANNELS], randn(2, 3, 3, CHANNELS, dtype=dtype)
    stash = randn(2, 3 * nodes + 1, CHANNELS, dtype=dtype)
    for kept in (stash[0], None):
        check("tree_conv", x, randn(4, CHANNELS), tails[0], rows.slots, rows.history, KEY_HEADS, KEY_DIM, kept)
    check("commit_conv", tails, stash, slots, rows.history, ints([0, 2 * nodes - 1, 2 * nodes]), ints([1, 3, 0]))


@each_dtype
@pytest.mark.parametrize("spread", [10, 0.01], ids=["random keys", "near-equal keys"])
@pytest.mark.parametrize(("nodes", "deepest"), [(1, 0), (2, 1), (13, 12), (32, 15), (64, 15), (64, 31), (75, 15)])
def test_tree_delta_and_its_commit(dtype, spread, nodes, deepest):
    slots, rows = laid_out(nodes, [0, 0], deepest)
    qkv, gates, states = delta_inputs(2 * nodes, 2, dtype, spread)
    stash = empty_stash(2 * nodes + 1, dtype)
    check("tree_delta", qkv, gates, states, slots, rows.mask, deepest, stash)
    path = path_to(rows.mask[0], rows.positions[:nodes].argmax())
    paths = ints([(path + path[-1:] * deepest)[: deepest + 1], [nodes] * (deepest + 1)])
    layers = DeltaStash(*(torch.stack([tensor * 0.5, tensor]) for tensor in stash))
    check("commit_delta", torch.stack([-states, states]), layers, slots, paths, ints([len(path), 0]), tolerance=2e-4)


@pytest.mark.parametrize("spread", [10, 0.01])
def test_the_delta_twin_is_the_recurrence_along_each_path(spread):
    slots, rows = laid_out(24, [0])
    qkv, gates, states = delta_inputs(24, 1, torch.float32, spread)
    stash = empty_stash(24, torch.float32)
    out = reference.tree_delta(qkv, gates, states, slots, rows.mask, 15, stash)
    q, k, v = qkv.split([KEY_HEADS * KEY_DIM] * 2 + [VALUE_HEADS * VALUE_DIM], dim=1)
    q, k = (x.view(24, KEY_HEADS, KEY_DIM, 1).repeat_interleave(VALUE_HEADS // KEY_HEADS, 1) for x in (q, k))
    decay = (-gates.a_log.exp() * torch.nn.functional.softplus(gates.a + gates.dt_bias)).exp()
    for node in range(24):
        state, path = states[0], path_to(rows.mask[0], node)
        for i in path:
            state = decay[i, :, None, None] * state
            state = state + k[i] * gates.b[i, :, None, None].sigmoid() * (v[i].view(-1, 1, VALUE_DIM) - k[i].mT @ state)
        torch.testing.assert_close(out[node], (q[node].mT @ state)[:, 0], atol=1e-3, rtol=1e-3)
        committed = states[None].clone()
        reference.commit_delta(committed, DeltaStash(*(t[None] for t in stash)), slots, ints([path]), ints([len(path)]))
        torch.testing.assert_close(committed[0, 0], state, atol=1e-3, rtol=1e-3)


@each_dtype
@pytest.mark.parametrize("spread", [10, 0.01], ids=["random keys", "near-equal keys"])
def test_prefill_delta(dtype, spread):
    spans = [(1, 0, 0, 63), (0, 70, 63, 75), (2, 128, 138, 1), *([(3, 0, 139, 500)] if GPU else [])]
    qkv, gates, states = delta_inputs(sum(span[3] for span in spans), 5, dtype, spread)
    check(
        "prefill_delta",
        qkv,
        gates,
        states,
        ints(spans),
        max(span[3] for span in spans),
        tolerance=1e-3 if dtype == torch.float32 else None,
    )


@each_dtype
@pytest.mark.parametrize("rows", [0, 1, 64, 70])
def test_a_silent_span_leaves_the_state_of_a_prefill_that_ends_there(dtype, rows):
    qkv, gates, states = delta_inputs(75, 2, dtype, 10)
    states[1] = states[0]
    whole, stopped = states.clone(), states.clone()
    spans = ints([(0, 0, 0, 75), (1, 0, 0, rows)])
    out = check("prefill_delta", qkv, gates, states, spans, 75, 1, tolerance=1e-3 if dtype == torch.float32 else None)
    assert torch.equal(out, fused.prefill_delta(qkv, gates, whole, spans[:1], 75))
    fused.prefill_delta(qkv, gates, stopped, spans[1:].clone(), 75)
    assert torch.equal(states[0], whole[0]) and torch.equal(states[1], stopped[1])


def distinct_logits(rows, vocabulary, scale=4.0):
    """No ties, since torch orders them as it likes."""
    levels = torch.special.ndtri(torch.linspace(1e-4, 1 - 1e-4, vocabulary, device=DEVICE)) * scale
    return torch.stack([levels[torch.randperm(vocabulary, device=DEVICE)] for _ in range(rows)])


@pytest.mark.parametrize(
    ("vocabulary", "k"), [(VOCABULARY, 1), (VOCABULARY, 63), (VOCABULARY, 127), (16, 16), (97, 23)]
)
def test_top_k(vocabulary, k):
    logits = distinct_logits(3, vocabulary)
    logits[1] = logits[1].sort().values  # all the leaders in the last few groups
    logits[2] -= 100
    check("top_k", logits, k, None)
    check("top_k", logits, k, torch.tensor([0.5, 1, 2], device=DEVICE))


def test_top_k_gives_distinct_ids_among_ties():
    logits = randn(2, VOCABULARY).round()
    values, ids, _ = fused.top_k(logits, 63)
    assert torch.equal(values, logits.topk(63).values) and torch.equal(logits.gather(1, ids.long()), values)
    assert all(len(set(row)) == 63 for row in ids.tolist())


@pytest.mark.parametrize("scale", [4.0, 0.3], ids=["peaked", "flat"])
@pytest.mark.parametrize("ties", [False, True])
def test_sample(scale, ties):
    kinds = [
        (0, 0, 1),
        (1, 0, 1),
        (0.7, 20, 0.95),
        (0.7, 1, 1),
        (1.5, 64, 1),
        (1, 200, 0.6),
        (0.8, 0, 0.5),
        (1, 0, 1e-9),
        (1, VOCABULARY, 1),
    ]
    kinds = [(*kind, 0) for kind in kinds] + [(1, 0, 1, 0.3), (0.7, 20, 0.9, 0.8), (0, 0, 1, 0.5)]
    settings = torch.tensor(kinds * (20 if GPU else 1), dtype=torch.float32, device=DEVICE)
    logits = distinct_logits(len(settings), VOCABULARY, scale)
    if ties:
        logits = (logits * 4).round() / 4
    logits[:, 7::9] = -torch.inf
    seeds = torch.randint(2**63 - 1, (len(settings),), device=DEVICE)
    positions = torch.randint(2**18, (len(settings),), device=DEVICE).int()
    ids = torch.randint(2**18, logits.shape, device=DEVICE).int() if ties else None
    check("sample", logits, settings, seeds, positions, ids)


@pytest.mark.parametrize(("nodes", "ranks", "scale"), [(2, 1, 4), (16, 1, 4), (23, 22, 1), (64, 63, 12), (128, 127, 2)])
def test_build_tree(nodes, ranks, scale):
    scores, ids = (scale * randn(2, 15, 300)).log_softmax(2).topk(ranks)
    below = torch.arange(1, 16, device=DEVICE)[:, None] + torch.randint(2, ids.shape, device=DEVICE) * (ranks > 1)
    check("build_tree", scores, ids.int(), torch.where(below < 15, below, -1).int(), nodes)


def test_a_drafter_that_gives_nan_still_gives_a_tree():
    scores, ids, _ = fused.top_k(torch.full((15, 97), torch.nan, device=DEVICE), 31)
    below = ints([[depth] * 31 for depth in (*range(1, 15), -1)])
    token, parent, depth = fused.build_tree(scores[None], ids[None], below[None], 32)[0].long()
    assert token.min() >= 0 and token.max() < 97 and depth.max() <= 15
    assert (parent[1:] < torch.arange(1, 32, device=DEVICE)).all() and torch.equal(depth[1:], depth[parent[1:]] + 1)


@pytest.mark.parametrize("nodes", [1, 5, 64, 100])
def test_lay_out_and_accept(nodes):
    batch, width = 12 if GPU or nodes < 16 else 6, min(nodes, 16)
    tree, slots = random_trees(batch, nodes), torch.randperm(batch + 1, device=DEVICE)[:batch].int()
    cursor = ints([(random.randrange(50, 70), 7, left) for left in (0, 1, 2, 3, *[99] * (batch - 3))])
    rows = check("lay_out_tree", tree, slots, cursor, width - 1, 4)
    check("lay_out_tree", tree[:2], slots[:2], cursor, width - 1, 4, ints([-3 * slot for slot in range(batch + 1)]))
    drawn = torch.randint(3, (batch, nodes), device=DEVICE).int()
    for b in range(batch):  # most nodes draw one of their children
        for token, parent, _ in tree[b].T[1:].tolist():
            drawn[b, parent] = token if random.random() < 0.9 else drawn[b, parent]
    stops = ints([[2 if slot % 3 == 0 else -1] + [-1] * 31 for slot in range(batch + 1)])
    pages = torch.randperm(2 * batch + 2, device=DEVICE).int().view(-1, 2)
    sizes = ints([3 if slot % 4 == 1 else nodes for slot in range(batch + 1)])
    accepted = check("accept", tree, rows.mask, drawn.flatten(), slots, cursor, stops, sizes, pages, width)
    assert accepted.report[:, 0].max() >= min(nodes, 4)


@pytest.mark.parametrize(("nodes", "first_id"), [(1, 0), (21, 0), (21, 40)])
def test_adjust(nodes, first_id):
    # Tables, the three penalties, the first position for a stop token, a mask.
    kinds = [(0, 0, 0, 1, 0, 0), (1, 1.5, 0.5, 1.3, 0, 0), (1, -1, 0, 0.8, 13, 1), (0, 0, 0, 1, 99, 1)]
    tree, slots = random_trees(4, nodes), ints([2, 0, 3, 1])
    tree[:, 0] = torch.randint(36, 44, (4, nodes))  # paths repeat tokens, some of them another rank's
    rows = reference.lay_out_tree(tree, slots, ints([(10, 41, 9)] * 4), 15, 2)
    held = Adjustments(
        torch.tensor(kinds, dtype=torch.float32, device=DEVICE),
        torch.randint(6, (4, VOCABULARY), device=DEVICE).int(),
        randn(4, VOCABULARY),
        ints([[42, 3, 4400] + [-1] * 29] * 4),
    )
    allowed = torch.randint(-(2**31), 2**31, (4 * nodes, VOCABULARY // 32 + 3), device=DEVICE).int()
    arguments = 3 * randn(4 * nodes, VOCABULARY), rows, held, allowed, first_id
    torch.testing.assert_close(fused.adjust(*arguments), reference.adjust(*arguments))


@each_dtype
def test_cross_entropy(dtype):
    logits, labels, weights = 3 * randn(4, 9000, dtype=dtype), ints([0, 8999, 17, 5]), torch.rand(4, device=DEVICE)
    leaf = logits.float().clone().requires_grad_()
    (torch.nn.functional.cross_entropy(leaf, labels.long(), reduction="none") * weights).sum().backward()
    check("cross_entropy", logits, labels, weights)
    torch.testing.assert_close(logits.float(), leaf.grad, atol=1e-5, rtol=1e-2)


@each_dtype
def test_gather_rows_from_host_memory(dtype):
    table, ids = randn(50, 1100, dtype=dtype).cpu(), ints([[49, 0, 3], [7, 7, 1]]).T
    table = table.pin_memory() if GPU else table
    assert torch.equal(fused.gather_rows(table, ids), reference.gather_rows(table, ids))


@each_dtype
@pytest.mark.parametrize(("rows", "outputs"), [(1, 6), (33, 96) if GPU else (5, 8)])
def test_thin_product(dtype, rows, outputs):
    inputs = 5120 if GPU and rows > 1 else 1184
    x, weight = randn(rows, inputs + 16, dtype=dtype)[:, 16:], randn(outputs, inputs, dtype=dtype) / 32
    check("thin_product", x, weight)
    assert check("thin_product", x, weight, torch.float32).dtype == torch.float32


@each_dtype
@pytest.mark.parametrize("sigmoid", [False, True])
def test_route_and_combine(dtype, sigmoid):
    rows, experts, k = (200, 384, 8) if GPU else (7, 11, 3)
    logits = randn(rows, experts + 5)
    routes = check("route", logits[:, :experts], randn(experts) if sigmoid else None, k, sigmoid, 2.5)
    shared, gate = randn(rows, 600, dtype=dtype), None if sigmoid else logits[:, experts]
    check("combine", randn(rows * k, 600, dtype=dtype), routes.weights, shared, gate)
    if gate is not None:
        assert check("route", logits[:, :experts], None, k, True, 2.5, gate).experts[:, k].eq(experts).all()
    broken = fused.route(torch.full_like(logits, torch.nan), None, k, True, 1)
    assert sorted(broken.tiles[broken.tiles >= 0].tolist()) == list(range(rows * k))


@pytest.mark.parametrize(("rows", "experts", "k"), [(1, 9, 2), (3, 20, 4), (40, 6, 2), (300, 5, 2)])
def test_every_choice_is_in_one_of_its_experts_tiles(rows, experts, k):
    """One expert has every row and one has none."""
    logits = randn(rows, experts)
    logits[:, 1] += 9
    logits[:, -1] -= 99
    routes = (
        check("route", logits, None, k, True, 1.0) if GPU or rows < 64 else reference.route(logits, None, k, True, 1)
    )
    listed = routes.tiles >= 0
    assert sorted(routes.tiles[listed].tolist()) == list(range(rows * k))
    assert torch.equal(routes.experts.flatten()[routes.tiles[listed]], routes.owners[listed.nonzero()[:, 0]])


@each_dtype
@pytest.mark.parametrize("nodes", [0, 35 if GPU else 18])
@pytest.mark.parametrize("int8", [False, True])
def test_latent_attention(dtype, nodes, int8):
    (heads, planes, dim), rows = (64, 9, 64) if GPU else (3, 3, 16), nodes or 4
    kv, scratch = (randn(1, planes, locations, dim, dtype=dtype) for locations in (4 * PAGE_SIZE, rows))
    if int8:
        kv, scratch = coded(kv), coded(scratch)
    mask = reference.lay_out_tree(random_trees(1, nodes), ints([0]), ints([(0, 0, 0)]), 15, 2).mask if nodes else None
    slots, lengths = ([1] * rows, [70] * rows) if nodes else ([0, 1, 1, 0], [1, 64, 65, 100])
    q, pages = randn(rows, heads, planes * dim, dtype=dtype), ints([[3, 0], [2, 1]])
    check("latent_attention", q, kv, scratch, pages, ints(slots), ints(lengths), mask, (planes * dim) ** -0.5)


@pytest.mark.parametrize("children", [5, 32, 255])
def test_noise_reorders_children_as_the_sampler_will(children):
    ids = torch.rand(3, 4, 300, device=DEVICE).topk(children).indices.int()
    scores, depths = randn(3, 4, children).log_softmax(2) - 0.5, ints([[0, 1, 1, 3]])
    heats, seeds = torch.tensor([0, 0.7, 1], device=DEVICE), torch.randint(2**62, (3,), device=DEVICE)
    noise = Noise(ints([9, 0, 70]), heats, seeds)
    check("add_noise", scores, ids, depths.repeat(3, 2)[:, :4], noise, 0.5)
    noisy = fused.add_noise(scores, ids, depths.expand(3, -1), noise, 1.0)
    assert torch.equal(noisy[0], scores[0])
    torch.testing.assert_close(noisy.logsumexp(2), scores.logsumexp(2))
    for b in (1, 2):
        settings = torch.tensor([[heats[b], 0, 1, 0]] * 4, device=DEVICE)
        drawn = fused.sample(scores[b], settings, seeds[[b] * 4], noise.lengths[b] + depths[0], ids[b])
        assert torch.equal(drawn.long(), noisy[b].argmax(1))


def test_copies_and_clues():
    tokens, pages = torch.randint(12, (9 * PAGE_SIZE,), device=DEVICE).int(), ints([[4, 0, 7], [2, 5, 1], [8, 3, 6]])
    tokens[2 * PAGE_SIZE : 3 * PAGE_SIZE] = ints([1, 2, 3, 4] * 16)  # a loop, shorter than the block
    history = History(tokens, pages, ints([0, 1, 2, 2]), ints([150, 50, 0, 9]), ints([3, 3, 5, 99]))
    logits = distinct_logits(4 * 6, 12, 9).view(4, 6, 12)
    candidates = logits.topk(8).indices.int()
    copy = check("find_copy", history, 6)
    assert copy.runs[1:].tolist() == [16, 0, 0] and copy.tokens[1:].tolist() == [[4, 1, 2, 3, 4, 1], *[[-1] * 6] * 2]
    is_new = (candidates[1] != copy.tokens[1, :, None]).all(1)
    candidates[1, :, -1] = copy.tokens[1].where(is_new, candidates[1, :, -1])
    assert check("copy_runs", candidates, history)[1].amax((1, 2)).tolist() == list(range(16, 22))
    heats, seeds = torch.tensor([0, 0.7, 1, 1], device=DEVICE), torch.randint(2**62, (4,), device=DEVICE)
    clues = check("clues", logits, logits.logsumexp(2), candidates, Noise(history.lengths, heats, seeds))
    settings = torch.tensor([[1.0, 0, 1, 0]] * 6, device=DEVICE)
    drawn = fused.sample(clues[3, ..., 1].contiguous(), settings, seeds[[3] * 6], 9 + ints(range(6)), candidates[3])
    assert torch.equal(drawn.long(), (clues[3, ..., 1] + clues[3, ..., 3]).argmax(1))
