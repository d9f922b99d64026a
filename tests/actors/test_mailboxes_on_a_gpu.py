"""It needs no Ray, unlike the other tests of the mailboxes."""

import pytest
import torch

from actors.mailboxes import HostMailbox


@pytest.mark.gpu
def test_on_a_gpu_the_readers_stream_waits_and_its_host_does_not():
    gpu = torch.device("cuda")
    writer = HostMailbox(8, gpu)
    reader = HostMailbox(8, gpu, writer.address.handles)
    first, second = torch.tensor([[1], [2]], dtype=torch.int32, device=gpu)
    ticket = writer.post(first)
    assert reader.fetch(ticket).tolist() == [1]
    with torch.cuda.stream(torch.cuda.Stream()):
        early = reader.fetch(ticket._replace(number=ticket.number + 1))
        fetched = torch.cuda.current_stream().record_event()
    assert not fetched.query()
    writer.post(second)
    fetched.synchronize()
    assert early.tolist() == [2]
