"""A few layers at the released widths, in bfloat16 on a GPU."""

import json
from dataclasses import replace

import pytest
import torch

from coppice import EngineConfig
from tests.checkpoints import PRESETS, randomise_vectors
from tests.oracle import accepted_logits


def compare(model, tmp_path, drafter_sizes, taps, summary):
    drafter = json.loads((PRESETS / "qwen3.6-27b-dflash" / "config.json").read_text())
    drafter |= {
        **drafter_sizes,
        "vocab_size": 8192,
        "dflash_config": {"mask_token_id": 0, "target_layer_ids": taps},
    }
    (tmp_path / "config.json").write_text(json.dumps(drafter))

    config = EngineConfig(
        model=str(tmp_path / "target"), drafter=str(tmp_path), tree_nodes=64, max_num_seqs=1, max_model_len=1024
    )
    prompt = torch.randint(8192, (300,)).tolist()
    # The oracle's drafts come from a first run, so the second accepts long paths wherever rounding lets it.
    first, _, _ = accepted_logits(config, prompt, [], 100)
    output, ours, rounds = accepted_logits(config, prompt, first, 100)
    ids = torch.tensor([prompt + output[:-1]], device="cuda")
    theirs = model(ids).logits[0, len(prompt) :].float().cpu()
    exact = model.float()(ids).logits[0, len(prompt) :].cpu()
    our_error, their_error = (summary((x - exact).norm(dim=1) / exact.norm(dim=1)).item() for x in (ours, theirs))
    print(f"error against float32: ours {our_error:.4f}, transformers {their_error:.4f}; rounds {rounds[:6]}")
    assert max(rounds) > 4
    assert our_error < 1.25 * their_error


@pytest.mark.gpu
@torch.no_grad()
def test_logits_are_as_close_to_float32_as_transformers_own(tmp_path):
    import transformers as hf

    sizes = json.loads((PRESETS / "qwen3.6-27b" / "config.json").read_text()) | {
        "num_hidden_layers": 8,
        "vocab_size": 8192,
    }
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**sizes), dtype=torch.bfloat16).eval()
    randomise_vectors(model)
    model.save_pretrained(tmp_path / "target")
    compare(model, tmp_path, {"num_target_layers": 8}, [1, 5], torch.max)


@pytest.mark.gpu
@pytest.mark.parametrize("context", [1024, 32_768])
@pytest.mark.parametrize("preset", ["qwen3.6-27b", "qwen3.6-27b-int4"])
def test_with_exact_accepted_paths_have_the_logits_of_plain_steps(tmp_path, preset, context):
    """Eight layers of random weights. The answer crosses from one segment of the context into the next."""
    drafter = json.loads((PRESETS / "qwen3.6-27b-dflash" / "config.json").read_text())
    drafter |= {"num_target_layers": 8, "dflash_config": {"mask_token_id": 0, "target_layer_ids": [1, 5]}}
    (tmp_path / "config.json").write_text(json.dumps(drafter | {"vocab_size": 32_768}))
    config = EngineConfig(
        model=str(PRESETS / preset),
        hf_overrides={"num_hidden_layers": 8, "vocab_size": 32_768},
        drafter=str(tmp_path),
        load_format="dummy",
        exact=True,
        max_num_seqs=1,
        max_model_len=context + 128,
    )
    prompt = torch.randint(32_768, (context,)).tolist()
    output, plain, _ = accepted_logits(replace(config, tree_nodes=1), prompt, [], 97)
    assert plain.isfinite().all() and len(plain.unique(dim=0)) == 96
    for nodes in (32, 64):
        _, speculative, rounds = accepted_logits(replace(config, tree_nodes=nodes), prompt, output, 97)
        assert rounds == [16] * 6 and torch.equal(speculative, plain)


@pytest.mark.gpu
@torch.no_grad()
def test_two_layers_at_kimis_width(tmp_path):
    """With 16 of its 384 experts. A near-tie in the router can swap an expert, so this compares median errors."""
    import transformers as hf

    sizes = json.loads((PRESETS / "kimi-k2.5" / "config.json").read_text())
    sizes |= {"model_type": "deepseek_v3", "num_hidden_layers": 2, "vocab_size": 8192, "n_routed_experts": 16}
    del sizes["quantization_config"]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**sizes), dtype=torch.bfloat16).eval()
    randomise_vectors(model)
    model.save_pretrained(tmp_path / "target")
    compare(model, tmp_path, {"num_target_layers": 2, "hidden_size": 7168}, [0], torch.median)
