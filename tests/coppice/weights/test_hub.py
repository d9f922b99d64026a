"""Downloads, from a mirror on loopback."""

import errno
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save

from coppice import ConfigError, EngineConfig
from coppice.pair import resolve
from tests.checkpoints import PARITY, PRESETS

CONFIG = (PARITY / "target/config.json").read_bytes()
WITH_MTP = (PRESETS / "qwen3.6-27b/config.json").read_bytes()
SHARDS = {"layers-0.safetensors": b"0", "outside.safetensors": b"1", "mtp.safetensors": b"2"}
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": {name: name for name in SHARDS}}).encode()}
PLAIN = {"head/model.safetensors": b"head", "config.json": CONFIG, "model.safetensors": b"body"}
SHARDED = {"config.json": CONFIG, **INDEX, **SHARDS}
HUGE = b"stands for more than any disk holds"
TREE = object()
OLD, NEW = "a" * 40, "b" * 40
COMMITS = {
    "plain": {OLD: PLAIN | {"model.onnx": b"big"}, NEW: PLAIN | {"model.safetensors": b"newer"}},
    "sharded": {OLD: SHARDED | {"model-stale.safetensors": b"x", "consolidated.safetensors": b"x"}},
    "drafting": {
        OLD: {
            "config.json": WITH_MTP,
            "model.safetensors": save({"x": torch.ones(1)}),
            "model_mtp.safetensors": save({"mtp.fc.weight": torch.ones(1)}),
        }
    },
    "torn": {OLD: {"config.json": CONFIG, **INDEX}},
    "huge": {OLD: {"config.json": CONFIG, "model.safetensors": HUGE}},
    "small": {OLD: {"config.json": CONFIG, "q4_k_m.gguf": b"x"}},
}
# For each line of settings: the commit and the folder of weights, or the error.
PROGRAM = """
import json, sys
from coppice import ConfigError, EngineConfig
from coppice.pair import resolve
for settings in json.loads(sys.argv[1]):
    try:
        pair = resolve(EngineConfig(speculation="off", **settings))
        print(pair.config.revision, pair.folder("model"))
    except ConfigError as error:
        print(error)
"""


def size(body):
    return 10**15 if body == HUGE else len(body)


class Mirror(BaseHTTPRequestHandler):
    def route(self):
        match self.path.split("?")[0].strip("/").split("/"):
            case ["api", "models", "owner", name]:
                return name, "main", None
            case ["api", "models", "owner", name, "revision", revision]:
                return name, revision, None
            case ["api", "models", "owner", name, "tree", revision]:
                return name, revision, TREE
            case ["owner", name, "resolve", revision, *file]:
                return name, revision, "/".join(file)
        return "", "main", None

    def do_HEAD(self):
        name, revision, file = self.route()
        commit = self.server.branches.get(revision, revision)
        files = COMMITS.get(name, {}).get(commit)
        body = b""
        if files:
            listing = {"id": f"owner/{name}", "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            if file is TREE:
                listing = [{"type": "file", "path": each, "size": size(files[each]), "oid": each} for each in files]
            body = json.dumps(listing).encode() if file in (None, TREE) else files.get(file, b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(size(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        if not files:
            self.send_header("X-Error-Code", "RevisionNotFound")
        self.end_headers()
        if file == "config.json" and self.command == "GET":
            self.server.branches |= self.server.pushed
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tmp_path):
    def run(program, argument, offline="0"):
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        command = [sys.executable, "-c", program, argument]
        environment = os.environ | variables | {"HF_HUB_OFFLINE": offline}
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.branches = {"main": OLD, "v2": NEW}
        server.pushed = {}  # branches that move once a config has been downloaded
        server.run = run
        server.ask = lambda *settings, **options: run(PROGRAM, json.dumps(settings), **options)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def held(line):
    folder = Path(line.split()[1])
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_only_the_files_that_are_needed_come_and_they_stay_for_offline_use(hub, tmp_path):
    good = [{"model": "owner/plain"}, {"model": "owner/sharded"}, {"model": "owner/plain", "revision": "v2"}]
    bad = [{"model": f"owner/{name}"} for name in ("torn", "small", "plain@v9", "huge")]
    plain, sharded, tagged, torn, gguf, unknown, huge = hub.ask(*good, *bad)
    assert re.search(r"needs 1000000.0 GB more, and the disk of .* has \d+.\d GB free; .*HF_HOME", huge)
    assert (held(plain), held(sharded)) == (PLAIN, SHARDED)
    assert tagged.startswith(NEW) and held(tagged)["model.safetensors"] == b"newer"
    assert "names layers-0.safetensors" in torn and "GGUF" in gguf and "no revision v9; set revision" in unknown
    assert hub.ask(*good, {"model": "owner/plain", "revision": OLD}, offline="1") == [plain, sharded, tagged, plain]
    hub.shutdown()
    hub.server_close()
    for listing in tmp_path.glob("*/trees/*"):  # a cache that was filled file by file has none
        listing.unlink()
    cached, absent = hub.ask({"model": "owner/sharded", "revision": OLD}, {"model": "owner/absent"})
    assert cached == sharded and "check the name and the network" in absent


@pytest.mark.parametrize(
    "error",
    [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), RuntimeError("IO: No space left on device (os error 28)")],
)
def test_a_disk_that_fills_up_is_not_blamed_on_the_network(monkeypatch, error):
    monkeypatch.setattr("huggingface_hub.model_info", Mock(return_value=Mock(siblings=[])))
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=error))
    with pytest.raises(ConfigError, match=r"cannot be stored in .*No space left on device.*HF_HOME") as raised:
        resolve(EngineConfig(model="owner/full"))
    assert "network" not in str(raised.value)


def test_a_push_during_or_after_the_start_changes_nothing(hub):
    hub.pushed = {"main": NEW}
    (started,) = hub.ask({"model": "owner/plain"})
    assert started.startswith(OLD) and held(started) == PLAIN
    restarted, fresh = hub.ask({"model": "owner/plain", "revision": started.split()[0]}, {"model": "owner/plain"})
    assert restarted == started and fresh.startswith(NEW)


def test_an_mtp_head_is_looked_for_with_no_weights_downloaded(hub, tmp_path):
    command = (
        "import sys; from coppice.pair import *; print(resolve(EngineConfig(model=sys.argv[1])).config.speculation)"
    )
    assert hub.run(command, "owner/drafting") == ["mtp"]
    assert not list(tmp_path.rglob("*.safetensors"))


def test_gguf_and_a_folders_revision_are_refused_by_name(tmp_path):
    (tmp_path / "model.gguf").touch()
    for model in (tmp_path, tmp_path / "model.gguf", "owner/name-GGUF:Q4_K_M"):
        with pytest.raises(ConfigError, match="is in GGUF"):
            resolve(EngineConfig(model=str(model)))
    with pytest.raises(ConfigError, match="revision is for a hub id"):
        resolve(EngineConfig(model=str(PARITY / "target"), revision="v2", speculation="off"))
