"""Weaver heads: their scores against lalamo's, their trees against best-first ones, and their files."""

import math
import pickle
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from coppice import ConfigError, SamplingParams, generate
from coppice.models.weaver import Weaver
from coppice.pair import check_weights, resolve
from coppice.steps.plan import StepPlan
from coppice.workers.drafters.waves import Waves, grow_in_waves
from coppice.workers.drafters.worker import DrafterWorker
from coppice.workers.group import Workers
from coppice_kernels import ops_for, reference
from coppice_kernels.layouts import TREE, Choices
from tests.checkpoints import DEVICE, ROOT, VOCABULARY, greedy, random_prompt
from tests.conversations import ask
from tests.coppice.workers.drafters.by_hand import hidden_by_hand, run
from tests.drafts import best_first, noise_after, paths_of, sample_from_now

HEADS = ROOT / "tests/data/weaver"
PROMPT = random_prompt(70)
each_layout = pytest.mark.parametrize("layout", ["learnt", "rotary"])


def read(layout, device="cpu"):
    return Weaver.read(HEADS / layout / "weaver.pth", torch.device(device), torch.float32)


@each_layout
def test_scores_are_lalamos_at_every_depth(layout):
    given = {name: torch.tensor(array, device=DEVICE) for name, array in np.load(HEADS / layout / "scores.npz").items()}
    weaver, tree, ops = read(layout, DEVICE), given["tree"][None], ops_for(torch.device(DEVICE))
    mask = reference.lay_out_tree(tree, tree[0, 2, :1], torch.zeros_like(tree[0, :1, :3]), 15, 2).mask
    depths = tree[:, TREE.DEPTH]
    prefix = weaver.prefix(given["last"], given["block"])
    corrections = weaver(prefix, weaver.about_tokens(given["embedding"][tree[:, TREE.TOKEN]]), depths, mask)
    candidates = given["candidates"][None].int().contiguous()
    (scores,) = ops.score_candidates(corrections, given["block"], depths, candidates, given["head"], None)
    assert set(depths[0].tolist()) == set(range(15))
    torch.testing.assert_close(scores, given["scores"], atol=0.025, rtol=0)
    assert (scores - (given["block"][0] @ given["head"].T).gather(1, candidates[0].long())[depths[0]]).std() > 1


@pytest.mark.parametrize(("layout", "temperature"), [("learnt", 0), ("rotary", 0), ("learnt", 0.8)])
@torch.no_grad()
def test_a_served_tree_is_the_best_first_one_of_the_heads_definition(hybrid, layout, temperature):
    workers = Workers.load(resolve(hybrid.config(drafter_head=str(HEADS / layout), max_num_seqs=1, tree_nodes=12)))
    text = run(workers, PROMPT, 9)
    assert text == PROMPT + greedy(hybrid.oracle, PROMPT, 9)
    sample_from_now(workers.drafter, temperature)
    oracle, weaver = hybrid.oracle, read(layout)
    block = hidden_by_hand(oracle, hybrid.drafter, text, [(24, True), (None, False)])[None, 1:]
    prefix = weaver.prefix(oracle.model(torch.tensor([text[:-1]])).last_hidden_state[:, -1], block)

    def children(path):
        depths = torch.arange(len(path) + 1)
        inputs = weaver.about_tokens(oracle.model.embed_tokens(torch.tensor([[text[-1], *path]])))
        correction = weaver(prefix, inputs, depths[None], (depths[:, None] >= depths)[None])[0, -1]
        ids = oracle.lm_head(block[0, len(path)]).topk(24).indices
        logits = oracle.lm_head(block[0, len(path)] + correction)[ids] + noise_after([*text, *path], ids, temperature)
        return dict(zip(ids.tolist(), logits.log_softmax(0).tolist(), strict=True))

    (tree,) = workers.drafter.step(StepPlan.of_trees([0], 12))
    assert paths_of(tree) == list(best_first(children, 12, 15))[1:]


def test_beside_two_ranks_it_reads_no_embedding_and_scores_nearly_the_same(hybrid, monkeypatch):
    config = hybrid.config(drafter_head=str(HEADS / "learnt"), max_num_seqs=1, tree_nodes=12)
    alone = Workers.load(resolve(config)).drafter.sources[1]
    beside = DrafterWorker(resolve(replace(config, tensor_parallel_size=2)), torch.device(DEVICE)).sources[1]
    monkeypatch.setattr(beside.setting.vocabulary, "embed", None)
    tokens = torch.arange(VOCABULARY, dtype=torch.int32, device=DEVICE)
    exact, rounded = (one._about_tokens(ops_for(tokens.device), tokens) for one in (alone, beside))
    assert 0 < (rounded - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("nodes", [32, 64])
def test_waves_give_nearly_the_tokens_of_a_strictly_best_first_tree(nodes):
    """The head is right by definition, and the drafter grows less sure with depth. Paths are as long as the 27B's."""
    in_waves = strict = plain = 0
    for seed in range(6):
        generator = torch.Generator().manual_seed(seed)
        by_depth = torch.randn(15, 16, generator=generator) * torch.linspace(7, 3, 15)[:, None]

        @cache
        def logits(path, seed=seed, by_depth=by_depth):
            own = torch.Generator().manual_seed(hash((seed, *path)) % 2**63)
            return 1.5 * by_depth[min(len(path), 14)] + 3 * torch.randn(16, generator=own)

        def children(path, logits=logits):
            return dict(enumerate(logits(path).log_softmax(0).tolist()))

        def tokens(choices, children=children):
            paths = paths_of(reference.build_tree(*choices, nodes)[0])
            assert len(set(paths)) == nodes - 1
            return 1 + sum(math.exp(sum(children(path[:i])[token] for i, token in enumerate(path))) for path in paths)

        def score(tree, logits=logits):
            return torch.stack([logits(path) for path in [(), *paths_of(tree[0])]])[None]

        scores, ids = by_depth[None].log_softmax(2).sort(descending=True)
        marginals = Choices(scores, ids.int(), torch.tensor([*range(1, 15), -1])[None, :, None].expand_as(ids).int())
        candidates = torch.arange(16).expand(1, 15, 16).int()
        in_waves += tokens(grow_in_waves(reference, marginals, candidates, score, Waves.for_tree(nodes, 15, True)))
        strict += sum(map(math.exp, best_first(children, nodes, 15).values()))
        plain += tokens(marginals)
    assert strict / 6 > 7 and plain < 0.8 * strict and 0.98 * strict < in_waves <= 1.0001 * strict


@pytest.mark.parametrize(
    "settings",
    [{"copy_drafts": True, "drafter_quantization": "int4"}, {"speculation": "chain"}, {"exact": True}],
    ids=lambda settings: next(iter(settings)),
)
def test_the_text_is_unchanged_and_a_prefix_hit_drafts_the_same(hybrid, settings):
    engine = hybrid.engine(drafter_head=str(HEADS / "learnt"), **{"tree_nodes": 8} | settings)
    cold, warm = ask(engine, PROMPT, 8), ask(engine, PROMPT, 8)
    assert cold.answer == warm.answer == greedy(hybrid.oracle, PROMPT, 8) and warm.cached == 64
    assert cold.rounds == warm.rounds or "copy_drafts" in settings


def test_useless_drafts_are_not_blamed_on_the_drafter_alone(hybrid, caplog):
    engine = hybrid.engine(drafter_head=str(HEADS / "learnt"), tree_nodes=2)
    list(generate(engine, [PROMPT[:9]] * 4, SamplingParams(max_tokens=20), 4))
    assert "try without drafter_head" in caplog.text


def test_sequences_drafted_together_get_the_trees_that_they_get_alone(hybrid):
    engine = hybrid.engine(drafter_head=str(HEADS / "rotary"), tree_nodes=24, enable_prefix_caching=False)
    prompts, sampling = [random_prompt(9), random_prompt(40), random_prompt(3)], SamplingParams(max_tokens=12)
    alone, together = ([one.tokens_per_round for one in generate(engine, prompts, sampling, n)] for n in (1, 3))
    assert alone == together and max(map(max, alone)) > 1


class Command:
    def __reduce__(self):
        return print, ("this ran",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved["config"].update(d_model=32, d_embed=32), "its d_model is 32"),
        (lambda saved: saved["config"].update(score_head=2), "score_head is 2"),
        (lambda saved: saved["config"].pop("K"), "K is missing"),
        (lambda saved: saved["state_dict"].pop("token_in.bias"), "token_in.bias"),
        (lambda saved: saved["state_dict"].update(extra=torch.zeros(1)), "extra"),
        (lambda saved: saved.pop("state_dict"), "lacks config or state_dict"),
        (lambda saved: saved.update(coppice_format_version=2), "coppice_format_version is 2"),
        (lambda saved: saved.update(metadata=Command()), "more than tensors"),
    ],
)
def test_a_file_that_is_not_this_pairs_weaver_is_refused(hybrid, tmp_path, capsys, change, message):
    saved = torch.load(HEADS / "rotary/weaver.pth")
    change(saved)
    torch.save(saved, tmp_path / "head.pth")
    with pytest.raises(ConfigError, match=message):
        check_weights(resolve(hybrid.config(drafter_head=str(tmp_path))))
    assert "this ran" not in capsys.readouterr().out


def test_hidden_files_beside_a_head_are_passed_over_and_others_are_named(hybrid, tmp_path):
    (folder := tmp_path / ".models").mkdir()
    (folder / "head.pth").symlink_to(HEADS / "rotary/weaver.pth")
    (folder / "._head.pth").touch()
    assert resolve(hybrid.config(drafter_head=str(folder))).drafter.weaver
    (folder / "old.pth").touch()
    with pytest.raises(ConfigError, match=r"2 \.pth files \(head.pth, old.pth\)"):
        resolve(hybrid.config(drafter_head=str(folder)))


def test_other_mistakes_are_named(hybrid, tmp_path):
    config = hybrid.config(drafter_head=str(tmp_path))
    with pytest.raises(ConfigError, match=r"holds 0 \.pth files"):
        resolve(config)
    whole = (HEADS / "rotary/weaver.pth").read_bytes()
    for broken in (whole[:9999], b"", b"version https://git-lfs.github.com/spec/v1\n", pickle.dumps({})):
        (tmp_path / "head.pth").write_bytes(broken)
        with pytest.raises(ConfigError, match="download it again"):
            resolve(config)
    shutil.copy(HEADS / "rotary/weaver.pth", tmp_path / "head.pth")
    for settings, message in (
        ({"speculation": "copy"}, "drafter_head is for a DFlash drafter"),
        ({"drafter_head_revision": "main"}, "drafter_head_revision is for a hub id"),
    ):
        with pytest.raises(ConfigError, match=message):
            resolve(replace(config, **settings))
    assert resolve(config.without_speculation()).drafter is None
