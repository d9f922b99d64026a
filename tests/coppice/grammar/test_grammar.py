"""Grammars and thinking budgets, on a random hybrid with a byte-level tokenizer."""

import json
import random
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

from coppice import Request, RequestError, SamplingParams, generate
from coppice.grammar import Constraint, vocabulary
from coppice.grammar.judge import Judge
from coppice.grammar.trial import TrialLimits
from coppice.pair import resolve
from coppice.workers.constraints import is_compiled, load_vocabulary
from tests.checkpoints import VOCABULARY, random_prompt
from tests.engines import deltas_of, tokens_of
from tests.hostile import aliases, nested_definitions
from tests.oracle import oracle_engine
from tests.servers import wait_for
from tests.tokenizers import TOKENIZER

EOS, PROMPT = 0, random_prompt(12)
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "note": {"type": "string", "pattern": "^[a-y]{18}$"}},
    "required": ["ok", "note"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
JSON = SamplingParams(max_tokens=90, grammar=f"start: %json {json.dumps(SCHEMA)}")
FREE = SamplingParams(max_tokens=32, ignore_eos=True)


@pytest.fixture(scope="module")
def model(hybrid, tmp_path_factory):
    folder = shutil.copytree(hybrid.folder, tmp_path_factory.mktemp("worded") / "target")
    TOKENIZER.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS}))
    return replace(hybrid, folder=folder)


@pytest.mark.parametrize("budget", [None, 0, 5])
@pytest.mark.parametrize("temperature", [0, 1])
def test_the_answer_is_plain_decodings_and_valid_whatever_is_drafted(model, budget, temperature):
    sampling = replace(JSON, temperature=temperature, seed=1)
    if budget is not None:
        sampling = replace(sampling, reasoning_end="</think>", thinking_token_budget=budget)
    (plain,) = generate(model.engine(speculation="off"), [PROMPT], sampling)
    thought, _, answer = TOKENIZER.decode(plain.token_ids).rpartition("</think>")
    assert set(json.loads(answer)) == {"ok", "note"} and plain.finish_reason == "stop"
    assert thought == TOKENIZER.decode(plain.token_ids[: budget or 0])

    (free,) = generate(model.engine(), [PROMPT], FREE)
    escaping = plain.token_ids[: (budget or 0) + 8] + TOKENIZER.encode("Sure!{{").ids
    for draft in (free.token_ids, escaping, plain.token_ids):
        engine = oracle_engine(model.config(tree_nodes=40), [PROMPT + draft])
        *done, bystander = generate(engine, [PROMPT] * 3, [sampling] * 2 + [FREE], 3)
        assert [d.token_ids for d in done] == [plain.token_ids] * 2 and bystander.token_ids == free.token_ids
    assert done[0].tokens_per_round[0] == 16
    resumed = Request("a", PROMPT + plain.token_ids[:20], sampling, resumed_tokens=20)
    assert tokens_of(*deltas_of(engine, resumed)) == plain.token_ids[20:]


def test_min_tokens_cannot_hold_back_a_finished_grammar(model):
    (done,) = generate(model.engine(), [PROMPT], SamplingParams(grammar='start: "ab"', min_tokens=9, temperature=1))
    assert (TOKENIZER.decode(done.token_ids), done.finish_reason) == ("ab", "stop")


@pytest.mark.parametrize("seed", range(10))
def test_each_node_gets_the_mask_of_its_own_path(model, seed):
    rng, words = random.Random(seed), vocabulary(str(model.folder), VOCABULARY, (EOS,))

    def masks(before, tokens, parents):
        constraint, bits = Constraint(words, JSON.grammar, "</", 4), np.full((len(tokens), 3), -1, np.int32)
        constraint.advance(before)
        constraint.fill(bits, tokens, parents)
        return [np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist() for row in bits]

    tokens, parents, paths = [0], [0], [[]]
    for _ in range(60):
        parents.append(parent := rng.choice([len(paths) - 1] * 3 + [rng.randrange(len(paths))]))
        tokens.append(rng.choice([token for token in masks(paths[parent], [0], [0])[0] if token != EOS] or [1]))
        paths.append([*paths[parent], tokens[-1]])
    assert masks([], tokens, parents) == [masks(path, [0], [0])[0] for path in paths]


def test_a_grammar_that_cannot_go_on_is_an_error(model):
    (done,) = generate(model.engine(), [PROMPT], SamplingParams(grammar='start: "a" /[z~]/'))  # no token spells these
    assert done.finish_reason == "error"


def test_a_bad_grammar_is_refused(model):
    with pytest.raises(RequestError, match=r"grammar.*Invalid type"):
        model.engine().add(Request("a", PROMPT, SamplingParams(grammar='start: %json {"type": "thing"}')))


def json_grammar(schema):
    return f"start: %json {json.dumps(schema)}"


@pytest.mark.parametrize("schema", [nested_definitions(1000), aliases(2488), aliases(20_000)], ids=lambda _: "")
def test_a_grammar_that_overflows_the_stack_is_refused_and_the_engine_goes_on(model, schema):
    engine = model.engine()
    with pytest.raises(RequestError, match="grammar: is too complex"):
        engine.add(Request("a", PROMPT, SamplingParams(grammar=json_grammar(schema))))
    (done,) = generate(engine, [PROMPT], SamplingParams(grammar=json_grammar(aliases(300))))
    assert TOKENIZER.decode(done.token_ids) in ("true", "false")


@pytest.mark.parametrize("limit", [{"compile_seconds": 0.02}, {"memory_bytes": 12 * 2**20}, {"decode_seconds": 1e-6}])
def test_a_grammar_is_refused_at_each_limit_of_its_trial(model, limit):
    def fault(limits):
        return Judge(model.folder / "tokenizer.json", VOCABULARY, (EOS,), limits).fault(grammar).result()

    grammar = json_grammar({"properties": {f"p{i}": {"type": "integer"} for i in range(1200)}, "type": "object"})
    assert fault(TrialLimits()) is None and "too complex" in fault(TrialLimits(**limit))


@pytest.mark.parametrize("kind", ["forms", "optional properties"])
def test_a_wide_schema_can_be_followed_to_its_end(model, kind):
    def closed(names, **more):
        properties = {name: {"type": "integer"} for name in names}
        return {"type": "object", "properties": properties, "additionalProperties": False, **more}

    if kind == "forms":
        schema = {"anyOf": [closed([f"p{i}"], required=[f"p{i}"]) for i in range(4000)]}
    else:
        schema = closed(f"p{i}" for i in range(1000))
    constraint = Constraint(vocabulary(str(model.folder), VOCABULARY, (EOS,)), json_grammar(schema), None, None)
    assert constraint.advance([*TOKENIZER.encode('{"p900":1}').ids, EOS])


def test_the_trial_process_is_started_again_if_it_dies(model):
    judge = Judge(model.folder / "tokenizer.json", VOCABULARY, (EOS,), TrialLimits())
    assert judge.fault('start: "a"').result() is None
    judge.process.kill()
    judge.process.wait()
    assert judge.fault('start: "b"').result() is None


def test_without_llguidance_only_grammars_are_refused(model, tmp_path, monkeypatch):
    (tmp_path / "llguidance.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "llguidance", None)
    bare = replace(model, folder=shutil.copytree(model.folder, tmp_path / "target"))
    load_vocabulary(resolve(bare.config()))
    engine = bare.engine()
    assert len(next(generate(engine, [PROMPT], FREE)).token_ids) == FREE.max_tokens
    with pytest.raises(RequestError, match="needs llguidance"):
        engine.add(Request("a", PROMPT, JSON))


def test_a_step_compiles_nothing_that_was_asked_for_ahead(model, monkeypatch):
    engine, grammar = model.engine(), 'start: "ahead"'
    pair = resolve(model.config())
    wait_for(lambda: is_compiled(pair, grammar), "the grammar")
    monkeypatch.setattr("coppice.grammar.compiling.compile_grammar", None)
    (done,) = generate(engine, [PROMPT], SamplingParams(grammar=grammar))
    assert TOKENIZER.decode(done.token_ids) == "ahead"
