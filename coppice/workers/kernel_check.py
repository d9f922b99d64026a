"""On the first start on a kind of GPU, each worker's kernels are run beside their torch twins.

The loaded weights take a prompt and then a round with a tree of each size. Each distinct call is also made to the twin,
on copies of its arguments. So the shapes, formats and tilings are those that will serve.
"""

import hashlib
import logging
from collections.abc import Mapping
from typing import Any

import torch

from coppice_kernels import Ops, ops_for, reference, tuning
from coppice_kernels.layouts import pages_for

from ..errors import ConfigError
from ..models.shards import Ranks
from ..remembered import remembered
from ..request import MOST_STOP_TOKENS
from .drafters.worker import DrafterWorker
from .rehearsal import DrafterRehearsal, TargetRehearsal, forking_tree, watched
from .target import TargetWorker
from .tilings import card_name, kernel_build
from .twins import TOLERANCE, distance_from_twin, form, spread, tensors

_SPANS = (600, 70)  # rows; products have one way for many and one for few
_SAMPLINGS = ((0, 0, 1, 0), (1, 0, 1, 0), (0.7, 20, 0.95, 0))  # temperature, top_k, top_p, min_p
Checked = set[tuple[str, Any]]  # each kernel's name, with the form of its arguments
log = logging.getLogger(__name__)


def _paired(ops: Ops, twins: Mapping[str, Any], checked: Checked) -> Ops:
    """They raise ConfigError at the first call whose results differ from the twin's."""

    def call(name: str, *arguments: Any, **options: Any) -> Any:
        key, kernel = (name, form((*arguments, *options.values()))), getattr(ops, name)
        if key not in checked:
            checked.add(key)
            error = distance_from_twin(paired, name, kernel, twins[name], *arguments, **options)
            if not error < TOLERANCE:
                shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors(arguments))
                raise ConfigError(
                    f"the kernel {name} is wrong on this GPU: for inputs of {shapes} it differs from torch by "
                    f"{error:.0%}. Please report this with `coppice --version` and the card's name. To serve all the "
                    "same, with output that may be wrong, set check_kernels to false"
                )
        return kernel(*arguments, **options)

    paired = watched(ops, call)
    return paired


def _check_target(target: TargetWorker, kernels: Ops, checked: Checked) -> None:
    device, speculation, arithmetic = target.device, target.pair.speculation, target.pair.numerics.arithmetic
    # With `exact`, a round leaves its recurrent rows in a form of its own.
    twins = vars(reference) | {"commit_delta": arithmetic.ops(reference, prefill=False).commit_delta}
    sizes = list(target.shapes.batches)
    length = sum(_SPANS) + sum(map(speculation.path_width, sizes))
    rehearsal = TargetRehearsal(target, pages_for(length), length, 1, Ranks())
    rehearsal.place(1, sum(_SPANS))

    def integers(values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    for number, count in enumerate(_SPANS):
        rehearsal.prefill(sum(_SPANS[:number]), count)(_paired(arithmetic.ops(kernels, prefill=True), twins, checked))

    ops = _paired(arithmetic.ops(kernels, prefill=False), twins, checked)
    slots, stops = integers([0]), integers([[-1] * MOST_STOP_TOKENS])
    for size in sizes:
        width = speculation.path_width(size)
        trees, rows, logits = rehearsal.round(1, size)(ops)
        drawn = integers(forking_tree(size, width - 1)[1])
        accepted = ops.accept(
            trees, rows.mask, drawn, slots, rehearsal.cursor, stops, integers([size]), rehearsal.pages, width
        )
        rehearsal.cache.commit(ops, slots, rows, accepted)

    logits = 4 * spread((len(_SAMPLINGS), logits.shape[1]), device)
    seeds = torch.arange(len(logits), device=device)
    ops.sample(logits, torch.tensor(_SAMPLINGS, dtype=torch.float32, device=device), seeds, seeds.int())
    ops.top_k(logits, min(logits.shape[1], 64))


def _check_drafter(drafter: DrafterWorker, kernels: Ops, checked: Checked) -> None:
    prompt, sizes = sum(_SPANS), list(drafter.shapes.batches)
    longest = prompt + sum(map(drafter.pair.speculation.path_width, sizes))
    rehearsal = DrafterRehearsal(drafter, pages_for(longest), longest)
    ops, length = _paired(kernels, vars(reference), checked), 0
    for count in _SPANS:
        length += count
        rehearsal.place(1, length)
        rehearsal.absorb(1, count)(ops)
    rehearsal.round(1, sizes[-1])(kernels)  # so that the first round that is checked has an earlier one to learn from
    for size in sizes:
        length += drafter.pair.speculation.path_width(size)
        rehearsal.place(1, length)
        rehearsal.round(1, size)(ops)


@torch.no_grad()
def run_beside_twins(worker: TargetWorker | DrafterWorker, kernels: Ops) -> set[str]:
    """The names of the kernels that were checked. It needs no other worker."""
    checked: Checked = set()
    if isinstance(worker, TargetWorker):
        _check_target(worker, kernels, checked)
    else:
        _check_drafter(worker, kernels, checked)
    return {name for name, _ in checked}


def _all_that_decides(worker: TargetWorker | DrafterWorker, card: str) -> dict[str, Any]:
    pair = worker.pair
    weights = sorted({str(form(weight)) for weight in worker.model.parameters()})
    if isinstance(worker, TargetWorker):
        model: object = worker.model.stack.spec, pair.config.exact
    else:
        model = worker.spec.stack, [source.name for source in worker.sources]
    shapes = model, weights, list(worker.shapes.batches), tuning.winners
    digest = hashlib.sha256(repr(shapes).encode()).hexdigest()
    return kernel_build(card) | {"torch": torch.__version__, "shapes": digest}


def check_once(worker: TargetWorker | DrafterWorker, kernels: Ops, card: str) -> None:
    """Call it after loading and before the cache is made, while there is memory to spare."""

    def check() -> list[str]:
        log.info("compiling %s's kernels and checking them against torch, once on %s", worker.name, card)
        return sorted(run_beside_twins(worker, kernels))

    try:
        remembered("kernels", _all_that_decides(worker, card), check)
    except torch.OutOfMemoryError:
        log.warning("the kernels were not checked, since the weights leave too little memory for their twins")
    worker.release_cached()


def check_kernels(*workers: TargetWorker | DrafterWorker | None) -> None:
    for worker in workers:
        if worker and worker.device.type == "cuda" and worker.pair.config.check_kernels:
            check_once(worker, ops_for(worker.device), card_name(worker.device))
