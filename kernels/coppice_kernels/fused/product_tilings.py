"""How a packed product is cut into tiles and dealt to programs, for each kind of card."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..packing import BAND, BITS, TILE, Packed, count_sheets
from ..tuning import tuned
from .hardware import Hardware, hardware, tile

USUAL_ROWS = 32  # exact products are dealt to programs as those of this many rows are


class Tiling(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int
    resident: int  # programs for each multiprocessor
    steps: int = 1  # for each tile of inputs
    listed: int = 16  # outliers taken at once from each band
    # Whether x is transposed first. That costs a launch, but its tiles and an outlier's inputs then fill cache lines.
    transposes: bool = False
    parts: int = 2  # of a shared block, that are read at once
    together: bool = False  # whether, in waves, a block's sharers wait for each other, to add up some rows each

    @property
    def summed_rows(self) -> int:
        """How many rows of a block's parts are added at once, so that a thread reads 64 numbers."""
        return min(max(64 * 32 * self.warps // (self.outputs * self.parts), 8), self.rows)

    @property
    def registers(self) -> int:
        """The most that a thread may take if all programs are to run at once."""
        return min(2048 // (self.resident * self.warps) // 8 * 8, 255)


def _data_centre_tiling(rows: int, weight: Packed) -> Tiling:
    """The best of many that were timed on an H100, at the 27B's shapes."""
    bits, rows = BITS[weight.format], tile(rows, 128)
    is_small = weight.outputs * weight.inputs < 2**25
    is_long = weight.outputs > 2**15
    if rows == 128:
        return Tiling(rows, 128, 4, 4, 2, steps=2, listed=4) if bits == 12 else Tiling(rows, 128, 8, 3, 1)
    if bits == 12:
        return Tiling(rows, 64, 4, 4, 2)
    if rows == 64:
        return Tiling(rows, 128, 4, 4, 2) if bits == 4 else Tiling(rows, 128, 8, 3, 2)
    if weight.format == "fp4":  # its decoding is the longest, and a third program hides some of that
        return Tiling(rows, 128, 4, 3, 2 if is_small else 3)
    if is_small:
        return Tiling(rows, 64, 4, 4, 2)
    if bits == 4 and is_long:
        return Tiling(rows, 128, 4, 4, 3) if rows == 16 else Tiling(rows, 128, 4, 5, 2)
    return Tiling(rows, 128, 4, 4 if bits == 4 else 3, 2)


def _step_bytes(rows: int, outputs: int, weight: Packed) -> int:
    """The shared memory that a program needs for each step that it reads ahead."""
    return outputs * (TILE * BITS[weight.format] // 8 + 4 * weight.scale_entries) + rows * TILE * 2


def _fills_tall_tiles(rows: int) -> bool:
    """Whether tiles of 128 rows waste little more arithmetic than tiles of 64."""
    return 2 * triton.cdiv(rows, 128) <= 1.2 * triton.cdiv(rows, 64)


def _workstation_tiling(rows: int, weight: Packed, card: Hardware) -> Tiling:
    """The first choice in which each program has shared memory for two steps, so that it reads while it multiplies."""
    if weight.format == "bf12" and rows > 32:
        if not _fills_tall_tiles(rows):
            return Tiling(64, 128, 4, 3, 2, steps=2, listed=8, parts=4)
        if rows <= 256:  # smaller tiles would be bound by the L2 cache, and larger ones by adding up their parts
            return Tiling(128, 128, 4, 4, 1, steps=2, listed=4)
        return Tiling(128, 256, 8, 3, 1, steps=2, listed=2)
    bits, rows = BITS[weight.format], tile(rows, 64)
    choices = [(128, 4, 2), (256, 8, 1)] if bits == 4 else [(128, 4, 2), (64, 4, 2), (128, 8, 1)]
    for outputs, warps, resident in choices:
        buffers = min(card.shared_bytes_each(resident) // _step_bytes(rows, outputs, weight), 3)
        if buffers >= 2:
            return Tiling(rows, outputs, warps, buffers + 1, resident)
    raise RuntimeError(f"a GPU with {card.shared_bytes} bytes of shared memory is too small for packed products")


def _gains_by_transposing(rows: int, weight: Packed, card: Hardware) -> bool:
    return weight.format == "bf12" and rows >= (32 if card.roomy else 64)


def choose_tiling(x: Tensor, rows: int, weight: Packed) -> Tiling:
    card = hardware(x.device)
    if x.dtype == torch.float32:
        return Tiling(16, 128, 4, 1, 2)
    tiling = _data_centre_tiling(rows, weight) if card.roomy else _workstation_tiling(rows, weight, card)
    return tiling._replace(transposes=_gains_by_transposing(tiling.rows, weight, card))


def linked_tiling(x: Tensor, weight: Packed) -> Tiling:
    """For a product in waves. Each ends by adding up its programs' parts, and each mover takes a program's place.

    So two small programs for each multiprocessor do better than one large one.
    """
    usual = choose_tiling(x, len(x), weight)
    if not usual.transposes or len(x) <= USUAL_ROWS:
        return usual
    return Tiling(64, 128, 4, 3, 2, steps=2, listed=8, transposes=True, parts=8, together=True)


def exact_tiling(x: Tensor, weight: Packed, usual: Tiling) -> Tiling:
    """The usual blocks of outputs, for the rows of x."""
    rows = tile(len(x), 2 * USUAL_ROWS)
    if rows <= USUAL_ROWS or x.dtype == torch.float32:
        return usual._replace(rows=min(rows, usual.rows))
    card, step_bytes = hardware(x.device), _step_bytes(rows, usual.outputs, weight)
    usual = usual._replace(transposes=_gains_by_transposing(rows, weight, card))
    resident = 2 if card.shared_bytes_each(2) >= (3 if card.roomy else 2) * step_bytes else 1
    buffers = min(card.shared_bytes_each(resident) // step_bytes, 3)
    return usual._replace(rows=rows, stages=buffers + (not card.roomy), resident=resident)


def _neighbours(tiling: Tiling) -> Iterator[Tiling]:
    for change in (-1, 1):
        yield tiling._replace(stages=tiling.stages + change)
        yield tiling._replace(resident=tiling.resident + change)
    yield tiling._replace(warps=8 if tiling.warps == 4 else 4)
    yield tiling._replace(transposes=not tiling.transposes)


def _usual_tilings(rows: int, weight: Packed, card: Hardware) -> Iterator[Tiling]:
    """Those that have won on some card, each with as many stages as this one has room for."""
    blocks = [(64, 4, 2), (128, 4, 2), (128, 4, 1), (128, 8, 1)]  # outputs, warps, resident
    if BITS[weight.format] < 12:
        blocks[2:3] = [(128, 4, 3), (256, 8, 1)] if BITS[weight.format] == 4 else [(128, 8, 2)]
    elif rows > 64:
        blocks.append((256, 8, 1))
    for height in sorted({tile(rows, 64), tile(rows, 128)}):
        transposes = _gains_by_transposing(height, weight, card)
        for outputs, warps, resident in blocks:
            for steps in (1, 2):
                buffers = steps * card.shared_bytes_each(resident) // _step_bytes(height, outputs, weight)
                if buffers >= 2:
                    stages = min(buffers + (not card.roomy), 4)  # Ampere's loads need one buffer fewer
                    listed = 16 if steps == 1 else 16 * BAND // outputs
                    yield Tiling(height, outputs, warps, stages, resident, steps, listed, transposes)
                if buffers >= 3:
                    break


def _is_plausible(tiling: Tiling, weight: Packed) -> bool:
    """Whether the kernel takes it, and a thread has registers for its sums. Compiling shows whether it fits."""
    sums = tiling.rows * tiling.outputs // (32 * tiling.warps)
    return (
        tiling.stages >= 2
        and 1 <= tiling.resident <= 4
        and sums + 48 <= tiling.registers
        and tiling.steps <= count_sheets(weight.format)
        and (weight.format == "bf12" or not tiling.transposes)
    )


def tuned_tiling(rule: Tiling, x: Tensor, weight: Packed, ending: str) -> Tiling:
    """The rule's, unless another was found faster. `ending` names what becomes of the sums."""
    if x.dtype == torch.float32:
        return rule

    def likely(tiling: Tiling) -> list[Tiling]:
        usual = _usual_tilings(len(x), weight, hardware(x.device))
        usual = (one._replace(parts=tiling.parts, together=tiling.together) for one in usual)
        return [one for one in (*usual, *_neighbours(tiling)) if _is_plausible(one, weight)]

    variant = f"{weight.format}/{weight.scale_entries} product of {x.dtype}, {ending}"
    return tuned(variant, f"{max(len(x), 16)} rows by {weight.outputs} x {weight.inputs}", rule, likely)


def count_programs(tiling: Tiling, lanes: int, blocks: int, tiles: int, device: torch.device) -> int:
    """As many as run at once. A multiple of the blocks gives no program two, which is worth a few more tiles each."""
    card, work = hardware(device), blocks * tiles
    programs = max(min(tiling.resident * card.multiprocessors // lanes, work // 4), 1)
    multiple = programs - programs % blocks
    spare_tiles = 8 if card.roomy else 3
    return multiple if multiple and work / multiple <= work / programs + spare_tiles else programs
