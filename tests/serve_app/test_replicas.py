"""Two replicas of the tiny hybrid on a real Ray, after a plain `serve deploy`."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from coppice import SamplingParams, generate
from coppice.cli import main
from serve_app.http.api import MOST_BODY_BYTES
from tests.checkpoints import random_prompt
from tests.serve_app.prometheus import samples
from tests.servers import cluster, is_alive, talking_hybrid, titled, wait_for, words

pytestmark = pytest.mark.slow
SLOTS = 2
ENDLESS = {"prompt": "t5", "max_tokens": 1000}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return talking_hybrid(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def solo(model):
    engine = model.engine(speculation="off", device="cpu", enable_prefix_caching=False)
    return lambda prompt, count: words(next(generate(engine, [prompt], SamplingParams(max_tokens=count))).token_ids)


def settings(model):
    return {
        "model": str(model.folder),
        "drafter": str(model.drafter),
        "device": "cpu",
        "placement": "fused",
        "transport": "refs",
        "tree_nodes": 8,
        "max_num_seqs": SLOTS,
        "max_num_batched_tokens": 16,
        "num_gpu_blocks_override": 64,
    }


@pytest.fixture(scope="module")
def ray(model, tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("ray")) as started:
        started.deploy(replicas=2, **settings(model))
        wait_for(lambda: (started.health() or {}).get("replicas") == 2, "both replicas")
        yield started


def post(ray, route, **body):
    return httpx.post(f"{ray.url}/v1/{route}", json={"temperature": 0, **body}, timeout=120).raise_for_status().json()


def complete(ray, prompt, count):
    return post(ray, "completions", prompt=prompt, max_tokens=count)["choices"][0]["text"].strip()


def metrics(ray):
    return samples(httpx.get(f"{ray.url}/metrics", timeout=30).text)


@contextmanager
def unread(ray, **body):
    """A request whose client hangs up at the end of the block."""
    content = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", ray.port)) as connection:
        connection.sendall((head + content).encode())
        yield


def wait_for_load(ray, running, waiting=0):
    def reached():
        health = ray.health()
        return (health["running"], health["waiting"]) == (running, waiting)

    wait_for(reached, f"{running} running and {waiting} waiting", 30)


def test_conversations_spread_and_each_returns_to_its_prefix(ray):
    system, cached = {"role": "system", "content": words(random_prompt(140))}, {}
    chats = [[system, {"role": "user", "content": words(random_prompt(130, seed))}] for seed in range(6)]
    for turn, order in enumerate((range(6), [1, 3, 2, 0], [0, 2, 1])):
        for index in order:
            reply = post(ray, "chat/completions", messages=chats[index], max_tokens=4)
            cached[turn, index] = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            chats[index] += [reply["choices"][0]["message"], {"role": "user", "content": "t7 t8"}]
    # A hybrid saves a shared opening when it sees it again, so each replica's third conversation is its first hit.
    assert [cached[0, index] for index in range(6)] == [0, 0, 0, 0, 128, 128]
    assert all(tokens >= 256 for (turn, _), tokens in cached.items() if turn), cached
    assert metrics(ray)["vllm:prefix_cache_hits_total"] == sum(cached.values())


def test_each_request_has_a_line_without_its_text_in_serves_log(ray):
    complete(ray, [93, 94] * 11 + [93], 3)
    (log,) = Path(ray.environment["RAY_TMPDIR"]).glob("ray/session_latest/logs/serve/replica_coppice_Api_*.log")
    wait_for(lambda: "prompt_tokens=23 " in log.read_text(), "the line", 30)
    assert log.read_text().count("prompt_tokens=23 ") == 1 and "t93" not in log.read_text()


def test_a_body_too_large_or_too_deep_is_refused_through_the_proxy(ray):
    bodies = (b" " * (MOST_BODY_BYTES + 1), b"[" * 100_000)
    assert [httpx.post(f"{ray.url}/v1/completions", content=b, timeout=60).status_code for b in bodies] == [413, 400]


def test_staggered_requests_do_not_bleed_into_each_other(ray, solo):
    prompts = [[10 + own] * 3 + random_prompt(5 + 23 * own) for own in range(8)]

    def ask(own):
        time.sleep(0.03 * own)
        return complete(ray, prompts[own], 10 + own)

    with ThreadPoolExecutor(8) as pool:
        with unread(ray, **ENDLESS, stream=True):
            answers = [pool.submit(ask, own) for own in range(8)]
            answers[1].result()
        assert [answer.result() for answer in answers] == [solo(prompts[own], 10 + own) for own in range(8)]
    assert complete(ray, [3], 8) == solo([3], 8)  # in a slot that a long one has left


def test_the_choices_of_one_request_spread_over_the_replicas(ray):
    with unread(ray, **ENDLESS, n=2 * SLOTS):
        wait_for_load(ray, 2 * SLOTS)


def test_clients_that_hang_up_give_everything_back(ray, solo):
    wait_for_load(ray, 0)
    before = metrics(ray)
    with unread(ray, prompt=random_prompt(1000), max_tokens=20, stream=True):  # in prefill
        wait_for_load(ray, 1)
    wait_for_load(ray, 0)
    with ExitStack() as stack:
        for index in range(2 * SLOTS):  # the same prompt, which fills its replica and then goes to the other
            stack.enter_context(unread(ray, **ENDLESS, stream=bool(index % 2)))
            wait_for_load(ray, index + 1)
        for stream in (False, True):
            with unread(ray, **ENDLESS, stream=stream):
                wait_for_load(ray, 2 * SLOTS, 1)
                gauges = metrics(ray)
            wait_for_load(ray, 2 * SLOTS)
    wait_for_load(ray, 0)
    names = ("coppice:replicas", "vllm:num_requests_running", "vllm:num_requests_waiting")
    assert [gauges[name] for name in names] == [2, 2 * SLOTS, 1] and gauges["vllm:kv_cache_usage_perc"] > 0
    health, aborts = ray.health(), "vllm:request_success_total abort"
    assert (health["free_pages"], health["free_slots"]) == (health["pages"], 2 * SLOTS)
    assert metrics(ray)[aborts] - before[aborts] == 2 * SLOTS + 3
    assert complete(ray, [4, 5], 12) == solo([4, 5], 12)


def test_bench_replays_a_conversation_and_starts_each_run_cold(ray, tmp_path, capsys):
    turns = [{"role": role, "content": words(random_prompt(70))} for role in ("user", "assistant", "user")]
    (tmp_path / "p").write_text(json.dumps({"messages": turns}))
    flags = ["--replay", "--max-tokens=12", "--tree-sizes=64", "--json"]
    assert main(["bench", "--url", f"s={ray.url}", "--prompts", str(tmp_path / "p"), *flags]) == 0
    tree, off = json.loads(capsys.readouterr().out)["runs"]
    assert tree["output_tokens"] == off["output_tokens"] == 24 and tree["cached_tokens"] == off["cached_tokens"] >= 64
    assert (off["settings"], off["tokens_per_round"]) == ({"speculation": "off"}, 1)
    assert tree["tokens_per_round"] == pytest.approx(1 + sum(tree["acceptance_by_depth"]), abs=0.01)


def test_streams_outlive_a_killed_router_and_its_actor_goes_with_it(ray, solo):
    routers, actors = (titled(ray.processes(), title) for title in ("coppice:Router", "TargetActor"))
    assert len(routers) == len(actors) == 2
    prompts, rounds = [[20, 21], [22, 23]], ray.health()["rounds"]
    with ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(complete, ray, prompt, 120) for prompt in prompts]  # one on each replica
        wait_for(lambda: (now := ray.health())["running"] == 2 and now["rounds"] > rounds + 4, "both to run")
        routers[0].kill()
        health = ray.health()
        assert health["replicas"] == 1 and health["rounds"] > rounds
        assert [answer.result() for answer in answers] == [solo(prompt, 120) for prompt in prompts]
    wait_for(lambda: ray.health()["replicas"] == 2, "a new replica")
    assert sum(is_alive(actor.pid) for actor in actors) == 1


@pytest.mark.parametrize("victim", ["ProxyActor", "coppice:Api"])
def test_a_lost_proxy_or_ingress_comes_back_and_its_slots_do_too(ray, solo, victim):
    idle = ray.health()
    with unread(ray, **ENDLESS):
        wait_for_load(ray, 1)
        (process,) = titled(ray.processes(), victim)
        process.kill()
        wait_for(lambda: not is_alive(process.pid), "its end")
    wait_for(lambda: (ray.health() or {}).get("free_pages") == idle["free_pages"], "the pages", 120)
    assert complete(ray, [20, 21], 8) == solo([20, 21], 8)


def test_a_full_queue_gets_a_429_and_a_stream_with_no_replica_ends_with_an_error(ray, model):
    ray.deploy(replicas=1, **settings(model), recovery_timeout=1, max_open_requests=1)
    wait_for(lambda: (ray.health() or {}).get("replicas") == 1 and "RUNNING" in ray.serve("status"), "one replica")
    url = f"{ray.url}/v1/completions"
    with httpx.stream("POST", url, json=ENDLESS | {"stream": True}, timeout=60) as stream:
        lines = filter(None, stream.iter_lines())
        next(lines)
        assert httpx.post(url, json=ENDLESS, timeout=30).status_code == 429
        for router in titled(ray.processes(), "coppice:Router"):
            router.kill()
        last = [line for line in lines if line.startswith("data: {")][-1]
    assert "no replica took over within 1 s" in json.loads(last.removeprefix("data: "))["error"]["message"]
