"""What each source of drafts adds to a round of one stream, at Qwen3.6-27B's shapes. It needs a GPU with 24 GB.

    python -m scripts.bench.source_costs --as-sm86

Only the drafter's worker is loaded, as it is beside two ranks. Each line is the device time of its part of a round:
absorbing the last round's rows, and drafting with copies. The weights are random, and made sure of themselves so that
trees are deep. The Weaver head's sizes are inferred from its published 56.7M parameters.
"""

from dataclasses import replace
from itertools import product

import torch

from coppice import EngineConfig
from coppice.pair import resolve
from coppice.steps.plan import NewPages, StepPlan
from coppice.steps.reports import CacheSize
from coppice.workers.drafters.worker import DrafterWorker
from coppice_kernels.layouts import CURSOR, NOWHERE, pages_for
from scripts.bench.harness import SHAPES, Parser, free_memory, report, shapes

CONTEXTS = (1024, 65536)
NODES = (32, 64)
ROUNDS = 32
SURENESS = 20


def milliseconds(drafter: DrafterWorker, context: int, nodes: int) -> float:
    plan = StepPlan.of_trees([0], nodes)
    padding = drafter.integers(drafter.pair.speculation.path_width(nodes), drafter.feature_width, fill=NOWHERE)
    drafter.cursor[0, CURSOR.LENGTH] = context
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for mark in marks:  # the first lap warms up
        for _ in range(ROUNDS):
            drafter.absorb(padding)
            drafter.step(plan)
        mark.record()
    torch.cuda.synchronize()
    return marks[0].elapsed_time(marks[1]) / ROUNDS


def load(config: EngineConfig) -> DrafterWorker:
    free_memory()
    drafter = DrafterWorker(resolve(config), torch.device("cuda", 0))
    for name, weight in drafter.sources[0].model.named_parameters() if drafter.sources[0].model else ():
        if name == "stack.norm.weight":
            weight.mul_(SURENESS)
    pages = pages_for(max(CONTEXTS)) + 1
    drafter.allocate(CacheSize(pages, max(CONTEXTS) + 64))
    for held in drafter.by_page():
        held.zero_()
    drafter.step(StepPlan(new_pages=(NewPages(0, 0, list(range(pages))),)))
    return drafter


def variants() -> dict[str, EngineConfig]:
    plain = shapes("qwen3.6-27b", max_num_seqs=1, tensor_parallel_size=2, hf_overrides={"mtp_num_hidden_layers": 1})
    return {
        "plain": plain,
        "Weaver": replace(plain, drafter_head=str(SHAPES / "qwen3.6-27b-weaver")),
        "MTP's help": replace(plain, speculation="both"),
        "MTP alone": replace(plain, speculation="mtp"),
    }


def times_of(drafter: DrafterWorker) -> dict[tuple[int, int], float]:
    """By context and nodes."""
    sizes = [nodes for nodes in NODES if nodes in drafter.shapes.batches]
    return {(context, nodes): milliseconds(drafter, context, nodes) for context, nodes in product(CONTEXTS, sizes)}


def main() -> None:
    Parser(__doc__).parse_for_gpu()
    times = {name: times_of(load(config)) for name, config in variants().items()}
    for (context, nodes), plain in times.pop("plain").items():
        added = {name: round(own[context, nodes] - plain, 3) for name, own in times.items() if (context, nodes) in own}
        report(context=context, nodes=nodes, plain_ms=round(plain, 3), added_ms=added)


if __name__ == "__main__":
    main()
