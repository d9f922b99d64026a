import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FILES = {"head/model.safetensors": b"head", "config.json": b"{}", "model.safetensors": b"body", "model.onnx": b"big"}
COMMIT = "a" * 40
PROGRAM = """
from coppice.weights.hub import SMALL_FILES, WEIGHT_FILES, fetch
print(*(fetch("model", "owner/name", patterns) for patterns in (SMALL_FILES, WEIGHT_FILES)))
"""


class MirrorWithoutTrees(BaseHTTPRequestHandler):
    def do_HEAD(self):
        listing = {"id": "owner/name", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
        routes = {f"/owner/name/resolve/{at}/{name}": FILES[name] for name in FILES for at in ("main", COMMIT)}
        routes["/api/models/owner/name"] = json.dumps(listing).encode()
        body = routes.get(self.path.split("?")[0], b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


def test_a_mirror_without_tree_listings_serves_and_its_files_stay_for_offline_use(tmp_path):
    def folders(**settings):
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM], env=os.environ | settings, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return set(done.stdout.split())

    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorWithoutTrees) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        (folder,) = folders(**hub, HF_HUB_OFFLINE="0")
        server.shutdown()
    held = {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}
    assert held == {name: body for name, body in FILES.items() if name != "model.onnx"}
    assert folders(**hub, HF_HUB_OFFLINE="1") == {folder}
