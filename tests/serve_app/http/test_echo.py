"""`echo` on /v1/completions, which lm-eval scores a model with."""

import pytest
from fastapi.testclient import TestClient

from coppice.config import ServerConfig
from serve_app.http.api import create_app
from serve_app.http.dialects import completions
from tests.checkpoints import greedy, random_prompt
from tests.scores import transformers_scores
from tests.scripted import CHAT, COMPLETIONS, HELLO, events
from tests.servers import InProcess, talking_hybrid, words


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    tiny = talking_hybrid(tmp_path_factory.mktemp("echo"))
    backend = InProcess(tiny.engine(max_num_batched_tokens=50))
    with TestClient(create_app(ServerConfig(model=str(tiny.folder)), backend)) as client:
        yield tiny.oracle, client


def test_as_lm_eval_asks(served):
    """It sends lists of tokens, drops the last entry, and calls a text greedy if each token has the top score."""
    oracle, client = served
    context = random_prompt(70)
    prompts = [context + greedy(oracle, context, 4), [*context, 1, 2, 3, 4]]
    asked = {"prompt": prompts, "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    choices = client.post(COMPLETIONS, json=asked).json()["choices"]
    for prompt, choice, is_greedy in zip(prompts, choices, (True, False), strict=True):
        first, *scores, _ = choice["logprobs"]["token_logprobs"]
        tops = choice["logprobs"]["top_logprobs"]
        assert first is None and tops[0] is None
        assert scores == pytest.approx(transformers_scores(oracle, prompt)[0], abs=2e-3)
        assert (scores[-4:] == [max(top.values()) for top in tops[-5:-1]]) == is_greedy


@pytest.mark.parametrize("most", [0, 5])
@pytest.mark.parametrize("logprobs", [None, 0])
def test_whole_and_streamed(served, most, logprobs):
    oracle, client = served
    asked = {"prompt": "t5 t6 t7 ", "temperature": 0, "max_tokens": most, "logprobs": logprobs, "echo": True}
    whole = client.post(COMPLETIONS, json=asked).json()
    (choice,) = whole["choices"]
    pieces = [chunk["choices"][0] for chunk in events(client.post(COMPLETIONS, json=asked | {"stream": True}))]
    wanted = asked["prompt"] + words(greedy(oracle, [5, 6, 7], 5)[:most])
    assert choice["text"] == "".join(piece["text"] for piece in pieces) == wanted
    assert choice["finish_reason"] == pieces[-1]["finish_reason"] == "length"
    assert whole["usage"]["completion_tokens"] == most
    if logprobs is not None:
        tokens = choice["logprobs"]["tokens"]
        assert tokens == [token for piece in pieces for token in piece["logprobs"]["tokens"]]
        assert [token.strip() for token in tokens] == wanted.split()
        assert {len(values) for values in choice["logprobs"].values()} == {3 + most}


def test_what_is_refused(served, monkeypatch):
    monkeypatch.setattr(completions, "MOST_PROMPT_SCORES", 11)
    for route, asked, field in (
        (COMPLETIONS, {"prompt": "t1", "max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"prompt": [1, 96], "echo": True}, "prompt"),
        (COMPLETIONS, {"prompt": [1, -1], "echo": True}, "prompt"),
        (COMPLETIONS, {"prompt": [1, 2, 3], "echo": True, "logprobs": 1, "n": 2}, "logprobs"),
        (CHAT, HELLO | {"echo": True}, "echo"),
    ):
        reply = served[1].post(route, json=asked)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
