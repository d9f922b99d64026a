"""Settings that change the HTTP side: aliases, CORS origins, and defaults for templates."""

import pytest

from coppice import ConfigError
from coppice.config import ServerConfig
from serve_app.cluster.preflight import check_settings
from tests.checkpoints import SMOL
from tests.scripted import serving

ASK = {"messages": [{"role": "user", "content": "Hello"}]}
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %} {{ enable_thinking }} {{ mood }}"
ORIGIN = "http://localhost:3000"


@pytest.fixture(scope="module")
def client():
    settings = {
        "served_model_aliases": ["other"],
        "allowed_origins": [ORIGIN],
        "chat_template": TEMPLATE,
        "default_chat_template_kwargs": {"enable_thinking": True, "mood": "calm"},
        "api_key": "secret",
    }
    with serving(**settings) as (_, client):
        client.headers["Authorization"] = "Bearer secret"
        yield client


def test_every_name_is_listed_and_answers(client):
    assert [model["id"] for model in client.get("/v1/models").json()["data"]] == ["smol", "other"]
    statuses = [client.post("/tokenize", json=ASK | {"model": name}).status_code for name in ("smol", "other", "third")]
    assert statuses == [200, 200, 404]


@pytest.mark.parametrize(
    ("fields", "prompt"), [({}, "Hello True calm"), ({"chat_template_kwargs": {"mood": "glad"}}, "Hello True glad")]
)
def test_a_requests_template_variables_come_before_the_defaults(client, fields, prompt):
    tokens = client.post("/tokenize", json=ASK | fields).json()["tokens"]
    assert client.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == prompt


def test_only_a_named_origin_may_call_and_it_still_needs_the_key(client):
    def preflight(origin):
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        return client.options("/v1/chat/completions", headers={"Origin": origin, "Authorization": "", **asks})

    assert preflight(ORIGIN).headers["access-control-allow-origin"] == ORIGIN
    assert "access-control-allow-origin" not in preflight("http://localhost:4000").headers
    refused = client.get("/v1/models", headers={"Origin": ORIGIN, "Authorization": ""})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, ORIGIN)


def test_template_defaults_that_would_fail_every_request_stop_the_start():
    with pytest.raises(ConfigError, match=r"default_chat_template_kwargs.*tools is not a template variable"):
        check_settings(ServerConfig(model=SMOL, default_chat_template_kwargs={"tools": []}))
