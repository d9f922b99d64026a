"""Released configs, on the meta device: each asks for the tensors that transformers has, or is refused by name."""

import json
import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from coppice import ConfigError
from coppice.models.decoder import Target
from coppice.models.dflash import DFlash
from coppice.models.drafter_spec import misfit, read_drafter
from coppice.models.shards import Ranks
from coppice.models.target_spec import read_target
from coppice.weights.sources import RandomWeights
from tests.checkpoints import shared

TARGETS = (
    *("Qwen--Qwen3-8B", "Qwen--Qwen3-30B-A3B", "Qwen--Qwen3-30B-A3B-FP8", "Qwen--Qwen3-Coder-30B-A3B-Instruct"),
    *("Qwen--Qwen3.5-9B", "Qwen--Qwen3.5-27B", "Qwen--Qwen3.5-35B-A3B", "Qwen--Qwen3.6-27B", "Qwen--Qwen3.6-35B-A3B"),
    "moonshotai--Kimi-K2.5",
)
DRAFTERS = {
    "z-lab--Qwen3-8B-DFlash-b16": "Qwen--Qwen3-8B",
    "z-lab--Qwen3.6-27B-DFlash": "Qwen--Qwen3.6-27B",
    "z-lab--Qwen3.8-27B-DFlash2": "Qwen--Qwen3.6-27B",
    "specforge--qwen3.6-27b-dspark": "Qwen--Qwen3.6-27B",
    "z-lab--Qwen3.6-35B-A3B-DFlash": "Qwen--Qwen3.6-35B-A3B",
    "incoai--Qwen3.6-35B-A3B-DFlash2": "Qwen--Qwen3.6-35B-A3B",
    "speculators--Qwen3.6-35B-A3B-DFlash-converted": "Qwen--Qwen3.6-35B-A3B",
}


class Recorder(RandomWeights):
    def __init__(self, quantisation=None):
        super().__init__(torch.device("meta"), torch.bfloat16, quantisation)
        self.asked = {}

    def read(self, name, shape, *others, **options):
        self.asked[name] = tuple(shape)
        return super().read(name, shape, *others, **options)

    def matrix(self, part):
        if not part.expert:
            self.asked[f"{part.name}.weight"] = part.shape
        return super().matrix(part)


def released(name):
    return json.loads(shared(f"models/{name}.json").read_text())


def saved(folder, values):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def experts_apart(shapes, copies=1):
    """transformers stacks experts as it loads them, so only their total size can be compared."""
    experts = {name for name in shapes if ".experts." in name}
    return {name: tuple(shapes[name]) for name in shapes.keys() - experts}, copies * sum(
        math.prod(shapes[name]) for name in experts
    )


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_asks_for_transformers_tensors(name, tmp_path):
    values = released(name)
    text = values.get("text_config", values)
    read_target(saved(tmp_path, values))
    text["num_hidden_layers"] = 2  # one of each kind
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][2:4]
    spec = read_target(saved(tmp_path, values))
    Target(weights := Recorder(spec.quantisation), spec, Ranks())

    family = text.pop("model_type").replace("kimi_k2", "deepseek_v3")
    own = {key: value for key, value in text.items() if key not in ("auto_map", "quantization_config")}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **own))
    copies = spec.stack.experts.count if spec.stack.experts else 1  # on the meta device one stands for all
    assert experts_apart(weights.asked, copies) == experts_apart({n: t.shape for n, t in model.state_dict().items()})


@pytest.mark.parametrize(("name", "target"), DRAFTERS.items())
def test_a_drafter_fits_its_target(name, target, tmp_path):
    spec = read_drafter(saved(tmp_path / "drafter", released(name)))
    assert misfit(spec, read_target(saved(tmp_path / "target", released(target)))) is None
    DFlash(weights := Recorder(), spec)
    hidden, attention = spec.stack.hidden_size, spec.stack.attention
    assert weights.asked["fc.weight"] == (hidden, len(spec.taps) * hidden)
    assert weights.asked["layers.0.self_attn.q_proj.weight"] == (attention.heads * 128, hidden)
    tops = {"candidate_selector"} if "DFlash2" in name else {"markov_head"} if "dspark" in name else set()
    assert {tensor.split(".")[0] for tensor in weights.asked} == {"fc", "hidden_norm", "layers", "norm", *tops}


def test_the_others_are_refused_by_name(tmp_path):
    with pytest.raises(ConfigError, match="rope_theta is missing"):
        read_drafter(saved(tmp_path, released("z-lab--Qwen3.5-35B-A3B-DFlash.partial")))
