"""The routes behind Serve's real proxy, with clients that do not read. It prints what others get."""

import json
import socket
import sys

import httpx

from coppice.config import ServerConfig
from serve_app.cluster.private_ray import started_ray
from serve_app.http.api import create_app
from tests.checkpoints import SMOL
from tests.scripted import COMPLETIONS, Script
from tests.servers import free_port, wait_for

LARGE = {"prompt": " information" * 8000, "echo": True, "n": 128, "max_tokens": 1}  # 12 MB, past any socket's buffers


class Scripted:
    def __serve_build_asgi_app__(self):
        self.script = Script(SMOL, 2**14)
        return create_app(ServerConfig(model=SMOL, max_open_requests=128), self.script)


def statuses(port, stream):
    def status(address="127.0.0.1"):
        with httpx.Client(transport=httpx.HTTPTransport(local_address=address), timeout=60) as own:
            return own.post(f"http://127.0.0.1:{port}{COMPLETIONS}", json={"prompt": "hi"}).status_code

    def is_idle():
        return httpx.get(f"http://127.0.0.1:{port}/health", timeout=60).json()["running"] == 0

    body = json.dumps(LARGE | {"stream": stream})
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        assert client.recv(12) == b"HTTP/1.1 200"
        wait_for(is_idle, "the answer's end")
        unread = {status() for _ in range(50)}
        elsewhere = status("127.0.0.2")
    wait_for(lambda: status() == 200, "the place to be given back", 30)
    httpx.post(f"http://127.0.0.1:{port}{COMPLETIONS}", content=body, timeout=60).raise_for_status()
    wait_for(lambda: status() == 200, "the place of a client that reads", 30)
    return sorted(unread), elsewhere


if __name__ == "__main__":
    port = free_port()
    assert "ray" not in sys.modules
    with started_ray(num_cpus=1):
        from ray import serve

        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(serve.deployment(serve.ingress()(Scripted), max_ongoing_requests=100).bind())
        print("statuses", statuses(port, True), statuses(port, False), flush=True)
