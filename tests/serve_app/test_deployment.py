"""`serve deploy cluster.yaml` on a real Ray with two logical GPUs, through the openai client."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
import yaml

from coppice import Engine, EngineConfig, SamplingParams, generate
from coppice.cli import main
from coppice.text.tokenizer import Tokenizer
from tests.checkpoints import SMOL
from tests.servers import cluster, free_port, is_alive, titled, wait_for

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="the second logical GPU would not exist")
COUNTING = [{"role": "user", "content": "Write the numbers 1 to 40, separated by commas."}]
LONG = [{"role": "user", "content": "The tree is green. " * 30 + "What colour is the tree?"}]  # of several pages
WHEREABOUTS = """
import json, ray, ray.serve
ray.init(log_to_driver=False)
print("RESULT", json.dumps(ray.serve.get_deployment_handle("Router", "coppice").whereabouts.remote().result()))
"""
ENDLESS = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("ray"), "--num-gpus=2") as started:
        started.deploy(model=SMOL, dtype="float32", max_num_seqs=2, tree_nodes=16)  # auto would depend on timing
        wait_for(started.health, "the deployment")
        yield started


@pytest.fixture(scope="module")
def plain():
    """The text and token count that plain decoding gives."""
    engine, tokenizer = Engine(EngineConfig(model=SMOL, speculation="off", dtype="float32")), Tokenizer(SMOL)
    done = generate(
        engine, [tokenizer.encode_chat(COUNTING), tokenizer.encode_chat(LONG)], SamplingParams(max_tokens=32)
    )
    return [(tokenizer.decode(d.token_ids), len(d.token_ids)) for d in done]


def chat(ray, messages=COUNTING, **options):
    client = openai.OpenAI(base_url=f"{ray.url}/v1", api_key="none", max_retries=0)
    return client.chat.completions.create(model=SMOL, messages=messages, temperature=0, max_tokens=32, **options)


def test_streamed_and_whole_answers_are_plain_decodings_in_fewer_rounds(ray, plain):
    before = ray.health()["rounds"]
    whole = chat(ray)
    assert (whole.choices[0].message.content, whole.usage.completion_tokens) == plain[0]
    assert ray.health()["rounds"] - before < 20
    for messages, (text, count) in zip((COUNTING, LONG), plain, strict=True):
        *chunks, last = chat(ray, messages, stream=True, stream_options={"include_usage": True})
        assert ("".join(chunk.choices[0].delta.content for chunk in chunks), last.usage.completion_tokens) == (
            text,
            count,
        )


def test_actors_are_pinned_to_different_gpus_of_one_group(ray):
    actors = json.loads(ray.run("-c", WHEREABOUTS).partition("RESULT")[2].splitlines()[0])
    assert sorted(actor["gpu_ids"] for actor in actors.values()) == [["0"], ["1"]]
    assert actors["target rank 0"]["placement_group"] == actors["drafter"]["placement_group"] is not None


def test_ray_wants_its_token(ray):
    assert httpx.get(f"{ray.environment['RAY_DASHBOARD_ADDRESS']}/api/serve/applications/").status_code == 401


def test_bad_requests_and_leaving_clients_disturb_nobody(ray, plain):
    url, idle = f"{ray.url}/v1/completions", ray.health()
    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(lambda: [chat(ray).choices[0].message.content for _ in range(3)])
        for body in (b"{", json.dumps({"prompt": "a " * 9000}), json.dumps({"prompt": [10**9], "stream": True})):
            reply = httpx.post(url, content=body, timeout=60)
            assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
        with httpx.stream("POST", url, json=ENDLESS | {"stream": True}, timeout=60) as stream:
            lines = stream.iter_lines()
            next(lines)
            with pytest.raises(httpx.ReadTimeout):  # one that is not streamed, and is queued or running
                httpx.post(url, json=ENDLESS, timeout=1)
        assert bystander.result() == [plain[0][0]] * 3
    wait_for(lambda: ray.health()["free_pages"] == idle["free_pages"], "the slots to be freed", seconds=30)
    assert (ray.health()["running"], ray.health()["waiting"]) == (0, 0)


@pytest.mark.parametrize("victim", [pytest.param("DrafterActor", marks=pytest.mark.slow), "TargetActor"])
def test_a_stream_outlives_a_killed_actor_with_no_token_lost_or_repeated(ray, victim):
    pids = {title: titled(ray.processes(), title)[0].pid for title in ("DrafterActor", "TargetActor", "coppice:Router")}
    url, body = f"{ray.url}/v1/completions", ENDLESS | {"max_tokens": 32, "seed": 5}
    wanted = httpx.post(url, json=body, timeout=120).json()["choices"][0]["text"]
    with httpx.stream("POST", url, json=body | {"stream": True}, timeout=240) as stream:
        lines = stream.iter_lines()
        first = next(lines)
        os.kill(pids[victim], signal.SIGKILL)
        assert ray.health() is None
        *chunks, end = first, *filter(None, lines)
    assert "".join(json.loads(chunk.removeprefix("data: "))["choices"][0]["text"] for chunk in chunks) == wanted
    assert end == "data: [DONE]" and ray.health()
    assert not any(map(is_alive, pids.values()))


@pytest.mark.slow
def test_a_bad_config_gets_one_message_from_serve_doctor_and_the_status(ray, capsys):
    ray.deploy(model=SMOL, tensor_parallel_size=2)
    assert main(["serve", "--model", SMOL, "--tensor-parallel-size", "2", "--port", str(free_port())]) == 2
    message = capsys.readouterr().err.splitlines()[-1].removeprefix("coppice: ")
    assert "these do: 1, 3" in message
    assert main(["doctor", str(ray.folder / "cluster.yaml")]) == 2 and message in capsys.readouterr().err

    def status():
        return yaml.safe_load(ray.serve("status"))["applications"]["coppice"]["message"]

    wait_for(lambda: message in status(), "the message", seconds=90)
    assert ray.health()  # the old version goes on
