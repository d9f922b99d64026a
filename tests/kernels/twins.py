"""Inputs for kernels, and the check of a kernel against its torch twin."""

import random

import pytest
import torch

from coppice_kernels import fused, reference
from coppice_kernels.int8_kv import Int8Kv
from coppice_kernels.layouts import PAGE_SIZE, DeltaGates, DeltaStash
from tests.checkpoints import DEVICE

GPU = DEVICE == "cuda"
DTYPES = [torch.float32, torch.bfloat16] if GPU else [torch.float32]
HEADS, KV_HEADS, HEAD_DIM = (24, 4, 256) if GPU else (6, 2, 16)
KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM = (16, 48, 128, 128) if GPU else (1, 2, 16, 32)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def each_tensor(value, change):
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Int8Kv):
        return Int8Kv(change(value.words), change(value.scales))
    if isinstance(value, tuple):
        parts = [each_tensor(part, change) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return value


def flatten(value):
    found = []
    each_tensor(value, found.append)
    return found


def check(name, *arguments, tolerance=None, twins=(fused, reference)):
    """Results and written arguments agree, row by row. The twin runs in float32, so it is the more exact."""
    rounded = any(tensor.dtype == torch.bfloat16 for tensor in flatten(arguments))
    tolerance = tolerance or (2e-2 if rounded else 2e-4)
    copies = each_tensor(arguments, lambda t: t.to(torch.float32 if t.is_floating_point() else t.dtype, copy=True))
    wanted, got = getattr(twins[1], name)(*copies), getattr(twins[0], name)(*arguments)
    for number, (ours, twin) in enumerate(zip(flatten((got, arguments)), flatten((wanted, copies)), strict=True)):
        assert ours.shape == twin.shape
        if not twin.is_floating_point():
            assert torch.equal(ours, twin), f"tensor {number}"
        elif twin.numel():
            assert torch.equal(ours.isfinite(), twin.isfinite()), f"tensor {number}"
            ours, twin = (t.float().nan_to_num(0, 0, 0) for t in (ours, twin))
            size = twin.norm(dim=-1)
            error = ((ours - twin).norm(dim=-1) / (size + size.mean() + 1e-20)).max().item()
            assert error < tolerance, f"tensor {number}"
    return got


def random_trees(batch, nodes, deepest=15, tokens=3):
    """Half of the nodes extend the one before, so that there are both long paths and forks."""
    trees = []
    for _ in range(batch):
        tree = [(0, 0, 0)]
        while len(tree) < nodes:
            parent = len(tree) - 1 if random.random() < 0.75 else random.randrange(len(tree))
            if tree[parent][2] < deepest:
                tree.append((random.randrange(tokens), parent, tree[parent][2] + 1))
        trees.append(tree)
    return ints(trees).mT.contiguous()


def laid_out(nodes, lengths, deepest=15):
    slots = ints(list(reversed(range(len(lengths)))))
    cursor = ints([(length, 5, 99) for length in reversed(lengths)])
    return slots, reference.lay_out_tree(random_trees(len(lengths), nodes, deepest), slots, cursor, deepest, 4)


def paged(lengths, dtype, kv_heads=KV_HEADS, head_dim=HEAD_DIM):
    """A cache in shuffled pages for slots of these lengths, with NaN wherever nothing was written."""
    each = max(lengths) // PAGE_SIZE + 1
    pages = torch.randperm(len(lengths) * each, device=DEVICE).int().view(-1, each)
    kv = torch.full((2, kv_heads, pages.numel() * PAGE_SIZE, head_dim), torch.nan, device=DEVICE, dtype=dtype)
    for table, length in zip(pages, lengths, strict=True):
        position = torch.arange(length, device=DEVICE)
        kv[:, :, table[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE] = randn(
            2, kv_heads, length, head_dim, dtype=dtype
        )
    return kv, pages


def delta_inputs(rows, slots, dtype, spread):
    """With a small `spread` the keys are nearly equal and hardly decay, which is the hard case for the solve."""
    qk = torch.nn.functional.normalize(
        randn(1, 2 * KEY_HEADS, KEY_DIM) + spread * randn(rows, 2 * KEY_HEADS, KEY_DIM), dim=2
    )
    qkv = torch.cat([qk.flatten(1), randn(rows, VALUE_HEADS * VALUE_DIM)], dim=1).to(dtype)
    a, b = (randn(rows, 2 * VALUE_HEADS, dtype=dtype) + (3 if spread < 1 else 0)).chunk(2, dim=1)
    a_log = torch.linspace(-8, -4 if spread < 1 else 3, VALUE_HEADS, device=DEVICE)
    return qkv, DeltaGates(a, b, a_log, randn(VALUE_HEADS)), randn(slots, VALUE_HEADS, KEY_DIM, VALUE_DIM)


def empty_stash(rows, dtype):
    return DeltaStash(
        randn(rows, KEY_HEADS, KEY_DIM, dtype=dtype), randn(rows, VALUE_HEADS, VALUE_DIM), randn(rows, VALUE_HEADS)
    )


def path_to(mask, node):
    return mask[node].nonzero()[:, 0].tolist()


def coded(kv):
    """Each head of each location gets a size of its own, so that a scale from the wrong place shows."""
    return Int8Kv.encode(kv * (0.2 + torch.rand(*kv.shape[:-1], 1, device=DEVICE)))


def queries(rows, dim, dtype):
    """None of their numbers is midway between two codes, where it might get either."""
    q = 2 * randn(rows, HEADS, dim)
    return q.lerp(Int8Kv.encode(q).decode(torch.float32), 0.4).to(dtype)
