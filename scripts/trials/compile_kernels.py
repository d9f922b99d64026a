"""Compile every kernel that a model's start-up launches, for a GPU that need not be here, and check that it fits.

    python -m scripts.trials.compile_kernels sm_86 --model MODEL --drafter DRAFTER

The workers run on the meta device, where reading a value on the host is an error, so this also shows that a step never
waits for the GPU. Prompts of other lengths then run, and must need no kernel that start-up did not compile.

Engine flags pass through, so `--kv-cache-dtype int8` and `--exact` compile their own kernels.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from coppice import EngineConfig, SamplingParams
from coppice.bench.forced import LoneRank
from coppice.engine.warm_up import prefill_plans
from coppice.pair import resolve
from coppice.steps.plan import Admission, Span, StepPlan, TreeSegment
from coppice.steps.reports import CacheSize
from coppice.workers.group import Workers
from coppice_kernels import fused
from coppice_kernels.channel import INBOX_BYTES, Channel
from coppice_kernels.fused import hardware
from coppice_kernels.int8_kv import Int8Kv, Kv
from coppice_kernels.layouts import OFFER, TALLY, TREE, Choices, History, Noise
from coppice_kernels.packing import Codes, Format, Packed, pack, pair_scales, stack_experts
from coppice_kernels.twelve_bits import pack_twelve_bits

CARDS = {
    "sm_86": hardware.A6000,
    "sm_90": hardware.Hardware(multiprocessors=132, shared_bytes=232_448),  # H100
    "sm_120": hardware.Hardware(multiprocessors=188, shared_bytes=101_376),  # RTX PRO 6000
}


def compile_instead_of_launching(card: str) -> dict[str, Any]:
    """Returns the compiled kernels by hash; it fills as they are launched."""
    compiled: dict[str, Any] = {}
    target = GPUTarget("cuda", int(card.removeprefix("sm_")), 32)
    run = triton.JITFunction.run

    def compile_only(self: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> None:
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    hardware.assumed = CARDS[card]
    return compiled


def spilled_bytes(kernel: Any) -> int:
    """The stack of each thread, which holds what does not fit in registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    (stack,) = re.findall(r"STACK:(\d+)", usage)
    return int(stack)


def launch_other_models_kernels() -> None:
    """Those of quantised, mixture-of-experts and latent-attention targets and of training, in each tiling."""

    def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def packed(format: Format, group: int = 128) -> Packed:
        if format == "bf12":
            return pack_twelve_bits(empty(5120, 6144))  # type: ignore[return-value]
        group = 16 if format == "fp4" else group
        scales = empty(5120, 6144 // group)
        return pack(Codes(format, empty(5120, 6144, dtype=torch.uint8), scales, group, scales, empty(5120)))

    formats: tuple[Format, ...] = ("int4", "uint8", "fp4", "bf12")
    for format, rows in product(formats, (16, 64, 2048)):
        fused.packed_product(empty(rows, 6144), packed(format))
    for rows in (16, 2048):
        routes = fused.route(empty(rows, 256).float(), None, 8, True, 1.0)
        quantised = packed("int4"), pair_scales(packed("int4", 32)), packed("fp8")
        experts: list[torch.Tensor | Packed] = [empty(2, 5120, 6144), *(stack_experts([one]) for one in quantised)]
        for weights, gated in product(experts, (True, False)):
            outputs = fused.expert_product(empty(rows, 6144), weights, routes, gated)
    fused.combine(outputs, routes.weights, None, None)
    kv = empty(1, 9, 4096, 64)
    integers = empty(16, 64).int()
    caches: list[Kv] = [kv, Int8Kv.encode(kv)]
    for mask, cache in product((None, empty(16, 16, dtype=torch.int8)), caches):
        fused.latent_attention(empty(16, 64, 576), cache, cache, integers, integers[0], integers[0], mask, 1.0)
    inbox = empty(INBOX_BYTES, dtype=torch.uint8)
    channel = Channel.between(inbox, inbox, inbox.device, 1)
    fused.exchange(integers, channel)
    for rows in (32, 64, 128):
        fused.packed_exchange(empty(rows, 6144), packed("bf12"), channel)
    fused.gather_rows(empty(248320, 5120), integers)
    fused.thin_product(empty(32, 5120), empty(96, 5120))
    history = History(integers[0], integers, integers[0, :16], integers[0, :16], integers[0, :16])
    tally, offers = empty(TALLY.KINDS, TALLY.FIELDS).int(), empty(17, OFFER.FIELDS, 31).int()
    fused.tally_copies(tally, offers, history)
    children = empty(16, 15, 127)
    fused.add_copy_path(
        Choices(children.float(), children.int(), children.int()),
        fused.find_copy(history, 31),
        history,
        tally,
        offers,
        False,
        False,
    )
    candidates, tree = empty(16, 15, 512).int(), empty(16, TREE.FIELDS, 64).int()
    noise = Noise(integers[0, :16], empty(16).float(), empty(16).long())
    for head in ((empty(248320, 5120), None), (empty(248320, 5120, dtype=torch.int8), empty(248320).float())):
        logits = fused.score_candidates(empty(16, 64, 5120), empty(16, 15, 5120), integers, candidates, *head)
        drafted, nodes = empty(16, 90, 48), empty(16, 6).int()
        drafted_choices = Choices(drafted.float(), drafted.int(), drafted.int())
        proposed, mixture = empty(16, 6, 16).int(), empty(16, 3, 3).float()
        fused.mix_children(empty(16, 6, 5120), proposed, nodes, nodes, drafted_choices, 75, mixture, noise, *head)
    states = empty(16, 64 + 15, 32)
    fused.list_children(Choices(states.float(), states.int(), states.int()), logits, candidates, tree)
    fused.cross_entropy(empty(16, 248320), empty(16).int(), empty(16).float())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("card", choices=CARDS)
    EngineConfig.add_flags(parser)
    flags = parser.parse_args()
    compiled = compile_instead_of_launching(flags.card)
    pair = resolve(replace(EngineConfig.from_flags(flags), load_format="dummy"))
    # One layer of each kind launches the same kernels as all of them.
    stack = replace(pair.target.stack, layers=tuple(dict.fromkeys(pair.target.stack.layers)))
    drafter = pair.drafter and replace(pair.drafter, taps=(0,) * len(pair.drafter.taps))
    pair = replace(pair, target=replace(pair.target, stack=stack), drafter=drafter)
    meta = torch.device("meta")
    size = CacheSize(pages=2048, max_model_len=pair.target.max_positions)
    workers = Workers.load(pair, meta, LoneRank(0, pair.config.tensor_parallel_size))
    workers.target.use_ops(fused)
    if workers.drafter:
        workers.drafter.ops = fused
    workers.allocate(size)

    def prefill(*lengths: int, batch: int = 0, nodes: int = 0) -> None:
        admissions = tuple(Admission(0, SamplingParams(temperature=1, logprobs=1), 0, frozenset(), 1) for _ in lengths)
        spans = (Span(0, 33, [0] * length, last=True) for length in lengths)
        workers.submit(StepPlan((*[TreeSegment(0, nodes)] * batch, *spans), admissions))

    for plan in prefill_plans(pair.capacity, size):
        workers.submit(plan)
        for batch, nodes in workers.target.shapes if len(plan.spans[0].tokens) == 1 else ():  # with each ending
            workers.submit(StepPlan.of_trees((0,) * batch, nodes))
    for batch, nodes, rows in workers.target.shapes.with_span():
        prefill(rows, batch=batch, nodes=nodes)
    launch_other_models_kernels()
    at_start = set(compiled)
    for lengths in ([2], [16], [17, 1], [1, 1, 1], [64, 3, 130, 7, 1], [401], [300, 300]):
        for batch, nodes in ((0, 0), *workers.target.shapes.riding):
            prefill(*lengths[: pair.capacity.sequences], batch=batch, nodes=nodes)

    limit = CARDS[flags.card].shared_bytes
    for name in sorted({kernel.name for kernel in compiled.values()}):
        variants = [kernel for kernel in compiled.values() if kernel.name == name]
        shared = max(kernel.metadata.shared for kernel in variants)
        print(
            f"{name:<20} {len(variants):>3} variants, at most {shared:>6} of {limit} bytes of shared memory "
            f"and {max(map(spilled_bytes, variants)):>4} spilled"
        )
    faults = [f"{kernel.name} does not fit" for kernel in compiled.values() if kernel.metadata.shared > limit]
    faults += [
        f"{kernel.name} would compile while a request waits" for key, kernel in compiled.items() if key not in at_start
    ]
    print(*faults, sep="\n", file=sys.stderr)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
