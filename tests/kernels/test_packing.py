"""Packed matrices: each format holds the weights that it says, and its kernels agree with their twins."""

import pytest
import torch

from coppice_kernels import fused, reference
from coppice_kernels.fused import products
from coppice_kernels.fused.product_tilings import Tiling
from coppice_kernels.packing import dequantise, pair_scales, stack_experts
from coppice_kernels.twelve_bits import pack_twelve_bits, unpack_twelve_bits
from tests.checkpoints import DEVICE
from tests.kernels.matrices import assert_close_by_column, awkward_matrix, random_packed, some_packed
from tests.kernels.twins import GPU, each_dtype, ints, randn

FORMS = [
    ("fp8", 128),
    ("fp8", 32),
    ("int4", 128),
    ("int4", 64),
    ("uint4", 32),
    ("int8", 64),
    ("uint8", 128),
    ("fp4", 16),
]


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.int16), b.contiguous().view(torch.int16))


@pytest.mark.parametrize("shape", [(150, 1184), (256, 1024), (700, 3001)], ids=str)
def test_twelve_bits_give_every_bit_back(shape, monkeypatch):
    monkeypatch.setattr("coppice_kernels.twelve_bits._WEIGHTS_AT_ONCE", 2**18)
    matrix = awkward_matrix(*shape)
    matrix[70, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    matrix[71] = (randn(shape[1]).clamp(-3, 3) * 1e38).bfloat16()
    matrix[72] = ((randn(shape[1]).abs() + 1) * 2e-38).bfloat16()
    packed = pack_twelve_bits(matrix)
    assert int(packed.outliers.counts.sum()) > 60
    assert same_bits(unpack_twelve_bits(packed), matrix)
    assert same_bits(unpack_twelve_bits(packed.from_strip(1)), matrix[128:])
    if GPU:
        assert same_bits(fused.unpack(packed, torch.bfloat16), matrix)


def test_twelve_bits_hold_each_of_the_65536_numbers():
    """Each is alone in a row whose other weights are 1, so it is in turn an outlier, a plain weight and a spike."""
    numbers = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(torch.bfloat16)
    matrix = torch.where(numbers.abs() < 2**15, 1, numbers.nan_to_num(1, 1, 1))[:, None].repeat(1, 512)
    matrix[torch.arange(2**16), torch.arange(2**16) % 512] = numbers
    for rows in matrix.split(2**13):
        assert same_bits(unpack_twelve_bits(pack_twelve_bits(rows)), rows)


def test_twelve_bits_take_three_quarters_of_the_memory():
    matrix = (randn(512, 2048) * 0.02).bfloat16()
    assert sum(tensor.nbytes for tensor in pack_twelve_bits(matrix).tensors) < 0.755 * matrix.nbytes


def test_a_matrix_with_many_outliers_in_one_band_is_not_packed():
    matrix = randn(512, 1024).bfloat16()
    matrix[300:303, ::16] = 0
    assert pack_twelve_bits(matrix) is None


@each_dtype
@pytest.mark.parametrize("form", [*FORMS, "bf12"], ids=str)
def test_unpack(dtype, form):
    weight = some_packed(form, 150, 1184 if GPU or form == "bf12" else 160)
    assert_close_by_column(fused.unpack(weight, dtype).T, reference.unpack(weight, torch.float32).T)


@each_dtype
@pytest.mark.parametrize("form", [*(FORMS if GPU else FORMS[3::4]), "bf12"], ids=str)
@pytest.mark.parametrize("rows", [9, 30, 40, 150, 200, 470, 1200] if GPU else [19])
def test_packed_product(dtype, form, rows):
    outputs, inputs = (1100, 5120) if GPU and rows > 9 else (150, 1184)
    weight, x = some_packed(form, outputs, inputs), randn(rows, inputs + 16, dtype=dtype)[:, 16:]
    wanted = reference.packed_product(x.float(), weight)
    for _ in range(2):  # the counters of a split product must be left at 0
        assert_close_by_column(fused.packed_product(x, weight), wanted)


def test_a_transposed_input_and_tiles_in_two_steps(monkeypatch):
    """As many rows get on a workstation card."""
    tiling = Tiling(16, 128, 4, 1, 1, steps=2, listed=4, transposes=True)
    monkeypatch.setattr(products, "choose_tiling", lambda *_: tiling)
    weight, x = some_packed("bf12", 150, 1184), randn(19, 1200)[:, 16:]
    assert_close_by_column(fused.packed_product(x, weight), reference.packed_product(x, weight))


@each_dtype
@pytest.mark.parametrize("rows", [1, 32, 64, 128] if GPU else [2])
def test_twelve_bit_products_use_each_weight_exactly(dtype, rows):
    """A row of x with one 1 picks a column of the matrix, so nothing is rounded. These columns hold the outliers."""
    matrix = (randn(200, 1184) * 0.02).bfloat16()
    matrix[::9, :64] *= torch.where(torch.rand(23, 64, device=DEVICE) < 0.1, 2.0**-17, 1).bfloat16()
    x = torch.eye(rows, 1184, device=DEVICE, dtype=dtype)
    product = fused.packed_product(x, pack_twelve_bits(matrix).from_strip(1), torch.float32)
    assert torch.equal(product, matrix[128:, :rows].T.float())


@each_dtype
@pytest.mark.parametrize("form", [FORMS[2], FORMS[-1], "bf12"] if GPU else ["bf12"], ids=str)
@pytest.mark.parametrize(
    ("rows", "half"), [(16, 192), (16, 100), (64, 1088), (470, 1088), (1200, 1088)] if GPU else [(16, 192)]
)
def test_packed_silu_mul(dtype, form, rows, half):
    weight, x = some_packed(form, 2 * half, 1152), randn(rows, 1152, dtype=dtype)
    gate, value = reference.packed_product(x.float(), weight).chunk(2, dim=1)
    error = fused.packed_silu_mul(x, weight) - reference.packed_silu_mul(x.float(), weight)
    size = gate.abs().amax(0) * value.abs().amax(0)  # a gate near 0 magnifies rounding, so not the result's own size
    assert (error.abs() <= (2e-4 if dtype == torch.float32 else 2e-2) * size + 1e-30).all()


@each_dtype
@pytest.mark.parametrize("form", [None, FORMS[0], FORMS[4], FORMS[-1]], ids=str)
@pytest.mark.parametrize("rows", [3, 700 if GPU else 41])
def test_expert_product(dtype, form, rows):
    outputs, inputs = (200, 544) if GPU else (40, 160)
    weights = randn(5, outputs, inputs, dtype=dtype)
    exact = weights.float()
    if form:
        weights = exact = stack_experts([random_packed(outputs, inputs, *form) for _ in range(5)])
    routes = reference.route(randn(rows, 5) + ints([9, 0, -99, 0, 0]), None, 2, True, 1)
    x = randn(rows * (1 if rows == 3 else 2), inputs, dtype=dtype)
    product = reference.expert_product(x.float(), exact, routes)
    assert_close_by_column(fused.expert_product(x, weights, routes).T, product.T)
    gate, value = product.chunk(2, dim=1)
    error = fused.expert_product(x, weights, routes, True) - reference.expert_product(x.float(), exact, routes, True)
    size = gate.abs().amax(1, keepdim=True) * value.abs().amax(1, keepdim=True)
    assert (error.abs() <= (2e-4 if dtype == torch.float32 else 2e-2) * size).all()


@each_dtype
@pytest.mark.parametrize("form", [("int4", 32), ("int4", 64), ("int8", 32)], ids=str)
def test_paired_scales_take_half_the_room_and_change_no_product(dtype, form):
    wide = stack_experts([random_packed(200 if GPU else 40, 288, *form) for _ in range(3)])
    paired = pair_scales(wide)
    assert 2 * paired.scales.nbytes == wide.scales.nbytes
    rounded = wide._replace(scales=wide.scales.view(torch.float32).bfloat16().float().view(torch.int32))
    assert torch.equal(dequantise(paired.expert(1)), dequantise(rounded.expert(1)))
    x, routes = randn(3, 288, dtype=dtype), reference.route(randn(3, 3), None, 2, True, 1)
    wanted = fused.expert_product(x, wide if dtype == torch.bfloat16 else rounded, routes)
    assert torch.equal(fused.expert_product(x, paired, routes), wanted)


@each_dtype
def test_rescore(dtype):
    rows, scales = torch.randint(-127, 128, (90, 600), device=DEVICE).to(torch.int8), randn(90).abs()
    x, tokens = randn(3, 2, 600, dtype=dtype)[:, 1], ints([[89, 0], [4, 5], [0, 7]])
    ours = randn(3, 90)
    twin = ours.clone()
    fused.rescore(ours, x, rows, scales, tokens)
    reference.rescore(twin, x, rows, scales, tokens)
    torch.testing.assert_close(ours, twin, rtol=1e-4, atol=1e-2)
