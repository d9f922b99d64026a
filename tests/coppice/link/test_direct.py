"""Two rank processes against one, by each way between them. On a GPU they share it, so each sum takes a time slice."""

import os
from dataclasses import replace

import pytest

from coppice import Engine, SamplingParams, generate
from coppice.engine.process_executor import ProcessExecutor, Rank
from coppice.link.processes import RankProcesses, visible_gpus
from coppice.link.trial import connect
from coppice.pair import resolve
from coppice_kernels.fused.as_sm86 import run_as_sm86
from scripts.trials.one_card import pose_as_a_host
from tests.checkpoints import DEVICE, greedy, random_prompt
from tests.parity import PROMPTS, config

GPU = DEVICE == "cuda"
WAYS = ["host", "peer", "nccl"] if GPU else ["host"]
LONG = [token % 16 for token in random_prompt(700)]  # its rows go in pieces
SAMPLED = SamplingParams(max_tokens=12, temperature=1, seed=1)
SAMPLINGS = [SamplingParams(max_tokens=24), replace(SAMPLED, top_k=5, logprobs=2), replace(SAMPLED, top_p=0.9)]


class Sharer(Rank):
    def __init__(self, rank, *rest):
        pose_as_a_host()
        if "TRITON_OVERRIDE_ARCH" in os.environ:  # the parent has --as-sm86
            run_as_sm86(whole_gpu=False)
        super().__init__(rank, *rest)


@pytest.fixture(scope="module")
def ranks():
    with RankProcesses(visible_gpus(1) * 2 if GPU else [""] * 2, Sharer) as processes:
        ask = processes.start({})
        yield processes, lambda _environment: ask


def on_two(ranks, way, settings):
    processes, start = ranks
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_P2P_DISABLE", "0")  # so that NCCL is tried once
        assert connect(start, way, 2, GPU).way.name == way
    settings = replace(settings, tensor_parallel_size=2)
    return Engine(settings, _executor=ProcessExecutor(processes, resolve(settings)))


def answers(engine, concurrency=2):
    done = generate(engine, [PROMPTS[0], LONG, PROMPTS[1]], SAMPLINGS, concurrency)
    return [(answer.token_ids, answer.tokens_per_round) for answer in done]


def small(**changes):
    longer = {"max_position_embeddings": 1024}
    return config(tree_nodes=16, max_num_seqs=2, hf_overrides=longer, num_gpu_blocks_override=24, **changes)


@pytest.mark.parametrize("way", WAYS)
def test_two_ranks_give_one_ranks_tokens_and_rounds(ranks, way):
    settings = small(dtype="float32")
    wanted = answers(Engine(settings))
    assert max(wanted[0][1]) > 1
    assert answers(on_two(ranks, way, settings)) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smollm3", "next-hybrid", "kimi"])
@pytest.mark.parametrize("speculation", ["off", "chain", "tree"])
def test_two_ranks_give_transformers_tokens(ranks, tiny, family, speculation):
    model, prompts = tiny(family), [random_prompt(length) for length in (3, 70)]
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 8, "max_model_len": 128}
    engine = on_two(ranks, "host", model.config(speculation=speculation, tree_nodes=16, **limits))
    done = generate(engine, prompts, SamplingParams(max_tokens=12))
    assert [answer.token_ids for answer in done] == [greedy(model.oracle, prompt, 12) for prompt in prompts]


@pytest.mark.gpu
def test_exact_gives_plain_decodings_tokens_by_every_way(ranks):
    settings = small(dtype="bfloat16", exact=True)
    wanted = [tokens for tokens, _ in answers(on_two(ranks, "nccl", settings.without_speculation()), 1)]
    for way in WAYS:
        assert [tokens for tokens, _ in answers(on_two(ranks, way, settings))] == wanted, way
