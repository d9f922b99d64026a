"""Images over HTTP: in each API's messages and tool results, from `data:` URLs and from allowed domains."""

import base64
import json
import shutil
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import PIL.Image
import pytest
from fastapi.testclient import TestClient

from coppice import ConfigError
from coppice.config import ServerConfig
from coppice.text.chat import UNSEEN_IMAGE
from coppice.vision import files
from coppice.vision.spec import VisionSpec
from serve_app.http.api import create_app
from serve_app.http.chat import image_urls
from serve_app.http.limits import MOST_IMAGES
from tests.checkpoints import IMAGE_START, Tiny
from tests.pictures import picture, saved, transformers_answer
from tests.scripted import CHAT, MESSAGES, RESPONSES, Script, with_tags
from tests.servers import InProcess, cluster, wait_for
from tests.tokenizers import source_of

ROUTES = [CHAT, RESPONSES, MESSAGES]
MARKS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
WIDE, TALL = picture(24, 16), picture(16, 32, format="JPEG")  # 6 and 8 tokens
ANSWERED = {"role": "assistant", "content": "Yes."}


def template(image, start="<|im_start|>", end="<|im_end|>"):
    return (
        "{% for m in messages %}START {% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %} END {% endfor %}"
        "{% if add_generation_prompt %}START{% endif %}"
    ).replace("IMAGE", image).replace("START", start).replace("END", end)  # fmt: skip


OWN_TEMPLATE = template("".join(MARKS))


def shown(tokens):
    return MARKS[0] + MARKS[1] * tokens + MARKS[2]


def part(route, item):
    """A text, a file, or `{"url": ...}`, as the route's part."""
    if isinstance(item, str):
        return {"type": "text", "text": item}
    data = None if isinstance(item, dict) else base64.b64encode(item).decode()
    url = item["url"] if data is None else f"data:image/png;base64,{data}"
    source = (
        {"type": "url", "url": url} if data is None else {"type": "base64", "media_type": "image/png", "data": data}
    )
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        RESPONSES: {"type": "input_image", "image_url": url},
        MESSAGES: {"type": "image", "source": source},
    }[route]


def user(route, *items):
    return {"role": "user", "content": [part(route, item) for item in items]}


def result(route, *items):
    content = [part(route, item) for item in items]
    return {
        CHAT: {"role": "tool", "tool_call_id": "c", "content": content},
        RESPONSES: {"type": "function_call_output", "call_id": "c", "output": content},
        MESSAGES: {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": content}]},
    }[route]


def body(route, *messages, **fields):
    return {"input" if route == RESPONSES else "messages": list(messages)} | fields


class Seeing(Script):
    async def limits(self):
        spec = VisionSpec(self.tokenizer.added_id(MARKS[1]), 4, 2, 2, 256, 96 * 96, {}, {})
        return replace(await super().limits(), vision=spec)


class Served:
    def __init__(self, model, **settings):
        self.script = Seeing(model, 2048)
        self.client = TestClient(create_app(ServerConfig(model=model, **settings), self.script))

    def request(self, route, *messages):
        reply = self.client.post(route, json=body(route, *messages))
        assert reply.status_code == 200, reply.text
        return self.script.requests[-1]

    def refusal(self, route, *messages, **fields):
        before = len(self.script.requests)
        reply = self.client.post(route, json=body(route, *messages, **fields))
        assert reply.status_code == 400 and len(self.script.requests) == before, reply.text
        return reply.json()["error"]["message"]

    def text(self, tokens):
        return self.script.tokenizer.decode(tokens, special=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_tags(tmp_path_factory.mktemp("seeing"), MARKS)


@pytest.fixture(scope="module")
def served(model):
    return Served(model, chat_template=OWN_TEMPLATE)


@pytest.fixture(scope="module")
def qwen(model):
    return Served(model, chat_template=source_of("Qwen3.6"))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("server", ["served", "qwen"])
def test_in_messages_and_in_tool_results(request, server, route):
    served = request.getfixturevalue(server)
    sent = served.request(route, user(route, "a", "b", WIDE, f"c {MARKS[1]}"), ANSWERED, result(route, TALL, WIDE, "d"))
    text = served.text(sent.prompt_token_ids)
    assert f"a\nb{shown(6)}c" in text and f"{shown(8)}{shown(6)}d" in text
    assert [(image.file, image.rows, image.columns) for image in sent.images] == [
        (WIDE, 2, 3),
        (TALL, 4, 2),
        (WIDE, 2, 3),
    ]
    assert (
        sent.prompt_token_ids.count(served.script.tokenizer.added_id(MARKS[1])) == 20
    )  # written in a text, it is text


def test_images_stay_with_results_that_come_out_of_order(qwen):
    made = [{"id": name, "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    results = [result(CHAT, TALL) | {"tool_call_id": "b"}, result(CHAT, WIDE) | {"tool_call_id": "a"}]
    sent = qwen.request(CHAT, user(CHAT, "hi"), {"role": "assistant", "tool_calls": made}, *results)
    assert [image.file for image in sent.images] == [WIDE, TALL]


def test_the_places_where_later_turns_resume_allow_for_images(qwen):
    sent = qwen.request(CHAT, user(CHAT, WIDE, "a"), ANSWERED, result(CHAT, TALL))
    assert qwen.text(sent.prompt_token_ids[: sent.turn_start]).endswith(f"{shown(6)}a<|im_end|>\n")
    assert qwen.text(sent.prompt_token_ids[sent.stable_tokens :]) == "<|im_start|>assistant\n<think>\n"


def test_counts_include_images(served):
    tokens = served.request(CHAT, user(CHAT, WIDE)).prompt_token_ids
    assert served.client.post("/tokenize", json=body(CHAT, user(CHAT, WIDE))).json()["tokens"] == tokens
    counted = served.client.post(f"{MESSAGES}/count_tokens", json=body(MESSAGES, user(MESSAGES, WIDE)))
    assert counted.json()["input_tokens"] == len(tokens)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("image", "reason"),
    [
        (b"<svg/>", "is not an image"),
        (WIDE[:100], "cannot be decoded"),
        ({"url": "data:image/png;base64,A"}, "is not valid base64"),
        ({"url": "data:image/png,plain"}, "is a data: URL that is not in base64"),
        ({"url": "shot.png"}, "is at a URL that is not data:"),
    ],
    ids=range(5),
)
def test_a_bad_image_fails_its_own_turn_and_no_later_one(served, route, image, reason):
    asked = user(route, WIDE, image)
    assert f"{next(iter(body(route)))}: image 2 {reason}" in served.refusal(route, asked)
    for later in ([asked, ANSWERED, user(route, "So?")], [user(route, WIDE), ANSWERED, result(route, image)]):
        assert [image.file for image in served.request(route, *later).images] == [WIDE]
        assert f"An image was left out here, because it {reason}" in served.script.prompt


def test_limits_come_before_decoding(served, monkeypatch):
    decoded = []
    monkeypatch.setattr(files, "_decode", decoded.append)
    new = picture(96, 96, seed=9)
    assert "prompt is too long: it has 257 images" in served.refusal(CHAT, user(CHAT, *[new] * (MOST_IMAGES + 1)))
    assert "prompt is too long: its images alone take 2160" in served.refusal(MESSAGES, user(MESSAGES, *[new] * 15))
    assert "9000 by 9000 pixels" in served.refusal(CHAT, user(CHAT, new, saved(PIL.Image.new("1", (9000, 9000)))))
    assert not decoded


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_a_system_messages_images_are_shown_in_a_users(qwen, route):
    first, later = user(route, "Be brief.", WIDE) | {"role": "system"}, user(route, TALL, "b") | {"role": "developer"}
    sent = qwen.request(route, first, user(route, "a"), ANSWERED, later, user(route, "c"))
    text = qwen.text(sent.prompt_token_ids)
    assert f"system\nBe brief.<|im_end|>\n<|im_start|>user\nAttached to the system message:{shown(6)}" in text
    assert f"user\n{shown(8)}b" in text and [image.file for image in sent.images] == [WIDE, TALL]
    assert not qwen.request(route, user(route, b"<svg/>") | {"role": "system"}, user(route, "a")).images


def test_what_stays_refused(served):
    for kind in ("video_url", "input_audio", "audio_url"):
        assert kind in served.refusal(CHAT, {"role": "user", "content": [part(CHAT, WIDE), {"type": kind}]})
    stored = {"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}
    assert "stores no files" in served.refusal(RESPONSES, stored)
    assert "n: times the bytes" in served.refusal(CHAT, user(CHAT, WIDE + bytes(2**21)), n=128)


def test_a_template_that_writes_no_images_leaves_the_model_blind(model):
    served = Served(model, chat_template=source_of("xml"))
    assert "cannot see" in served.refusal(CHAT, user(CHAT, WIDE))
    assert not served.request(CHAT, user(CHAT, "a"), result(CHAT, WIDE)).images
    assert UNSEEN_IMAGE in served.script.prompt


def test_a_conversation_with_images_is_not_logged(model, tmp_path):
    served = Served(model, chat_template=OWN_TEMPLATE, log_conversations=str(tmp_path / "log"))
    served.request(CHAT, user(CHAT, WIDE))
    plain = served.request(CHAT, user(CHAT, "a"))
    assert json.loads((tmp_path / "log").read_text())["prompt_token_ids"] == plain.prompt_token_ids


class Site(BaseHTTPRequestHandler):
    """One server under two names, of which the tests allow only 127.0.0.1."""

    def do_GET(self):
        self.server.asked.append(self.path)
        elsewhere = f"http://localhost:{self.server.server_port}/image"
        location = {"/moved": "/image", "/away": elsewhere, "/loop": "/loop"}.get(self.path)
        if self.path == "/slow":
            time.sleep(1)
            return
        self.send_response(302 if location else 404 if self.path == "/gone" else 200)
        if location:
            self.send_header("Location", location)
        self.end_headers()
        self.wfile.write(WIDE + bytes(5000 * (self.path == "/large")))

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_only_allowed_domains_are_fetched_from(model, served, site, monkeypatch):
    def at(*paths, host="127.0.0.1", route=CHAT):
        return user(route, *({"url": f"http://{host}:{site.server_port}{path}"} for path in paths))

    allowing = Served(model, chat_template=OWN_TEMPLATE, allowed_media_domains=["127.0.0.1"])
    assert "'127.0.0.1', which is not in allowed_media_domains" in served.refusal(CHAT, at("/image"))
    for host in ("localhost", "127.0.0.1@localhost"):
        assert "'localhost', which is not in" in allowing.refusal(CHAT, at("/image", host=host))
    assert "is redirected to 'localhost'" in allowing.refusal(CHAT, at("/away"))
    assert site.asked == ["/away"]

    for route in ROUTES:
        assert [image.file for image in allowing.request(route, at("/image", "/moved", route=route)).images] == [
            WIDE
        ] * 2
    assert "more than 3 times" in allowing.refusal(CHAT, at("/loop")) and site.asked.count("/loop") == 4
    assert "status 404" in allowing.refusal(CHAT, at("/gone"))
    monkeypatch.setattr(image_urls, "MOST_IMAGE_BYTES", 4000)
    monkeypatch.setattr(image_urls, "MOST_FETCHED_BYTES", 2 * len(WIDE))
    assert "image 1 has over 4000 bytes" in allowing.refusal(CHAT, at("/large"))
    assert "image 3 brings" in allowing.refusal(CHAT, at("/image", "/image", "/image"))
    monkeypatch.setattr(image_urls, "FETCH_SECONDS", 0.2)
    assert "did not arrive" in allowing.refusal(CHAT, at("/slow"))


@pytest.mark.parametrize("domain", ["*", "https://a.example", "a.example/path", "a.example:80"])
def test_a_domain_is_a_plain_name(domain):
    with pytest.raises(ConfigError, match="allowed_media_domains holds"):
        ServerConfig(allowed_media_domains=[domain])


class FailingOnce(InProcess):
    """The first attempt at each request is lost after a few tokens."""

    async def generate(self, request):
        count = 0
        async for delta in super().generate(request):
            yield delta
            count += len(delta.token_ids)
            if count >= 3 and not request.resumed_tokens:
                raise RuntimeError("gone")


@pytest.fixture(scope="module")
def spelling(tiny, tmp_path_factory):
    """The tiny model with a token for each letter, and a check that a server gives transformers' answer."""
    from transformers import Qwen3_5Tokenizer

    seeing = tiny("seeing-hybrid")
    folder = shutil.copytree(seeing.folder, tmp_path_factory.mktemp("spelling") / "target")
    names = [*(chr(ord("!") + token) for token in range(IMAGE_START)), *MARKS, "{", "|", "}"]
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = Qwen3_5Tokenizer(vocab=vocabulary, merges=[], unk_token=None, eos_token=None, pad_token=None)
    tokenizer.add_tokens(list(MARKS), special_tokens=True)
    tokenizer.chat_template = template("".join(MARKS), "U", "E").replace("U ", "U").replace(" E ", "E")
    tokenizer.save_pretrained(folder)
    large = picture(300, 200)
    tokens = tokenizer.encode(f"Ua{shown(1) * 2}bEU")
    wanted = tokenizer.decode(
        transformers_answer(seeing.oracle, tokens, [large, TALL], 12)[1], skip_special_tokens=True
    )

    def check(client):
        for route in ROUTES:
            reply = client.post(
                route, json=body(route, user(route, "a", large, TALL, "b"), temperature=0, max_tokens=12)
            )
            assert len(wanted) > 8 and json.dumps(wanted) in reply.text

    return Tiny(folder, seeing.drafter, None), check


def test_the_routes_give_transformers_answer_over_a_lost_replica(spelling):
    tiny, check = spelling
    with TestClient(create_app(ServerConfig(model=str(tiny.folder)), FailingOnce(tiny.engine()))) as client:
        check(client)


@pytest.mark.slow
def test_through_ray_with_two_ranks_and_a_drafter_actor(spelling, tmp_path):
    tiny, check = spelling
    settings = {"device": "cpu", "tensor_parallel_size": 2, "tree_nodes": 8, "max_num_batched_tokens": 100}
    with cluster(tmp_path) as ray, httpx.Client(base_url=ray.url, timeout=120) as client:
        ray.deploy(model=str(tiny.folder), drafter=str(tiny.drafter), **settings)
        wait_for(ray.health, "the deployment")
        check(client)
