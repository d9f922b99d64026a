"""On the first start on a kind of GPU, the target's kernels are run beside their torch twins.

The loaded layers take a prompt and then a tree of each size, in a small cache of their own. Each distinct call is
also made to the twin, on copies of its arguments. So the shapes, formats and tilings are those that will serve.
"""

import copy
import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

import coppice_kernels
from coppice_kernels import Ops, reference
from coppice_kernels.int8_kv import Int8Kv, tensors_of
from coppice_kernels.layouts import pages_for
from coppice_kernels.packing import TILE, Packed

from ..errors import ConfigError
from ..models.batches import PrefillBatch, TreeBatch, pack_spans
from ..models.cache import Cache
from ..models.shards import Ranks
from ..remembered import remembered
from ..request import MOST_STOP_TOKENS
from ..steps.plan import Span
from .target import TargetWorker

_SPANS = (600, 70)  # rows; products have one way for many and one for few
_MOST_TWIN_WEIGHTS = 2**25  # of a larger matrix only the last outputs are compared, since a twin unpacks wastefully
# Rounding gives up to 0.02 in 16 bits, and a wrong kernel about 1.
_TOLERANCE = 0.1
_SAMPLINGS = ((0, 0, 1, 0), (1, 0, 1, 0), (0.7, 20, 0.95, 0))  # temperature, top_k, top_p, min_p
log = logging.getLogger(__name__)


def _copied(value: Any) -> Any:
    """Weights are only read, so they are shared."""
    if isinstance(value, nn.Parameter | Packed):
        return value
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, Int8Kv):
        return Int8Kv(value.words.clone(), value.scales.clone())
    if isinstance(value, tuple):
        return type(value)(*map(_copied, value)) if hasattr(value, "_fields") else tuple(map(_copied, value))
    return value


def _tensors(value: Any) -> Iterator[Tensor]:
    """Those that a kernel may have written."""
    if isinstance(value, Int8Kv):
        yield value.decode(torch.float32)
    elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, tuple) and not isinstance(value, Packed):
        for part in value:
            yield from _tensors(part)


def _form(value: Any) -> Any:
    """What may decide a kernel's code and its tiling."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, Int8Kv):
        return _form(value.words)
    if isinstance(value, Packed):  # each matrix has its own number of outliers
        return value.format, value.outputs, _form((value.words, value.scales))
    return tuple(map(_form, value)) if isinstance(value, tuple) else value


def _error(ours: Tensor, twin: Tensor) -> float:
    """The worst row's, as a share of its size."""
    if ours.shape != twin.shape or not twin.is_floating_point():
        return float(not torch.equal(ours, twin))
    if not twin.numel():
        return 0
    if not torch.equal(ours.isfinite(), twin.isfinite()):
        return 1
    ours, twin = (tensor.float().nan_to_num(0, 0, 0) for tensor in (ours, twin))
    size = twin.norm(dim=-1)
    return ((ours - twin).norm(dim=-1) / (size + size.mean() + 1e-20)).max().item()


def _spread(rows: int, width: int, device: torch.device) -> Tensor:
    """Logits with no two near each other, since a kernel and its twin may break a tie differently."""
    order = torch.rand(rows, width, generator=torch.Generator().manual_seed(0)).argsort(dim=1)
    return torch.special.ndtri(torch.linspace(1e-3, 1 - 1e-3, width))[order].to(device)


class _Paired:
    """Stands in for `ops`, and raises ConfigError at the first call whose results differ from the twin's."""

    def __init__(self, ops: Ops, twins: Mapping[str, Any], checked: set[tuple[str, Any]]) -> None:
        self._ops = ops
        self._twins = twins
        self._checked = checked

    def __getattr__(self, name: str) -> Any:
        kernel = getattr(self._ops, name)
        return partial(self._call, name, kernel) if callable(kernel) else kernel

    def _call(self, name: str, kernel: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        key = name, _form((*arguments, *options.values()))
        if key not in self._checked:
            self._checked.add(key)
            ours, twin = self._both(name, partial(kernel, **options), partial(self._twins[name], **options), arguments)
            error = max(map(_error, _tensors(ours), _tensors(twin)), default=0)
            if not error < _TOLERANCE:
                shapes = ", ".join(str(list(tensor.shape)) for tensor in _tensors(arguments))
                raise ConfigError(
                    f"the kernel {name} is wrong on this GPU: for inputs of {shapes} it differs from torch by "
                    f"{error:.0%}. Please report this with `coppice --version` and the card's name. To serve all the "
                    "same, with output that may be wrong, set check_kernels to false"
                )
        return kernel(*arguments, **options)

    def _both(
        self, name: str, kernel: Callable[..., Any], twin: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> tuple[Any, Any]:
        """What each gives, and what each writes."""
        if name == "packed_silu_mul":  # its halves cannot be cut, so it is held to the product, which is checked too
            return kernel(*arguments), reference.silu_mul(self.packed_product(*arguments))
        if name in ("packed_product", "unpack"):
            weight = next(argument for argument in arguments if isinstance(argument, Packed))
            strip = max(weight.outputs - _MOST_TWIN_WEIGHTS // weight.inputs, 0) // TILE
            ours = kernel(*arguments)
            last_outputs = ours[strip * TILE :] if name == "unpack" else ours[:, strip * TILE :]
            return last_outputs, twin(*(weight.from_strip(strip) if a is weight else a for a in arguments))
        if name == "route":
            logits, bias, *others = arguments
            spread = _spread(len(logits), logits.shape[1], logits.device)
            arguments = (spread, None if bias is None else torch.zeros_like(bias), *others)
        for_kernel, for_twin = _copied(arguments), _copied(arguments)
        return (kernel(*for_kernel), for_kernel), (twin(*for_twin), for_twin)


def _forking_tree(nodes: int, deepest: int) -> tuple[list[list[int]], list[int]]:
    """A tree (see TREE) whose tokens are its nodes' numbers, and for each node a token to draw: its last child's."""
    parents, depths, drawn = [0], [0], [0] * nodes
    for node in range(1, nodes):
        parent = node - 1 if node % 3 else parents[node - 1]
        while depths[parent] >= deepest:
            parent = parents[parent]
        parents.append(parent)
        depths.append(depths[parent] + 1)
        drawn[parent] = node
    return [list(range(nodes)), parents, depths], drawn


@torch.no_grad()
def run_beside_twins(target: TargetWorker, kernels: Ops) -> set[str]:
    """The names of the kernels that were checked. It needs no other rank."""
    device, speculation, arithmetic = target.device, target.pair.speculation, target.pair.numerics.arithmetic
    # With `exact`, a round leaves its recurrent rows in a form of its own.
    twins = vars(reference) | {"commit_delta": arithmetic.ops(reference, prefill=False).commit_delta}
    checked: set[tuple[str, Any]] = set()
    stack = copy.copy(target.model.stack)
    stack.ranks = Ranks()
    sizes = list(target.shapes.batches)
    length = sum(_SPANS) + sum(map(speculation.path_width, sizes))
    cache = Cache(stack.spec, pages_for(length), 1, max(sizes), device, target.dtype)
    for held in (*tensors_of(cache.kv), *tensors_of(cache.scratch)):
        held.zero_()
    host_pages = np.arange(pages_for(length), dtype=np.int32)[None, ::-1].copy()
    pages = torch.from_numpy(host_pages).to(device)
    generator = torch.Generator().manual_seed(0)

    def paired(*, prefill: bool) -> Ops:
        return cast(Ops, _Paired(arithmetic.ops(kernels, prefill=prefill), twins, checked))

    def integers(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    def embedded(rows: int) -> Tensor:
        return torch.randn(rows, stack.spec.hidden_size, generator=generator).to(device, target.dtype)

    start = 0
    for count in _SPANS:
        rows = pack_spans([Span(0, start, [0] * count, last=False)], host_pages, cache)
        stack(PrefillBatch(paired(prefill=True), cache, stack.rope, pages, rows, count), embedded(count))
        start += count

    ops, slots, cursor = paired(prefill=False), integers([0]), integers([[start, 0, length]])
    stops = integers([[-1] * MOST_STOP_TOKENS])
    for size in sizes:
        width = speculation.path_width(size)
        tree, drawn = map(integers, _forking_tree(size, width - 1))
        nodes = ops.lay_out_tree(tree[None], slots, cursor, width - 1, cache.conv_width, integers([0]))
        hidden, _ = stack(TreeBatch(ops, cache, stack.rope, pages, slots, nodes, width - 1), embedded(size))
        vocabulary = target.model.vocabulary.logits(ops, hidden).shape[1]
        accepted = ops.accept(tree[None], nodes.mask, drawn, slots, cursor, stops, integers([size]), pages, width)
        cache.commit(ops, slots, nodes, accepted)

    logits = 4 * _spread(len(_SAMPLINGS), vocabulary, device)
    seeds = torch.arange(len(logits), device=device)
    ops.sample(logits, torch.tensor(_SAMPLINGS, dtype=torch.float32, device=device), seeds, seeds.int())
    ops.top_k(logits, min(vocabulary, 64))
    return {name for name, _ in checked}


def _all_that_decides(target: TargetWorker, card: str) -> dict[str, Any]:
    sources = b"".join(file.read_bytes() for file in sorted(Path(coppice_kernels.__path__[0]).rglob("*.py")))
    weights = sorted({str(_form(weight)) for weight in target.model.parameters()})
    shapes = target.model.stack.spec, weights, list(target.shapes.batches), target.pair.config.exact
    return {
        "card": card,
        "torch": torch.__version__,
        "triton": metadata.version("triton"),
        "kernels": hashlib.sha256(sources).hexdigest(),
        "shapes": hashlib.sha256(repr(shapes).encode()).hexdigest(),
    }


def check_once(target: TargetWorker, kernels: Ops, card: str) -> None:
    """Call it after loading and before the cache is made, while there is memory to spare."""

    def check() -> list[str]:
        log.info("compiling the kernels and checking them against torch, once for this model on %s", card)
        return sorted(run_beside_twins(target, kernels))

    try:
        remembered("kernels", _all_that_decides(target, card), check)
    except torch.OutOfMemoryError:
        log.warning("the kernels were not checked, since the weights leave too little memory for their twins")
    target.release_cached()
