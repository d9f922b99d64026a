"""The ready configs, on the meta device at the released sizes: their placement holds and their context fits."""

from dataclasses import replace

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from actors.placement import place
from coppice.config import ServerConfig
from coppice.doctor.memory import check_memory
from coppice.pair import resolve

from .checkpoints import PRESETS, ROOT

A6000, PRO_6000 = int(47.4 * 2**30), int(94.9 * 2**30)
CARDS = {
    "27b-two-48gb": [A6000] * 2,
    "27b-autoscaled": [A6000] * 2,
    "27b-three-gpus": [A6000] * 3,
    "27b-one-96gb": [PRO_6000],
    "27b-two-96gb": [PRO_6000] * 2,
    "27b-replicas": [PRO_6000],
}


@pytest.mark.parametrize("path", sorted((ROOT / "docs/configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_ready_config(path):
    (application,) = ServeDeploySchema.model_validate(yaml.safe_load(path.read_text())).applications
    shapes = {
        "model": str(PRESETS / "qwen3.6-27b"),
        "drafter": str(PRESETS / "qwen3.6-27b-dflash"),
        "load_format": "dummy",
    }
    config, cards = replace(ServerConfig.from_mapping(application.args), **shapes), CARDS[path.stem]
    pair, placement = resolve(config), place(config, len(cards))
    assert len(placement.bundles) == 1 + len(cards)
    *gpus, context = check_memory(pair, cards, placement.drafter and placement.drafter.bundle - 1)
    assert [finding.level for finding in gpus] == ["ok"] * len(cards)
    assert f"one stream of {config.max_model_len}," in context.text
