"""Check that speculation gives the tokens of plain decoding. A fault ends it with status 1."""

import argparse
import json
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from ..bench.verify import INT8_CACHE_TOLERANCE, TOLERANCES, Verdict, judge
from ..config import EngineConfig
from ..devices import choose_device, choose_dtype
from ..errors import ConfigError, RequestError
from ..offline import generate
from ..pair import resolve
from ..request import Request, SamplingParams
from ..speculation import method_of
from ..text.prompts import InputPrompt, read_prompts
from ..text.samples import sample_prompts
from ..text.tokenizer import Tokenizer
from ..weights.tokenizer_files import has_tokenizer
from .generate import _engine

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompts", type=Path, nargs="+", metavar="FILE", help="as for `coppice generate`; by default 8 built-in ones")
    add("--max-tokens", type=int, default=256, help="for each answer (default 256)")
    add("--concurrency", type=int, default=1, help="speculative answers in progress at once (default 1)")
    add("--tolerance", type=float, help="the largest logit gap of a near-tie; by default it follows the dtype")
    add("--temperature", type=float, default=0, help="with --exact, compare seeded samples (default 0: greedy)")
    add("--top-p", type=float, default=1, help="for those samples (default 1)")
    add("--json", action="store_true", help="print one JSON object")
    EngineConfig.add_flags(parser)
    # Unlike a server's: `auto` could stop drafting, and with a prefix cache one answer would build on the other's.
    parser.set_defaults(run=run, tree_nodes=64, enable_prefix_caching=False)


def _describe(verdict: Verdict, show: Callable[[int], str]) -> str:
    plain, other = ("the end" if t is None else show(t) for t in (verdict.plain_token, verdict.speculative_token))
    bound = "at least " if verdict.gap_is_bound else ""
    gap = "" if verdict.gap is None else f"; logit gap {bound}{verdict.gap:.4g}"
    return f"{verdict.label} after {verdict.agreed} tokens: plain decoding gives {plain} and speculation {other}{gap}"


def _tolerance(flags: argparse.Namespace, config: EngineConfig) -> float | None:
    if config.exact:
        if flags.tolerance is not None:
            raise ConfigError("tolerance is given, and with exact there are no near-ties; leave one of them out")
        return None
    if flags.tolerance is None:
        if config.kv_cache_dtype == "int8":
            return INT8_CACHE_TOLERANCE
        return TOLERANCES[str(choose_dtype(config, choose_device(config))).removeprefix("torch.")]
    if not flags.tolerance >= 0:
        raise ConfigError(f"tolerance is {flags.tolerance}; it must be 0 or more")
    return flags.tolerance


def run(flags: argparse.Namespace) -> int:
    if flags.concurrency < 1:
        raise ConfigError(f"concurrency is {flags.concurrency}; it must be at least 1")
    flags.max_num_seqs = getattr(flags, "max_num_seqs", flags.concurrency)
    config = EngineConfig.from_flags(flags)
    sampling = SamplingParams(max_tokens=flags.max_tokens, temperature=flags.temperature, top_p=flags.top_p)
    if sampling.temperature and not config.exact:
        raise ConfigError("temperature is given, and only greedy near-ties can be told from faults; add --exact")
    if not method_of(config).drafts or config.tree_nodes == 1:
        raise ConfigError("speculation is off, which leaves nothing to compare; drop that flag, or raise tree_nodes")
    pair = resolve(config)
    tolerance = _tolerance(flags, config)
    tokenizer = cache(lambda: Tokenizer(config.tokenizer_source))
    if flags.prompts:
        prompts = [prompt for path in flags.prompts for prompt in read_prompts(path, tokenizer)]
    else:
        samples = sample_prompts(config.tokenizer_source, pair.target.stack.vocab_size)
        prompts = [InputPrompt(f"built-in prompt {number}", tokens) for number, tokens in enumerate(samples, 1)]

    def show(token: int) -> str:
        if not has_tokenizer(config.tokenizer_source):
            return str(token)
        return f"{token} {tokenizer().decode([token], special=True)!r}"

    verdicts = []
    with _engine(config) as engine:
        for prompt in prompts:
            try:
                engine.limits.check(Request("", prompt.token_ids, sampling))
            except RequestError as error:
                raise ConfigError(f"{prompt.origin}: {error}") from None
        log.info("answering %d prompts with speculation, then plainly", len(prompts))
        seeded = [replace(sampling, seed=seed) for seed in range(len(prompts))]
        answers = list(generate(engine, [prompt.token_ids for prompt in prompts], seeded, flags.concurrency))
        for prompt, answer, its_sampling in zip(prompts, answers, seeded, strict=True):
            verdict = judge(prompt.token_ids, engine, answer.token_ids, its_sampling, tolerance)
            verdicts.append(verdict)
            if verdict.label != "same" and not flags.json:
                print(f"{prompt.origin}: {_describe(verdict, show)}", flush=True)
    rounds = [tokens for answer in answers for tokens in answer.tokens_per_round]
    gain = sum(rounds) / max(len(rounds), 1)
    labels = Counter(verdict.label for verdict in verdicts)
    if gain <= 1:
        log.warning("no draft was accepted, so this shows little; check the drafter, or raise --max-tokens")
    if flags.json:
        rows = [{"origin": p.origin, **asdict(verdict)} for p, verdict in zip(prompts, verdicts, strict=True)]
        report = {"format_version": FORMAT_VERSION, "tolerance": tolerance, "tokens_per_round": gain, "prompts": rows}
        print(json.dumps(report))
    else:
        near_ties = "" if tolerance is None else f"near-ties (gap up to {tolerance:g}): {labels['near-tie']}, "
        print(
            f"same: {labels['same']}, {near_ties}"
            f"faults: {labels['fault']}; {sum(v.agreed for v in verdicts)} tokens agreed, at {gain:.2f} a round"
        )
        if labels["near-tie"]:
            log.info("with --exact, rounding does not depend on speculation, and there are no near-ties")
    return int(bool(labels["fault"]))
