"""The real Codex, Claude Code, OpenCode and AI SDK, each through a tool loop against the HTTP app and a scripted model.

    npm install --prefix /tmp/agents @openai/codex @anthropic-ai/claude-code opencode-ai ai @ai-sdk/openai zod
    python -m scripts.trials.agents /tmp/agents/node_modules/.bin [--chat-template FILE] [--only codex]

It moves itself into a network namespace that has loopback alone, and gives each client an empty home and a dummy key.
It needs `unshare`, `ip`, the tests' packages, and SmolLM2's tokenizer in the cache, where scripts/test puts it.
"""

import argparse
import base64
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Any

import uvicorn

os.environ["HF_HUB_OFFLINE"] = "1"

from coppice import Delta, Request
from coppice.config import ServerConfig
from coppice.text.chat import UNSEEN_IMAGE
from serve_app.http.api import create_app
from tests.scripted import TEMPLATES, Script, call, with_tags

PORT = 8000
URL = f"http://127.0.0.1:{PORT}"
KEY = "dummy-key"
CONTEXT = 200_000
SECONDS = 240
TASK = "Carry out the coppice trial."
DONE = "The trial is over."
SUM = "echo sum-$((6 * 7))"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
MCP_SERVER = """
import json, sys
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOL = {"name": "shout", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}}
for line in sys.stdin:
    asked = json.loads(line)
    given = asked.get("params") or {}
    results = {
        "initialize": {
            "protocolVersion": given.get("protocolVersion"),
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "trial", "version": "1"},
        },
        "tools/list": {"tools": [TOOL]},
        "tools/call": {"content": [{"type": "text", "text": given.get("arguments", {}).get("text", "").upper()}]},
    }
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": results.get(asked["method"], {})}), flush=True)
"""
PDF = """%PDF-1.4
1 0 obj <</Type /Catalog /Pages 2 0 R>> endobj
2 0 obj <</Type /Pages /Kids [3 0 R] /Count 1>> endobj
3 0 obj <</Type /Page /Parent 2 0 R /MediaBox [0 0 99 99]>> endobj
trailer <</Root 1 0 R>>
%%EOF
"""
# With its defaults, which send earlier reasoning and text as references to what the server has stored.
AI_SDK_PROGRAM = """
import { createOpenAI } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";
const [baseURL, prompt] = process.argv.slice(2);
const model = createOpenAI({ baseURL, apiKey: process.env.COPPICE_API_KEY })("qwen");
const total = tool({
  inputSchema: z.object({ prices: z.record(z.string(), z.number()) }),
  strict: true,
  execute: async ({ prices }) => `sum-${Object.values(prices).reduce((a, b) => a + b)}`,
});
console.log(await streamText({ model, prompt, tools: { total }, stopWhen: stepCountIs(9) }).text);
"""
Step = tuple[str, dict[str, Any], str]  # a tool, its arguments, and what the next prompt must hold


def require(holds: object, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


class Model(Script):
    """Makes the planned calls one after another. A request on the side, as for a title, gets a plain answer."""

    def plan(self, steps: list[Step]) -> None:
        self.steps = steps
        self.loop: list[Request] = []
        self.requests: list[Request] = []
        self.context = CONTEXT
        self.run = 5

    def text_of(self, request: Request) -> str:
        return str(self.tokenizer.decode(request.prompt_token_ids, special=True))

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        prompt = self.text_of(request)
        thought = "Aside."
        self.text = "A plain answer."
        if self.steps and TASK in prompt and f'"{self.steps[0][0]}"' in prompt:
            number = len(self.loop)
            self.loop.append(request)
            thought = f"Thought {number}."
            self.text = DONE
            if number < len(self.steps):
                name, arguments, _ = self.steps[number]
                self.text = call("xml", arguments, name)
        if prompt.endswith("<think>\n"):
            self.text = f"{thought}\n</think>\n\n{self.text}"
        async for delta in super().generate(request):
            yield delta

    def check_loop(self, output: str) -> None:
        require(DONE in output, f"the answer did not arrive:\n{output[-3000:]}")
        require(len(self.loop) == len(self.steps) + 1, f"the loop took {len(self.loop)} requests")
        for number, (name, _, result) in enumerate(self.steps):
            earlier, later = self.loop[number : number + 2]
            stable = earlier.prompt_token_ids[: earlier.stable_tokens]
            require(later.prompt_token_ids[: len(stable)] == stable, f"the prefix changed after {name}")
            added = self.tokenizer.decode(later.prompt_token_ids[len(stable) :], special=True)
            require(f"Thought {number}." in added, f"the reasoning before {name} was lost")
            require(result in added, f"{name} did not give {result!r}:\n{added[-2000:]}")


class Home:
    """An empty home folder, in which a client runs with none of the caller's environment."""

    def __init__(self, path: Path, programs: Path) -> None:
        self.path = path
        self.packages = programs.parent
        self._search_path = f"{programs}:{os.environ['PATH']}"
        self.picture = str(path / "picture.png")
        path.mkdir()
        Path(self.picture).write_bytes(base64.b64decode(PIXEL))

    def write(self, name: str, text: str) -> str:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)
        return str(self.path / name)

    def run(self, *command: str, **variables: str) -> str:
        environment = {"HOME": str(self.path), "PATH": self._search_path, "COPPICE_API_KEY": KEY, **variables}
        ended = subprocess.run(
            command, cwd=self.path, env=environment, input="", capture_output=True, text=True, timeout=SECONDS
        )
        return ended.stdout + ended.stderr


def codex(home: Home, model: Model) -> None:
    settings = f"""
        model = "qwen"
        model_provider = "coppice"
        model_context_window = {CONTEXT}
        model_auto_compact_token_limit = {CONTEXT // 2}
        sandbox_mode = "danger-full-access"
        [model_providers.coppice]
        name = "Coppice"
        base_url = "{URL}/v1"
        env_key = "COPPICE_API_KEY"
        [mcp_servers.trial]
        command = "{sys.executable}"
        args = ["{home.write("mcp.py", MCP_SERVER)}"]
        required = true
    """
    home.write(".codex/config.toml", settings)
    command = ("codex", "exec", "--skip-git-repo-check")
    model.plan(
        [
            ("exec_command", {"cmd": SUM}, "sum-42"),
            ("shout", {"text": "from a namespace"}, "FROM A NAMESPACE"),
            ("view_image", {"path": home.picture}, UNSEEN_IMAGE),
        ]
    )
    model.check_loop(home.run(*command, TASK))

    # The next question overflows the context. Codex must take it as such, and compact before the one after it.
    # It then counts its window less all the tokens used so far, which is why the settings lower its threshold.
    model.plan([])
    model.context = 100
    output = home.run(*command, "resume", "--last", "Go on.")
    require("ran out of room" in output, f"Codex did not recognise the overflow:\n{output[-3000:]}")
    model.context = CONTEXT
    output = home.run(*command, "resume", "--last", "Go on again.")
    require(model.requests, f"nothing came after the overflow:\n{output[-3000:]}")
    require("Go on again." in model.prompt and "sum-42" not in model.prompt, f"it did not compact:\n{output[-3000:]}")


def claude(home: Home, model: Model) -> None:
    errand = {"description": "An errand", "prompt": "Say something.", "subagent_type": "Explore", "model": "haiku"}
    model.plan(
        [
            ("Bash", {"command": SUM}, "sum-42"),
            ("Read", {"file_path": home.picture}, UNSEEN_IMAGE),
            ("Read", {"file_path": home.write("paper.pdf", PDF)}, "a part of type 'document'"),
            ("Agent", errand | {"run_in_background": False}, "A plain answer."),
        ]
    )
    variables = {
        "ANTHROPIC_BASE_URL": URL,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    command = ("claude", "-p", TASK, "--permission-mode", "default", "--allowedTools", "Bash,Read,Agent")
    model.check_loop(home.run(*command, **variables))


def opencode(home: Home, model: Model) -> None:
    described = {
        "limit": {"context": CONTEXT, "output": 16384},
        "modalities": {"input": ["text", "image"], "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{URL}/v1", "apiKey": "{env:COPPICE_API_KEY}"},
        "models": {"qwen": described},
    }
    home.write("opencode.json", json.dumps({"model": "coppice/qwen", "provider": {"coppice": provider}}))
    model.plan(
        [
            ("bash", {"command": SUM, "description": "A sum"}, "sum-42"),
            ("read", {"filePath": home.picture}, UNSEEN_IMAGE),
        ]
    )
    model.check_loop(home.run("opencode", "run", TASK, OPENCODE_DISABLE_MODELS_FETCH="1"))


def ai_sdk(home: Home, model: Model) -> None:
    (home.path / "node_modules").symlink_to(home.packages)
    model.plan([("total", {"prices": {"a": 40, "b": 2}}, "sum-42"), ("total", {"prices": {"c": 7}}, "sum-7")])
    model.check_loop(home.run("node", home.write("loop.mjs", AI_SDK_PROGRAM), f"{URL}/v1", TASK))


# Each client's trial, and its package.
TRIALS: dict[str, tuple[Callable[[Home, Model], None], str]] = {
    "codex": (codex, "@openai/codex"),
    "claude": (claude, "@anthropic-ai/claude-code"),
    "opencode": (opencode, "opencode-ai"),
    "ai-sdk": (ai_sdk, "ai"),
}


def isolate() -> None:
    """Starts this script again with no network. Its own process namespace ends whatever the clients leave running."""
    if os.getpid() != 1:
        namespaces = ["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
        os.execvp("unshare", ["unshare", *namespaces, sys.executable, *sys.argv])
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("this network namespace has more than loopback, so no client was started")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def serve(folder: str, chat_template: str) -> Model:
    model = Model(with_tags(Path(folder)), CONTEXT)
    config = ServerConfig(
        model=folder, served_model_name="qwen", accept_any_model=True, api_key=KEY, chat_template=chat_template
    )
    server = uvicorn.Server(uvicorn.Config(create_app(config, model), port=PORT, log_level="warning"))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    while thread.is_alive() and not server.started:
        time.sleep(0.05)
    return model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path, help="the folder that holds codex, claude and opencode")
    parser.add_argument("--chat-template", default=str(TEMPLATES["xml"]), help="one with calls of the XML form")
    parser.add_argument("--only", choices=list(TRIALS), nargs="+", default=list(TRIALS))
    arguments = parser.parse_args()
    packages = {name: arguments.programs.resolve().parent / TRIALS[name][1] / "package.json" for name in arguments.only}
    if missing := [name for name, file in packages.items() if not file.exists()]:
        parser.error(f"{arguments.programs} has no {missing[0]}; install it with npm, as --help shows")
    isolate()
    failures = 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model = serve(folder, arguments.chat_template)
        for name in arguments.only:
            home = Home(Path(folder, name), arguments.programs.resolve())
            try:
                TRIALS[name][0](home, model)
                print(f"passed: {name} {json.loads(packages[name].read_text())['version']}", flush=True)
            except (AssertionError, subprocess.TimeoutExpired) as error:
                print(f"FAILED: {name}: {error}", flush=True)
                failures += 1
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
