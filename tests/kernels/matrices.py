"""Matrices to pack, and packed ones with the weights that they stand for."""

import torch

from coppice_kernels.packing import Codes, dequantise, pack
from coppice_kernels.twelve_bits import pack_twelve_bits
from tests.checkpoints import DEVICE
from tests.kernels.twins import randn

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def random_packed(outputs, inputs, format, group):
    """Also checks that it holds the weights that its codes stand for."""
    levels = 16 if "4" in format else 256
    codes = torch.randint(levels, (outputs, inputs), device=DEVICE).byte()
    scales = ((torch.rand(outputs, -(-inputs // group), device=DEVICE) - 0.2) / 50).half()
    zeros = torch.randint(levels, scales.shape, device=DEVICE) if format.startswith("uint") else None
    row_scales = None

    def spread(table):
        return table.repeat_interleave(group, 1)[:, :inputs]

    if format == "fp8":  # of every size, denormals included
        codes = (randn(outputs, inputs) ** 7).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        wanted = codes.view(torch.float8_e4m3fn).float() * spread(scales)
    elif format == "fp4":  # every scale there is, 0 included
        scales = torch.randint(127, scales.shape, device=DEVICE).byte().view(torch.float8_e4m3fn)
        row_scales = torch.rand(outputs, device=DEVICE) / 100
        wanted = torch.tensor(E2M1, device=DEVICE)[codes.long()] * spread(scales.float()) * row_scales[:, None]
    else:
        wanted = (codes.float() - (levels // 2 if zeros is None else spread(zeros))) * spread(scales)
    packed = pack(Codes(format, codes, scales, group, zeros, row_scales))
    assert torch.equal(dequantise(packed), wanted)
    return packed


def awkward_matrix(outputs, inputs):
    """Rows of many sizes, with zeros of both signs, denormals, tiny weights and spikes. One row has nothing else."""
    matrix = (randn(outputs, inputs) * 10 ** (3 * randn(outputs, 1))).bfloat16()
    odd = torch.tensor([0, -0.0, 1e-39, -9e-41, 1e-30, -1.2e-38], device=DEVICE).bfloat16()
    places = torch.randperm(matrix.numel(), device=DEVICE)[: matrix.numel() // 3000]
    matrix.view(-1)[places] = odd[torch.arange(len(places)) % len(odd)]
    matrix[3, 7] = 40 * matrix[3].abs().max()
    matrix[5] = odd[torch.arange(inputs) % 2]
    matrix[5, 9] = odd[2]
    matrix[-1, -45:] = 0  # more in one tile than the kernels take at once
    return matrix


def assert_close_by_column(ours, twin):
    """Columns differ in size by orders of magnitude, so each is held to its own."""
    tolerance = 2e-4 if ours.dtype == torch.float32 else 2e-2
    assert ours.shape == twin.shape
    assert ((ours.float() - twin).norm(dim=0) <= tolerance * twin.norm(dim=0) + 1e-30).all()


def some_packed(form, outputs, inputs):
    if form == "bf12":
        return pack_twelve_bits(awkward_matrix(outputs, inputs))
    return random_packed(outputs, inputs, *form)
