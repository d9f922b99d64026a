"""Deploying over a running application, on a real Ray and under load. Each test goes on from the one before."""

import json
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from coppice import Engine, EngineConfig, SamplingParams, generate
from coppice.text.tokenizer import Tokenizer
from tests.checkpoints import PARITY, ROOT
from tests.servers import cluster, talking_hybrid, titled, wait_for

pytestmark = pytest.mark.slow
PROMPT = [1, 9, 4, 10, 11]
ASK = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
SMALL = {"device": "cpu", "placement": "fused", "tree_nodes": 4, "max_num_seqs": 2, "learn": False}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """They differ in their context, vocabulary and end tokens."""
    hybrid = talking_hybrid(tmp_path_factory.mktemp("model"))
    a = {"model": str(PARITY / "target"), "drafter": str(PARITY / "drafter"), "max_model_len": 64}
    b = {"model": str(hybrid.folder), "drafter": str(hybrid.drafter), "max_model_len": 512}
    return {name: SMALL | settings | {"served_model_name": name} for name, settings in (("a", a), ("b", b))}


@pytest.fixture(scope="module")
def ray(models, tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("ray")) as started:
        assert deploy(started, 2, **models["a"]).returncode == 0
        yield started


def deploy(ray, replicas, **args):
    command = [sys.executable, "-m", "coppice", "deploy", ray.config(replicas, **args)]
    done = subprocess.run(command, env=ray.environment, cwd=ROOT, capture_output=True, text=True, timeout=600)
    if not done.returncode:
        ray.running = args
    return done


def post(ray, key="", **body):
    return httpx.post(f"{ray.url}/v1/completions", json=ASK | body, headers={"x-api-key": key}, timeout=300)


def status(ray):
    token = Path(ray.environment["RAY_AUTH_TOKEN_PATH"]).read_text()
    url = f"{ray.environment['RAY_DASHBOARD_ADDRESS']}/api/serve/applications/"
    return httpx.get(url, headers={"Authorization": f"Bearer {token}"}, timeout=60).json()["applications"]["coppice"]


def ranks(ray):
    return {process.pid for process in titled(ray.processes(), "TargetActor")}


def own_text(settings):
    engine = Engine(EngineConfig(model=settings["model"], speculation="off", device="cpu"))
    (done,) = generate(engine, [PROMPT], SamplingParams(max_tokens=ASK["max_tokens"], ignore_eos=True))
    return Tokenizer(settings["model"]).decode(done.token_ids).split()


@contextmanager
def load(ray):
    """The replies to three clients that keep asking."""
    replies = []
    over = threading.Event()

    def ask():
        while not over.wait(0.2):
            replies.append(post(ray))

    clients = [threading.Thread(target=ask) for _ in range(3)]
    for client in clients:
        client.start()
    try:
        wait_for(lambda: len(replies) > 3, "some answers")
        yield replies
        count = len(replies)
        wait_for(lambda: len(replies) > count + 6, "more answers")
    finally:
        over.set()
        for client in clients:
            client.join()


def test_under_load_each_answer_is_that_of_the_model_that_it_names(ray, models):
    texts = {name: own_text(settings) for name, settings in models.items()}
    with load(ray) as replies:
        done = deploy(ray, 2, **models["b"])
    assert done.returncode == 0 and "Coppice is serving b" in done.stdout, done.stderr
    answers = [reply.json() for reply in replies if reply.status_code == 200]
    assert {reply.status_code for reply in replies} <= {200, 503} and len(replies) - len(answers) <= 3
    assert {answer["model"] for answer in answers} == {"a", "b"}
    assert all(answer["choices"][0]["text"].split() == texts[answer["model"]] for answer in answers)
    assert httpx.get(f"{ray.url}/v1/models").json()["data"][0]["max_model_len"] == 512
    assert post(ray, prompt=[90] * 100).status_code == 200 and ray.health()["replicas"] == 2


def test_a_change_of_speed_alone_fails_no_request(ray, models):
    before = ranks(ray)
    models["b"]["tree_nodes"] = 8
    with load(ray) as replies:
        assert deploy(ray, 2, **models["b"]).returncode == 0
    assert {reply.status_code for reply in replies} == {200} and not before & ranks(ray)
    assert post(ray, tree_nodes=8).status_code == 200


def test_a_drafter_that_is_cut_short_leaves_the_old_version_serving(ray, models, tmp_path):
    before = ranks(ray)
    file = shutil.copytree(models["b"]["drafter"], tmp_path / "drafter") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    ray.deploy(2, **models["b"] | {"drafter": str(file.parent)})
    wait_for(lambda: status(ray)["status"] == "DEPLOY_FAILED", "the refusal")
    assert f"{file} cannot be read" in status(ray)["message"] and "Traceback" not in status(ray)["message"]
    assert ranks(ray) == before and post(ray).status_code == 200


def test_a_change_to_the_api_alone_keeps_the_weights(ray):
    before = ranks(ray)
    changes = {"api_key": "new", "served_model_name": "c", "chat_template": "b {{ messages[-1].content }}"}
    ray.deploy(2, **ray.running | changes)
    wait_for(lambda: status(ray)["status"] == "RUNNING", "the new ingress")
    chat = {"messages": [{"role": "user", "content": "c"}]}
    assert httpx.post(f"{ray.url}/tokenize", json=chat, headers={"x-api-key": "new"}).json()["count"] == 2
    assert post(ray).status_code == 401 and post(ray, "new").json()["model"] == "c"
    assert ranks(ray) == before and len(before) == 2


def test_a_fault_found_late_is_met_once_and_told(ray, models):
    def loads():
        logs = Path(ray.environment["RAY_TMPDIR"]).glob("ray/session_latest/logs/worker-*.err")
        return sum(log.read_text().count("loading the weights") for log in logs)

    before = loads()
    too_long = {"hf_overrides": {"max_position_embeddings": 2**31}, "max_model_len": 2**31}  # for the memory left
    done = deploy(ray, 1, **models["b"] | too_long)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "the cache has room for" in done.stderr.splitlines()[-1], done.stderr
    assert loads() == before + 1, json.dumps(status(ray))
