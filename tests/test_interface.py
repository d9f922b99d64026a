"""The interface of release 0.1.0. Anything may be added to it; nothing listed here may go or change its place."""

import inspect
import os
import re
import runpy
import sys
from importlib import import_module

import pytest

import coppice
from coppice import Engine, EngineConfig, Request, SamplingParams
from coppice.cli import main
from coppice.config import ServerConfig
from serve_app.http.metrics import Metrics
from tests import scripted
from tests.checkpoints import ROOT

# Each callable's arguments: those that may be given by position, in order, and those that are given by name.
CALLABLES = {
    "coppice:Engine": ("config", ""),
    "coppice:Engine.add": ("self request", ""),
    "coppice:Engine.step": ("self", ""),
    "coppice:Engine.abort": ("self request_id", ""),
    "coppice:Engine.counts": ("self", ""),
    "coppice:generate": ("engine prompts sampling concurrency", ""),
    "coppice:Request": ("id prompt_token_ids sampling", "cache_salt trace"),
    "coppice:SamplingParams": (
        "",
        "max_tokens min_tokens temperature top_k top_p min_p seed stop_token_ids ignore_eos presence_penalty "
        "frequency_penalty repetition_penalty logit_bias logprobs tree_nodes grammar",
    ),
    "coppice:Delta": ("request_id token_ids finish_reason nodes cached_tokens logprobs tree", ""),
    "coppice:Logprobs": ("chosen top", ""),
    "coppice:Tree": ("tokens parents path", ""),
    "coppice:Completion": ("token_ids finish_reason tokens_per_round prefill_seconds decode_seconds", ""),
    "serve_app.deployments:build": ("args", ""),
}
# Each setting, with values that it takes.
ENGINE_SETTINGS = {
    "model": ["a/model"],
    "drafter": ["a/drafter"],
    "speculation": ["off", "chain", "tree", "mtp"],
    "tree_nodes": ["auto", 1, 256],
    "dtype": ["auto", "bfloat16", "float16", "float32"],
    "quantization": ["fp8"],
    "drafter_quantization": ["fp8", "none"],
    "device": ["auto", "cuda", "cpu"],
    "load_format": ["auto", "safetensors", "dummy"],
    "tensor_parallel_size": [1, 2],
    "placement": ["split", "fused"],
    "drafter_gpu": ["spare", "shared"],
    "transport": ["refs", "staged"],
    "max_model_len": [4096],
    "max_num_seqs": [16],
    "max_num_batched_tokens": [2048],
    "gpu_memory_utilization": [0.9],
    "num_gpu_blocks_override": [64],
    "enable_prefix_caching": [False, True],
    "prefix_snapshots": [8],
    "step_timeout": [300],
}
SERVER_SETTINGS = {
    "served_model_name": ["name"],
    "chat_template": ["template.jinja"],
    "api_key": ["secret"],
    "log_conversations": ["/var/log/chats.jsonl"],
    "max_open_requests": [1024],
    "recovery_timeout": [300],
}
ENGINE_FLAGS = " ".join([*ENGINE_SETTINGS, "no_enable_prefix_caching"])
COMMANDS = {
    "serve": f"{ENGINE_FLAGS} {' '.join(SERVER_SETTINGS)} host port",
    "generate": f"{ENGINE_FLAGS} prompts json max_tokens temperature top_k top_p seed ignore_eos concurrency",
    "doctor": f"{ENGINE_FLAGS} gpus measure no_measure prompts write",
    "verify": f"{ENGINE_FLAGS} prompts json max_tokens concurrency tolerance",
    "bench http": f"{ENGINE_FLAGS} prompts url api_key served_model_name chat_template compare tree_sizes concurrency "
    "num_prompts replay max_tokens temperature extra_body json output",
    "bench rounds": f"{ENGINE_FLAGS} context streams accept rounds warm_up_rounds temperature top_k top_p penalties "
    "logprobs grammar profile json",
    "train": "model drafter freeze_drafter prompts conversations output head head_rank quantization temperatures "
    "max_tokens max_model_len max_num_seqs layers block_size taps mask_token_id steps max_minutes batch_size anchors "
    "accumulate workers learning_rate gamma checkpoint_minutes storage device load_format seed",
}
CHAT = {"messages": [{"role": "user", "content": "hi"}]}
# Each route, with a body to post (or None to get) and keys of its reply.
ROUTES = {
    "/v1/chat/completions": (CHAT, "id model choices usage speculation"),
    "/v1/completions": ({"prompt": "hi"}, "id model choices usage speculation"),
    "/v1/responses": ({"input": "hi"}, "id status output usage speculation"),
    "/v1/messages": (CHAT | {"max_tokens": 8}, "id content stop_reason usage speculation"),
    "/v1/messages/count_tokens": (CHAT, "input_tokens"),
    "/tokenize": ({"prompt": "hi", "return_token_strs": True}, "tokens count max_model_len token_strs"),
    "/detokenize": ({"tokens": [100]}, "prompt"),
    "/v1/models": (None, "data"),
    "/health": (None, "status running waiting"),
    "/version": (None, "version"),
    "/metrics": (None, ""),
    "/": (None, ""),
}
METRICS = (
    "vllm:time_to_first_token_seconds vllm:inter_token_latency_seconds vllm:request_time_per_output_token_seconds "
    "vllm:e2e_request_latency_seconds vllm:prompt_tokens_total vllm:generation_tokens_total vllm:request_success_total "
    "vllm:spec_decode_num_drafts_total vllm:spec_decode_num_draft_tokens_total "
    "vllm:spec_decode_num_accepted_tokens_total vllm:spec_decode_num_accepted_tokens_per_pos_total "
    "vllm:prefix_cache_queries_total vllm:prefix_cache_hits_total vllm:num_requests_running vllm:num_requests_waiting "
    "vllm:kv_cache_usage_perc vllm:num_preemptions_total coppice:tokens_per_round coppice:tree_nodes coppice:replicas"
)
SHELL_SCRIPTS = "serve test start-ray lxc-host lxc-node"


def find(name):
    module, _, attributes = name.partition(":")
    found = import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    return found


def names_of_flags(help_text):
    return {flag.replace("-", "_") for flag in re.findall(r"--([a-z][a-z-]*)", help_text)}


@pytest.mark.parametrize("name", CALLABLES)
def test_a_callable_takes_its_arguments(name):
    by_position, by_name = (names.split() for names in CALLABLES[name])
    signature = inspect.signature(find(name))
    assert list(signature.parameters)[: len(by_position)] == by_position
    signature.bind(*by_position, **dict.fromkeys(by_name))  # fails if an argument is gone, or a new one is required


def test_the_other_names_are_there():
    assert {"ConfigError", "RequestError", "EngineConfig"} <= set(coppice.__all__)
    assert issubclass(coppice.ConfigError, Exception) and issubclass(coppice.RequestError, Exception)
    assert [find(f"serve_app.deployments:{name}").__name__ for name in ("Router", "Api")] == ["Router", "Api"]
    routes = [scripted.CHAT, scripted.COMPLETIONS, scripted.RESPONSES, scripted.MESSAGES]
    assert routes == list(ROUTES)[:4]


def test_the_documented_loop_runs_and_is_greedy_by_default():
    parity = ROOT / "tests/data/parity"
    config = EngineConfig(model=str(parity / "target"), drafter=str(parity / "drafter"), device="cpu", tree_nodes=4)
    engine = Engine(config)
    for name in ("kept", "dropped"):
        engine.add(Request(name, [1, 9, 4, 10, 11], SamplingParams(max_tokens=3)))
    engine.abort("dropped")
    deltas = []
    while engine.busy:
        deltas += engine.step()
    assert {delta.request_id for delta in deltas} == {"kept"} and deltas[-1].finish_reason == "length"
    assert [token for delta in deltas for token in delta.token_ids] == [7, 1, 1]
    assert {"running", "waiting"} <= set(engine.counts())


@pytest.mark.parametrize(("name", "values"), (ENGINE_SETTINGS | SERVER_SETTINGS).items())
def test_a_setting_takes_its_values(name, values):
    for value in values:
        assert getattr(ServerConfig.from_mapping({name: value}), name) == value
        if name in ENGINE_SETTINGS:
            assert getattr(EngineConfig(**{name: value}), name) == value


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_its_flags(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "999")  # so that no flag is wrapped at a hyphen
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*command.split(), "--help"])
    assert set(COMMANDS[command].split()) <= names_of_flags(capsys.readouterr().out)


def test_the_node_command_of_systemd_units_takes_its_flags(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["node", "--help"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module("serve_app.node", run_name="__main__")
    assert {"ip", "head", "token_file"} <= names_of_flags(capsys.readouterr().out)


def test_the_scripts_are_there():
    assert not [name for name in SHELL_SCRIPTS.split() if not os.access(ROOT / "scripts" / name, os.X_OK)]


def test_every_route_answers_with_its_keys():
    with scripted.serving() as (_, client):
        for route, (body, keys) in ROUTES.items():
            reply = client.get(route) if body is None else client.post(route, json=body)
            assert reply.status_code == 200, route
            assert not [key for key in keys.split() if key not in reply.json()], route


def test_every_metric_is_served():
    status = {"running": 0, "waiting": 0, "preemptions": 0, "pages": 4, "free_pages": 4}
    body, _ = Metrics("model").render(status)
    assert set(METRICS.split()) <= set(re.findall(r"^# TYPE (\S+)", body.decode(), re.MULTILINE))
