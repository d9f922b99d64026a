"""The ready configs, on the meta device at the released sizes: their placement holds and their context fits."""

from dataclasses import replace

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from actors.placement import place
from coppice.config import ServerConfig
from coppice.doctor.memory import Fit
from coppice.pair import resolve
from tests.checkpoints import PRESETS, ROOT

A6000, PRO_6000 = int(47.4 * 2**30), int(94.9 * 2**30)
# Each config's cards, and the context that the docs promise.
CARDS = {
    "27b-two-48gb": ([A6000] * 2, 262144),
    "27b-one-48gb-each": ([A6000] * 2, 49000),
    "27b-autoscaled": ([A6000] * 2, 262144),
    "27b-three-gpus": ([A6000] * 3, 262144),
    "27b-one-96gb": ([PRO_6000], 262144),
    "27b-two-96gb": ([PRO_6000] * 2, 262144),
    "27b-replicas": ([PRO_6000], 262144),
}


@pytest.mark.parametrize("path", sorted((ROOT / "docs/configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_ready_config(path):
    (application,) = ServeDeploySchema.model_validate(yaml.safe_load(path.read_text())).applications
    shapes = {
        "model": str(PRESETS / "qwen3.6-27b"),
        "drafter": str(PRESETS / "qwen3.6-27b-dflash"),
        "drafter_head": str(PRESETS / "qwen3.6-27b-weaver"),
        "drafter_revision": None,
        "drafter_head_revision": None,
        "load_format": "dummy",
    }
    config = replace(ServerConfig.from_mapping(application.args), **shapes)
    cards, tokens = CARDS[path.stem]
    pair, placement = resolve(config), place(config, len(cards))
    assert len(placement.bundles) == 1 + len(cards)
    fit = Fit(pair, cards)
    assert sorted(fit.tenants) == list(range(len(cards)))
    assert fit.tokens >= tokens
    assert pair.speculation.method.mtp_helps and pair.drafter.weaver
    assert pair.speculation.learned_head and config.learned_dir.startswith("/var/lib/")
