"""Whether a set-up fits its cards, how many of them it needs, and what to change if it does not fit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from coppice_kernels.layouts import PAGE_SIZE, pages_for

from ..devices import choose_dtype, spare_memory
from ..errors import ConfigError
from ..models.shards import possible_sizes
from ..pair import Pair
from ..steps.reports import MemoryReport
from ..workers.base import check_head_sizes
from ..workers.forecast import Usage, forecast
from ..workers.memory import pages_that_fit, size_cache
from .findings import GIB, Finding

# Smaller values to advise, for the settings that take memory from the cache.
_THRIFTY = {"max_num_seqs": 2, "prefix_snapshots": 2, "max_num_batched_tokens": 1024}
_MOST_UTILIZATION = 0.97
_LEAST_SAVING = GIB / 20


def _changed(pair: Pair, **settings: Any) -> Pair:
    return pair.with_config(replace(pair.config, **settings))


class Fit:
    """The forecast, laid out on cards. `gpus` are their bytes, rank 0's first."""

    def __init__(self, pair: Pair, gpus: Sequence[int]) -> None:
        config = pair.config
        check_head_sizes(pair.target.stack)
        if pair.drafter:
            check_head_sizes(pair.drafter.stack)
        drafter_gpu = config.tensor_parallel_size if config.drafter_has_own_gpu(len(gpus)) else 0
        ranks, drafter = forecast(pair)
        self.pair = pair
        self.gpus = gpus
        self.tenants: dict[int, list[Usage]] = defaultdict(list)  # by card
        for card, usage in enumerate(ranks):
            self.tenants[card].append(usage)
        if drafter:
            self.tenants[drafter_gpu].append(drafter)
        self.wanted_tokens = config.max_model_len or pair.target.max_positions

    def allowed(self, card: int) -> int:
        return int(self.gpus[card] * self.pair.config.gpu_memory_utilization)

    def total(self, card: int, term: str) -> int:
        return sum(getattr(usage, term) for usage in self.tenants[card])

    def reports(self) -> list[MemoryReport]:
        return [usage.report(card, self.allowed(card)) for card, usages in self.tenants.items() for usage in usages]

    def loads(self, card: int) -> bool:
        return self.total(card, "while_loading") <= self.gpus[card]

    @property
    def tokens(self) -> int:
        """The longest context that fits, up to the one that is wanted."""
        if not all(map(self.loads, self.tenants)):
            return 0
        return min(pages_that_fit(self.reports()) * PAGE_SIZE, self.wanted_tokens)

    def _peak(self, card: int, pages: int) -> int:
        return self.total(card, "fixed") + pages * self.total(card, "page_bytes")

    @property
    def shortfall(self) -> int:
        """The bytes that the fullest card lacks for the wanted context."""
        return max(self._peak(card, pages_for(self.wanted_tokens)) - self.allowed(card) for card in self.tenants)

    @property
    def lacking(self) -> int:
        """The bytes that the fullest card lacks to start at all."""
        config = self.pair.config
        lacks = [self.total(card, "while_loading") - self.gpus[card] for card in self.tenants]
        if pages := config.num_gpu_blocks_override:  # gpu_memory_utilization then has no say
            return max(*lacks, *(self._peak(card, pages) - self.gpus[card] for card in self.tenants))
        pages = pages_for(config.max_model_len or 1)
        return max(*lacks, *(self._peak(card, pages) - self.allowed(card) for card in self.tenants))

    def _saved_by_int8_cache(self) -> int:
        """Bytes on the fullest card, or 0 if that setting is made already or is not worth naming."""
        if self.pair.config.kv_cache_dtype == "int8":
            return 0
        saved = self.shortfall - Fit(_changed(self.pair, kv_cache_dtype="int8"), self.gpus).shortfall
        return saved if saved >= _LEAST_SAVING else 0

    def advice(self) -> str:
        """The setting that costs most, with what each of the others would give. It takes a forecast for each."""
        config = self.pair.config
        changes: dict[str, Any] = {name: value for name, value in _THRIFTY.items() if getattr(config, name) > value}
        if config.gpu_memory_utilization < _MOST_UTILIZATION:
            changes["gpu_memory_utilization"] = _MOST_UTILIZATION
        if not (self.pair.target.quantisation or config.quantization or config.pack_weights):
            changes["pack_weights"] = True
        if config.drafter_quantization == "none":
            changes["drafter_quantization"] = "int4"
        gains = {}
        for name, value in changes.items():
            gains[name] = self.shortfall - Fit(_changed(self.pair, **{name: value}), self.gpus).shortfall
        names = sorted((name for name in gains if gains[name] >= _LEAST_SAVING), key=lambda name: -gains[name])
        savings = [f"{name} {str(changes[name]).lower()} frees {gains[name] / GIB:.1f} GiB" for name in names]

        remedies = []
        if any(config.tensor_parallel_size < size <= len(self.gpus) for size in possible_sizes(self.pair.target.stack)):
            remedies.append("raise tensor_parallel_size")
        if saved := self._saved_by_int8_cache():
            remedies.append(
                f"set kv_cache_dtype to int8, which frees {saved / GIB:.1f} GiB and changes the output a little"
            )
        if not (self.pair.target.quantisation or config.quantization):
            remedies.append("set quantization to fp8, which changes the output a little")
        remedies.append("take a checkpoint with fewer bits")
        otherwise = ", or ".join(remedies)
        if not names:
            return otherwise
        return f"the setting that costs most is {names[0]}: {', '.join(savings)}. For more, {otherwise}"

    def describe(self, card: int) -> str:
        def gib(*terms: str) -> str:
            return f"{sum(self.total(card, term) for term in terms) / GIB:.1f}"

        return (
            f"of {self.gpus[card] / GIB:.1f} GiB, {self.allowed(card) / GIB:.1f} may be used; "
            f"weights take {gib('weights')}, states {gib('states')}, "
            f"graphs and working memory {gib('graphs', 'working')}, and CUDA {gib('cuda', 'nccl')}"
        )

    def findings(self) -> Iterator[Finding]:
        config = self.pair.config
        fits = True
        for card in sorted(self.tenants):
            left = self.allowed(card) - self.total(card, "fixed")
            text = self.describe(card)
            if left < self.total(card, "page_bytes"):
                text += f", which leaves no room for a cache; {self.advice() if fits else 'see above'}"
            elif not self.loads(card):
                text += f", but loading takes {self.total(card, 'while_loading') / GIB:.1f}; use more or larger cards"
            else:
                yield Finding("ok", f"GPU {card}", f"{text}; {left / GIB:.1f} is left for the cache")
                continue
            fits = False
            yield Finding("problem", f"GPU {card}", text)
        if not fits:
            return

        if config.max_model_len and self.tokens < config.max_model_len and not config.num_gpu_blocks_override:
            text = (
                f"max_model_len is {config.max_model_len} and the cache has room for {self.tokens} tokens; "
                f"lower it, or free {self.shortfall / GIB:.1f} GiB; {self.advice()}"
            )
            yield Finding("problem", "context", text)
            return
        try:
            size = size_cache(self.pair, self.reports())
        except ConfigError as error:
            yield Finding("problem", "context", str(error))
            return
        streams = config.max_num_seqs
        each = min(size.pages // streams * PAGE_SIZE, size.max_model_len)
        text = f"one stream of {size.max_model_len}, or {streams} streams of {each}"
        if size.max_model_len < self.wanted_tokens and not config.num_gpu_blocks_override:
            text += f". The model's {self.wanted_tokens} need {self.shortfall / GIB:.1f} GiB more; {self.advice()}"
        yield Finding("ok", "context", f"{size.pages * PAGE_SIZE} tokens of cache: {text}")


def check_cpu_cache(pair: Pair) -> None:
    """Raises ConfigError if, with no GPU, the cache would not hold `max_model_len`."""
    if not pair.config.max_model_len:
        return
    cpu = torch.device("cpu")
    ranks, drafter = forecast(_changed(pair, dtype=str(choose_dtype(pair.config, cpu)).removeprefix("torch.")))
    name, spare = spare_memory(cpu, pair.config.gpu_memory_utilization)
    size_cache(pair, [MemoryReport(name, False, spare, 0, each.page_bytes) for each in (*ranks, drafter) if each])


def fewest_cards(pair: Pair, gpus: Sequence[int]) -> Fit:
    """The least tensor_parallel_size that holds the whole context. If none does, the one that comes nearest."""
    fits = []
    for size in possible_sizes(pair.target.stack):
        if size > len(gpus):
            break
        try:
            fit = Fit(_changed(pair, tensor_parallel_size=size), gpus)
        except ConfigError:
            if size == 1:
                raise
            continue  # a quantised checkpoint's groups cannot be cut for every size
        if fit.tokens == fit.wanted_tokens:
            return fit
        fits.append(fit)
    return min(fits, key=lambda fit: fit.shortfall)
