"""`kv_cache_dtype: int8` in the engine: near to the model, the same by every route, and nearly twice the room."""

from dataclasses import replace

import pytest
import torch

from coppice import Engine, EngineConfig, Request, SamplingParams, generate
from coppice.doctor.memory import Fit
from coppice.engine.executor import LocalExecutor
from coppice.models.cache import Cache, Rings
from coppice.pair import resolve
from coppice.workers.group import Workers
from coppice.workers.memory import pages_that_fit
from coppice_kernels.layouts import PAGE_SIZE
from tests.cards import A6000, THE_27B
from tests.checkpoints import PRESETS, random_prompt
from tests.conversations import ask, served
from tests.drafts import draft_logits
from tests.engines import deltas_of
from tests.oracle import accepted_logits

PROMPT = random_prompt(150)
COUNT = 33
GREEDY = SamplingParams(max_tokens=COUNT)


def answer(engine):
    (done,) = generate(engine, [PROMPT], GREEDY)
    return done.token_ids


def mean_gap(logits, others):
    return (logits - others).abs().mean().item()


@pytest.mark.parametrize("family", ["hybrid", "llama", "kimi"])
def test_a_tree_gives_the_logits_of_plain_decoding_which_are_near_the_models(tiny, family):
    model = tiny(family)
    config = model.config(kv_cache_dtype="int8", max_num_seqs=1)
    tokens, plain, _ = accepted_logits(replace(config, tree_nodes=1), PROMPT, [], COUNT)
    same_tokens, speculative, rounds = accepted_logits(replace(config, tree_nodes=64), PROMPT, tokens, COUNT)
    with torch.no_grad():
        exact = model.oracle(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) : -1]
    assert (same_tokens, rounds) == (tokens, [16, 16])
    assert 1e-4 < mean_gap(plain, exact) < exact.std() / 20
    # Rounding in a batch of another size can tip a code, so these two are not equal to float32's precision.
    assert mean_gap(speculative, plain) < mean_gap(plain, exact) / 10


@pytest.mark.parametrize("family", ["hybrid", "llama", "kimi"])
def test_chunks_and_prefix_hits_change_no_token(tiny, family):
    model = tiny(family)
    wanted = answer(model.engine(kv_cache_dtype="int8", speculation="off"))
    engine = model.engine(kv_cache_dtype="int8", max_num_batched_tokens=23, tree_nodes=8)
    for cached_tokens in (0, 128):
        (deltas,) = deltas_of(engine, Request("again", PROMPT, GREEDY))
        assert [token for delta in deltas for token in delta.token_ids] == wanted
        assert deltas[0].cached_tokens >= cached_tokens


def test_a_prefix_comes_back_from_host_memory(hybrid):
    engine = hybrid.engine(kv_cache_dtype="int8", num_gpu_blocks_override=5, prefix_snapshots=1)
    cold = ask(engine, PROMPT)
    ask(engine, random_prompt(300))
    warm = ask(engine, PROMPT)
    assert (warm.reuse.from_host, warm.rounds) == (128, cold.rounds)


def test_a_prefix_comes_back_from_disk_only_in_its_own_format(hybrid, tmp_path):
    config = hybrid.config(kv_cache_dtype="int8", disk_cache_dir=str(tmp_path))
    cold, exact, warm = (served(replace(config, kv_cache_dtype=name), PROMPT) for name in ("int8", "auto", "int8"))
    assert (exact.cached, warm.reuse.from_disk, warm.rounds) == (0, 128, cold.rounds)


@pytest.mark.parametrize("speculation", ["tree", "mtp"])
def test_a_drafter_scores_nearly_as_it_does_with_an_exact_cache(hybrid, speculation):
    """The DFlash drafter has one layer in pages and one in a ring."""
    settings = {"speculation": speculation, "tree_nodes": 4}
    if speculation == "mtp":
        settings |= {"load_format": "dummy", "hf_overrides": {"mtp_num_hidden_layers": 1}}

    def first_draft(kv_cache_dtype):
        config = hybrid.config(kv_cache_dtype=kv_cache_dtype, **settings)
        workers = Workers.load(resolve(config))
        list(generate(Engine(config, _executor=LocalExecutor(workers)), [PROMPT], SamplingParams(max_tokens=1)))
        drafter = workers.drafter
        return draft_logits(drafter, [int(drafter.cursor[:, 0].argmax())])

    exact, rounded = first_draft("auto"), first_draft("int8")
    assert 0 < mean_gap(rounded, exact) < exact.std() / 20


def test_pages_and_snapshots_are_copied_with_their_scales(hybrid):
    stack = resolve(hybrid.config(kv_cache_dtype="int8")).drafter.stack
    cpu = torch.device("cpu")
    rings = Rings(stack, 3, 256, cpu, torch.float32)
    cache = Cache(stack, 3, 3, 1, cpu, torch.float32, rings)
    for kv, views, length in ((cache.kv, cache.by_page(), PAGE_SIZE), (rings.kv, cache.by_slot(), rings.length)):
        kv.words.random_()
        kv.scales.uniform_()
        first, middle, _ = kv.decode(torch.float32).split(length, dim=3)
        for view in views:
            view[2] = view[0]
        assert torch.equal(kv.decode(torch.float32), torch.cat([first, middle, first], dim=3))


def test_the_27b_and_its_drafter_hold_at_least_1_8_times_the_tokens_on_two_cards():
    """The first card, which holds the drafter's pages too, is the one that decides."""
    config = EngineConfig(**THE_27B, tensor_parallel_size=2)
    exact, int8 = (Fit(resolve(replace(config, kv_cache_dtype=name)), [A6000] * 2) for name in ("auto", "int8"))
    assert exact.total(0, "page_bytes") >= 1.8 * int8.total(0, "page_bytes")
    assert pages_that_fit(int8.reports()) >= 1.8 * pages_that_fit(exact.reports()) > 0


@pytest.mark.parametrize(
    ("family", "kv_cache_dtype", "advised"),
    [("llama", "auto", True), ("llama", "int8", False)],
)
def test_doctor_advises_int8_where_it_would_help(tiny, family, kv_cache_dtype, advised):
    longer = {"max_position_embeddings": 2**22}
    config = tiny(family).config(speculation="off", hf_overrides=longer, kv_cache_dtype=kv_cache_dtype)
    advice = Fit(resolve(config), [A6000 // 16]).advice()
    # Each of the positions has 16 heads of keys or values, which shrink from 64 bytes to 20.
    assert ("set kv_cache_dtype to int8, which frees 2.8 GiB" in advice) == advised == ("kv_cache_dtype" in advice)


@pytest.mark.slow
@pytest.mark.parametrize(("kv_cache_dtype", "tokens"), [("auto", 131_072), ("int8", 262_144)])
def test_kimis_context_on_eight_96_gb_cards(kv_cache_dtype, tokens):
    settings = {"tensor_parallel_size": 8, "kv_cache_dtype": kv_cache_dtype}
    assert Fit(resolve(EngineConfig(model=str(PRESETS / "kimi-k2.5"), **settings)), [95 * 2**30] * 8).tokens >= tokens
