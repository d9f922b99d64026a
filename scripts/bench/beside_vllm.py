"""Coppice beside vLLM's DFlash, with one plain drafter and no HTTP. It needs a GPU, and vLLM 0.26.

    python -m scripts.bench.beside_vllm eval_*.jsonl --learned FOLDER

If the drafter has a head, that is left out. Answers are greedy and have at most 256 tokens. All engines are loaded
first, and then take turns. Tokens a round leave out each answer's first token, which comes from its prefill; tokens per
second count the time of prefills.
"""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from coppice import Engine, EngineConfig, SamplingParams, generate
from coppice.config import DEFAULT_MODEL
from scripts.bench.harness import Parser, prompts_of, report
from scripts.bench.learning import without_head

MAX_TOKENS = 256
LONGEST = 1024
PROMPTS_BY_STREAMS = {1: 6, 16: 32}  # from each file
VLLM_SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_USE_V2_MODEL_RUNNER": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
Answerer = Callable[[list[list[int]], int], tuple[int, int]]  # prompts and streams, to tokens and rounds


def coppice(config: EngineConfig) -> Answerer:
    engine = Engine(config)

    def answer(prompts: list[list[int]], streams: int) -> tuple[int, int]:
        answers = list(generate(engine, prompts, SamplingParams(max_tokens=MAX_TOKENS), streams))
        return sum(len(done.token_ids) for done in answers), sum(len(done.tokens_per_round) for done in answers)

    return answer


def vllm(config: EngineConfig) -> Answerer:
    os.environ.update(VLLM_SETTINGS)
    module = import_module("vllm")
    llm = module.LLM(
        config.model,
        dtype="bfloat16",
        max_model_len=LONGEST,
        max_num_seqs=config.max_num_seqs,
        speculative_config={"method": "dflash", "model": config.drafter, "num_speculative_tokens": 15},
        enable_prefix_caching=False,
        gpu_memory_utilization=0.1,
        kv_cache_memory_bytes=2**32,
        disable_log_stats=False,
    )
    sampling = module.SamplingParams(temperature=0, max_tokens=MAX_TOKENS, detokenize=False)

    def rounds_so_far() -> int:
        return sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:spec_decode_num_drafts")

    def answer(prompts: list[list[int]], streams: int) -> tuple[int, int]:
        asked = [{"prompt_token_ids": prompt} for prompt in prompts]
        groups = [[one] for one in asked] if streams == 1 else [asked]  # max_num_seqs limits the rest
        before = rounds_so_far()
        answers = [done for group in groups for done in llm.generate(group, sampling, use_tqdm=False)]
        return sum(len(done.outputs[0].token_ids) for done in answers), rounds_so_far() - before

    return answer


def compare(engines: dict[str, Answerer], sets: list[list[list[int]]]) -> None:
    for streams, each in PROMPTS_BY_STREAMS.items():
        prompts = [prompt for group in zip(*(some[:each] for some in sets), strict=True) for prompt in group]
        for name, answer in engines.items():
            answer([some[-1 - i] for some in sets for i in range(each // 6)], streams)  # a warm-up, on other prompts
            began = time.perf_counter()
            tokens, rounds = answer(prompts, streams)
            figures = {
                "tokens_per_second": round(tokens / (time.perf_counter() - began)),
                "tokens_per_round": round((tokens - len(prompts)) / rounds, 2),
            }
            report(engine=name, streams=streams, tokens=tokens, **figures)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--drafter", help="by default the bundled one")
    parser.add_argument("--learned", help="the same drafter with the head that it learnt; see learned_dir")
    flags = parser.parse_args()
    config = EngineConfig(
        model=flags.model,
        drafter=flags.drafter,
        max_model_len=LONGEST,
        max_num_seqs=max(PROMPTS_BY_STREAMS),
        enable_prefix_caching=False,
    )
    with tempfile.TemporaryDirectory() as folder:
        config = replace(config, drafter=without_head(config, Path(folder)))
        engines = {
            "vLLM": vllm(config),
            "Coppice, chain": coppice(replace(config, speculation="chain")),
            "Coppice, 32 nodes": coppice(replace(config, tree_nodes=32)),
            "Coppice, default": coppice(config),
        }
    if flags.learned:
        engines["Coppice, default, after learning"] = coppice(replace(config, drafter=flags.learned))
    compare(engines, [prompts_of(file, config) for file in flags.files])


if __name__ == "__main__":
    main()
