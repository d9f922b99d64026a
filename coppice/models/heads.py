"""Scoring a block's candidates given the token before, which DFlash's own logits cannot see.

Each head gives log-probabilities [B, depths, parents, K]: parent p at a depth is candidate p of the depth before, and
at the first depth every parent is the anchor.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coppice_kernels import Ops, reference
from coppice_kernels.layouts import CLUE, MOST_MATCHED, Copy, History, Noise

from ..weights.sources import Part, RandomWeights, Weights
from .drafter_spec import DrafterSpec, HeadSpec
from .linear import Linear, frozen
from .vocabulary import Vocabulary

# Of the sampler's noise, in the scores of a model that was not trained with it. Its logits are off by some unknown
# amount, so the noise decides less than it will for the target.
NOISE_WEIGHT = 0.5


def of_parents(values: Tensor, anchors: Tensor) -> Tensor:
    """`values` [B, depths, K, ...] moved one depth on, with `anchors` [B, ...] at the first."""
    return torch.cat([anchors[:, None, None].expand_as(values[:, :1]), values[:, :-1]], dim=1)


class ProductHead(nn.Module):
    """DFlash2's selector and DSpark's Markov head: a logit, plus the product of a code for each of the two tokens."""

    def __init__(self, weights: Weights, spec: DrafterSpec, head: HeadSpec) -> None:
        super().__init__()
        names = ("markov_head.markov_w1.weight", "markov_head.markov_w2.weight")
        self.mix = None
        if head.kind == "selector":
            names = "candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook"
            shape = (head.rank, spec.stack.hidden_size)
            self.mix = Linear.read(weights, Part("candidate_selector.hidden_projection", shape, delicate=True))
        self.before = frozen(weights.read(names[0], (spec.stack.vocab_size, head.rank)))
        self.after = frozen(weights.read(names[1], (spec.draft_vocab_size, head.rank)))

    def forward(self, ops: Ops, hidden: Tensor, logits: Tensor, columns: Tensor, parents: Tensor) -> Tensor:
        """The candidates' `logits` and `columns` in the drafter's vocabulary, and their parents' token ids."""
        codes = F.embedding(parents, self.before)
        if self.mix:
            codes = codes * self.mix(ops, hidden.flatten(0, 1)).view(*parents.shape[:2], 1, -1)
        return (logits[:, :, None] + codes @ F.embedding(columns, self.after).mT).log_softmax(3)


class Ranked(NamedTuple):
    """The best of each depth's logits, falling."""

    logits: Tensor  # [B, depths, K]
    columns: Tensor  # in the drafter's vocabulary
    normalisers: Tensor  # [B, depths] the logsumexp of all

    @classmethod
    def of(cls, ops: Ops, logits: Tensor, count: int) -> "Ranked":
        return cls(*(part.unflatten(0, logits.shape[:2]) for part in ops.top_k(logits.flatten(0, 1), count)))


class Evidence(NamedTuple):
    """What our own head is told about each candidate."""

    ids: Tensor  # [B, depths, K]
    clues: Tensor  # see CLUE
    rest: Tensor  # [B, depths] the log-probability of all other tokens
    runs: Tensor  # [B, depths, K, K], from `copy_runs`
    temperatures: Tensor  # [B]


def find_evidence(
    ops: Ops,
    head: HeadSpec,
    logits: Tensor,
    best: Ranked,
    history: History,
    copy: Copy | None,
    noise: Noise,
) -> Evidence:
    """From float32 logits [B, depths, V], with the `copy` if the head sees one. The noise is the target's own."""
    ids = best.columns
    if copy:  # a copied token that is no candidate replaces the last
        copied = copy.tokens[:, : ids.shape[1], None]
        is_new = (copied >= 0) & (ids != copied).all(2, keepdim=True)
        ids = torch.cat([ids[..., :-1], copied.where(is_new, ids[..., -1:])], dim=2)
    runs = ops.copy_runs(ids, history) if copy else ids.new_zeros(*ids.shape, head.candidates)
    clues = ops.clues(logits, best.normalisers, ids, noise._replace(temperatures=noise.temperatures * head.noise))
    covered = clues[..., CLUE.OWN].exp().sum(2)
    return Evidence(ids, clues, (1 - covered).clamp(min=1e-4).log(), runs, noise.temperatures)


class Questions(NamedTuple):
    """What our own head is asked: how likely each candidate is after each of P parents. Depths are independent."""

    hidden: Tensor  # [B, depths, hidden_size]
    parents: Tensor  # [B, depths, P]
    parent_clues: Tensor  # [B, depths, P, FIELDS]
    temperatures: Tensor  # [B]
    ids: Tensor
    clues: Tensor
    rest: Tensor
    runs: Tensor  # [B, depths, P, K] as rows of the tables that go by depth and run


class Examples(NamedTuple):
    """What our own head learns from: each depth's question, given the true parent, and its answer."""

    questions: Questions
    truths: Tensor  # [B, depths] the true token's place among the candidates, or their count if it is not there
    reached: Tensor  # whether the token is known, and a tree of these candidates could hold its parent


def _run_lengths(depths: int) -> int:
    """How many lengths a run can have."""
    return MOST_MATCHED + depths


def ask(hidden: Tensor, evidence: Evidence, anchors: Tensor, chosen: Tensor | None = None) -> Questions:
    """About every parent, or the `chosen` one [B, depths, 1]."""
    ids, clues, rest, runs, temperatures = evidence
    parents = of_parents(ids, anchors)
    parent_clues = F.pad(clues[:, :-1], (0, 0, 0, 0, 1, 0))  # moved one depth on; the anchor's are zeros
    if chosen is not None:
        parents = parents.gather(2, chosen)
        parent_clues = parent_clues.take_along_dim(chosen[..., None], 2)
        runs = runs.take_along_dim(chosen[..., None], 2)
    step = _run_lengths(ids.shape[1])
    first_rows = torch.arange(0, step * ids.shape[1], step, dtype=torch.int32, device=ids.device)[:, None, None]
    return Questions(hidden, parents, parent_clues, temperatures, ids, clues, rest, runs + first_rows)


def examples(hidden: Tensor, evidence: Evidence, anchors: Tensor, labels: Tensor) -> Examples:
    """`labels` [B, depths] are the tokens that followed the anchors, or -1 where they are not known."""
    among, places = (evidence.ids == labels[..., None]).max(2)
    reached = F.pad(among[:, :-1], (1, 0), value=True).cumprod(1).bool() & (labels >= 0)
    questions = ask(hidden, evidence, anchors, F.pad(places[:, :-1], (1, 0))[..., None])
    return Examples(questions, places.where(among, evidence.ids.shape[2]), reached)


def losses_with_no_head(questions: Questions, truths: Tensor) -> Tensor:
    """As `ParentHead.losses`, for the scores that the drafter's own trees are built from."""
    own, noise = questions.clues[..., CLUE.OWN], questions.clues[..., CLUE.NOISE]
    scores = (own + NOISE_WEIGHT * noise).log_softmax(2) + own.logsumexp(2, keepdim=True)
    scores = torch.cat([scores, questions.rest[..., None]], dim=2).log_softmax(2)
    return -scores.gather(2, truths[..., None])[..., 0]


class ParentHead(nn.Module):
    """A small network that sees a row's hidden state and one parent. It corrects the hidden state and weighs the clues.

    Tokens enter through the target's embedding and head, so it has no table the size of the vocabulary.
    """

    # Beside the correction, the network gives a weight for each clue, one for the run and one for the rest.
    _CLUE_GATES = slice(0, CLUE.FIELDS)
    _RUN_GATE = slice(CLUE.FIELDS, CLUE.FIELDS + 1)
    _REST_GATE = slice(CLUE.FIELDS + 1, CLUE.FIELDS + 2)
    GATES = 8  # with padding

    def __init__(self, weights: Weights, spec: DrafterSpec, head: HeadSpec) -> None:
        super().__init__()
        hidden = spec.stack.hidden_size
        rank = head.rank
        depths = spec.depths
        runs = _run_lengths(depths)
        shapes = {
            "state": (rank, hidden),
            "parent": (rank, hidden + 2 * CLUE.FIELDS),  # its embedding, its clues, the temperature as often
            "up": (4 * rank, rank),
            "down": (rank, 2 * rank),
            "out": (hidden + self.GATES, rank),
            "situations": (depths * runs, rank),  # by depth and the parent's best run
            "run_scores": (depths * runs, 1),
        }
        self.tensors = nn.ParameterDict({name: frozen(weights.read(name, shape)) for name, shape in shapes.items()})
        weights.refuse_unread()

    @classmethod
    def untrained(cls, spec: DrafterSpec, head: HeadSpec, device: torch.device, dtype: torch.dtype) -> "ParentHead":
        """It scores as the drafter's logits do."""
        made = cls(RandomWeights(device, dtype), spec, head)
        made.tensors["out"].zero_()
        made.tensors["run_scores"].zero_()
        return made

    @property
    def is_untrained(self) -> bool:
        return not self.tensors["out"].any()

    def stored(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self.tensors.items())

    def losses(self, vocabulary: Vocabulary, questions: Questions, truths: Tensor) -> tuple[Tensor, Tensor]:
        """For `Examples`: each one's loss, and its likeliest token. The torch twins can be differentiated."""
        scores = self(reference, vocabulary, questions)[:, :, 0]
        likeliest = questions.ids.gather(2, scores[..., :-1].argmax(2, keepdim=True))
        return -scores.gather(2, truths[..., None])[..., 0], likeliest[..., 0]

    def about_tokens(self, vocabulary: Vocabulary, tokens: Tensor) -> Tensor:
        """The part of its input that depends only on which token the parent is."""
        embedded = vocabulary.embed(tokens)
        return F.linear(F.rms_norm(embedded, embedded.shape[-1:]), self.tensors["parent"][:, : embedded.shape[-1]])

    def forward(self, ops: Ops, vocabulary: Vocabulary, questions: Questions, table: Tensor | None = None) -> Tensor:
        """[B, depths, P, K + 1]; the last column is for all other tokens. `table` is `about_tokens` for every token."""
        w = self.tensors
        hidden, parents, parent_clues, temperatures, ids, clues, rest, runs = questions
        size = hidden.shape[2:]
        heat = temperatures[:, None, None, None].expand_as(parent_clues)
        x = self.about_tokens(vocabulary, parents) if table is None else F.embedding(parents, table)
        x = x + F.linear(torch.cat([parent_clues, heat], 3).to(hidden.dtype), w["parent"][:, size[0] :])
        x = x + F.linear(F.rms_norm(hidden, size), w["state"])[:, :, None]
        x = x + F.embedding(runs.amax(3), w["situations"])
        x = F.rms_norm(x, x.shape[3:]).flatten(0, 2)
        x = x + F.linear(ops.silu_mul(F.linear(x, w["up"])), w["down"])
        out = F.linear(F.rms_norm(x, x.shape[1:]), w["out"]).view(*parents.shape, -1)
        query, gates = out.split(size[0], dim=3)
        gates = gates.float() / 8  # so that they learn more slowly than the query

        scores = clues[:, :, None, :, CLUE.OWN] + gates[..., self._CLUE_GATES] @ clues.mT
        scores = scores + query @ vocabulary.outputs(ids).mT
        run_scores = F.embedding(runs, w["run_scores"])[..., 0]
        scores = torch.addcmul(scores, run_scores, 4 + 4 * gates[..., self._RUN_GATE])
        rest_score = rest[..., None, None] + 8 * gates[..., self._REST_GATE]
        return torch.cat([scores, rest_score], dim=3).log_softmax(3)
