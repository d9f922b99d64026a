"""Each slot's sampling settings, and drawing tokens from logits that may be sharded by vocabulary."""

from collections.abc import Iterable, Sequence
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from coppice_kernels import Ops
from coppice_kernels.layouts import ADJUSTMENT, SAMPLING, Adjustments, TreeRows

from ..devices import upload
from ..models.shards import Ranks
from ..request import MOST_LOGPROBS, MOST_STOP_TOKENS, Logprobs, SamplingParams
from ..steps.plan import Admission

_COLDEST = 1e-5  # below this a temperature is greedy, since dividing by it would overflow
_LEADERS = 64  # the likeliest tokens that each rank shows the others
_MASK_BITS = 32  # tokens in a word of a mask


class DrawMode(IntEnum):
    """What a step's most demanding request needs. Each mode has its own graphs, and can do all that earlier ones do."""

    PLAIN = 0
    ADJUSTED = 1  # bias, penalties, masks and logprobs
    GATHERED = 2  # every rank's logits, since a cutoff can lie below their leading tokens


def read_logprobs(row: Sequence[float], count: int) -> Logprobs:
    """From a row that `Sampler.draw` gives: the drawn token's log-probability, the leading ones, then their ids."""
    chosen, *leading = row
    width = len(leading) // 2
    values = leading[:width][:count]
    ids = leading[width:][:count]
    return Logprobs(chosen, [(int(token), value) for token, value in zip(ids, values, strict=True)])


def _uses_tables(sampling: SamplingParams) -> bool:
    return sampling.penalised or bool(sampling.logit_bias)


def _sampling_row(sampling: SamplingParams, vocab_size: int) -> list[float]:
    """The limits keep each value meaningful in float32."""
    row = [0.0] * SAMPLING.FIELDS
    row[SAMPLING.TEMPERATURE] = min(sampling.temperature, 1e30) if sampling.temperature >= _COLDEST else 0
    row[SAMPLING.TOP_K] = sampling.top_k if sampling.top_k < vocab_size else 0
    row[SAMPLING.TOP_P] = max(sampling.top_p, 1e-30)
    row[SAMPLING.MIN_P] = sampling.min_p
    return row


def _adjustment_row(admission: Admission) -> list[float]:
    sampling = admission.sampling
    row = [0.0] * ADJUSTMENT.FIELDS
    row[ADJUSTMENT.USES_TABLES] = float(_uses_tables(sampling))
    row[ADJUSTMENT.PRESENCE_PENALTY] = sampling.presence_penalty
    row[ADJUSTMENT.FREQUENCY_PENALTY] = sampling.frequency_penalty
    row[ADJUSTMENT.REPETITION_PENALTY] = sampling.repetition_penalty
    row[ADJUSTMENT.FIRST_STOP] = admission.prompt_length + min(sampling.min_tokens, 2**24)
    row[ADJUSTMENT.MASKED] = float(sampling.constrained)
    return row


def _cutoff_may_pass_the_leaders(settings: Sequence[float]) -> bool:
    if settings[SAMPLING.TEMPERATURE] == 0:
        return False
    if settings[SAMPLING.TOP_K]:
        return settings[SAMPLING.TOP_K] >= _LEADERS
    return settings[SAMPLING.TOP_P] < 1 or settings[SAMPLING.MIN_P] > 0


class Sampler:
    """Every rank draws from the same gathered numbers with the same noise, so ranks cannot disagree."""

    def __init__(self, ranks: Ranks, vocab_size: int, slots: int, rows: int, device: torch.device) -> None:
        self._ranks = ranks
        self._vocab_size = vocab_size
        self._device = device
        self._share = ranks.share(vocab_size)  # the token ids whose logits this rank has
        self._ids = torch.arange(self._share.start, self._share.stop, dtype=torch.int32, device=device)

        self._settings = torch.zeros(slots, SAMPLING.FIELDS, device=device)
        self._wants_logprobs = torch.zeros(slots, device=device)
        self._seeds = torch.zeros(slots, dtype=torch.int64, device=device)
        self._modes = [DrawMode.PLAIN] * slots
        self.stops = torch.full((slots, MOST_STOP_TOKENS), -1, dtype=torch.int32, device=device)
        self._adjustments = Adjustments(
            settings=torch.zeros(slots, ADJUSTMENT.FIELDS, device=device),
            counts=torch.empty(slots, len(self._ids), dtype=torch.int32, device=device),
            bias=torch.empty(slots, len(self._ids), device=device),
            stops=self.stops,
        )
        mask_words = (vocab_size + _MASK_BITS - 1) // _MASK_BITS
        self.allowed = torch.empty(rows, mask_words, dtype=torch.int32, device=device)

        # Times the first and plus the second, a row of settings keeps its temperature and loses its cutoffs.
        self._only_temperature = torch.zeros(SAMPLING.FIELDS, device=device)
        self._only_temperature[SAMPLING.TEMPERATURE] = 1
        self._no_cutoffs = torch.zeros(SAMPLING.FIELDS, device=device)
        self._no_cutoffs[SAMPLING.TOP_P] = 1

        self.modes = list(DrawMode) if ranks.size > 1 else [DrawMode.PLAIN, DrawMode.ADJUSTED]

    def admit(self, admissions: Sequence[Admission], slots: Tensor) -> None:
        rows = []
        for admission in admissions:
            sampling = admission.sampling
            settings = _sampling_row(sampling, self._vocab_size)
            rows.append([*settings, *_adjustment_row(admission), float(sampling.logprobs is not None)])
            self._modes[admission.slot] = self._mode_for(sampling, settings)
            if _uses_tables(sampling):
                self._fill_tables(admission)
        together = upload(self._device, torch.tensor(rows, dtype=torch.float32))  # one copy for three tables
        all_settings, adjustments, wants_logprobs = together.split([SAMPLING.FIELDS, ADJUSTMENT.FIELDS, 1], dim=1)
        self._settings[slots] = all_settings
        self._adjustments.settings[slots] = adjustments
        self._wants_logprobs[slots] = wants_logprobs[:, 0]
        self._seeds[slots] = upload(self._device, torch.tensor([admission.seed for admission in admissions]))

    def _mode_for(self, sampling: SamplingParams, settings: Sequence[float]) -> DrawMode:
        if self._ranks.size > 1 and _cutoff_may_pass_the_leaders(settings):
            return DrawMode.GATHERED
        changes_logits = _uses_tables(sampling) or sampling.min_tokens > 0 or sampling.constrained
        if changes_logits or sampling.logprobs is not None:
            return DrawMode.ADJUSTED
        return DrawMode.PLAIN

    def _fill_tables(self, admission: Admission) -> None:
        """The slot's counts and bias, as `Adjustments` describes them."""
        tokens = np.array(admission.tokens, np.int64)
        prompt = tokens[: admission.prompt_length]
        output = tokens[admission.prompt_length :]
        counts = 2 * np.bincount(output, minlength=self._vocab_size).astype(np.int32)
        counts[prompt] |= 1
        self._adjustments.counts[admission.slot] = upload(self._device, torch.from_numpy(counts[self._share]))

        logit_bias = admission.sampling.logit_bias
        bias = np.zeros(self._vocab_size, np.float32)
        bias[list(logit_bias)] = list(logit_bias.values())
        self._adjustments.bias[admission.slot] = upload(self._device, torch.from_numpy(bias[self._share]))

    def mode(self, slots: Iterable[int]) -> DrawMode:
        return max(self._modes[slot] for slot in slots)

    def count(self, slots: Tensor, tokens: Tensor, emitted: Tensor) -> None:
        """Add the tokens [B, P] that are marked as `emitted` to their slots' counts.

        The others add 0 to some entry, since leaving them out would make the shapes vary.
        """
        columns = (tokens - self._share.start).clamp(0, len(self._ids) - 1).long()
        in_share = columns + self._share.start == tokens
        counted = emitted & in_share
        entries = slots[:, None].long() * len(self._ids) + columns
        self._adjustments.counts.view(-1).index_add_(0, entries.flatten(), 2 * counted.flatten().int())

    def draw(self, ops: Ops, logits: Tensor, rows: TreeRows, mode: DrawMode) -> tuple[Tensor, Tensor | None]:
        """From this rank's share of the logits: a token for each row, and rows for `read_logprobs`."""
        if mode == DrawMode.PLAIN:
            return self._race(ops, logits, rows, gather=False), None
        adjusted = ops.adjust(logits, rows, self._adjustments, self.allowed, self._share.start)
        drawn = self._race(ops, adjusted, rows, gather=mode == DrawMode.GATHERED)
        return drawn, self.logprobs(ops, logits, drawn, rows.slots)

    def _race(self, ops: Ops, logits: Tensor, rows: TreeRows, gather: bool) -> Tensor:
        settings = self._settings.index_select(0, rows.slots)
        seeds = self._seeds.index_select(0, rows.slots)
        if gather or self._ranks.size == 1:
            return ops.sample(self._ranks.gather(logits), settings, seeds, rows.positions)

        # Gathering all logits is slow, so each rank sends only the tokens that could win. With a small top-k, the
        # winner is among its leading tokens. With no cutoff, it is the winner of a race among the rank's own tokens.
        values, leaders, _ = ops.top_k(logits, min(_LEADERS, logits.shape[1]))
        uncut = settings * self._only_temperature + self._no_cutoffs
        winner = ops.sample(logits, uncut, seeds, rows.positions, self._ids.expand_as(logits))[:, None]
        winner_value = logits.gather(1, winner.long())
        already_entered = (leaders == winner).any(1, keepdim=True)
        winner_value = winner_value.masked_fill(already_entered, -torch.inf)
        own_ids = torch.cat([leaders, winner], dim=1) + self._share.start
        own_values = torch.cat([values, winner_value], dim=1)

        # The values travel as their bits, so that one collective carries both.
        value_bits, ids = self._ranks.gather(torch.stack([own_values.view(torch.int32), own_ids]))
        if self._ranks.in_order:  # a tie must then go as it would among all logits
            ids, order = ids.sort()
            value_bits = value_bits.gather(1, order)
        column = ops.sample(value_bits.view(torch.float32), settings, seeds, rows.positions, ids)
        return ids.gather(1, column.long()[:, None])[:, 0]

    def logprobs(self, ops: Ops, logits: Tensor, drawn: Tensor, slots: Tensor) -> Tensor:
        """Rows for `read_logprobs`. Those of slots that want none hold anything."""
        width = logits.shape[1]
        first_id = self._share.start
        temperatures = self._wants_logprobs.index_select(0, slots)  # 1, or 0 for a row that `top_k` may skip
        values, ids, normaliser = ops.top_k(logits, min(MOST_LOGPROBS, width), temperatures)
        column = (drawn - first_id).clamp(0, width - 1)
        chosen = logits.gather(1, column.long()[:, None])
        if self._ranks.size > 1:
            in_share = (column + first_id == drawn)[:, None]
            chosen = chosen * in_share  # the other ranks give 0, so the sum is the drawn token's logit
            own = torch.cat([chosen, normaliser[:, None], values, ids + first_id], dim=1)
            by_rank = self._ranks.gather(own).unflatten(1, (self._ranks.size, -1))
            each_chosen, each_normaliser, each_values, each_ids = by_rank.split([1, 1, ids.shape[1], ids.shape[1]], 2)
            chosen = each_chosen[..., 0].sum(1, keepdim=True)
            normaliser = each_normaliser[..., 0].logsumexp(1)
            values, order = each_values.flatten(1).topk(min(MOST_LOGPROBS, self._vocab_size))
            ids = each_ids.flatten(1).gather(1, order)
        return torch.cat([chosen - normaliser[:, None], values - normaliser[:, None], ids], dim=1)
