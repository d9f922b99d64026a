"""What copies from the context add to tokens per round, as docs/drafters.md reports it. A CPU will do.

    python -m scripts.bench.copies scripts/prompts/edits.jsonl eval_mt_bench.jsonl

The target answers each prompt once, and an answer is cut where it begins to loop. Each variant of the drafter is then
replayed over the answers, starting each file with nothing learnt. The first prompts also go through a whole engine,
whose rounds must be the replay's. Engine flags pass through. The prompts in edits.jsonl are model-written.
"""

import sys
from dataclasses import replace
from pathlib import Path
from statistics import mean, median

from coppice import Engine, EngineConfig, SamplingParams, generate
from coppice.bench.replay import Reading, before_loop, read, replay
from coppice.engine.executor import LocalExecutor
from coppice.pair import Pair, resolve
from coppice.speculation import Speculation
from coppice.workers.group import Workers
from scripts.bench.harness import Parser, free_memory, prompts_of, report

STREAMS = 20
Answered = tuple[list[int], list[int], SamplingParams]  # a prompt, its answer, and how that was drawn


class WithinBlock(Pair):
    """Copies stop at the end of the drafter's block."""

    @property
    def speculation(self) -> Speculation:
        assert self.drafter
        return replace(super().speculation, deepest=self.drafter.depths)


def variants(config: EngineConfig) -> dict[str, Pair]:
    pair = resolve(config)
    assert pair.drafter
    plain = replace(pair.drafter, head=None)
    without, copying = (replace(pair.config, copy_drafts=on) for on in (False, True))
    pairs = {
        "plain": Pair(without, pair.target, plain),
        "plain, copies within the block": WithinBlock(copying, pair.target, plain),
        "plain, copies": Pair(copying, pair.target, plain),
    }
    if pair.drafter.head:
        pairs |= {"head": replace(pair, config=without), "head, copies": replace(pair, config=copying)}
    return pairs


def answer(config: EngineConfig, prompts: list[list[int]], sampling: SamplingParams) -> list[Answered]:
    engine = Engine(replace(config, speculation="off", max_num_seqs=STREAMS))
    each = [replace(sampling, seed=seed) for seed in range(len(prompts))]
    answers = [before_loop(done.token_ids) for done in generate(engine, prompts, each, STREAMS)]
    return [answered for answered in zip(prompts, answers, each, strict=True) if len(answered[1]) > 1]


def engine_rounds(pair: Pair, answered: list[Answered]) -> list[list[int]]:
    engine = Engine(pair.config, _executor=LocalExecutor(Workers.load(pair)))
    each = [replace(sampling, max_tokens=len(tokens)) for _, tokens, sampling in answered]
    return [done.tokens_per_round for done in generate(engine, [prompt for prompt, _, _ in answered], each)]


def measure(path: Path, config: EngineConfig, sampling: SamplingParams, checked: int) -> bool:
    """Prints a line for each variant. Returns whether the engine agreed with the replay."""
    answered = answer(config, prompts_of(path, config), sampling)
    readings: list[Reading] = []
    agreed = True
    for name, pair in variants(config).items():
        free_memory()
        workers = LocalExecutor(Workers.load(pair)).workers
        assert workers.drafter
        readings = readings or [read(workers.target, *one) for one in answered]
        rounds = replay(workers.drafter, readings, int(config.tree_nodes))
        same = not checked or engine_rounds(pair, answered[:checked]) == rounds[:checked]
        agreed &= same
        tokens = sum(map(sum, rounds))
        figures = {
            "prompts": path.name,
            "variant": name,
            "answers": len(rounds),
            "tokens": tokens,
            "tokens_per_round": round(tokens / sum(map(len, rounds)), 3),
            "median_prompt": round(median(map(mean, rounds)), 2),
            "engine_agrees": same if checked else None,
        }
        report(**figures)
    return agreed


def main() -> int:
    parser = Parser(__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--max-tokens", type=int, default=192)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument(
        "--checked", type=int, default=1, help="prompts of each file that an engine also runs; it needs float32"
    )
    flags, config = parser.parse_with_engine(tree_nodes=32, max_num_seqs=1, max_model_len=2048)
    if config.tree_nodes in ("auto", 1) or config.speculation != "tree":
        parser.error("this compares trees of one size; leave out --speculation, and give --tree-nodes 2 or more")
    sampling = SamplingParams(max_tokens=flags.max_tokens, temperature=flags.temperature)
    agreed = [measure(path, config, sampling, flags.checked) for path in flags.files]
    return not all(agreed)


if __name__ == "__main__":
    sys.exit(main())
