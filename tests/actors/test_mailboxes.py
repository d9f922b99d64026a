"""The mailboxes, and the order of calls that keeps their slots safe. No Ray is started."""

import random
import threading
from types import SimpleNamespace

import pytest
import torch

from actors.mailboxes import HostMailbox
from actors.transports import ByRefs
from coppice.workers.plan import StepPlan

CPU = torch.device("cpu")


def both_ends(words):
    writer = HostMailbox(words, CPU)
    return writer, HostMailbox(writer.address.words, CPU, writer.address.handles)


@pytest.mark.parametrize("half", [1, 1024, 1025])
def test_two_halves_do_not_touch_and_slot_0_can_take_the_whole(half):
    writer, reader = both_ends(2 * half)
    whole = torch.arange(2 * half, dtype=torch.int32).view(2, half)
    tickets = [writer.post(whole[slot], slot) for slot in (1, 0)]
    assert [reader.fetch(ticket).tolist() for ticket in tickets] == whole.flip(0).tolist()
    assert torch.equal(reader.fetch(writer.post(-whole, 0)), -whole)
    assert reader.fetch(writer.post(None, 0)) is None


def test_more_than_fits_is_refused():
    writer, _ = both_ends(2048)
    with pytest.raises(RuntimeError, match="exceeds"):
        writer.post(torch.zeros(1025, dtype=torch.int32), 1)


def test_a_ticket_that_comes_before_its_data_waits_for_it():
    """So it is on a GPU, where posting only queues the copy."""
    writer, reader = both_ends(8)
    ticket = writer.post(torch.tensor([1], dtype=torch.int32), 0)
    late = threading.Timer(0.1, writer.post, (torch.tensor([2], dtype=torch.int32), 0))
    late.start()
    assert reader.fetch(ticket._replace(number=ticket.number + 1)).tolist() == [2]


class Stream:
    """An actor's calls. Each is known by its name and number, and keeps all that is certain to end before it begins."""

    def __init__(self):
        self.calls = []

    def add(self, name, slot, tickets):
        earlier = [*self.calls[-1:], *tickets]
        after = {call.key for call in earlier}.union(*(call.after for call in earlier))
        self.calls.append(SimpleNamespace(key=(name, len(self.calls)), slot=slot, tickets=tickets, after=after))
        return self.calls[-1]


@pytest.mark.parametrize("seed", range(5))
def test_every_post_comes_after_the_reading_of_what_it_overwrites(seed):
    """On CPU a call ends with its work, so a missing wait would show only on a GPU, and only now and then."""
    drafts = Stream()
    verifies = Stream()
    drafter = SimpleNamespace(draft=SimpleNamespace(remote=lambda _, slot, *due: drafts.add("draft", slot, due)))
    rank = SimpleNamespace(
        verify=SimpleNamespace(remote=lambda _, drafted: verifies.add("verify", drafted.slot, [drafted])),
        result=SimpleNamespace(remote=lambda _: "result"),
    )
    transport = ByRefs(SimpleNamespace(ranks=[rank], drafter=drafter, on_gpu=True))
    draw = random.Random(seed)
    plans = [StepPlan()]
    for _ in range(60):
        overlaps = plans[-1].nodes > 0 and draw.random() < 0.6
        plans.append(StepPlan(nodes=4, overlaps=overlaps) if overlaps or draw.random() < 0.7 else StepPlan())
    for plan in plans:
        transport.submit(plan)

    for writers, readers in ((drafts, verifies), (verifies, drafts)):
        reader_of = {ticket.key: call.key for call in readers.calls for ticket in call.tickets}
        for step, write in enumerate(writers.calls):
            for earlier_step, earlier in enumerate(writers.calls[:step]):
                both_are_rounds = plans[step].nodes and plans[earlier_step].nodes  # a prefill may fill both slots
                if earlier.slot == write.slot or not both_are_rounds:
                    assert reader_of[earlier.key] in write.after
    assert all(call.slot == 0 for plan, call in zip(plans, verifies.calls, strict=True) if not plan.nodes)
    overlapping = [step for step, plan in enumerate(plans) if plan.overlaps]
    assert overlapping
    assert all(("verify", step - 1) not in drafts.calls[step].after for step in overlapping)
