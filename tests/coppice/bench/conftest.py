import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class StandIn(BaseHTTPRequestHandler):
    """As `coppice`, it reports speculation in its replies; as another it has vLLM's counters and refuses a salt."""

    def log_message(self, *_):
        pass

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        count, name = len(self.server.seen), "vllm:spec_decode_num"
        if self.headers.get("Authorization") != self.server.key:
            return self.reply(401, "no")
        if self.path == "/metrics":
            depths = "".join(
                f'{name}_accepted_tokens_per_pos_total{{position="{i}"}} {n * count}\n' for i, n in ((0, 3), (1, 1))
            )
            return self.reply(200, f"{name}_drafts_total {4 * count}\n{depths}")
        self.reply(200, json.dumps({"data": [{"id": "m", "owned_by": self.server.owner}]}))

    def do_POST(self):
        body, ours = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.owner == "coppice"
        if body.get("tree_nodes", 0) > 32 or ("cache_salt" in body and not ours):
            return self.reply(400, "refused")
        self.server.seen.append(body)
        chunks = [
            {"choices": [{"delta": {"role": "assistant"}}]},
            {"choices": [{"delta": {"content": "a"}}]},
            {"choices": [{"delta": {"content": "b"}, "finish_reason": "length"}]},
            {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 7}},
        ]
        if ours:
            chunks[-1]["speculation"] = {"rounds": 2, "tokens_per_round": 3, "accepted_by_depth": [2, 1, 1]}
        if self.server.context:
            tokens = chunks[-1]["usage"]["prompt_tokens"] = sum(len(one["content"]) for one in body["messages"]) // 3
            if tokens + body["max_tokens"] > self.server.context:
                return self.reply(400, "too long")
        if {"role": "user", "content": "cut"} in body.get("messages", ()):
            del chunks[2:]
        self.reply(200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n")


@pytest.fixture
def serve(monkeypatch):
    with ExitStack() as stack:

        def start(owner, key=None, context=None):
            """With a `context`, it counts a token for every three characters of a prompt."""
            monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), StandIn))
            server.owner, server.key, server.seen = owner, key and f"Bearer {key}", []
            server.context = context
            server.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            return server

        yield start
