"""Answer prompts with the engine alone. Only tensor parallelism needs Ray."""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import cache
from pathlib import Path

from ..config import EngineConfig
from ..engine.engine import Engine
from ..errors import ConfigError, RequestError
from ..offline import generate
from ..pair import resolve
from ..request import Request, SamplingParams
from ..text.prompts import InputPrompt, read_prompts
from ..text.tokenizer import Tokenizer
from ..weights.tokenizer_files import has_tokenizer


def configure(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help="one user message")
    source.add_argument(
        "--prompts", type=Path, metavar="FILE", help="JSON lines with messages, prompt or prompt_token_ids"
    )
    parser.add_argument("--max-tokens", type=int, default=256, help="for each answer (default 256)")
    parser.add_argument("--temperature", type=float, default=0.0, help="default 0, which is greedy")
    parser.add_argument("--top-k", type=int, default=0, help="default 0, which is no limit")
    parser.add_argument("--top-p", type=float, default=1.0, help="default 1")
    parser.add_argument("--seed", type=int, help="for every prompt; by default each draws its own")
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the model's end tokens")
    parser.add_argument("--concurrency", type=int, default=1, help="prompts in progress at once (default 1)")
    parser.add_argument("--json", action="store_true", help="print one JSON line for each prompt")
    EngineConfig.add_flags(parser)
    parser.set_defaults(run=run)


def run(flags: argparse.Namespace) -> None:
    if flags.concurrency < 1:
        raise ConfigError(f"concurrency is {flags.concurrency}; it must be at least 1")
    flags.max_num_seqs = getattr(flags, "max_num_seqs", flags.concurrency)
    config = EngineConfig.from_flags(flags)
    sampling = SamplingParams(
        max_tokens=flags.max_tokens,
        temperature=flags.temperature,
        top_k=flags.top_k,
        top_p=flags.top_p,
        seed=flags.seed,
        ignore_eos=flags.ignore_eos,
    )
    resolve(config)
    tokenizer = cache(lambda: Tokenizer(config.tokenizer_source))
    prompts = (
        read_prompts(flags.prompts, tokenizer)
        if flags.prompts
        else [InputPrompt("the argument", tokenizer().encode_question(flags.prompt))]
    )
    decode = tokenizer().decode if has_tokenizer(config.tokenizer_source) else lambda _: ""
    with _engine(config) as engine:
        _answer(engine, prompts, sampling, decode, flags)


def _engine(config: EngineConfig) -> AbstractContextManager[Engine]:
    if config.tensor_parallel_size == 1:
        return nullcontext(Engine(config))
    from serve_app.launch import engine_on_ray

    return engine_on_ray(config)


def _answer(
    engine: Engine,
    prompts: list[InputPrompt],
    sampling: SamplingParams,
    decode: Callable[[list[int]], str],
    flags: argparse.Namespace,
) -> None:
    for prompt in prompts:
        try:
            engine.limits.check(Request("", prompt.token_ids, sampling))
        except RequestError as error:
            raise ConfigError(f"{prompt.origin}: {error}") from None
    for completion in generate(engine, (prompt.token_ids for prompt in prompts), sampling, flags.concurrency):
        text = decode(completion.token_ids)
        rounds = completion.tokens_per_round
        print(json.dumps({**asdict(completion), "text": text}) if flags.json else text, flush=True)
        if rounds and not flags.json:
            print(
                f"[{sum(rounds) / completion.decode_seconds:.0f} tokens/s, {sum(rounds) / len(rounds):.2f} a round]",
                file=sys.stderr,
            )
