"""A projection of Qwen3.6-27B's speed on cards that it has not run on, as the table in docs/performance.md.

It needs no GPU. coppice/doctor/projection.py has the method.
"""

from dataclasses import replace
from functools import cache

from coppice.doctor.projection import (
    A6000,
    H100,
    HOST_MEMORY,
    PRO_6000,
    Link,
    bytes_read,
    on_meta,
    project,
    project_prefill,
)
from coppice.pair import resolve
from coppice.workers.group import Workers
from scripts.bench.harness import Parser, shapes

# Not measured. A peer's memory spares a sum one of its two hops, and leaves the waves' own cost.
PEER_MEMORY = Link(12e-6, 40e-6, 25e9)
SETUPS = {
    "two A6000s, no peer-to-peer": (A6000, HOST_MEMORY),
    "the same with peer-to-peer": (A6000, PEER_MEMORY),
    "one A6000, the drafter on the other": (A6000, None),
    "two RTX PRO 6000s, no peer-to-peer": (PRO_6000, HOST_MEMORY),
    "one RTX PRO 6000": (PRO_6000, None),
    "one H100, to check the method": (H100, None),
}
FORMATS = {"bfloat16": ("qwen3.6-27b", None), "FP8": ("qwen3.6-27b", "fp8"), "int4": ("qwen3.6-27b-int4", None)}


@cache
def load(format: str, ranks: int) -> Workers:
    name, quantization = FORMATS[format]
    config = shapes(name, quantization=quantization, drafter_quantization="int4")
    return on_meta(resolve(replace(config, tensor_parallel_size=ranks)))


def main() -> None:
    Parser(__doc__).parse_args()
    print("| | Round at 1k, ms | At 64k | 8 streams at 1k | 32k prompt, s | FP8 at 1k; 64k | int4 at 1k; 64k |")
    for setup, (card, link) in SETUPS.items():
        plain, *smaller = (load(format, 2 if link else 1) for format in FORMATS)
        loads = [(plain, 32, 1024, 1), (plain, 32, 65_536, 1), (plain, 16, 1024, 8)]
        loads += [(workers, 32, context, 1) for workers in smaller for context in (1024, 65_536)]
        ms = [f"{sum(project(workers, card, link, *load).values()):.1f}" for workers, *load in loads]
        prompt = f"{project_prefill(plain, card, link, 32_768) / 1e3:.1f}"
        print("|", " | ".join([setup, *ms[:3], prompt, "; ".join(ms[3:5]), "; ".join(ms[5:])]), "|")
    print(
        "GB that rank 0 of two reads:", *(f"{sum(bytes_read(load(f, 2), 32, 1).values()) / 1e9:.1f}" for f in FORMATS)
    )


if __name__ == "__main__":
    main()
