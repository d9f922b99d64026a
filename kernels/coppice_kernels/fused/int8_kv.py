"""Coding and decoding 8-bit keys and values in registers. `int8_kv` in the package above describes the format."""

import triton
import triton.language as tl

from ..int8_kv import LEAST_PEAK, STEPS, UNIT

_UNIT = tl.constexpr(UNIT)
_STEPS = tl.constexpr(STEPS)
_LEAST_PEAK = tl.constexpr(LEAST_PEAK)
_NARROWEST_PRODUCT = tl.constexpr(32)  # of bytes


@triton.jit
def _round(x: tl.tensor) -> tl.tensor:
    """The codes [heads, D] and the scales [heads, 1] of float32 x [heads, D]."""
    peaks = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), _LEAST_PEAK)
    return (x * (_STEPS / peaks) + (_UNIT + 0.5)).to(tl.int32) - _UNIT, peaks * (_UNIT / _STEPS)


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """The words [heads, D / 2] and the scales [heads, 1] of float32 x [heads, D]."""
    codes, scales = _round(x)
    low, high = codes.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
    return (low & 255 | high << 8).to(tl.int16), scales


@triton.jit
def load_coded_queries(rows_ptr: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Their codes, in the order of a key's bytes, and the factor [rows, 1] that their products with keys lack."""
    HALF: tl.constexpr = max(D, _NARROWEST_PRODUCT) // 2
    half, dim = tl.arange(0, 2)[None, :, None], tl.arange(0, HALF)[None, None, :]
    halves = tl.load(rows_ptr[:, None, None] + half * (D // 2) + dim, dim < D // 2, 0)
    codes, scales = _round(halves.permute(0, 2, 1).reshape(rows_ptr.shape[0], 2 * HALF).to(tl.float32))
    return codes.to(tl.int8), scales * (1 / _UNIT**2)


@triton.jit
def load_key_codes(rows_ptr: tl.tensor, present: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Rows of words as bytes. A head too small for a product is read twice, and meets zeros the second time."""
    byte = tl.arange(0, max(D, _NARROWEST_PRODUCT))[None, :]
    return _load_rows(rows_ptr.to(tl.pointer_type(tl.int8)), byte % D, present)


@triton.constexpr_function
def _decoding_ptx(byte: int) -> str:
    """Two bfloat16 from one byte of each of two words, in three instructions. All are exact.

    The first adds 128 to each code, and both bytes share it. The second keeps the byte, under a byte of zeros. Read as
    a bfloat16, this is its value times 2**-133. The third multiplies by 2**126 (0x7E80) and adds -1 (0xBF80).
    """
    return f"""{{.reg .b32 t, factor, term;
    mov.b32 factor, 0x7E807E80; mov.b32 term, 0xBF80BF80;
    xor.b32 t, $1, 0x80808080;
    prmt.b32 t, t, 0, 0x4{2 + byte}4{byte};
    fma.rn.bf16x2 $0, t, factor, term;}}"""


@triton.jit
def _decode(words: tl.tensor, BYTE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """code / 128. A conversion from an integer would run at a fraction of the speed of these bit operations."""
    if DTYPE == tl.bfloat16:  # noqa: SIM300
        PTX: tl.constexpr = _decoding_ptx(BYTE)
        return tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.bfloat16, is_pure=True, pack=2)
    else:  # 0x4880 is 9 in float16, whose last bit is then worth 1 / 128
        return ((words >> 8 * BYTE & 255 ^ 0x4880).to(tl.float16, bitcast=True) - 9).to(DTYPE)


@triton.jit
def _load_rows(rows_ptr: tl.tensor, columns: tl.tensor, present: tl.tensor) -> tl.tensor:
    if present is None:
        return tl.load(rows_ptr[:, None] + columns)
    else:
        return tl.load(rows_ptr[:, None] + columns, present[:, None], 0)


@triton.jit
def load_decoded(
    rows_ptr: tl.tensor, present: tl.tensor, D: tl.constexpr, PIECES: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Rows of words as pieces of their D dimensions, not yet scaled."""
    dim = tl.arange(0, D // PIECES)[None, :]
    if PIECES == 1:  # a head too small to halve, whose words are read twice
        words = _load_rows(rows_ptr, dim % (D // 2), present)
        return (tl.where(dim < D // 2, _decode(words, 0, DTYPE), _decode(words, 1, DTYPE)),)
    else:
        low: tl.tuple = ()
        high: tl.tuple = ()
        for piece in tl.static_range(PIECES // 2):
            words = _load_rows(rows_ptr, piece * (D // PIECES) + dim, present)
            low += (_decode(words, 0, DTYPE),)
            high += (_decode(words, 1, DTYPE),)
        return low + high


@triton.jit
def load_scales(scales_ptr: tl.tensor, present: tl.tensor) -> tl.tensor:
    """[1, keys]"""
    if present is None:
        return tl.load(scales_ptr)[None, :]
    else:
        return tl.load(scales_ptr, present, 0)[None, :]
