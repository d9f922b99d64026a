"""The kernels that swap tensors between two ranks. The peer is their torch twin, or the rank itself."""

import subprocess
import sys

import pytest
import torch

from coppice_kernels import channel as layout
from coppice_kernels import fused, reference
from coppice_kernels.channel import INBOX_BYTES, Channel, cuts_for
from coppice_kernels.twelve_bits import pack_twelve_bits
from tests.checkpoints import DEVICE
from tests.kernels.twins import GPU, check, each_dtype, randn


def inbox():
    return torch.zeros(INBOX_BYTES, dtype=torch.uint8, pin_memory=GPU)


def swap_with_the_twin(channel, twin, ours, theirs):
    """The twin sends first, and gives up on its answer. It is then asked again, and finds it."""
    with pytest.raises(RuntimeError, match="sent nothing"):
        reference.exchange(theirs.cpu(), twin)
    result = ours(channel)
    if GPU:
        torch.cuda.synchronize()
    return result, reference.exchange(theirs.cpu(), twin).to(DEVICE)


@pytest.fixture
def ends():
    one, other = inbox(), inbox()
    return Channel.between(one, other, torch.device(DEVICE), 5), Channel.between(other, one, torch.device("cpu"), 0)


def test_messages_of_any_shape_arrive_whole_and_in_turn(ends):
    for shape in [(1,), (3, 5), (2, 3, 33), (7, 64), (33, 1024), (1, 40_001), (2,)]:
        ours, theirs = randn(*shape), randn(*shape)
        received, sent = swap_with_the_twin(*ends, lambda channel, x=ours: fused.exchange(x, channel), theirs)
        assert torch.equal(received, theirs) and torch.equal(sent, ours)


@each_dtype
@pytest.mark.parametrize(("rows", "outputs", "waves"), [(3, 192, 1), (5, 200, 1), (2, 1280, 2), (17, 1344, 3)])
def test_a_product_is_sent_in_waves(monkeypatch, ends, dtype, rows, outputs, waves):
    monkeypatch.setattr(layout, "_LEAST_BYTES_FOR_WAVES", 4096)
    assert len(cuts_for(rows, outputs, 256, dtype.itemsize)) + 1 == waves
    weight = pack_twelve_bits(randn(outputs, 256, dtype=torch.bfloat16))
    for _ in range(2):  # its counters must be left at 0
        x, theirs = randn(rows, 256, dtype=dtype), randn(rows, outputs, dtype=dtype)
        (ours, received), sent = swap_with_the_twin(
            *ends, lambda end, x=x: fused.packed_exchange(x, weight, end), theirs
        )
        wanted = reference.packed_product(x.float(), weight)
        assert (ours - wanted).norm() < wanted.norm() * (1e-2 if dtype == torch.bfloat16 else 1e-4)
        assert torch.equal(received, theirs) and torch.equal(sent, ours)


def test_a_long_product_of_many_rows_is_sent_in_the_most_waves(monkeypatch, ends):
    monkeypatch.setattr(layout, "_LEAST_BYTES_FOR_WAVES", 512)
    assert len(cuts_for(2, 640, 768, 4)) + 1 == layout.MOST_WAVES
    x, theirs, weight = randn(2, 768), randn(2, 640), pack_twelve_bits(randn(640, 768, dtype=torch.bfloat16))
    (ours, received), sent = swap_with_the_twin(*ends, lambda end: fused.packed_exchange(x, weight, end), theirs)
    assert (ours - reference.packed_product(x, weight)).norm() < 1e-4 * ours.norm()
    assert torch.equal(received, theirs) and torch.equal(sent, ours)


def test_a_matrix_that_is_already_whole_can_go_in_waves_too(ends):
    ours, theirs = randn(3, 1280), randn(3, 1280)
    received, sent = swap_with_the_twin(*ends, lambda channel: fused.exchange(ours, channel, (3, 9)), theirs)
    assert torch.equal(received, theirs) and torch.equal(sent, ours)


@each_dtype
def test_the_norm_adds_the_peers_term_as_an_all_reduce_would(dtype):
    ours, theirs, residual, weight = randn(3, 80, dtype=dtype), randn(3, 80, dtype=dtype), randn(3, 80), randn(80)
    got = check("add_norm", ours, residual, weight, 1e-6, theirs)
    for other in (
        fused.add_norm(theirs, residual, weight, 1e-6, ours),
        fused.add_norm(ours + theirs, residual, weight, 1e-6),
    ):
        assert all(map(torch.equal, got, other))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "inputs"), [(1, 3072), (32, 3072), (100, 3072), (128, 8704), (512, 3072)])
def test_replays_of_a_full_size_product_never_read_a_stale_or_unfinished_wave(rows, inputs):
    memory = inbox()
    mirror = Channel.between(memory, memory, torch.device("cuda"), 5)
    x, weight = randn(rows, inputs, dtype=torch.bfloat16), pack_twelve_bits(randn(5120, inputs, dtype=torch.bfloat16))
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")

    def swap():
        ours, theirs = fused.packed_exchange(x.normal_(), weight, mirror)
        wrong.add_((ours != theirs).sum() + ((ours - fused.packed_product(x, weight)).abs() > 4).sum())

    swap()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        swap()
    for _ in range(500):
        graph.replay()
    assert wrong.item() == 0 and mirror.swapped.tolist() == [501] * len(mirror.swapped)


@pytest.mark.gpu
def test_a_silent_peer_ends_the_context_and_gives_no_result():
    code = """if True:
        import torch
        from coppice_kernels import fused
        from coppice_kernels.channel import INBOX_BYTES, Channel
        one, other = torch.zeros(2, INBOX_BYTES, dtype=torch.uint8, pin_memory=True)
        channel = Channel.between(one, other, torch.device("cuda"), 0.2)
        print(fused.exchange(torch.ones(8, device="cuda"), channel).tolist())"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert not done.stdout and "CUDA error" in done.stderr
