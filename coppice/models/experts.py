"""A mixture of experts. Every rank has a share of each expert's width, so all ranks do equal work."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coppice_kernels import Ops
from coppice_kernels.layouts import Routes
from coppice_kernels.packing import Codes, pair_scales, stack_experts

from ..errors import ConfigError
from ..weights.sources import Part, Weights
from .layers import Mlp
from .linear import Dense, Linear, PackedBlock, frozen, read_matrix, stack
from .shards import Ranks
from .spec import StackSpec


def _layout(matrix: Tensor | Codes) -> object:
    """Equal for matrices that one kernel launch can read."""
    return (matrix.format, matrix.group, matrix.order is None) if isinstance(matrix, Codes) else None


def _are_alike(weights: Weights, parts: Sequence[Part], others: Sequence[Part]) -> bool:
    return [_layout(weights.matrix(part)) for part in parts] == [_layout(weights.matrix(part)) for part in others]


def _read_all(weights: Weights, count: int, parts: Callable[[int], Sequence[Part]]) -> Dense | PackedBlock:
    layouts = set()

    def matrix(part: Part) -> Tensor | Codes:
        found = weights.matrix(part)
        layouts.add(_layout(found))
        if len(layouts) > 1 or (isinstance(found, Codes) and found.order is not None):
            raise ConfigError(
                f"{part.name}: experts in activation order (desc_act), or in mixed formats within a layer, are not "
                "supported; use another quantised checkpoint"
            )
        return found

    def read(number: int) -> Dense | PackedBlock:
        (block,) = stack([matrix(part) for part in parts(number)])
        return block

    if weights.device.type != "meta":
        blocks = [read(number) for number in range(count)]
    else:  # only sizes matter, and a checkpoint's headers
        blocks = [read(0)]
        firsts = parts(0)
        for number in range(1, count):
            for part, first in zip(parts(number), firsts, strict=True):
                if not weights.check_like(part, first):
                    matrix(part)

    def stacked(tensors: list[Tensor]) -> Tensor:
        return tensors[0].new_empty(count, *tensors[0].shape) if tensors[0].is_meta else torch.stack(tensors)

    if isinstance(blocks[0], Dense):
        return Dense(stacked([block.matrix() for block in blocks]))
    packed = stack_experts([block.packed for block in blocks if isinstance(block, PackedBlock)], stacked)
    return PackedBlock(pair_scales(packed) if weights.dtype == torch.bfloat16 else packed)


class Experts(nn.Module):
    def __init__(self, weights: Weights, name: str, spec: StackSpec, ranks: Ranks) -> None:
        super().__init__()
        assert spec.experts
        self.spec = experts = spec.experts
        count, size, hidden, mine = experts.count, experts.size, spec.hidden_size, ranks.share(experts.size)
        stacked = weights.has(f"{name}.experts.gate_up_proj")

        shared = experts.shared

        def stored_as(i: int) -> str:
            """The shared expert comes after the others."""
            return f"{name}.{shared.name}" if shared and i == count else f"{name}.experts.{i}"

        def gate_up(i: int) -> list[Part]:
            if stacked and i < count:
                halves = mine, slice(size + mine.start, size + mine.stop)
                return [
                    Part(f"{name}.experts.gate_up_proj", (2 * size, hidden), rows, expert=(i, count)) for rows in halves
                ]
            return [Part(f"{stored_as(i)}.{x}_proj", (size, hidden), mine) for x in ("gate", "up")]

        def down(i: int) -> list[Part]:
            if stacked and i < count:
                return [Part(f"{name}.experts.down_proj", (hidden, size), columns=mine, expert=(i, count))]
            return [Part(f"{stored_as(i)}.down_proj", (hidden, size), columns=mine)]

        # A gated shared expert that is like the others joins them, which saves the launches of its own products.
        joins = bool(shared and shared.gate and shared.size == size) and _are_alike(
            weights, [*gate_up(0), *down(0)], [*gate_up(count), *down(count)]
        )
        self.count = count + joins  # of the experts in `gate_up` and `down`
        self.gate_up, self.down = _read_all(weights, self.count, gate_up), _read_all(weights, self.count, down)
        # The shared expert's gate is one more row of the router.
        rows = [Part(f"{name}.gate", (count, hidden), delicate=True)]
        if shared and shared.gate:
            rows.append(Part(f"{name}.{shared.gate}", (1, hidden), delicate=True))
        router = torch.cat([read_matrix(weights, part) for part in rows])
        self.router = Linear([Dense(F.pad(router, (0, 0, 0, -len(router) % 8)), keep_rows=True, thin=True)])
        self._gated = len(rows) > 1
        self.bias, self.shared = None, None
        if experts.sigmoid:
            self.bias = frozen(weights.read(f"{name}.gate.e_score_correction_bias", (count,), exact=True))
        if shared and not joins:
            self.shared = Mlp(weights, stored_as(count), shared.size, hidden, ranks)

    def choose(self, ops: Ops, x: Tensor) -> tuple[Routes, Tensor | None]:
        """The routes, and the gate of a shared expert that is not among them."""
        spec, logits = self.spec, self.router.in_float32(ops, x)
        gate = logits[:, spec.count] if self._gated else None
        among, apart = (None, gate) if self.shared else (gate, None)
        return ops.route(logits[:, : spec.count], self.bias, spec.active, spec.normalise, spec.gain, among), apart

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        routes, gate = self.choose(ops, x)
        gate_up, down = (m.weight if isinstance(m, Dense) else m.packed for m in (self.gate_up, self.down))
        outputs = ops.expert_product(ops.expert_product(x, gate_up, routes, gated=True), down, routes)
        shared = None if self.shared is None else self.shared(ops, x)
        return ops.combine(outputs, routes.weights, shared, gate)
