"""The mailboxes, and the order of calls that keeps them safe. No Ray is started."""

import threading
from types import SimpleNamespace

import pytest
import torch

from actors.mailboxes import HostMailbox
from actors.transports import ByRefs
from coppice.steps.plan import StepPlan

CPU = torch.device("cpu")


def both_ends(words):
    writer = HostMailbox(words, CPU)
    return writer, HostMailbox(writer.address.words, CPU, writer.address.handles)


def test_a_post_may_fill_the_mailbox_or_be_empty():
    writer, reader = both_ends(2050)
    whole = torch.arange(2050, dtype=torch.int32).view(2, -1)
    assert torch.equal(reader.fetch(writer.post(whole)), whole)
    assert reader.fetch(writer.post(None)) is None


def test_more_than_fits_is_refused():
    writer, _ = both_ends(2048)
    with pytest.raises(RuntimeError, match="exceeds"):
        writer.post(torch.zeros(2049, dtype=torch.int32))


def test_a_ticket_that_comes_before_its_data_waits_for_it():
    """So it is on a GPU, where posting only queues the copy."""
    writer, reader = both_ends(8)
    ticket = writer.post(torch.tensor([1], dtype=torch.int32))
    late = threading.Timer(0.1, writer.post, (torch.tensor([2], dtype=torch.int32),))
    late.start()
    assert reader.fetch(ticket._replace(number=ticket.number + 1)).tolist() == [2]


class Stream:
    """An actor's calls. Each is known by its name and number, and keeps all that is certain to end before it begins."""

    def __init__(self):
        self.calls = []

    def add(self, name, tickets):
        earlier = [*self.calls[-1:], *tickets]
        after = {call.key for call in earlier}.union(*(call.after for call in earlier))
        self.calls.append(SimpleNamespace(key=(name, len(self.calls)), tickets=tickets, after=after))
        return self.calls[-1]


def test_every_post_comes_after_the_reading_of_what_it_overwrites():
    """On CPU a call ends with its work, so a missing wait would show only on a GPU, and only now and then."""
    drafts = Stream()
    verifies = Stream()
    drafter = SimpleNamespace(draft=SimpleNamespace(remote=lambda _, *due: drafts.add("draft", due)))
    rank = SimpleNamespace(
        verify=SimpleNamespace(remote=lambda _, drafted: verifies.add("verify", [drafted])),
        result=SimpleNamespace(remote=lambda _: "result"),
    )
    transport = ByRefs(SimpleNamespace(ranks=[rank], drafter=drafter, on_gpu=True))
    for _ in range(20):
        transport.submit(StepPlan.of_trees([0], 4))

    for writers, readers in ((drafts, verifies), (verifies, drafts)):
        reader_of = {ticket.key: call.key for call in readers.calls for ticket in call.tickets}
        assert len(writers.calls) == 20
        for step, write in enumerate(writers.calls):
            assert all(reader_of[earlier.key] in write.after for earlier in writers.calls[:step])
