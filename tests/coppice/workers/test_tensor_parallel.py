"""Ranks over gloo give one rank's tokens and rounds."""

import json
import multiprocessing
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from coppice import Engine, Request, SamplingParams, generate
from coppice.engine.executor import LocalExecutor
from coppice.models.shards import Ranks
from coppice.pair import resolve
from coppice.workers import sampler
from coppice.workers.group import Workers
from tests.checkpoints import PARITY, ROOT, VOCABULARY, random_prompt
from tests.drafts import with_mtp_head
from tests.engines import deltas_of
from tests.oracle import OracleWorkers
from tests.parity import CASES, PAIR, write_prompts

PROMPTS = [random_prompt(length) for length in (1, 70, 9, 33, 5, 12)]
ADJUSTED = {"presence_penalty": 1, "repetition_penalty": 1.2, "logit_bias": {3: 2, 90: 2}, "logprobs": 2}
NARROW = [{}, {"temperature": 1.5}, {"temperature": 0.9, "top_k": 3, "top_p": 0.9, **ADJUSTED}]
WIDE = [{"temperature": 1.5, "top_p": 0.9}, {"temperature": 2, "top_k": 50}, {"temperature": 2, "min_p": 0.1}]
SAMPLINGS = [SamplingParams(max_tokens=24, seed=i, **options) for i, options in enumerate(NARROW + WIDE)]


def run(config, ranks):
    """Tokens and rounds with the random drafter and an always-right one, and what the first three requests gathered."""
    pair, cpu = resolve(config), torch.device("cpu")
    engine = Engine(config, _executor=LocalExecutor(Workers.load(pair, cpu, ranks)))
    widths, gather = set(), dist.all_gather
    dist.all_gather = lambda parts, x: widths.add(x.shape[-1]) or gather(parts, x)
    done = list(generate(engine, PROMPTS[:3], SAMPLINGS[:3], 3))
    (deltas,) = deltas_of(engine, Request("a", PROMPTS[2], SAMPLINGS[2]))
    logprobs = [x for delta in deltas for row in delta.logprobs for x in (row.chosen, *row.top[0], *row.top[1])]
    dist.all_gather = gather
    done += generate(engine, PROMPTS[3:], SAMPLINGS[3:], 2)
    workers = OracleWorkers.load(pair, cpu, ranks, with_drafter=False)
    workers.know([prompt + d.token_ids for prompt, d in zip(PROMPTS, done, strict=True)])
    done += generate(Engine(config, _executor=LocalExecutor(workers)), PROMPTS, SAMPLINGS, 4)
    return [(d.token_ids, d.tokens_per_round) for d in done], logprobs, widths


def rank_main(config, rank, meeting_file):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    sampler._LEADERS, sampler.MOST_LOGPROBS = 4, 2  # fewer than a rank's share of the tiny vocabulary
    return run(config, Ranks.join(rank, config.tensor_parallel_size, torch.device("cpu"), meeting_file, 60))


@pytest.mark.parametrize(
    ("family", "size", "exact"),
    [
        ("hybrid", 2, False),
        ("hybrid", 2, True),
        pytest.param("hybrid", 4, False, marks=pytest.mark.slow),
        pytest.param("kimi", 2, False, marks=pytest.mark.slow),
        pytest.param("smollm3", 2, False, marks=pytest.mark.slow),
        pytest.param("next-hybrid", 2, False, marks=pytest.mark.slow),
    ],
)
def test_ranks_agree_with_one(tiny, tmp_path, family, size, exact):
    config = tiny(family).config(device="cpu", exact=exact)
    wanted, wanted_logprobs, _ = run(config, Ranks())
    assert wanted[-1][1] == [16, 7]
    multiprocessing.set_forkserver_preload([__name__])  # torch is then imported once, not by each rank
    with multiprocessing.get_context("forkserver").Pool(size) as pool:
        jobs = [(replace(config, tensor_parallel_size=size), rank, str(tmp_path / "meet")) for rank in range(size)]
        for got, logprobs, widths in pool.starmap(rank_main, jobs, chunksize=1):
            assert got == wanted and logprobs == pytest.approx(wanted_logprobs, abs=1e-3)
            assert max(widths) == 6 < VOCABULARY // size


def drafted_texts(config, rank=None, meeting_file=None):
    """Cold, and then after a prefix hit."""
    torch.set_num_threads(1)
    cpu = torch.device("cpu")
    ranks = Ranks() if rank is None else Ranks.join(rank, 2, cpu, meeting_file, 60)
    engine = Engine(config, _executor=LocalExecutor(Workers.load(resolve(config), cpu, ranks)))
    sampling = SamplingParams(max_tokens=8, temperature=1, seed=0)
    return [done.token_ids for done in generate(engine, [PROMPTS[1]] * 2, sampling)]


def test_no_source_of_drafts_changes_the_text_of_two_exact_ranks(hybrid, tmp_path):
    model, _ = with_mtp_head(hybrid, tmp_path / "model")
    config = model.config(device="cpu", exact=True, copy_drafts=True, tensor_parallel_size=2)
    wanted = drafted_texts(replace(config, speculation="off", tensor_parallel_size=1))
    all_together = {"speculation": "both", "drafter_head": str(ROOT / "tests/data/weaver/learnt")}
    multiprocessing.set_forkserver_preload([__name__])
    for number, settings in enumerate([all_together | {"drafter_quantization": "int4"}, {"speculation": "mtp"}]):
        with multiprocessing.get_context("forkserver").Pool(2) as pool:
            jobs = [(replace(config, **settings), rank, str(tmp_path / f"meet{number}")) for rank in range(2)]
            assert pool.starmap(drafted_texts, jobs, chunksize=1) == [wanted] * 2


@pytest.mark.slow
def test_generate_runs_its_ranks_as_actors(tmp_path):
    prompts = write_prompts(tmp_path / "p", [case["prompt_token_ids"] for case in CASES])
    flags = [
        "--tensor-parallel-size",
        "2",
        "--device",
        "cpu",
        "--tree-nodes",
        "64",
        "--max-tokens",
        "48",
        "--concurrency",
        "2",
        "--json",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "coppice", "generate", *PAIR, "--prompts", prompts, *flags],
        capture_output=True,
        text=True,
        cwd=PARITY,
    )
    assert done.returncode == 0, done.stderr
    for case, line in zip(CASES, map(json.loads, done.stdout.splitlines()), strict=True):
        rounds = case["tokens_per_round"]["tree64"]
        assert (line["token_ids"], line["tokens_per_round"][: len(rounds)]) == (case["token_ids"], rounds)
