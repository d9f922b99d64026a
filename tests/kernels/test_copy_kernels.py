"""Adding a copy to a drafter's choices: the contract by example, and the Triton kernels against their twins."""

import pytest
import torch

from coppice_kernels import fused, reference
from coppice_kernels.layouts import OFFER, PAGE_SIZE, TALLY, Choices, History
from tests.checkpoints import DEVICE
from tests.drafts import paths_of
from tests.kernels.twins import ints

each_twin = pytest.mark.parametrize("ops", [reference, fused], ids=["reference", "fused"])


def history_of(*texts):
    """Text b is in slot b + 1, on pages in a shuffled order. Its last token is the anchor."""
    pages = torch.randperm(3 * (len(texts) + 1), generator=torch.Generator().manual_seed(0)).view(-1, 3)
    tokens = torch.zeros(pages.numel() * PAGE_SIZE, dtype=torch.int32)
    for table, text in zip(pages[1:], texts, strict=True):
        for position, token in enumerate(text[:-1]):
            tokens[table[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE] = token
    lengths, anchors = ints([len(text) - 1 for text in texts]), ints([text[-1] for text in texts])
    return History(tokens.to(DEVICE), pages.int().to(DEVICE), ints(range(1, len(texts) + 1)), lengths, anchors)


def blank(*shape):
    return torch.zeros(shape, dtype=torch.int32, device=DEVICE)


def random_choices(batch, states, count, vocabulary):
    torch.manual_seed(0)
    scores, ids = (4 * torch.randn(batch, states, vocabulary)).log_softmax(2).topk(count)
    below = torch.arange(states)[:, None] + torch.randint(1, 3, ids.shape)
    return Choices(scores.to(DEVICE), ids.int().to(DEVICE), below.where(below < states, -7).int().to(DEVICE))


def add_copy(ops, choices, history, tally, offers, *sees):
    return ops.add_copy_path(choices, ops.find_copy(history, offers.shape[2]), history, tally, offers, *sees)


@each_twin
@pytest.mark.parametrize(("sees_parents", "wanted"), [(False, {7, 3, 9}), (True, {7})])
def test_a_copy_takes_its_learnt_chance_and_the_others_share_the_rest(ops, sees_parents, wanted):
    scores = torch.tensor([[[0.6, 0.3], [0.7, 0.1], [0.5, 0.05]]], device=DEVICE).log()
    choices = Choices(scores, ints([[[1, 5], [2, 8], [3, 9]]]), ints([[[1, 1], [2, 2], [-1, -1]]]))
    tally, offers = blank(TALLY.KINDS, TALLY.FIELDS), blank(2, OFFER.FIELDS, 2)
    kinds = [4, TALLY.OPINIONS]  # a run of 1 at log-odds of -0.85, then a run of 2 that the drafter did not list
    tally[kinds] = ints([[10**6, 650_000], [10**6, 650_000]])
    out = add_copy(ops, choices, history_of([4, 5, 6, 7, 4]), tally, offers, sees_parents, False)
    assert offers[1].tolist() == [[5, 6], [5, 6], kinds]
    assert out.ids[0, [0, 3]].tolist() == [[5, 1, 0], [6, 2, 8]]
    chances = torch.tensor([[0.65, 0.3, 0], [0.65, 0.245, 0.035]], device=DEVICE)
    torch.testing.assert_close(out.scores[0, [0, 3]].exp(), chances, atol=1e-4, rtol=0)
    assert paths_of(ops.build_tree(*out, 6)[0]) == [(5,), (5, 6), (1,), (1, 2), (5, 2)]

    offers = blank(2, OFFER.FIELDS, 3)  # one deeper, to see what lies below the token that was not listed
    out = add_copy(ops, choices, history_of([4, 5, 6, 7, 4]), tally, offers, sees_parents, False)
    assert set(out.ids[0, 4][out.scores[0, 4].isfinite()].tolist()) == wanted


@each_twin
def test_tokens_are_tried_as_far_as_the_text_has_come_and_up_to_the_first_miss(ops):
    offers = blank(5, OFFER.FIELDS, 4)
    offers[:4] = ints([[2, 3, 4, 5], [5, 6, 7, 8], [1, 2, 2, 3]])  # slot 0 is not in the batch, and slot 4 had no copy
    tally = blank(TALLY.KINDS, TALLY.FIELDS)
    ops.tally_copies(tally, offers, history_of([0, 0, 5, 6, 7], [0, 0, 5, 9, 7, 8], [0, 0], [0, 0, 0]))
    assert tally[:4].tolist() == [[0, 0], [2, 2], [3, 2], [0, 0]] and not tally[4:].any()


@pytest.mark.parametrize(
    ("states", "count", "depths", "sees_parents", "sees_copies"),
    [(15, 31, 31, False, False), (40, 16, 17, True, True), (3, 1, 7, True, False)],
)
def test_the_kernels_agree_with_their_twins(states, count, depths, sees_parents, sees_copies):
    vocabulary = count + 2
    choices = random_choices(4, states, count, vocabulary)
    text = torch.randint(vocabulary, (150,)).tolist()
    history = history_of(text + text[50:62], [0, 1, 2] * 9, [1], [1, 2, 0])  # the last two have nothing to copy
    tries = torch.randint(20, (TALLY.KINDS,))
    tally = torch.stack([tries, tries * torch.rand(TALLY.KINDS)], dim=1).int().to(DEVICE)
    later = history_of(text + text[50:67] + [vocabulary], [0, 1, 2] * 11, [1, 1], [1, 2, 0])

    def run(ops):
        counts, offers = tally.clone(), blank(5, OFFER.FIELDS, depths) + 1
        out = add_copy(ops, choices, history, counts, offers, sees_parents, sees_copies)
        ops.tally_copies(counts, offers, later)
        return *out, offers, counts

    wanted = run(reference)
    torch.testing.assert_close(run(fused), wanted, atol=2e-3, rtol=0)
    assert (wanted[-1] - tally).sum(0).tolist() == [6 + 6, 5 + 6]


@pytest.mark.parametrize("sees_parents", [False, True])
def test_the_tree_stays_best_first_with_no_path_twice(sees_parents):
    choices = random_choices(1, 15, 8, 12)
    text = torch.randint(12, (60,)).tolist()
    tally, offers = blank(TALLY.KINDS, TALLY.FIELDS), blank(2, OFFER.FIELDS, 31)
    out = add_copy(reference, choices, history_of(text + text[:20]), tally, offers, sees_parents, False)
    assert (out.scores[..., :-1] >= out.scores[..., 1:]).all() and (out.scores.exp().sum(2) < 1.0001).all()
    paths = paths_of(reference.build_tree(*out, 128)[0])
    assert len(set(paths)) == 127 and tuple(text[20:26]) in paths
    assert tuple(text[20:26]) not in paths_of(reference.build_tree(*choices, 128)[0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN
def test_a_drafter_that_scores_nan_still_gives_a_tree():
    choices = random_choices(1, 3, 7, 12)
    choices.scores.fill_(torch.nan)
    tally, offers = blank(TALLY.KINDS, TALLY.FIELDS), blank(2, OFFER.FIELDS, 4)
    out = add_copy(fused, choices, history_of([0, 1, 2] * 9), tally, offers, False, False)
    assert offers[1, OFFER.KIND].ge(0).all() and offers[1, OFFER.KIND].lt(TALLY.KINDS).all()
    tokens, parents, depths = fused.build_tree(*out, 8)[0].tolist()
    assert all(parents[node] < node and depths[node] == depths[parents[node]] + 1 for node in range(1, 8))
    assert all(0 <= token < 12 for token in tokens)
