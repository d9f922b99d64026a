"""How many answers equal those of plain decoding alone, token for token, for each way to speculate and each load.

    python -m scripts.bench.exact eval_*.jsonl --exact

Engine flags pass through. With --exact, it exits with 1 if any answer differs.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from coppice import Engine, EngineConfig, SamplingParams, generate
from coppice.text.prompts import read_prompts
from coppice.text.tokenizer import Tokenizer

WAYS: dict[str, dict[str, Any]] = {
    "chain": {"speculation": "chain"},
    "16 nodes": {"tree_nodes": 16},
    "64 nodes": {"tree_nodes": 64},
    "auto": {"tree_nodes": "auto"},
}
STREAMS = (16, 1)
SAMPLINGS = {"greedy": SamplingParams(), "seeded": SamplingParams(temperature=0.7, top_p=0.95)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--each", type=int, help="prompts to take from each file; by default all")
    EngineConfig.add_flags(parser)
    parser.set_defaults(max_model_len=1024, max_num_seqs=max(STREAMS), enable_prefix_caching=False)
    flags = parser.parse_args()
    config = EngineConfig.from_flags(flags)
    tokenizer = Tokenizer(config.model_source)
    prompts = [one.token_ids for file in flags.files for one in read_prompts(file, lambda: tokenizer)[: flags.each]]
    engines = {way: Engine(replace(config, **settings)) for way, settings in WAYS.items()}
    engines["off"] = Engine(config.without_speculation())

    all_equal = True
    for kind, sampling in SAMPLINGS.items():
        each = [replace(sampling, max_tokens=flags.max_tokens, seed=seed) for seed in range(len(prompts))]
        wanted = [done.token_ids for done in generate(engines["off"], prompts, each)]
        print(json.dumps({"sampling": kind, "answers": len(wanted), "tokens": sum(map(len, wanted))}), flush=True)
        for streams in STREAMS:
            for way, engine in engines.items():
                if (way, streams) == ("off", 1):
                    continue
                answers = list(generate(engine, prompts, each, streams))
                equal = sum(done.token_ids == tokens for done, tokens in zip(answers, wanted, strict=True))
                all_equal &= equal == len(wanted)
                rounds = [count for done in answers for count in done.tokens_per_round]
                figures = {"equal": equal, "tokens_per_round": round(sum(rounds) / len(rounds), 2)}
                print(json.dumps({"sampling": kind, "way": way, "streams": streams, **figures}), flush=True)
    return int(config.exact and not all_equal)


if __name__ == "__main__":
    sys.exit(main())
