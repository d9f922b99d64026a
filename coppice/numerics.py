"""How numbers are stored and rounded, resolved once from the settings."""

from dataclasses import dataclass, replace

import torch

from coppice_kernels import Ops, exact_ops
from coppice_kernels.layouts import PAGE_SIZE

from .config import EngineConfig
from .models.shards import Ranks


class Arithmetic:
    """The fastest: how a row is rounded may depend on the step that it is in. `Exact` has all that `exact` changes."""

    prefill_unit = 1  # a prompt is split only at its multiples
    # Whether rows that rounds wrote may stand for a prefill's: in the prefix cache, and after a preemption.
    reuses_output = True
    mixes_steps = True  # whether trees and spans may share a pass over the weights

    def ops(self, ops: Ops, *, prefill: bool) -> Ops:
        return ops

    def ranks(self, ranks: Ranks) -> Ranks:
        return ranks

    def reorders_weights(self, device: torch.device) -> bool:
        """Whether weights may be stored in the order that the device's own library reads fastest."""
        return True


class Exact(Arithmetic):
    """No bit of a row depends on the rows beside it. A prefill and a round each have their own order of sums."""

    prefill_unit = PAGE_SIZE
    reuses_output = False
    mixes_steps = False

    def ops(self, ops: Ops, *, prefill: bool) -> Ops:
        return exact_ops(ops, prefill=prefill)

    def ranks(self, ranks: Ranks) -> Ranks:
        return replace(ranks, in_order=True)

    def reorders_weights(self, device: torch.device) -> bool:
        return device.type != "cpu"  # only oneDNN can read its order, and it would bypass the exact products


@dataclass(frozen=True)
class Numerics:
    arithmetic: Arithmetic
    pack_weights: bool
    quantization: str | None  # of the target, as it loads
    drafter_quantization: str | None  # as asked for; see `drafter_format`

    def packs_twelve_bits(self, device: torch.device, dtype: torch.dtype) -> bool:
        return self.pack_weights and device.type != "cpu" and dtype == torch.bfloat16

    def drafter_format(self, device: torch.device, dtype: torch.dtype) -> str:
        """What a serving drafter is quantised to: int4, int8, fp8 or none."""
        exact_by_default = device.type == "cpu" or dtype == torch.float32
        return self.drafter_quantization or ("none" if exact_by_default else "int4")


def resolve_numerics(config: EngineConfig) -> Numerics:
    return Numerics(
        Exact() if config.exact else Arithmetic(),
        config.pack_weights,
        config.quantization,
        config.drafter_quantization or config.quantization,
    )
