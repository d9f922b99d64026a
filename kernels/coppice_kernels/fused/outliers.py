"""Adding the weights that bf12 lists apart to a block of a product."""

import triton
import triton.language as tl

from ..packing import BAND

_BAND = tl.constexpr(BAND)


@triton.jit
def outlier_bands(
    block: tl.tensor, outputs: tl.tensor, BN: tl.constexpr, GATED: tl.constexpr, LISTED: tl.constexpr
) -> tl.tensor:
    """The block's bands share the columns of a small tile evenly. For each column: its band, and a list's entry."""
    column = tl.arange(0, BN // _BAND * LISTED)
    number = column // LISTED
    if GATED:
        band = (block * (BN // 2) + number % 2 * (outputs // 2)) // _BAND + number // 2
    else:
        band = block * (BN // _BAND) + number
    return band, column % LISTED


@triton.jit
def add_outliers(
    acc: tl.tensor,
    rows_ptr: tl.tensor,
    INPUT_STRIDE: tl.constexpr,
    output: tl.tensor,
    gain: tl.tensor,
    band: tl.tensor,
    place: tl.tensor,
    value: tl.tensor,
    listed: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Each outlier is a column of a small tile, which is 0 but for its own output, over a gathered input."""
    x = tl.load(rows_ptr[None, :] + (place // _BAND * INPUT_STRIDE)[:, None], listed[:, None], 0)
    owns = output[:, None] == (band * _BAND + place % _BAND)[None, :]
    stand_in = gain * 2.0**-15  # what its code of 0 has already added
    acc = tl.dot(tl.where(owns, (-stand_in).to(x.dtype), 0), x, acc, input_precision=PRECISION)
    return tl.dot(tl.where(owns, value.to(x.dtype)[None, :], 0), x, acc, input_precision=PRECISION)
