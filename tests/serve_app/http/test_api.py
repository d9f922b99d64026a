"""The HTTP routes, on a scripted engine, with a template that has neither reasoning nor tools."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest
from fastapi.testclient import TestClient

from coppice import ConfigError
from coppice.cli import main
from coppice.config import ServerConfig
from serve_app.http import api, run
from tests import scripted
from tests.checkpoints import PARITY
from tests.scripted import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, SAVE, VOCABULARY, events, serving
from tests.servers import InProcess, free_port, wait_for

ROUTES = {CHAT: HELLO, COMPLETIONS: {"prompt": "hi"}, RESPONSES: {"input": "hi"}, MESSAGES: HELLO}


@pytest.fixture(scope="module")
def served():
    with serving(context=128, recovery_timeout=0.7, max_open_requests=4) as pair:
        yield pair


def answer(script, client, text, **fields):
    """(content, finish reason, tokens), which must not depend on the route either."""
    (result,) = {scripted.answer(script, client, text, route, **fields) for route in (CHAT, COMPLETIONS)}
    return result[:3]


@pytest.mark.parametrize(
    ("stop", "wanted"),
    [([";"], "red"), ("en bl", "red;gre"), (["lime!"], "red;green blue lime"), (["blue", "green b"], "red;")],
)
def test_stop_strings(script, client, stop, wanted):
    assert answer(script, client, "red;green blue lime", stop=stop)[:2] == (wanted, "stop")


def test_a_stop_beats_max_tokens_only_once_it_is_complete(script, client):
    results = [answer(script, client, "a b c d e f", stop=" d", max_tokens=cap) for cap in (3, 4, 5)]
    assert results == [("a b c", "length", 3), ("a b c", "stop", 4), ("a b c", "stop", 4)]


def test_characters_are_never_split(script, client):
    text = "ok 🦙 鱻 \U0001d518 done"
    assert answer(script, client, text)[0] == text
    for cap in range(1, len(script.tokenizer.encode(text))):
        content, reason, _ = answer(script, client, text, max_tokens=cap, runs=(1, 3))
        assert text.startswith(content) and reason == "length"


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (CHAT, b"{", None),
        (CHAT, b"[]", None),
        (CHAT, b"\xff", None),
        (CHAT, b"[" * 100_000, None),
        (CHAT, {}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot", "content": "x"}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages.0"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content"),
        (CHAT, {"messages": [{"role": "user", "content": "word " * 200}], "stream": True}, "messages"),
        (CHAT, HELLO | {"max_completion_tokens": 128}, "max_completion_tokens"),
        (CHAT, HELLO | {"max_tokens": 128}, "max_tokens"),
        (CHAT, HELLO | {"max_tokens": 0}, "max_tokens"),
        (CHAT, HELLO | {"temperature": "hot"}, "temperature"),
        (CHAT, HELLO | {"temperature": float("nan")}, "temperature"),
        (CHAT, HELLO | {"top_p": 0}, "top_p"),
        (CHAT, HELLO | {"stop": [""]}, "stop.0"),
        (CHAT, HELLO | {"stop_token_ids": [-1]}, "stop_token_ids"),
        (CHAT, HELLO | {"stop_token_ids": list(range(40))}, "stop_token_ids"),
        (CHAT, HELLO | {"frequency_penalty": 3}, "frequency_penalty"),
        (CHAT, HELLO | {"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        (CHAT, HELLO | {"logit_bias": {"999999": 1}}, "logit_bias"),
        (CHAT, HELLO | {"logit_bias": {"cat": 1}}, "logit_bias.cat.[key]"),
        (CHAT, HELLO | {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, HELLO | {"tree_nodes": 65}, "tree_nodes"),
        (CHAT, HELLO | {"tree_nodes": 8, "speculation": "off"}, "tree_nodes"),
        (CHAT, HELLO | {"trace": True}, "trace"),
        (CHAT, HELLO | {"guided_regex": "a("}, "guided_regex"),
        (CHAT, HELLO | {"regex": "a", "response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, HELLO | {"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        (CHAT, HELLO | {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        (CHAT, HELLO | {"ebnf": "root ::= missing"}, "ebnf"),
        (CHAT, HELLO | {"ebnf": 'root ::= "a"\n' * 2000}, "ebnf"),
        (COMPLETIONS, {"prompt": "a", "structured_outputs": {"grammar": "start: ("}}, "structured_outputs.grammar"),
        (COMPLETIONS, {"prompt": "a", "json_schema": "{"}, "json_schema"),
        (CHAT, HELLO | {"tools": [{}]}, "tools.0"),
        (CHAT, HELLO | {"tools": [{"function": SAVE}]}, "tools"),
        (CHAT, HELLO | {"tool_choice": "required"}, "tool_choice"),
        (CHAT, HELLO | {"tool_choice": "any"}, "tool_choice"),
        (CHAT, HELLO | {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, HELLO | {"response_format": {"type": "json_schema", "schema": {"type": "x"}}}, "response_format"),
        (CHAT, HELLO | {"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        (RESPONSES, {"input": "word " * 200}, "input"),
        (RESPONSES, {"input": "hi", "max_output_tokens": 128}, "max_output_tokens"),
        (RESPONSES, {"input": "hi", "previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": "hi", "tools": [{"type": "functoin"}]}, "tools.0.type"),
        (RESPONSES, {"input": "hi", "include": ["message.output_text.logprobs"]}, "include"),
        (RESPONSES, {"input": "hi", "text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "rs_1"}]}, "input"),
        (RESPONSES, {"input": [{"type": "compaction_trigger"}]}, "input.0"),
        (RESPONSES, {}, "input"),
        (RESPONSES, {"input": [{"type": "function_call", "name": "x"}]}, "input.0"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content"),
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        (CHAT, HELLO | {"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": [VOCABULARY]}, "prompt"),
        (COMPLETIONS, {"prompt": "a", "logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"prompt": "a", "prompt_logprobs": 1}, "prompt_logprobs"),
        (COMPLETIONS, b'{"prompt": "\\ud800"}', None),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_bad_requests_get_a_400_that_names_the_field(script, client, route, body, param):
    reply = client.post(route, content=body if isinstance(body, bytes) else json.dumps(body))
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert (param or "body") in error["message"] and not script.requests


def test_an_over_long_prompt_is_told_both_numbers(client):
    error = client.post(COMPLETIONS, json={"prompt": [1] * 130}).json()["error"]
    assert error["code"] == "context_length_exceeded" and "128" in error["message"] and "130" in error["message"]


def test_other_refusals_have_the_same_shape(client, monkeypatch):
    monkeypatch.setattr(api, "MOST_BODY_BYTES", 100)
    replies = (
        client.post(CHAT, json=HELLO | {"model": "other"}),
        client.get("/v1/nothing"),
        client.post(CHAT, content=b" " * 101),
    )
    assert [(reply.status_code, "message" in reply.json()["error"]) for reply in replies] == [
        (404, True),
        (404, True),
        (413, True),
    ]


def test_fields_reach_the_engine_and_harmless_ones_are_ignored(script, client):
    parts = {"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]}
    options = {
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.9,
        "seed": 3,
        "n": 2,
        "user": "x",
        "frequency_penalty": 0.0,
        "tools": None,
    }
    assert len(client.post(CHAT, json=parts | options).json()["choices"]) == 2
    assert [(r.sampling.temperature, r.sampling.top_k, r.sampling.top_p, r.sampling.seed) for r in script.requests] == [
        (0.5, 7, 0.9, 3),
        (0.5, 7, 0.9, 4),
    ]
    assert script.requests[0].prompt_token_ids == script.tokenizer.encode_chat(HELLO["messages"])
    assert client.get("/v1/models").json()["data"][0]["id"] == "smol"


@pytest.mark.parametrize("route", ROUTES)
def test_a_seed_of_minus_one_is_no_seed(script, client, route):
    for _ in range(2):
        client.post(route, json=ROUTES[route] | {"seed": -1})
    assert len({request.sampling.seed for request in script.requests} - {None, -1}) == 2


def test_an_engine_failure_is_reported_everywhere(script, client):
    script.fail = True
    assert (client.get("/health").status_code, client.post(CHAT, json=HELLO).status_code) == (503, 503)
    assert events(client.post(CHAT, json=HELLO | {"stream": True}))[-1]["error"]["type"] == "server_error"
    assert events(client.post(MESSAGES, json=HELLO | {"stream": True}))[-1]["error"]["type"] == "api_error"
    assert events(client.post(RESPONSES, json={"input": "hi", "stream": True}))[-1]["type"] == "response.failed"
    assert 'coppice:replicas{model_name="smol"} 0.0' in client.get("/metrics").text


def test_a_failed_engine_logs_one_traceback_and_tells_clients_one_line(hybrid, monkeypatch, caplog):
    def fail():
        raise MemoryError("no room\nand much detail")

    monkeypatch.setattr(engine := hybrid.engine(), "step", fail)
    config = ServerConfig(model=str(PARITY / "target"), recovery_timeout=0.7)
    with TestClient(api.create_app(config, InProcess(engine))) as client:
        for _ in range(2):
            reply = client.post(COMPLETIONS, json={"prompt": [1, 2]})
            assert reply.status_code == 503 and "MemoryError: no room; no replica took over" in reply.text
    assert sum(bool(record.exc_info) for record in caplog.records) == 1


def test_a_request_resumes_from_its_tokens_with_its_seed(script, client):
    script.text, script.run, script.flaky = "a b c d e f g", 2, True
    reply = client.post(COMPLETIONS, json={"prompt": "hi", "max_tokens": 5}).json()
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("a b c d e", 5)
    assert [request.sampling.max_tokens for request in script.requests] == [5, 3, 1]
    assert len({request.sampling.seed for request in script.requests} - {None}) == 1
    assert [request.resumed_tokens for request in script.requests] == [0, 2, 4]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_a_resumed_request_keeps_both_of_its_limits(script, client):
    script.text, script.run, script.flaky = "a b c d e f g", 3, True
    reply = client.post(CHAT, json=HELLO | {"max_tokens": 5, "min_tokens": 5, "cache_salt": "s"}).json()
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == ("a b c d e", "length")
    assert [(request.sampling.min_tokens, request.cache_salt) for request in script.requests] == [(5, "s")] * 2


def test_the_conversation_log_holds_each_finished_answer_once_as_the_client_got_it(tmp_path):
    log = tmp_path / "log"
    with serving(log_conversations=str(log), recovery_timeout=0.7) as (script, client):
        script.text, script.run, script.flaky = "a b c; d e", 3, True
        client.post(CHAT, json=HELLO | {"stop": ";", "temperature": 0.5, "stream": True})
        record, request = json.loads(log.read_text()), script.requests[0]
        assert record == {
            "coppice_log_version": 1,
            "prompt_token_ids": request.prompt_token_ids,
            "output_token_ids": script.tokenizer.encode("a b c;"),
            "temperature": 0.5,
            "seed": request.sampling.seed,
        }
        assert log.rename(tmp_path / "older").stat().st_mode & 0o777 == 0o600
        script.fail = True
        assert client.post(CHAT, json=HELLO).status_code == 503 and not log.exists()
        script.reset()
        assert all(client.post(route, json=body).is_success for route, body in ROUTES.items())
        assert len(log.read_text().splitlines()) == len(ROUTES)
        log.unlink()
        log.mkdir()
        assert client.post(CHAT, json=HELLO).is_success


def test_a_conversation_log_that_would_be_lost_is_refused(tmp_path, capsys):
    with pytest.raises(ConfigError, match="absolute path"):
        ServerConfig.from_mapping({"log_conversations": "~/chats.jsonl"})
    flags = [f"--model={PARITY / 'target'}", "--speculation=off", f"--port={free_port()}"]
    assert main(["serve", *flags, f"--log-conversations={tmp_path}/absent/log"]) == 2
    assert "absent/log, which cannot be written" in capsys.readouterr().err


def test_too_many_open_requests_get_a_429(script, client):
    script.pause_at = 0
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(client.post, CHAT, json=HELLO | {"n": 4})
        wait_for(lambda: len(script.requests) >= 4, "the first request")
        refused = client.post(CHAT, json=HELLO)
        script.pause_at = None
        assert (refused.status_code, first.result().status_code) == (429, 200)
    assert client.post(CHAT, json=HELLO | {"n": 4}).status_code == 200


def test_a_stop_string_waits_for_min_tokens(script, client):
    assert answer(script, client, "a; b; c; d", stop=";", min_tokens=2) == ("a; b", "stop", 4)


def test_every_control_reaches_the_engine(script, client):
    fields = {"min_p": 0.1, "min_tokens": 1, "presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.2}
    for route, body in ROUTES.items():
        reply = client.post(route, json=body | fields | {"logit_bias": {"7": -5}, "tree_nodes": 8, "cache_salt": "s"})
        request = script.requests.pop()
        assert reply.status_code == 200 and {name: getattr(request.sampling, name) for name in fields} == fields
        assert (request.sampling.logit_bias, request.sampling.tree_nodes, request.cache_salt) == ({7: -5}, 8, "s")
        client.post(route, json=body | {"speculation": "off", "priority": -2})
        assert (script.requests[-1].sampling.tree_nodes, script.requests[-1].priority) == (1, -2)


def test_logprobs_end_with_the_token_that_completes_a_stop(script, client):
    script.text, fields = "a 🦙 c d e f", {"stop": " d"}
    for script.run in scripted.RUNS:
        body = HELLO | fields | {"logprobs": True, "top_logprobs": 2}
        entries = client.post(CHAT, json=body).json()["choices"][0]["logprobs"]["content"]
        chunks = events(client.post(CHAT, json=body | {"stream": True}))
        assert [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]] == entries
        assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "a 🦙 c d"
        assert [top["logprob"] for top in entries[0]["top_logprobs"]] == [-0.5, -9999]
    script.text = "a b c d e"
    assert client.post(COMPLETIONS, json=fields | {"prompt": "hi", "logprobs": 0}).json()["choices"][0]["logprobs"] == {
        "tokens": ["a", " b", " c", " d"],
        "token_logprobs": [-0.5] * 4,
        "top_logprobs": [{token: -0.5} for token in ("a", " b", " c", " d")],
        "text_offset": [0, 1, 3, 5],
    }


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_token_ids_are_returned_if_asked_for(script, client, route):
    script.text, body = "a 🦙 c d e", ROUTES[route] | {"return_token_ids": True, "stop": " d"}
    for chunks in ([client.post(route, json=body).json()], events(client.post(route, json=body | {"stream": True}))):
        holders = [chunk if route == CHAT else chunk["choices"][0] for chunk in chunks]
        prompts = [holder.get("prompt_token_ids") for holder in holders]
        assert prompts == [script.requests[-1].prompt_token_ids] + [None] * (len(chunks) - 1)
        assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == script.encode("a 🦙 c d")


@pytest.mark.parametrize("route", ROUTES)
def test_replies_report_their_rounds(script, client, route):
    script.text, script.run = "a b c d e f g", 3
    wanted = {"rounds": 3, "tokens_per_round": 2.6667, "accepted_by_depth": [3, 2]}
    assert client.post(route, json=ROUTES[route]).json()["speculation"] == wanted
    for options in ({}, {"stream_options": {"include_usage": True}}):
        chunks = events(client.post(route, json=ROUTES[route] | options | {"stream": True}))
        *earlier, last = (chunk for chunk in chunks if chunk.get("type") != "message_stop")
        assert last["speculation"] == wanted and not any("speculation" in chunk for chunk in earlier)


def test_cached_tokens_are_counted_once_for_each_prompt(script, client):
    script.cached = 5
    usage = client.post(CHAT, json=HELLO | {"n": 3}).json()["usage"]
    request, header = script.requests[0], "<|im_start|>assistant\n"
    assert script.tokenizer.decode(request.prompt_token_ids[request.stable_tokens :], special=True) == header
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]) == (
        len(request.prompt_token_ids),
        {"cached_tokens": 5},
    )
    assert client.post(RESPONSES, json={"input": "hi"}).json()["usage"]["input_tokens_details"]["cached_tokens"] == 5
    split = client.post(MESSAGES, json=HELLO).json()["usage"]
    assert (split["input_tokens"], split["cache_read_input_tokens"]) == (usage["prompt_tokens"] - 5, 5)


def test_an_answer_fills_the_context_and_no_more(script, client):
    script.text = " a" * 200
    for length in range(125, 130):
        reply = client.post(COMPLETIONS, json={"prompt": [1] * length}).json()
        if length < 128:
            assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (128, "length")
        else:
            assert f"is 128 tokens and the prompt has {length}" in reply["error"]["message"]
    reply = client.post(MESSAGES, json=HELLO | {"max_tokens": 32000}).json()
    assert (reply["stop_reason"], sum(reply["usage"].values())) == ("model_context_window_exceeded", 128)
    long = {"messages": [{"role": "user", "content": "word " * 200}], "max_tokens": 1, "stream": True}
    count, reply = client.post(f"{MESSAGES}/count_tokens", json=long).json(), client.post(MESSAGES, json=long)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert f"prompt is too long: {count['input_tokens']} tokens > 127 maximum" in reply.json()["error"]["message"]


def test_a_grammar_that_hits_a_limit_is_an_error(script, client):
    script.ending, body = "error", HELLO | {"response_format": {"type": "json_object"}}
    for reply in (client.post(CHAT, json=body).json(), events(client.post(CHAT, json=body | {"stream": True}))[-1]):
        assert (reply["error"]["param"], reply["error"]["code"]) == ("response_format", "grammar_limit")


@pytest.mark.parametrize(
    ("route", "place", "sign"),
    [
        (CHAT, 0, ": keep-alive\n"),
        (CHAT, 1, '"delta": {"content": ""}, "logprobs": null, "finish_reason": null'),
        (RESPONSES, 0, "event: response.in_progress"),
        (MESSAGES, 0, "event: ping"),
    ],
)
def test_a_silent_stream_is_kept_alive(script, client, monkeypatch, route, place, sign):
    ticks, sleep = [], run.asyncio.sleep

    async def counting(seconds):
        if seconds == run.KEEP_ALIVE_SECONDS and script.requests:
            ticks.append(seconds)
            script.pause_at = place if len(ticks) < 8 else None
        await sleep(0.001)

    monkeypatch.setattr(run.asyncio, "sleep", counting)
    script.text, script.pause_at = "a b", place
    reply = client.post(route, json=ROUTES[route] | {"stream": True})
    assert reply.text.count(sign) >= 3 and '" b"' in reply.text


def test_requests_are_counted_by_how_they_ended(script, client):
    def ended():
        lines = [line for line in client.get("/metrics").text.splitlines() if "vllm:request_success_total{" in line]
        return {line.split('"')[1]: float(line.split()[-1]) for line in lines}

    before, script.text = ended(), "a b c d"
    for fields in ({"stop": " b"}, {"max_tokens": 2, "n": 2}):
        client.post(CHAT, json=HELLO | fields)
    assert {key: value - before[key] for key, value in ended().items()} == {
        "stop": 1,
        "length": 2,
        "abort": 0,
        "error": 0,
    }


def test_tokens_and_text_convert_both_ways(script, client):
    client.post(CHAT, json=HELLO)
    tokens = client.post("/tokenize", json=HELLO).json()
    assert (tokens["tokens"], tokens["max_model_len"]) == (script.requests[0].prompt_token_ids, 128)
    assert client.post("/detokenize", json={"tokens": tokens["tokens"]}).json() == {"prompt": script.prompt}
    plain = client.post("/tokenize", json={"prompt": "a b", "return_token_strs": True}).json()
    assert (plain["count"], plain["token_strs"]) == (2, ["a", " b"])
    assert client.get("/version").json() == {"version": metadata.version("coppice")}


def test_a_model_with_no_template_completes_with_its_own_defaults_and_wants_the_key(tmp_path):
    model = shutil.copytree(PARITY / "target", tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 5, "top_p": 0.9, "min_p": 0.1}')
    with serving(str(model), api_key="secret") as (script, client):
        for route in (*ROUTES, f"{MESSAGES}/count_tokens", "/tokenize", "/detokenize"):
            assert client.post(route, json={}, headers={"x-api-key": "wrong"}).status_code == 401
        assert client.post(MESSAGES, json=HELLO).json()["error"]["type"] == "authentication_error"
        assert {client.get(route).status_code for route in ("/", "/health", "/metrics", "/version")} == {200}
        client.headers["x-api-key"] = "secret"
        assert scripted.answer(script, client, "h b b", COMPLETIONS, top_p=0.5).content == "h b b"
        sampling = script.requests[0].sampling
        assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p) == (0.6, 5, 0.5, 0.1)
        assert "no chat template" in client.post(CHAT, json=HELLO).json()["error"]["message"]


def test_each_key_is_a_tenant_on_every_route_and_after_a_resume():
    with serving(api_key=["first", "second"]) as (script, client):
        script.text, script.run = "a b", 2

        def tenants(key):
            script.requests.clear()
            for route, body in ROUTES.items():
                script.flaky = route == COMPLETIONS
                assert client.post(route, json=body | {"tenant": "x"}, headers={"x-api-key": key}).is_success
            assert any(request.resumed_tokens for request in script.requests)
            (tenant,) = {request.tenant for request in script.requests}
            assert key not in repr(script.requests)
            return tenant

        assert len({tenants("first"), tenants("second"), ""}) == 3
        assert client.post(CHAT, json=HELLO, headers={"x-api-key": "third"}).status_code == 401


def test_cached_prefixes_stay_with_their_key_until_the_cache_is_emptied(hybrid):
    config = ServerConfig(model=str(PARITY / "target"), api_key=["first", "second"])
    with TestClient(api.create_app(config, InProcess(hybrid.engine(speculation="off")))) as client:

        def cached(key):
            reply = client.post(COMPLETIONS, json={"prompt": [1, 2] * 70, "max_tokens": 1}, headers={"x-api-key": key})
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        assert [cached(key) for key in ("first", "first", "second", "second")] == [False, True, False, True]
        assert client.post("/reset_prefix_cache").status_code == 401 and cached("first")
        assert client.post("/reset_prefix_cache", headers={"x-api-key": "first"}).json() == {"success": True}
        assert [cached(key) for key in ("first", "second", "first")] == [False, False, True]
