"""Drafters beyond plain DFlash: other layouts, and heads that see the parent token."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from coppice import SamplingParams, generate
from coppice.models.decoder import Target
from coppice.models.heads import Ranked, ask, find_evidence
from coppice.models.shards import Ranks
from coppice.pair import check_weights, resolve
from coppice.steps.plan import StepPlan
from coppice.train.answers import Answer
from coppice.train.blocks import draft_blocks, make_blocks
from coppice.train.features import tap
from coppice.workers.group import Workers
from coppice_kernels import reference
from coppice_kernels.layouts import Noise
from tests.checkpoints import DEVICE, greedy, random_prompt, save_drafter
from tests.coppice.workers.drafters.by_hand import TAPS, hidden_by_hand, run
from tests.drafts import begun, best_first, draft_logits, paths_of, sample_from_now, with_noise
from tests.oracle import oracle_engine

PROMPT, LAYERS = random_prompt(70), [(24, True), (None, False)]
MARKOV = {"markov_head.markov_w1.weight": (96, 8), "markov_head.markov_w2.weight": (96, 8)}


def drafted(model, folder, **sampling):
    """The text so far, and the drafter's worker. The text must be plain decoding's."""
    pair = resolve(model.config(drafter=str(folder), max_num_seqs=1, tree_nodes=40))
    check_weights(pair)
    workers = Workers.load(pair)
    text = run(workers, PROMPT, 9, **sampling)
    assert sampling or text == PROMPT + greedy(model.oracle, PROMPT, 9)
    return text, workers.drafter


def assert_best_first(drafter, ids, edges):
    """The tree is the likeliest prefixes, found here by widening a beam."""
    beam, found = [((), 0, 0.0)], []
    for mine, scores in zip(ids.tolist(), edges.tolist(), strict=True):
        grown = [((*path, token), k, total + scores[p][k]) for path, p, total in beam for k, token in enumerate(mine)]
        found += (beam := sorted(grown, key=lambda entry: -entry[2])[:39])
    paths = [()]
    for token, parent, _ in drafter.step(StepPlan.of_trees((0,), 40))[0].T[1:].tolist():
        paths.append((*paths[parent], token))
    assert paths[1:] == [path for path, _, _ in sorted(found, key=lambda entry: -entry[2])[:39]]


def test_a_plain_tree_follows_the_noise_that_the_target_will_draw_with(hybrid):
    text, drafter = drafted(hybrid, hybrid.drafter)
    scores, ids = (
        hybrid.oracle.lm_head(hidden_by_hand(hybrid.oracle, hybrid.drafter, text, LAYERS)[1:])
        .detach()
        .log_softmax(1)
        .topk(39)
    )

    def served(temperature, **sampling):
        sample_from_now(drafter, temperature, **sampling)
        return paths_of(drafter.step(StepPlan.of_trees((0,), 40))[0])

    def children(path):
        depth = len(path)
        return dict(
            zip(ids[depth].tolist(), with_noise(scores[depth], ids[depth], [*text, *path], 0.8).tolist(), strict=True)
        )

    assert served(0.8) == list(best_first(children, 40, 15))[1:] != served(0)
    assert served(0.8, top_k=1) == served(0.8, min_p=1.0) == served(0), "the noise then decides nothing"
    assert served(1.0, top_p=0.95) == served(1.0, top_k=20) == served(1.0, min_p=0.1) == served(0.7) != served(1.0)
    assert served(1.0, top_p=0.99, top_k=500) == served(1.0)


@pytest.mark.parametrize(("kind", "temperature"), [("DFlash2", 0), ("DSpark", 0), ("DFlash2", 0.8)])
def test_a_tree_follows_scores_given_the_parent(hybrid, tmp_path, kind, temperature):
    if kind == "DFlash2":
        options = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 16}
        convs = [f"layers.{i}.{x}_conv" for i in range(2) for x in ("attention", "mlp")]
        shapes = {f"{name}.base_kernel": (2, 2, 64) for name in convs}
        shapes |= {f"{name}.kernel_projection.weight": (16, 64) for name in convs}
        shapes |= {f"candidate_selector.{x}_codebook": (96, 8) for x in ("predecessor", "successor")}
        shapes |= {"candidate_selector.hidden_projection.weight": (8, 64)}
    else:
        options = {"markov_rank": 8, "enable_confidence_head": True}
        shapes = MARKOV | {"confidence_head.proj.weight": (1, 64), "confidence_head.proj.bias": (1,)}
    save_drafter(tmp_path, shapes, architectures=[f"{kind}DraftModel"], dflash_config=TAPS | options)
    (text, drafter), w = drafted(hybrid, tmp_path), load_file(tmp_path / "model.safetensors")
    hidden = hidden_by_hand(hybrid.oracle, tmp_path, text, LAYERS)[kind == "DFlash2" :]
    sample_from_now(drafter, temperature)
    (ids, got), every = (
        (tensor[0].cpu() for tensor in drafter.sources[1].edges(begun(drafter))),
        hybrid.oracle.lm_head(hidden).detach(),
    )
    logits = every.gather(1, ids.long())
    torch.testing.assert_close(logits, every.topk(16 if kind == "DFlash2" else 64).values, atol=1e-3, rtol=0)
    logits = torch.stack([with_noise(logits[d], ids[d], text + [0] * d, temperature) for d in range(len(ids))])
    before, after = (w[name] for name in shapes if name.endswith("codebook") or name in MARKOV)
    codes = before[torch.cat([torch.full_like(ids[:1], text[-1]), ids[:-1]])]
    if kind == "DFlash2":
        codes = codes * (hidden @ w["candidate_selector.hidden_projection.weight"].T)[:, None]
    torch.testing.assert_close(got, (logits[:, None] + codes @ after[ids].mT).log_softmax(2), atol=1e-3, rtol=0)
    assert_best_first(drafter, ids, got)


def test_a_block_drafted_from_its_anchor_reaches_depth_sixteen_on_a_hybrid(hybrid, tmp_path):
    save_drafter(tmp_path, MARKOV, architectures=["DSparkDraftModel"], markov_rank=8)
    truth = greedy(hybrid.oracle, PROMPT, 40)
    engine = oracle_engine(hybrid.config(drafter=str(tmp_path)), [PROMPT + truth])
    (done,) = generate(engine, [PROMPT], SamplingParams(max_tokens=40))
    assert (done.token_ids, done.tokens_per_round) == (truth, [17, 17, 5])


def test_the_speculators_layout_with_a_reduced_vocabulary(hybrid, tmp_path):
    save_drafter(tmp_path, {"lm_head.weight": (48, 64)})
    tensors, kept = load_file(tmp_path / "model.safetensors"), torch.arange(1, 96, 2)
    tensors |= {"d2t": kept - torch.arange(48), "t2d": torch.arange(96) % 2 == 1}
    save_file(tensors, tmp_path / "model.safetensors")
    layer = json.loads((tmp_path / "config.json").read_text())
    outer = {"speculators_model_type": "dflash", "aux_hidden_state_layer_ids": [1, 3], "mask_token_id": 95}
    outer |= {"block_size": 16, "draft_vocab_size": 48, "sliding_window_non_causal": False}
    del layer["dflash_config"], layer["block_size"]
    (tmp_path / "config.json").write_text(json.dumps(outer | {"transformer_layer_config": layer}))
    text, drafter = drafted(hybrid, tmp_path)
    wanted = hidden_by_hand(hybrid.oracle, tmp_path, text, LAYERS)[1:] @ tensors["lm_head.weight"].T
    torch.testing.assert_close(draft_logits(drafter), wanted, atol=3e-4, rtol=0)
    assert drafter.step(StepPlan.of_trees((0,), 40))[0, 0, 1] == kept[wanted[0].argmax()]


def test_our_head_scores_in_serving_as_in_training(hybrid, tmp_path):
    save_drafter(tmp_path, coppice_head={"rank": 16, "candidates": 32, "copies": True, "noise": True})
    shapes = {"state": (16, 64), "parent": (16, 72), "up": (64, 16), "down": (16, 32), "out": (72, 16)}
    shapes |= {"situations": (465, 16), "run_scores": (465, 1)}
    (tmp_path / "head").mkdir()
    torch.manual_seed(0)
    save_file({name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}, tmp_path / "head/model.safetensors")
    text, drafter = drafted(hybrid, tmp_path, temperature=0.7, seed=5)
    ids, edges = drafter.sources[1].edges(begun(drafter))
    assert_best_first(drafter, ids[0].cpu(), edges[0].cpu())

    pair, device = drafter.pair, torch.device(DEVICE)
    target = Target(pair.target_weights(device, torch.float32), pair.target, Ranks())
    answers = [Answer(np.array(text + random_prompt(20)), 1, 0.7, 5)]  # what follows the anchor must not be seen
    blocks = make_blocks(answers, np.array([[len(text) - 1]]), pair.drafter, device)
    model = drafter.sources[0].model
    hidden = draft_blocks(model, target.vocabulary, model.context(reference, tap(target, answers, pair.taps)), blocks)
    logits = target.vocabulary.logits(reference, hidden[0])[None]
    history, best = blocks.history, Ranked.of(reference, logits, 32)
    copy = reference.find_copy(history, 15)
    evidence = find_evidence(
        reference,
        pair.drafter.head,
        logits,
        best,
        history,
        copy,
        Noise(history.lengths, blocks.temperatures, blocks.seeds),
    )
    assert torch.equal(evidence.ids, ids) and evidence.runs.any() and evidence.clues[..., 3].all()
    chosen = torch.randint(32, (1, 15, 1), device=device)
    trained = drafter.sources[1].model(reference, drafter.vocabulary, ask(hidden, evidence, history.anchors, chosen))
    torch.testing.assert_close(trained[..., :-1], edges.take_along_dim(chosen[..., None], 2), atol=2e-3, rtol=1e-4)
