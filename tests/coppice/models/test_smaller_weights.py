"""Weights made smaller at load. A cheap drafter is near the exact one, and packing changes nothing."""

from dataclasses import replace

import pytest
import torch

from coppice import Engine, EngineConfig, Request, SamplingParams, generate
from coppice.bench.forced import LoneRank
from coppice.engine.executor import LocalExecutor
from coppice.models import decoder, linear
from coppice.models.linear import PackedBlock
from coppice.models.vocabulary import CheapHead
from coppice.numerics import Numerics
from coppice.pair import resolve
from coppice.weights.quantise import to_int4, to_int8
from coppice.workers.base import Worker
from coppice.workers.group import Workers
from coppice.workers.target import TargetWorker
from coppice_kernels import ops_for
from coppice_kernels.packing import dequantise, pack
from tests.checkpoints import DEVICE, PRESETS, ROOT, random_prompt
from tests.drafts import draft_logits
from tests.engines import deltas_of

PARITY = EngineConfig(
    model=str(ROOT / "tests/data/parity/target"),
    drafter=str(ROOT / "tests/data/parity/drafter"),
    dtype="float32",
    tree_nodes=16,
    max_num_seqs=4,
)


def engine_on(workers):
    return Engine(workers.target.pair.config, _executor=LocalExecutor(workers))


def formats(module):
    return {block.packed.format for block in module.modules() if isinstance(block, PackedBlock)}


@pytest.mark.parametrize(("quantise", "least", "most"), [(to_int4, 0.05, 0.09), (to_int8, 0.003, 0.008)])
def test_quantising_leaves_the_error_of_its_width(quantise, least, most):
    matrix = torch.randn(130, 300, generator=torch.Generator().manual_seed(0))
    matrix[7] = 0
    rounded = dequantise(pack(quantise(matrix)))
    assert least < (rounded - matrix).norm() / matrix.norm() < most
    assert not rounded[7].any()


def test_a_cheap_head_scores_every_token_and_the_best_ones_finely():
    torch.manual_seed(0)
    matrix, x = torch.randn(3000, 256, device=DEVICE), torch.randn(5, 256, device=DEVICE)
    head, exact = CheapHead(matrix), x @ matrix.T
    error = (head.in_float32(ops_for(x.device), x) - exact) / exact.std()
    best = exact.topk(8).indices
    assert 0.05 < error.std() < 0.12
    assert error.gather(1, best).abs().max() < 0.03
    torch.testing.assert_close(head.rows[best] * head.scales[best, None], matrix[best], atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("device", "dtype", "settings", "wanted"),
    [
        ("cuda", torch.bfloat16, {}, "int4"),
        ("cuda", torch.float16, {}, "int4"),
        ("cuda", torch.float32, {}, "none"),
        ("cpu", torch.bfloat16, {}, "none"),
        ("cuda", torch.bfloat16, {"drafter_quantization": "none"}, "none"),
        ("cuda", torch.bfloat16, {"quantization": "fp8"}, "fp8"),
        ("cpu", torch.float32, {"drafter_quantization": "int4"}, "int4"),
    ],
)
def test_which_drafters_are_quantised(device, dtype, settings, wanted):
    assert resolve(replace(PARITY, **settings)).numerics.drafter_format(torch.device(device), dtype) == wanted


def test_the_text_is_the_same_and_nearly_as_much_is_accepted():
    prompts = [[(token * step) % 11 + 1 for token in range(9)] for step in range(1, 9)]
    sampling = SamplingParams(max_tokens=48, ignore_eos=True)
    exact, cheap = (
        list(generate(Engine(replace(PARITY, drafter_quantization=format)), prompts, sampling, 4))
        for format in ("none", "int4")
    )
    assert [done.token_ids for done in cheap] == [done.token_ids for done in exact]
    exact_rounds, cheap_rounds = (sum(len(done.tokens_per_round) for done in run) for run in (exact, cheap))
    assert exact_rounds < 8 * 47 / 1.25  # so the drafter is of use
    assert cheap_rounds <= 1.05 * exact_rounds


def test_the_logits_are_near_the_exact_drafters(hybrid):
    logits = {}
    for format in ("none", "int4"):
        workers = Workers.load(resolve(hybrid.config(drafter_quantization=format, max_num_seqs=1, tree_nodes=4)))
        engine = engine_on(workers)
        next(generate(engine, [random_prompt(40)], SamplingParams(max_tokens=1)))
        with torch.no_grad():
            logits[format] = draft_logits(workers.drafter)
    assert formats(workers.drafter.model) == {"int4", "int8"} and not formats(workers.target.model)
    assert 1e-3 < (logits["int4"] - logits["none"]).norm() / logits["none"].norm() < 0.2


@pytest.mark.parametrize("packed", [True, False])
def test_the_27b_is_packed_on_a_gpu_unless_that_is_turned_off(packed):
    config = EngineConfig(
        model=str(PRESETS / "qwen3.6-27b"), load_format="dummy", speculation="off", pack_weights=packed
    )
    pair = resolve(config)
    stack = replace(pair.target.stack, layers=pair.target.stack.layers[2:4])
    model = Workers.load(replace(pair, target=replace(pair.target, stack=stack)), torch.device("meta")).target.model
    dense = [block for block in model.modules() if isinstance(block, linear.Dense)]
    assert (formats(model), len(dense)) == (({"bf12"}, 0) if packed else (set(), 9))


def test_packed_weights_give_the_unpacked_models_logits(hybrid, monkeypatch):
    """But for rounding: sums are taken in another order, and the head's are not rounded."""
    monkeypatch.setattr(linear, "LEAST_WEIGHTS_FOR_TWELVE_BITS", 0)
    monkeypatch.setattr(Numerics, "packs_twelve_bits", lambda numerics, *_: numerics.pack_weights)
    sampling, seen = SamplingParams(max_tokens=1, logprobs=20), {}
    for packed in (False, True):
        workers = Workers.load(resolve(hybrid.config(dtype="bfloat16", speculation="off", pack_weights=packed)))
        engine = engine_on(workers)
        engine.add(Request("a", random_prompt(30), sampling))
        (delta,) = engine.step()
        seen[packed] = torch.tensor([value for _, value in delta.logprobs[0].top])
    assert formats(workers.target.model) == {"bf12"}
    torch.testing.assert_close(seen[True], seen[False], atol=0.2 if DEVICE == "cuda" else 0.05, rtol=0)


def test_a_long_step_that_unpacks_ahead_gives_the_bits_of_one_that_does_not(hybrid, monkeypatch):
    """On a GPU that is on a second stream, in a graph for the shorter prompt and launched for the longer."""
    monkeypatch.setattr(linear, "LEAST_WEIGHTS_FOR_TWELVE_BITS", 0)
    monkeypatch.setattr(Numerics, "packs_twelve_bits", lambda *_: True)
    monkeypatch.setattr(TargetWorker, "memory", Worker.memory)  # so that no matrix is kept unpacked
    longer = {"max_position_embeddings": 4096}
    config = hybrid.config(
        dtype="bfloat16", speculation="off", tensor_parallel_size=2, max_num_seqs=1, hf_overrides=longer
    )
    prompts = [random_prompt(length) for length in ((640, 2100) if DEVICE == "cuda" else (520,))]
    sampling, unpackings, seen = SamplingParams(max_tokens=1, logprobs=20), [], []
    monkeypatch.setattr(
        decoder, "unpacked_once", lambda *arguments: unpackings.append(1) or linear.unpacked_once(*arguments)
    )
    for most_rows in (4096, decoder.MOST_FEW_ROWS):
        assert not unpackings
        monkeypatch.setattr(decoder, "MOST_FEW_ROWS", most_rows)
        engine = engine_on(Workers.load(resolve(config), ranks=LoneRank(0, 2)))
        answers = deltas_of(engine, *(Request(str(len(prompt)), prompt, sampling) for prompt in prompts))
        seen.append([delta.logprobs[0].top for (delta,) in answers])
    assert unpackings and seen[0] == seen[1]
