"""Tokens per round and decoding speed on real prompts, as docs/performance.md reports them.

    python -m scripts.bench.default acceptance eval_*.jsonl
    python -m scripts.bench.default cheap eval_*.jsonl
    python -m scripts.bench.default schema eval_*.jsonl
    python -m scripts.bench.default speed eval_*.jsonl
    python -m scripts.bench.default peer eval_*.jsonl
    python -m scripts.bench.default streams eval_*.jsonl

Answers have at most 256 tokens, and are greedy unless stated. The prefix cache is off. Engine flags pass through.
"""

import json
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch

from coppice import Engine, EngineConfig, SamplingParams, generate
from coppice.devices import choose_device, choose_dtype
from scripts.bench.harness import Parser, prompts_of, report

MAX_TOKENS = 256
STREAMS = 16
GREEDY = SamplingParams(max_tokens=MAX_TOKENS)
PromptSets = dict[str, list[list[int]]]


def tokens_per_round(engine: Engine, sets: PromptSets, temperature: float) -> dict[str, Any]:
    """For each set: all decoded tokens over all rounds, and the median of each prompt's own ratio."""
    means, medians = {}, {}
    for name, prompts in sets.items():
        each = [replace(GREEDY, temperature=temperature, seed=seed) for seed in range(len(prompts))]
        answers = generate(engine, prompts, each, STREAMS)
        rounds = [done.tokens_per_round for done in answers if done.tokens_per_round]
        means[name] = round(sum(map(sum, rounds)) / sum(map(len, rounds)), 2)
        medians[name] = round(median(map(mean, rounds)), 2)
    return {"temperature": temperature, "mean": round(mean(means.values()), 3), "sets": means, "median_prompt": medians}


def acceptance(config: EngineConfig, sets: PromptSets) -> None:
    for name, settings, temperatures in (
        ("chain", {"speculation": "chain"}, [0]),
        ("tree 16", {"tree_nodes": 16}, [0]),
        ("tree 64", {"tree_nodes": 64}, [0, 0.7]),
    ):
        engine = Engine(replace(config, max_model_len=1024, **settings))
        for temperature in temperatures:
            report(method=name, **tokens_per_round(engine, sets, temperature))


def cheap(config: EngineConfig, sets: PromptSets) -> None:
    """Tokens per round at 32 nodes, with the exact drafter and with the int4 one.

    In float32 both are scored on the same text. In bfloat16 near-ties lead them to different answers.
    """
    config = replace(config, max_model_len=1024, tree_nodes=32)
    engines = [Engine(replace(config, drafter_quantization=format)) for format in ("none", "int4")]
    for temperature in (0, 0.7):
        exact, int4 = (tokens_per_round(engine, sets, temperature) for engine in engines)
        report(exact=exact, int4=int4, ratio=round(int4["mean"] / exact["mean"], 3))


def schema(config: EngineConfig, sets: PromptSets) -> None:
    """Tokens per round at 64 nodes when the first 16 prompts of each set must be answered in JSON."""
    fields = {"steps": {"type": "array", "items": {"type": "string"}}, "answer": {"type": "string"}}
    shape = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    engine = Engine(replace(config, max_model_len=1024, tree_nodes=64))
    prompts = [prompt for prompts in sets.values() for prompt in prompts[:16]]
    for grammar in (None, f"start: %json {json.dumps(shape | {'x-guidance': {'whitespace_pattern': ' ?'}})}"):
        rounds = [done.tokens_per_round for done in generate(engine, prompts, replace(GREEDY, grammar=grammar), 4)]
        pooled, middle = sum(map(sum, rounds)) / sum(map(len, rounds)), median(map(mean, filter(None, rounds)))
        report(schema=bool(grammar), mean=round(pooled, 2), median_prompt=round(middle, 2))


def engine_speed(engine: Engine, prompts: list[list[int]], streams: int = 1) -> float:
    """Output tokens over wall-clock time, prefill included."""
    list(generate(engine, [prompts[0][:8]], SamplingParams(max_tokens=4)))
    began = time.perf_counter()
    tokens = sum(len(done.token_ids) for done in generate(engine, prompts, GREEDY, streams))
    return round(tokens / (time.perf_counter() - began), 1)


def transformers_speed(config: EngineConfig, prompts: list[list[int]]) -> float:
    from transformers import AutoModelForCausalLM

    device = choose_device(config)
    model = AutoModelForCausalLM.from_pretrained(config.model, dtype=choose_dtype(config, device)).to(device)

    def answer(prompt: list[int], count: int) -> int:
        ids = torch.tensor([prompt], device=device)
        return len(
            model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)[0].tolist()
        ) - len(prompt)

    answer(prompts[0], 4)
    began = time.perf_counter()
    return round(sum(answer(prompt, MAX_TOKENS) for prompt in prompts) / (time.perf_counter() - began), 1)


def speed(config: EngineConfig, sets: PromptSets) -> None:
    """Tokens per second for one stream, on the first 4 prompts of each set."""
    prompts = [prompt for prompts in sets.values() for prompt in prompts[:4]]
    ours, plain = (engine_speed(Engine(each), prompts) for each in (config, config.without_speculation()))
    report(default=ours, speculation_off=plain, ratio=round(ours / plain, 2))


def peer(config: EngineConfig, sets: PromptSets) -> None:
    """The same, for transformers' `generate`."""
    report(transformers=transformers_speed(config, [prompt for prompts in sets.values() for prompt in prompts[:4]]))


def streams(config: EngineConfig, sets: PromptSets) -> None:
    """Tokens per second with `auto` and with each fixed size, as the load grows.

    The engines take turns, so that a busy spell of the host hits them alike. Each figure is the median of three runs,
    after one to warm up.
    """
    mixed = [prompt for group in zip(*sets.values(), strict=False) for prompt in group]
    engines = {
        str(nodes): Engine(replace(config, tree_nodes=nodes, max_num_seqs=64, max_model_len=1024))
        for nodes in ("auto", 8, 16, 32, 64, 128)
    }
    for count in (1, 4, 16, 64):
        prompts = list(islice(cycle(mixed), max(24, 8 * count)))
        runs = [{name: engine_speed(engine, prompts, count) for name, engine in engines.items()} for _ in range(4)]
        row = {name: median(run[name] for run in runs[1:]) for name in engines}
        report(streams=count, **row, auto_over_best_fixed=round(row["auto"] / max(list(row.values())[1:]), 3))


def main() -> None:
    benchmarks = {function.__name__: function for function in (acceptance, cheap, schema, speed, peer, streams)}
    parser = Parser(__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("files", type=Path, nargs="+")
    flags, config = parser.parse_with_engine()
    sets = {file.stem: prompts_of(file, config) for file in flags.files}
    benchmarks[flags.benchmark](config, sets)


if __name__ == "__main__":
    main()
