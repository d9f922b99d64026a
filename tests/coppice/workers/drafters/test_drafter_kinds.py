"""Drafters beyond plain DFlash: other layouts, heads that see the parent token, and MTP."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from coppice import Engine, SamplingParams, generate
from coppice.engine.executor import LocalExecutor
from coppice.models.decoder import Target
from coppice.models.heads import find_evidence
from coppice.models.shards import Ranks
from coppice.pair import check_weights, resolve
from coppice.steps.plan import StepPlan
from coppice.train.answers import Answer
from coppice.train.blocks import draft_blocks, make_blocks, tap
from coppice.workers.group import Workers
from coppice_kernels import reference
from tests.checkpoints import DEVICE, greedy, random_prompt, save_drafter
from tests.conversations import ask
from tests.coppice.workers.drafters.by_hand import TAPS, hidden_by_hand, run
from tests.oracle import OracleWorkers, oracle_engine

PROMPT, LAYERS = random_prompt(70), [(24, True), (None, False)]
MARKOV = {"markov_head.markov_w1.weight": (96, 8), "markov_head.markov_w2.weight": (96, 8)}


def drafted(model, folder, **sampling):
    """The text so far, the drafter's worker and its slots. The text must be plain decoding's."""
    pair = resolve(model.config(drafter=str(folder), max_num_seqs=1, tree_nodes=40))
    check_weights(pair)
    workers = Workers.load(pair)
    text, slots = run(workers, PROMPT, 9, **sampling)
    assert sampling or text == PROMPT + greedy(model.oracle, PROMPT, 9)
    return text, workers.drafter, slots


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


@pytest.mark.parametrize("kind", ["DFlash2", "DSpark"])
def test_a_tree_follows_scores_given_the_parent(hybrid, tmp_path, kind):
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
    (text, drafter, slots), w = drafted(hybrid, tmp_path), load_file(tmp_path / "model.safetensors")
    hidden = hidden_by_hand(hybrid.oracle, tmp_path, text, LAYERS)[kind == "DFlash2" :]
    (ids, got), every = (tensor[0].cpu() for tensor in drafter.edges(slots)), hybrid.oracle.lm_head(hidden).detach()
    logits = every.gather(1, ids.long())
    torch.testing.assert_close(logits, every.topk(16 if kind == "DFlash2" else 64).values, atol=1e-3, rtol=0)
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
    text, drafter, slots = drafted(hybrid, tmp_path)
    wanted = hidden_by_hand(hybrid.oracle, tmp_path, text, LAYERS)[1:] @ tensors["lm_head.weight"].T
    torch.testing.assert_close(drafter.logits(slots).cpu(), wanted, atol=3e-4, rtol=0)
    assert drafter.step(StepPlan.of_trees((0,), 40))[0, 0, 1] == kept[wanted[0].argmax()]


def test_our_head_scores_in_serving_as_in_training(hybrid, tmp_path):
    save_drafter(tmp_path, coppice_head={"rank": 16, "candidates": 32, "copies": True, "noise": True})
    shapes = {"state": (16, 64), "parent": (16, 72), "up": (64, 16), "down": (16, 32), "out": (72, 16)}
    shapes |= {"situations": (465, 16), "run_scores": (465, 1)}
    (tmp_path / "head").mkdir()
    torch.manual_seed(0)
    save_file({name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}, tmp_path / "head/model.safetensors")
    text, drafter, slots = drafted(hybrid, tmp_path, temperature=0.7, seed=5)
    ids, edges = drafter.edges(slots)
    assert_best_first(drafter, ids[0].cpu(), edges[0].cpu())

    pair, device = drafter.pair, torch.device(DEVICE)
    target = Target(pair.target_weights(device, torch.float32), pair.target, Ranks())
    answers = [Answer(np.array(text + random_prompt(20)), 1, 0.7, 5)]  # what follows the anchor must not be seen
    blocks = make_blocks(answers, np.array([[len(text) - 1]]), pair.drafter, device)
    hidden = draft_blocks(drafter.model, target, tap(target, answers, pair.taps), blocks)
    logits = target.vocabulary.logits(reference, hidden[0])[None]
    evidence = find_evidence(reference, pair.drafter.head, logits, blocks.history, blocks.temperatures, blocks.seeds)
    assert torch.equal(evidence.ids, ids) and evidence.runs.any() and evidence.clues[..., 3].all()
    chosen = torch.randint(32, (1, 15, 1), device=device)
    trained = drafter.head(
        reference, drafter.vocabulary, hidden, evidence, blocks.history.anchors, blocks.temperatures, chosen
    )
    torch.testing.assert_close(trained[..., :-1], edges.take_along_dim(chosen[..., None], 2), atol=2e-3, rtol=1e-4)


@pytest.fixture(params=["hybrid", "moe-hybrid"])
def with_mtp(request, tiny, tmp_path):
    """The model with an MTP head, and that head as transformers' modules: its layer copies the target's second."""
    model = tiny(request.param)
    folder, torch_seed = shutil.copytree(model.folder, tmp_path / "m"), torch.manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {"mtp.layers.0." + n.split("layers.1.")[1]: t.clone() for n, t in tensors.items() if "layers.1." in n}
    own = {
        name: 0.2 * torch.randn(64, generator=torch_seed)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    }
    own["fc"] = 0.15 * torch.randn(64, 128)
    save_file(tensors | {f"mtp.{name}.weight": tensor for name, tensor in own.items()}, folder / "model.safetensors")
    values = json.loads((folder / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(values))

    @torch.no_grad()
    def chain(text, drafts):
        def norm(x, name):
            return torch.nn.functional.rms_norm(x, (64,), 1 + own[name], 1e-6)

        body, tokens = model.oracle.model, text[1:]
        states = body(torch.tensor([text[:-1]])).last_hidden_state
        for _ in range(drafts):
            embedded, count = body.embed_tokens(torch.tensor([tokens])), len(tokens)
            x = (
                torch.cat([norm(embedded, "pre_fc_norm_embedding"), norm(states, "pre_fc_norm_hidden")], 2)
                @ own["fc"].T
            )
            turns, mask = (
                body.rotary_emb(x, torch.arange(count).expand(3, 1, -1)),
                torch.ones(1, 1, count, count).tril().bool(),
            )
            state = norm(body.layers[1](x, position_embeddings=turns, attention_mask=mask), "norm")[:, -1:]
            logits = model.oracle.lm_head(state)[0]
            states, tokens = torch.cat([states, state], 1), [*tokens, logits.argmax().item()]
        return tokens[-1 - drafts :], logits

    return replace(model, folder=folder), chain


@pytest.mark.parametrize("answer", [9, 10, 30])
def test_mtp_drafts_the_same_from_a_restored_prefix(with_mtp, answer):
    engine = with_mtp[0].engine(speculation="mtp", tree_nodes=4, num_gpu_blocks_override=5, prefix_snapshots=2)
    first = ask(engine, random_prompt(120), answer)
    ask(engine, random_prompt(300, seed=1))
    prompt = first.prompt + first.answer + random_prompt(5)
    turn = ask(engine, prompt)
    assert turn.reuse.from_host == turn.cached > 0 and turn.rounds == ask(engine, prompt, cache_salt="cold").rounds


def test_mtp_drafts_what_its_definition_says_cold_and_from_a_cached_prefix(with_mtp):
    (model, chain), prompt = with_mtp, random_prompt(150)
    config = model.config(speculation="mtp", tree_nodes=4, max_num_seqs=1, max_num_batched_tokens=40)
    truth = greedy(model.oracle, prompt, 30)
    check_weights(resolve(config))
    workers = OracleWorkers.load(resolve(config)).know([prompt + truth])
    engine = Engine(config, _executor=LocalExecutor(workers))
    for earlier in ([], [prompt[:128] + random_prompt(9)]):
        *_, done = generate(engine, [*earlier, prompt], SamplingParams(max_tokens=30))
        assert (done.token_ids, done.tokens_per_round[:2]) == (truth, [4, 4])
        tokens, _, logits = workers.drafter.chain(workers.drafter.slots_on_device((0,)), 3)
        wanted_tokens, wanted = chain(prompt + truth, 3)
        assert tokens[0].tolist() == wanted_tokens
        torch.testing.assert_close(logits.cpu(), wanted, atol=1e-3, rtol=0)
    done = generate(model.engine(speculation="mtp", tree_nodes="auto"), [prompt] * 2, SamplingParams(max_tokens=30), 2)
    assert [d.token_ids for d in done] == [truth] * 2
