"""What training holds at the 27B's shapes, counted on tensors that have no data."""

import json
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from coppice.models.drafter_spec import read_drafter
from coppice.models.weaver import Weaver
from coppice.pair import resolve
from coppice.train import blocks
from coppice.train.answers import Answer
from coppice.train.cards import fewest_ranks
from coppice.train.config import LONGEST_CONVERSATION, TrainConfig
from coppice.train.export import with_head
from coppice.train.features import Features
from coppice.train.student import Student, taps_for
from coppice.weights.writing import write_config
from coppice_kernels import reference
from coppice_kernels.layouts import Copy
from tests.checkpoints import ROOT

SHAPES = ROOT / "scripts/shapes"
DRAFTER = SHAPES / "qwen3.6-27b-dflash"
GIB = 2**30


class Peak(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = {}
        self.most = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
                self.most = max(self.most, sum(self.sizes.values()))
        return result


def pair_for(model, **settings):
    return resolve(TrainConfig(model=str(SHAPES / model), load_format="dummy", device="cpu").engine(**settings))


def test_a_target_takes_the_fewest_cards_that_hold_it():
    whole, int4 = (pair_for(model, speculation="off") for model in ("qwen3.6-27b", "qwen3.6-27b-int4"))
    assert [fewest_ranks(whole, [size * GIB] * 4) for size in (24, 47, 95)] == [4, 2, 1]
    assert fewest_ranks(int4, [47 * GIB] * 2) == 1


@pytest.mark.parametrize(
    "head", [None, pytest.param(str(SHAPES / "qwen3.6-27b-weaver"), marks=pytest.mark.slow)], ids=["full", "weaver"]
)
def test_a_worker_trains_the_whole_drafter_on_the_longest_conversation_in_44_gib(head, tmp_path, monkeypatch):
    config = TrainConfig(drafter=str(DRAFTER), drafter_head=head)
    pair = pair_for("qwen3.6-27b", **config.start, dtype="bfloat16")
    write_config(tmp_path, with_head(config, json.loads((DRAFTER / "config.json").read_text())))
    spec = read_drafter(tmp_path)
    length = LONGEST_CONVERSATION
    answers = [Answer(np.arange(length), 100)] * 3
    anchors = np.linspace([100] * 3, [length - 2] * 3, config.anchors, dtype=int).T  # so that no window helps

    def read(device, some):
        tapped = torch.empty(length, len(taps_for(spec, pair)) * spec.stack.hidden_size, dtype=torch.bfloat16)
        return Features(tapped, [np.arange(length)] * len(some))

    # As on a GPU, attention keeps no matrix of scores. The twins that look for copies need data, and hold little.
    monkeypatch.setattr(blocks, "ATTENTION_BACKENDS", [SDPBackend.FLASH_ATTENTION])
    monkeypatch.setattr(reference, "find_copy", lambda h, n: Copy(h.anchors, h.anchors[:, None].repeat(1, n)))
    monkeypatch.setattr(reference, "copy_runs", lambda ids, _: ids.new_zeros(*ids.shape, ids.shape[2]))
    monkeypatch.setattr(Weaver, "to", lambda self, *_: self)  # it is in place already, and these cannot be moved
    with FakeTensorMode(allow_non_fake_inputs=True), Peak() as peak:
        student = Student(config, pair, spec, torch.device("cpu"), answers, SimpleNamespace(read=read))
        weights = list(student.learning.parameters())
        momenta = [torch.zeros_like(weight) for weight in weights]
        student.losses(answers, anchors, 1.0)
    assert all(weight.grad is not None for weight in weights)
    assert 3 * sum(momentum.nbytes for momentum in momenta) > 19 * GIB
    assert 28 * GIB < peak.most < 39 * GIB  # the rest is for the allocator's gaps
