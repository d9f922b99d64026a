"""Turning a packed tile into weights, in registers, and multiplying by them. `packing` describes the formats.

The weights are each product's left operand, which tensor cores take from registers. The few rows of x are the right
operand, which may be narrow.

For bfloat16 the decoding is PTX that works on two weights at once, where the compiler would take them one by one. Most
of it rests on one fact: a few bits in the low end of a bfloat16 are already a tiny number, which one multiplication
scales. The whole factor would overflow, so those weights come out 2**16 too small, and `row_gain` makes that up.
"""

import triton
import triton.language as tl

from ..packing import BITS, FP4_BITS, FP4_SCALE_BIAS, TILE, Format, count_sheets, run_length

_TILE = tl.constexpr(TILE)
_FP4_SCALE_BIAS = tl.constexpr(FP4_SCALE_BIAS)
_RUNS = {format: run_length(format) for format in BITS}
_SHEETS = {format: count_sheets(format) for format in BITS}
_SHRINK = tl.constexpr(2.0**-16)


@triton.constexpr_function
def _bits(format: "Format") -> int:
    return BITS[format]


@triton.constexpr_function
def run_of(format: "Format") -> int:
    return _RUNS[format]


@triton.constexpr_function
def _sheets(format: "Format") -> int:
    return _SHEETS[format]


@triton.constexpr_function
def _tile_words(format: "Format") -> int:
    return TILE * TILE * BITS[format] // 16


@triton.constexpr_function
def _fp4_bit(run: int, bit: int) -> int:
    return FP4_BITS[run][bit]


@triton.constexpr_function
def _scaling_ptx(format: "Format", shift: int) -> str:
    """Two weights from two words ($1), whose codes start at bit `shift`. $2 and $4 are operands for both of them.

    Those come twice, as $3 and $5 too, since each weight brings its own.
    """
    mask = (2 ** BITS[format] - 1 << shift % 8) * 0x10001
    steps = [f"shr.b32 t, $1, {shift // 8 * 8}", f"and.b32 t, t, {mask}"]
    if format == "fp8":  # the byte goes to the top, where its sign belongs, and the rest of it 4 bits lower
        steps = [f"shl.b32 t, $1, {8 - shift}", "shr.b32 u, t, 4", "and.b32 t, t, 0x80008000"]
        steps += ["lop3.b32 t, u, 0x07F007F0, t, 0xEA", "fma.rn.bf16x2 $0, t, $2, zero"]
    elif format == "fp4":
        steps = [f"shl.b32 t, $1, {shift // 4 * 3}"]
        if shift == 12:  # one multiplication makes three copies of the last run's bits, which between them fit
            steps = ["shr.b32 t, $1, 10", "and.b32 t, t, 0x001B001B", "mul.lo.u32 t, t, 0x1084"]
        steps += ["and.b32 t, t, 0x81C081C0"]
        half = "high" if shift >= 8 else "low"
        steps += [".reg .b16 low, high", "mov.b32 {low, high}, $2", f"mov.b32 u, {{{half}, {half}}}"]
        steps += ["fma.rn.bf16x2 $0, t, u, zero"]
    elif format in ("int4", "int8"):  # the zero point is a power of two, so its product with the scale is exact
        steps += ["fma.rn.bf16x2 $0, t, $2, $4"]
    else:
        to_shrunk_integer = (127 + 117 - shift % 8 << 7) * 0x10001
        steps += [f"mov.b32 u, {to_shrunk_integer}", "fma.rn.bf16x2 t, t, u, $4", "fma.rn.bf16x2 $0, t, $2, zero"]
    return "{.reg .b32 t, u, zero; mov.b32 zero, 0x80008000; " + "; ".join(steps) + ";}"


@triton.jit
def _twice(x: tl.tensor) -> tl.tensor:
    """A float32 as a bfloat16 in both halves of an int32."""
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,f", [x], tl.int32, is_pure=True, pack=1)


@triton.jit
def _scaled(
    words: tl.tensor, factor: tl.tensor, term: tl.tensor, FORMAT: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tensor:
    PTX: tl.constexpr = _scaling_ptx(FORMAT, SHIFT)
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r,r,r", [words, factor, term], tl.bfloat16, is_pure=True, pack=2)


@triton.jit
def _fp4_run(words: tl.tensor, entry: tl.tensor, R: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == tl.bfloat16:  # noqa: SIM300
        BIAS: tl.constexpr = (127 + 110 - _FP4_SCALE_BIAS << 7) * 0x10001
        moved = entry << 4 if R % 2 == 0 else entry >> 4
        factors = moved & 0x0FF00FF0 | BIAS  # this run's, and that of the run two away, in the other half
        return _scaled(words, factors, factors, "fp4", R % 4 * 4)
    else:
        recoded = entry >> R % 4 * 8 & 255
        scale = (recoded + (127 - _FP4_SCALE_BIAS << 3) << 20).to(tl.float32, bitcast=True)
        tiny = tl.zeros(words.shape, tl.int32)
        for bit in tl.static_range(4):  # to the same places in a float32
            tiny |= (words.to(tl.int32) >> _fp4_bit(R % 4, bit) & 1) << _fp4_bit(0, bit) + 16
        tiny = tiny.to(tl.float32, bitcast=True)
        return (tiny * 2.0**126 * scale).to(DTYPE)


@triton.jit
def _scaled_run(
    words: tl.tensor, entry: tl.tensor, R: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """For integers and fp8."""
    WIDTH: tl.constexpr = _bits(FORMAT)
    SHIFT: tl.constexpr = R * WIDTH % 16
    HAS_ZERO_POINT: tl.constexpr = FORMAT == "uint4" or FORMAT == "uint8"
    if HAS_ZERO_POINT:
        zero = (entry & (1 << WIDTH) - 1).to(tl.float32)
        scale = (entry & -(1 << WIDTH)).to(tl.float32, bitcast=True)
    else:
        zero = 1.0 * (1 << WIDTH - 1)
        scale = entry.to(tl.float32, bitcast=True)

    if DTYPE != tl.bfloat16:  # noqa: SIM300
        code = words.to(tl.int32) >> SHIFT & (1 << WIDTH) - 1
        if FORMAT == "fp8":
            value = ((code & 0x80) << 24 | (code & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120
        else:
            value = code.to(tl.float32) - zero
        return (value * scale).to(DTYPE)
    elif FORMAT == "fp8":
        factor = _twice(scale * (2.0**120 * _SHRINK))
        return _scaled(words, factor, factor, FORMAT, SHIFT)
    elif HAS_ZERO_POINT:
        return _scaled(words, _twice(scale), _twice(zero * -_SHRINK), FORMAT, SHIFT)
    else:
        factor = _twice(scale * (2.0**133 * _SHRINK / (1 << SHIFT % 8)))
        return _scaled(words, factor, _twice(scale * (-_SHRINK * (1 << WIDTH - 1))), FORMAT, SHIFT)


@triton.jit
def _bf12_run(planes: tl.tensor, R: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """0x3800 is the exponent of 2**-15, to which a code adds its own."""
    if DTYPE != tl.bfloat16:  # noqa: SIM300
        if R < 3:
            code = planes[R].to(tl.int32) & 0x87FF
        else:
            low, middle, high = planes[0].to(tl.int32), planes[1].to(tl.int32), planes[2].to(tl.int32)
            code = low >> 11 & 0xF | middle >> 7 & 0xF0 | high >> 3 & 0x700 | high << 1 & 0x8000
        return ((code | 0x3800) << 16).to(tl.float32, bitcast=True).to(DTYPE)
    elif R < 3:
        return tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, 0x87FF87FF, 0x38003800, 0xEA;", "=r,r", [planes[R]], tl.bfloat16, is_pure=True, pack=2
        )
    else:
        return tl.inline_asm_elementwise(
            """{.reg .b32 t, u;
            shr.b32 t, $1, 11; lop3.b32 u, t, 0x000F000F, 0x38003800, 0xEA;
            shr.b32 t, $2, 7; lop3.b32 u, t, 0x00F000F0, u, 0xEA;
            shr.b32 t, $3, 3; lop3.b32 u, t, 0x07000700, u, 0xEA;
            shl.b32 t, $3, 1; lop3.b32 $0, t, 0x80008000, u, 0xEA;}""",
            "=r,r,r,r",
            [planes[0], planes[1], planes[2]],
            tl.bfloat16,
            is_pure=True,
            pack=2,
        )


@triton.jit
def word_pointers(
    words_ptr: tl.tensor, tile: tl.tensor, output: tl.tensor, FORMAT: tl.constexpr, STEPS: tl.constexpr = 1
) -> tl.tensor:
    """To the first plane of the tile with that number: [outputs, words], or a step's [sheets, outputs * words]."""
    SHEETS: tl.constexpr = _sheets(FORMAT)
    WIDTH: tl.constexpr = run_of(FORMAT) // SHEETS
    row = tile.to(tl.int64) * _tile_words(FORMAT) + output % _TILE * WIDTH
    at = row[:, None] + tl.arange(0, WIDTH)[None, :]
    if SHEETS > 1:
        at = tl.max_contiguous(tl.multiple_of(at.reshape(at.numel), WIDTH), WIDTH)
        at = at[None, :] + tl.arange(0, SHEETS // STEPS)[:, None] * (_tile_words(FORMAT) // SHEETS)
    return words_ptr + at


@triton.jit
def load_planes(at: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    PLANES: tl.constexpr = _tile_words(FORMAT) // (_TILE * run_of(FORMAT))
    planes: tl.tuple = ()
    for plane in tl.static_range(PLANES):
        planes += (tl.load(at + plane * _TILE * run_of(FORMAT) // _sheets(FORMAT)),)
    return planes


@triton.jit
def decode_run(
    planes: tl.tensor,
    scales_ptr: tl.tensor,
    tile: tl.tensor,
    output: tl.tensor,
    R: tl.constexpr,
    FORMAT: tl.constexpr,
    ENTRIES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[outputs, inputs]: the weights of the tile's run number R, but for `row_gain` and outliers."""
    if FORMAT == "bf12":
        weights = _bf12_run(planes, R, DTYPE)
        weights = weights.reshape(weights.shape[0], output.shape[0], weights.shape[1] // output.shape[0])
        return weights.permute(1, 0, 2).reshape(output.shape[0], weights.numel // output.shape[0])
    else:
        words = planes[R * _bits(FORMAT) // 16]
        ENTRY: tl.constexpr = R * run_of(FORMAT) * ENTRIES // _TILE
        at = (tile * ENTRIES + ENTRY) * _TILE + output % _TILE
        if scales_ptr.dtype.element_ty == tl.int16:  # see `pair_scales`
            pair = tl.load(scales_ptr.to(tl.pointer_type(tl.int32)) + at)[:, None]
            IS_SECOND: tl.constexpr = R * run_of(FORMAT) * 2 * ENTRIES // _TILE.value % 2 == 1
            entry = pair & -(1 << 16) if IS_SECOND else pair << 16
        else:
            entry = tl.load(scales_ptr + at)[:, None]
        if FORMAT == "fp4":
            return _fp4_run(words, entry, R, DTYPE)
        else:
            return _scaled_run(words, entry, R, FORMAT, DTYPE)


@triton.jit
def row_gain(row_scales_ptr: tl.tensor, output: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """[outputs, 1]: the factor that `decode_run` leaves out."""
    SHRUNK: tl.constexpr = DTYPE == tl.bfloat16 and FORMAT != "bf12"  # noqa: SIM300
    gain = tl.full(output.shape, 1 / _SHRINK if SHRUNK else 1, tl.float32)
    if row_scales_ptr is not None:
        gain *= tl.load(row_scales_ptr + output)
    return gain[:, None]


@triton.jit
def multiply_tiles(
    rows_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    output: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    inputs: tl.tensor,
    FORMAT: tl.constexpr,
    ENTRIES: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    INPUT_STRIDE: tl.constexpr = 1,
    STEPS: tl.constexpr = 1,
) -> tl.tensor:
    """[outputs, rows] over input tiles `begin` to `end`, but for `row_gain` and outliers.

    A tile may be taken in two STEPS, each with half its sheets, if a whole one would crowd shared memory.
    Little hides the loop's arithmetic of addresses, so each is a fixed one plus an offset that all threads share.
    """
    RUN: tl.constexpr = run_of(FORMAT)
    first_tile = output // _TILE * tl.cdiv(inputs, _TILE)
    acc = tl.zeros((output.shape[0], rows_ptr.shape[0]), tl.float32)
    first_words = word_pointers(words_ptr, first_tile, output, FORMAT, STEPS)
    word = tl.arange(0, RUN // STEPS)[:, None]
    first_inputs = rows_ptr[None, :] + word * INPUT_STRIDE
    # Naming the stages has the scales' loads pipelined too.
    for step in tl.range(begin * STEPS, end * STEPS, num_stages=STAGES):
        i = step >> STEPS - 1
        column = i * _TILE + (step & STEPS - 1) * (RUN // STEPS)
        planes = load_planes(first_words + tl.cast(step, tl.int64) * (_tile_words(FORMAT) // STEPS), FORMAT)
        for run in tl.static_range(_TILE // RUN):
            at = first_inputs + tl.cast(column, tl.int64) * INPUT_STRIDE + run * RUN * INPUT_STRIDE
            x = tl.load(at) if WHOLE_TILES else tl.load(at, column + run * RUN + word < inputs, 0)
            weights = decode_run(planes, scales_ptr, first_tile + i, output, run, FORMAT, ENTRIES, x.dtype)
            acc = tl.dot(weights, x, acc, input_precision=PRECISION)
    return acc
