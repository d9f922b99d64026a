"""The target's steps as a GPU runs them: padded, from graphs with fixed inputs, in memory that the graphs share."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from coppice import Engine, Request, SamplingParams, generate
from coppice.engine.executor import LocalExecutor
from coppice.models.batches import SpanRows
from coppice.pair import resolve
from coppice.workers.graphs import Graphs, tensors_in
from coppice.workers.group import Workers
from coppice.workers.shapes import round_shapes
from coppice.workers.target import Trees
from coppice_kernels import reference
from coppice_kernels.layouts import SPAN
from coppice_kernels.reference import prefill_attention, prefill_delta
from tests import parity
from tests.checkpoints import random_prompt
from tests.engines import deltas_of
from tests.oracle import OracleWorkers


class SharedMemoryGraphs(Graphs):
    """A replay reads only the captured inputs, and spoils the outputs of every graph that was captured after it."""

    def __init__(self, function, device):
        super().__init__(function, device)
        self._on_gpu = True
        self.outputs = []  # of all graphs, in the order of their capture
        self.replayed = set()

    def capture(self, *inputs):
        function, fixed = self._function, tensors_in(inputs)
        outputs = function(*inputs)
        key, number = tuple(tensor.shape for tensor in fixed), len(self.outputs)
        self.outputs.append([out for out in tensors_in(outputs) if not any(out is tensor for tensor in fixed)])

        def replay():
            self.replayed.add(key)
            for out, new in zip(tensors_in(outputs), tensors_in(function(*inputs)), strict=True):
                out.copy_(new)
            for later in self.outputs[number + 1 :]:
                for out in later:
                    out.fill_(77)

        self._graphs[key] = SimpleNamespace(replay=replay), fixed, outputs


def padded(out, rows):
    """A GPU leaves anything in the rows past the spans."""
    return F.pad(out, (*[0, 0] * (out.dim() - 1), 0, rows - len(out)), value=torch.nan)


def attention_with_padding(q, gate, kv, pages, spans, longest):
    real = int(spans[:, SPAN.ROWS].sum())
    return padded(prefill_attention(q[:real], gate if gate is None else gate[:real], kv, pages, spans, longest), len(q))


@pytest.fixture
def with_graphs(monkeypatch):
    def make(config, load):
        for module in ("workers.base", "engine.engine"):
            monkeypatch.setattr(
                f"coppice.{module}.round_shapes", lambda *values, on_gpu: round_shapes(*values, on_gpu=True)
            )
        monkeypatch.setattr("coppice.workers.target.Graphs", SharedMemoryGraphs)
        monkeypatch.setattr("coppice.workers.results.download", lambda tensor: tensor.clone().clone)
        monkeypatch.setattr("coppice.engine.warm_up._time_step", lambda *_: 1.0)
        monkeypatch.setattr(reference, "prefill_attention", attention_with_padding)
        monkeypatch.setattr(reference, "prefill_delta", lambda qkv, *rest: padded(prefill_delta(qkv, *rest), len(qkv)))
        executor = LocalExecutor(load(resolve(config)))
        with torch.no_grad():
            executor.workers.target.capture()
        return Engine(config, _executor=executor)

    return make


def mixed_graphs_replayed(engine):
    inputs_of_a_mixed_step = len(Trees._fields + SpanRows._fields)
    return sum(len(key) == inputs_of_a_mixed_step for key in engine._executor.workers.target._layers.replayed)


def scored(deltas):
    return [token for delta in deltas for token in delta.token_ids], [
        row.chosen for delta in deltas for row in delta.logprobs or ()
    ]


@pytest.mark.parametrize("family", ["hybrid", "kimi"])
def test_graphs_of_spans_trees_and_both_give_plain_decodings_answers(tiny, family, with_graphs):
    config = tiny(family).config(device="cpu", tree_nodes=8, max_num_seqs=3, max_num_batched_tokens=100)
    plain = SamplingParams(max_tokens=30, ignore_eos=True)
    demanding = replace(plain, logprobs=1, presence_penalty=1, temperature=1, seed=1)
    requests = [
        Request(str(length), random_prompt(length), sampling)
        for length, sampling in ((9, plain), (150, demanding), (20, plain), (70, demanding))
    ]
    alone = Engine(replace(config, speculation="off"))
    wanted = [scored(*deltas_of(alone, request)) for request in requests]

    texts = [request.prompt_token_ids + tokens for request, (tokens, _) in zip(requests, wanted, strict=True)]
    engine = with_graphs(config, lambda pair: OracleWorkers.load(pair, with_drafter=False).know(texts))

    deltas = []
    for request in requests:
        engine.add(request)
        deltas += engine.step()
    while engine.busy:
        deltas += engine.step()
    for request, (tokens, scores) in zip(requests, wanted, strict=True):
        own = [delta for delta in deltas if delta.request_id == request.id]
        assert scored(own) == (tokens, pytest.approx(scores, abs=1e-3))
        assert [len(delta.token_ids) for delta in own] == [1, 8, 8, 8, 5]
    assert mixed_graphs_replayed(engine) >= 2


def test_the_drafter_gets_the_features_of_both_kinds_of_rows(with_graphs):
    config = parity.config(device="cpu", tree_nodes=16, max_num_seqs=3, max_num_batched_tokens=4)
    engine = with_graphs(config, Workers.load)
    for case, done in zip(
        parity.CASES, generate(engine, parity.PROMPTS, SamplingParams(max_tokens=48), 3), strict=True
    ):
        rounds = case["tokens_per_round"]["tree16"]
        assert (done.token_ids, done.tokens_per_round[: len(rounds)]) == (case["token_ids"], rounds)
    assert mixed_graphs_replayed(engine)
