"""The ready configs, on the meta device at the released sizes: their placement holds and their context fits."""

from dataclasses import replace

import pytest
import torch
import yaml
from ray.serve.schema import ServeDeploySchema

from actors.placement import place
from coppice.config import ServerConfig
from coppice.executor import size_cache
from coppice.models.shards import Ranks
from coppice.pair import resolve
from coppice.workers.drafter import DrafterWorker
from coppice.workers.target import TargetWorker

from .checkpoints import PRESETS, ROOT

GIB, META = 2**30, torch.device("meta")
A6000, PRO_6000, CONTEXT_BYTES = 47.4 * GIB, 94.9 * GIB, 0.6 * GIB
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

    size = config.tensor_parallel_size
    workers = [
        (TargetWorker(pair, META, Ranks(rank, size)), where.bundle) for rank, where in enumerate(placement.ranks)
    ]
    drafter = DrafterWorker(pair, META, None if placement.drafter else workers[0][0].model.vocabulary)
    workers.append((drafter, (placement.drafter or placement.ranks[0]).bundle))
    spare = {1 + i: card * config.gpu_memory_utilization for i, card in enumerate(cards)}
    for worker, bundle in workers:
        modules = [worker.model, *([worker.vocabulary] if worker is drafter and placement.drafter else [])]
        spare[bundle] -= CONTEXT_BYTES + sum(p.nbytes for module in modules for p in module.parameters())
    reports = [
        worker.memory()._replace(device=str(bundle), spare_bytes=int(spare[bundle])) for worker, bundle in workers
    ]
    assert all(report.working_bytes for report in reports)
    assert size_cache(pair, reports).max_model_len == config.max_model_len
