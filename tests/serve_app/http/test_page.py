"""The page at `/`, in a real browser, on a scripted engine."""

import json
import re
import shutil
import socket
import sys
import threading
from types import SimpleNamespace

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from coppice.config import ServerConfig
from serve_app.http.api import create_app
from tests.checkpoints import ROOT, SMOL
from tests.parity import PAIR
from tests.scripted import TEMPLATES, Script
from tests.servers import free_port, running, wait_for

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = '<img src="x" onerror="document.title = 1"><script>document.title = 2</script> &amp; <b>'
pytestmark = pytest.mark.skipif(not BROWSER, reason="no Chromium is on PATH")
ROUTE = "**/v1/chat/completions"
LETTERS = "a b c d e f g h i j k"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def site():
    script = Script(SMOL, 2048)
    app = create_app(ServerConfig(model=SMOL, api_key="secret", chat_template=str(TEMPLATES["json"])), script)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener, sync_playwright() as playwright:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            browser = playwright.chromium.launch(executable_path=BROWSER)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
            yield SimpleNamespace(script=script, server=server, browser=browser, url=url)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def script(site):
    site.script.reset()
    return site.script


@pytest.fixture
def locked_page(site, script):
    """The page before its key is entered. Its script must raise nothing, and load nothing from elsewhere."""
    url = site.url
    loaded, errors = [], []
    page = site.browser.new_page()
    page.on("request", lambda request: loaded.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url)
    yield page
    script.pause_at = None
    page.close()
    wait_for(lambda: not script.open, "the requests to end")
    assert not errors
    assert set(loaded) <= {url + route for route in ("", "health", "tokenize", "v1/models", "v1/chat/completions")}


@pytest.fixture
def page(locked_page):
    enter_key(locked_page, "secret")
    expect(locked_page.locator("#model")).to_have_text(SMOL)
    return locked_page


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_label("API key").blur()


def button(page, name):
    return page.get_by_role("button", name=name)


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def chat(page, text="hi"):
    """Send a message, and wait for the end of its answer."""
    send(page, text)
    expect(button(page, "Send")).to_be_enabled()


def compare(page):
    button(page, "Compare").click()
    expect(button(page, "Send")).to_be_enabled()


def accepted(page):
    return page.locator("#tree g.accepted")


def event(content, finish_reason=None):
    """One round of a stream, with no draft."""
    choice = {"delta": {"content": content}, "finish_reason": finish_reason}
    trace = {"tokens": 1, "nodes": 1, "seconds": 0.01, "tree": None}
    return f"data: {json.dumps({'choices': [choice], 'trace': trace})}\n\n"


def test_rounds_are_coloured_drawn_and_timed_as_they_come(page, script):
    script.text, script.run, script.pause_at = LETTERS, 3, 9
    send(page, "hi")
    rounds = page.locator(".content .round")
    expect(rounds).to_have_text(["a b c", " d e f", " g h i"])
    assert len(set(rounds.evaluate_all("spans => spans.map(span => getComputedStyle(span).backgroundColor)"))) == 3
    expect(accepted(page)).to_have_text(["·f", "·g", "·h"])
    expect(page.locator("#tree g.refused")).to_have_count(1)
    expect(page.locator("#on .detail")).to_have_text("3.00 tokens a round, 2 rounds")
    expect(page.locator("#on output")).to_have_text("300")

    rounds.nth(1).click()
    script.pause_at = None
    expect(page.locator("#on .detail")).to_have_text("3.00 tokens a round, 3 rounds")
    expect(accepted(page)).to_have_text(["·c", "·d", "·e"])  # later rounds leave the chosen one in place
    expect(page.locator(".ending")).to_have_count(0)


@pytest.mark.parametrize("speculate", [True, False])
def test_compare_gives_its_verdict_even_on_a_slow_machine(page, script, speculate):
    script.text, script.run = LETTERS, 3
    script.round_seconds = 8
    page.get_by_label("Speculation", exact=True).set_checked(speculate)
    chat(page)
    compare(page)
    expect(page.locator(".verdict")).to_have_text("Same text. Speculation was 3.00 times as fast.")
    expect(page.locator("output")).to_have_text(["0.375", "0.125"])
    expect(page.locator("#off .detail")).to_have_text("1.00 tokens a round, 11 rounds")
    first, second = script.requests
    assert [first.sampling.tree_nodes, second.sampling.tree_nodes] == ([None, 1] if speculate else [1, None])
    assert first.prompt_token_ids == second.prompt_token_ids
    assert first.sampling.seed == second.sampling.seed is not None


@pytest.mark.parametrize(
    ("seconds", "verdict"),
    [(0.05, "Speculation was slower: plain decoding was 2.00 times as fast."), (0.1, "Both were about as fast.")],
)
def test_a_loss_is_called_one_and_is_not_green(page, script, seconds, verdict):
    script.text, script.run, script.round_seconds = LETTERS, 3, 0.3
    chat(page)
    script.round_seconds = seconds
    compare(page)
    expect(page.locator(".verdict")).to_have_text(f"Same text. {verdict}")
    ink = page.evaluate("getComputedStyle(document.body).color")
    for part in (".verdict", "#on output"):
        expect(page.locator(part)).to_have_css("color", ink)


def test_a_chat_goes_on_past_the_context_without_its_oldest_turns(page, script):
    for turn in ("first", "second", "third", "fourth"):
        chat(page, f"{turn}{' word' * 600}")
        expect(page.get_by_role("alert")).to_be_hidden()
    assert "second" not in script.prompt and "third" in script.prompt
    expect(page.locator(".forgotten").last).to_contain_text("no longer sees the oldest 2 turns")
    chat(page, "word " * 1900)
    last = script.requests[-1]
    assert len(script.requests) == 5 and len(last.prompt_token_ids) + last.sampling.max_tokens == 2048


def test_a_message_waits_for_a_server_that_is_starting_and_says_so(page, script):
    script.fail = True
    send(page, "hi")
    expect(page.locator("#notice")).to_contain_text("may be loading")
    assert not script.requests
    script.fail = False
    expect(page.locator(".content")).to_have_text("ok")
    expect(page.locator("#notice")).to_be_hidden()


def test_a_reload_keeps_the_chat_its_figures_and_the_draft(page, script):
    script.text, script.run = LETTERS, 3
    chat(page, MARKUP)
    compare(page)
    script.pause_at = 3
    send(page, "more")
    expect(page.locator(".content").last).to_have_text("a b c")
    page.get_by_label("Message").fill("a draft")
    page.get_by_label("Most tokens").fill("77")
    page.reload()
    expect(page.get_by_label("Most tokens")).to_have_value("77")
    script.pause_at = None
    expect(page.locator(".user")).to_have_text([MARKUP, "more"])
    expect(page.locator(".content")).to_have_text([LETTERS, LETTERS, "a b c"])
    expect(page.locator(".verdict")).to_have_text("Same text. Speculation was 3.00 times as fast.")
    expect(page.locator(".ending")).to_have_text("Stopped before its end.")
    expect(page.get_by_label("Message")).to_have_value("a draft")
    enter_key(page, "secret")
    chat(page, "again")
    assert "more<|im_end|>\n<|im_start|>assistant\na b c<|im_end|>" in script.prompt and LETTERS in script.prompt
    button(page, "New chat").click()
    page.reload()
    expect(page.locator(".user")).to_have_count(0)


def test_on_a_touch_screen_enter_is_a_new_line_and_sending_lowers_the_keyboard(site, script):
    with site.browser.new_page(has_touch=True, is_mobile=True) as page:
        page.goto(site.url)
        expect(page.get_by_label("API key")).to_be_focused()
        enter_key(page, "secret")
        send(page, "hi")
        expect(page.get_by_label("Message")).to_have_value("hi\n")
        page.evaluate("document.getElementById('form').requestSubmit()")  # some browsers move no focus on a tap
        expect(page.locator(".content")).to_have_text("ok")
        expect(page.get_by_label("Message")).not_to_be_focused()


@pytest.mark.slow
def test_the_page_of_coppice_serve_itself(site, tmp_path):
    port = free_port()
    flags = [*PAIR, "--tree-nodes=16", "--placement=fused", "--chat-template={{ messages[-1].content }}"]
    command = [sys.executable, "-m", "coppice", "serve", *flags, f"--port={port}"]
    with running(command, tmp_path / "log", "Coppice is serving", cwd=ROOT), site.browser.new_page() as page:
        page.goto(f"http://127.0.0.1:{port}/")
        page.get_by_label("Most tokens").fill("24")
        chat(page, "b j e k l")
        compare(page)
        expect(page.locator(".content").first).to_have_text(re.compile("^ ?h b b"))
        expect(page.locator(".verdict")).to_have_text(re.compile(r"Same text\. .*as fast\."))
        expect(page.locator("#off .detail")).to_have_text("1.00 tokens a round, 23 rounds")
        expect(page.locator("#tree g")).to_have_count(16)
        line = wait_for(lambda: re.search(r"verify_ms=(\S+) draft_ms=(\S+)", (tmp_path / "log").read_text()), "a line")
        assert min(map(float, line.groups())) > 0


def test_compare_names_the_first_difference(page, script):
    script.text = "<think>x y</think>🌳 a b"
    chat(page)
    differences = {
        "<think>x y</think>🌳 a c": "at character 5, after “🌳 a ”: “b” with speculation, “c” without",
        "<think>x y</think>🌳 a": "at character 4, after “🌳 a”: “ b” with speculation, nothing without",
        "<think>z</think>🌳 a b": "reasoning first differs at character 1: “x y” with speculation, “z” without",
    }
    for script.text, verdict in differences.items():
        compare(page)
        expect(page.locator(".verdict").last).to_contain_text(verdict)


def test_compare_claims_no_more_than_it_saw(page, script):
    script.text, script.pause_at = LETTERS, 2
    send(page, "hi")
    expect(page.locator(".content")).to_have_text("a b")
    button(page, "Stop").click()
    wait_for(lambda: not script.open, "the request to end")
    script.pause_at = None
    compare(page)
    expect(page.locator(".verdict")).to_contain_text("Same text as far as both got.")

    page.get_by_label("Most tokens").fill("1")
    chat(page)
    compare(page)
    expect(page.locator(".verdict").last).to_have_text("Same text. Too short to time.")

    page.route(ROUTE, lambda route: route.fulfill(body=event("a") + event("b", "stop") + "data: [DONE]\n\n"))
    chat(page)
    compare(page)
    expect(page.locator(".verdict").last).to_contain_text("The server drafted nothing")


def test_a_failed_compare_is_retried_in_the_same_mode(page, script):
    script.text, script.run = LETTERS, 3
    chat(page)
    page.route(ROUTE, lambda route: route.abort(), times=1)
    compare(page)
    expect(page.get_by_role("alert")).to_be_visible()
    expect(page.locator(".assistant")).to_have_count(1)
    compare(page)
    expect(page.get_by_role("alert")).to_be_hidden()
    assert [request.sampling.tree_nodes for request in script.requests] == [None, 1]


def test_figures_and_tree_belong_to_one_answer(page, script):
    script.text, script.run = LETTERS, 3
    details = page.locator(".detail")
    first_pair = ["3.00 tokens a round, 3 rounds", "1.00 tokens a round, 11 rounds"]
    chat(page)
    compare(page)
    expect(details).to_have_text(first_pair)

    script.text = "x y"
    page.get_by_label("Speculation", exact=True).uncheck()
    chat(page)
    expect(details).to_have_text(["", "1.00 tokens a round, 2 rounds"])
    expect(accepted(page)).to_have_count(0)

    page.locator(".round").nth(1).click()
    expect(details).to_have_text(first_pair)
    expect(accepted(page)).to_have_text(["·c", "·d", "·e"])

    button(page, "New chat").click()
    expect(details).to_have_text(["", ""])
    expect(page.locator("output")).to_have_text(["\N{EN DASH}"] * 2)
    expect(accepted(page)).to_have_count(0)
    expect(button(page, "Compare")).to_be_disabled()
    chat(page, "again")
    assert "x y" not in script.prompt


def test_a_stopped_answer_says_so_frees_its_request_and_stays_in_the_chat(page, script):
    script.text, script.pause_at = "a b c", 2
    send(page, "hi")
    expect(page.locator(".content")).to_have_text("a b")
    button(page, "Stop").click()
    expect(page.locator(".ending")).to_have_text("Stopped before its end.")
    expect(page.get_by_role("alert")).to_be_hidden()
    wait_for(lambda: not script.open, "the request to end")
    send(page, "more")
    wait_for(lambda: len(script.requests) == 2, "the next turn")
    assert "a b<|im_end|>\n<|im_start|>user\nmore" in script.prompt


def test_an_answer_at_the_token_limit_says_so(page, script):
    script.text = LETTERS
    page.get_by_label("Most tokens").fill("2")
    chat(page)
    expect(page.locator(".ending")).to_have_text("Cut short by the token limit.")


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("", "The connection closed before the answer ended"),
        ('data: {"choi', "The connection closed before the answer ended"),
        ('data: {"error": {"message": "generation failed"}}\n\ndata: [DONE]\n\n', "generation failed"),
    ],
    ids=["between events", "within an event", "error event"],
)
def test_a_cut_stream_keeps_its_text_and_says_so(page, rest, message):
    page.route(ROUTE, lambda route: route.fulfill(body=event("a") + ": keep-alive\n\n" + event(" b") + rest))
    chat(page)
    expect(page.locator(".content")).to_have_text("a b")
    expect(page.locator(".ending")).to_have_text("Broken off by an error.")
    expect(page.get_by_role("alert")).to_contain_text(message)


def test_a_dropped_connection_and_an_absent_server_are_explained(site, page, script):
    script.text, script.pause_at = "a b c", 2
    send(page, "hi")
    expect(page.locator(".content")).to_have_text("a b")
    for connection in list(site.server.server_state.connections):
        connection.loop.call_soon_threadsafe(connection.transport.abort)
    expect(page.get_by_role("alert")).to_contain_text("The connection closed before the answer ended")
    expect(page.locator(".ending")).to_have_text("Broken off by an error.")

    page.route(ROUTE, lambda route: route.abort("connectionrefused"))
    chat(page, "more")
    expect(page.get_by_role("alert")).to_have_text(re.compile(r"The server at 127\.0\.0\.1:\d+ cannot be reached"))
    expect(page.get_by_label("Message")).to_have_value("more")


def test_an_unanswered_message_comes_back_apart_from_the_next_draft(page, script):
    message = page.get_by_label("Message")
    chat(page, long := "word " * 3000)
    expect(page.get_by_role("alert")).to_contain_text("too long for the model, which reads 2048 tokens")
    expect(message).to_have_value(long)

    script.pause_at = 0
    send(page, "first")
    message.fill("second")
    button(page, "Stop").click()
    expect(message).to_have_value("first\n\nsecond")
    expect(page.locator(".user, .assistant")).to_have_count(0)


def test_nodes_that_hold_part_of_a_character_can_be_read(page, script):
    script.text, script.run = "a b c d🌳 e f", 4
    assert len(script.tokenizer.encode("🌳")) == 3
    chat(page)
    page.locator(".round").nth(1).click()
    expect(accepted(page)).to_have_text(["·d", r"\xf0\x9f", r"\x8c", "🌳"])


def test_the_keyboard_chooses_rounds_and_keeps_its_place(page, script):
    script.text, script.run = LETTERS, 3
    message = page.get_by_label("Message")
    message.fill("hi")
    for name in ("Send", "Compare", "New chat"):
        button(page, name).press("Enter")
        expect(button(page, "Send")).to_be_enabled()
        expect(message).to_be_focused()

    chat(page)
    page.keyboard.press("Shift+Tab")
    for key, text in [("ArrowLeft", "g h i"), ("Home", "a b c"), ("ArrowLeft", "a b c"), ("ArrowRight", "d e f")]:
        page.keyboard.press(key)
        expect(page.locator(".chosen")).to_have_text(text)
    expect(accepted(page)).to_have_text(["·c", "·d", "·e"])
    expect(page.locator("#caption")).to_have_text("Round 1: 2 of 3 drafted tokens accepted.")


@pytest.mark.parametrize(("width", "height"), [(375, 667), (667, 375)])
def test_on_a_phone_a_round_and_its_tree_are_both_in_sight(page, script, width, height):
    page.set_viewport_size({"width": width, "height": height})
    script.text, script.run = f"{LETTERS} " * 30, 3
    chat(page)
    page.locator(".round").nth(1).click()
    expect(accepted(page).last).to_have_text("·e")
    expect(accepted(page).last).to_be_in_viewport(ratio=1)
    expect(page.locator(".chosen")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_key_is_asked_for_and_a_wrong_one_is_named(locked_page):
    page = locked_page
    expect(page.get_by_role("alert")).to_contain_text("needs its API key")
    expect(page.get_by_label("API key")).to_be_focused()
    chat(page, "hi")
    expect(page.get_by_label("Message")).to_have_value("hi")
    enter_key(page, "wrong ключ")
    expect(page.get_by_role("alert")).to_have_text("The server refused this API key.")
    page.get_by_label("API key").fill("secret")
    page.get_by_label("API key").press("Enter")
    expect(page.locator(".content")).to_have_text("ok")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_reasoning_is_shown_apart_and_text_stays_text(page, script):
    script.text, script.run = f"<think>so {MARKUP}</think>{MARKUP}", 999
    chat(page, MARKUP)
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.locator(".reasoning")).to_have_text(f"so {MARKUP}")
    expect(page.locator(".content")).to_have_text(MARKUP)
    expect(page.locator("#tree")).to_contain_text("img")
    script.text = "<think>so <b>"
    compare(page)
    expect(page.locator(".verdict")).to_contain_text("“img src=")
    assert page.title() == "Coppice"
    assert not page.locator("main img, main b, main script, aside img").count()
    chat(page, "more")
    assert "so <img" not in script.prompt  # reasoning is not sent back


def test_the_gain_from_learning_is_shown_once_there_is_one(page):
    expect(page.locator("#learnt")).to_be_empty()
    counts = {"learning_served_tokens": 60, "learning_plain_tokens": 48, "learning_heads": 2}
    page.route("**/health", lambda route: route.fulfill(json=counts))
    chat(page)
    expect(page.locator("#learnt")).to_have_text(
        "1.25 \N{MULTIPLICATION SIGN} plain DDTree's tokens a round; 2 heads learnt"
    )
