"""`coppice generate`, `train` and `bench`."""

import json
import socket

import pytest

from coppice.cli import main
from coppice.config import DEFAULT_MODEL

from .checkpoints import PARITY, ROOT, SMOL
from .test_parity import CASES

PAIR = ["--model", str(PARITY / "target"), "--drafter", str(PARITY / "drafter"), "--dtype", "float32"]


def write_prompts(path, prompts):
    path.write_text("".join(json.dumps({"prompt_token_ids": prompt}) + "\n" for prompt in prompts))
    return str(path)


def test_generate_prints_one_json_line_for_each_prompt_in_order(tmp_path, capsys):
    first, *others = CASES
    lines = [{"prompt": " ".join("abcdefghijklmnop"[token] for token in first["prompt_token_ids"])}, *others]
    (tmp_path / "p").write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, lines)).encode())
    assert (
        main(
            ["generate", *PAIR, "--prompts", str(tmp_path / "p"), "--max-tokens", "48", "--json", "--concurrency", "2"]
        )
        == 0
    )
    for case, line in zip(CASES, capsys.readouterr().out.splitlines(), strict=True):
        done = json.loads(line)
        assert set(done) == {
            "token_ids",
            "text",
            "finish_reason",
            "tokens_per_round",
            "prefill_seconds",
            "decode_seconds",
        }
        assert (done["token_ids"], sum(done["tokens_per_round"]), len(done["text"].split())) == (
            case["token_ids"],
            47,
            48,
        )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 2: not JSON"),
        ('{"text": "a"}', "line 2: give an object"),
        ('{"prompt_token_ids": [99]}', "line 2: prompt: holds token id 99"),
    ],
)
def test_a_bad_prompt_file_names_the_line_before_any_output(tmp_path, capsys, line, message):
    (tmp_path / "p").write_text('{"prompt": "a"}\n' + line)
    assert main(["generate", *PAIR, "--prompts", str(tmp_path / "p")]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_serve_reports_a_busy_port_before_starting_ray(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", *PAIR, "--port", str(taken.getsockname()[1])]) == 2
    assert "choose another with --port" in capsys.readouterr().err


def test_bench_rounds_forces_the_accepted_length(hybrid, capsys):
    command = [
        "bench",
        "rounds",
        "--model",
        str(hybrid.folder),
        "--drafter",
        str(hybrid.drafter),
        "--load-format",
        "dummy",
        "--json",
    ]
    command += ["--context", "70", "--streams", "2", "--tree-nodes", "16", "--rounds", "3", "--warm-up-rounds", "1"]
    assert main([*command, "--accept", "5"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["tokens_per_round"], report["tree_sizes"], len(report["stages_ms"])) == (5, {"16": 1}, 3)
    assert {"device", "floor_ms", "round_ms", "plain_step_ms"} <= set(report)
    assert main([*command, "--accept", "17"]) == 2 and "accept is 17" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("", "", "can be deployed"),
        ("tree_nodes: auto", "tree_nodes: many", "tree_nodes is 'many'"),
        ("port: 8000", "port: [", "cannot be read as YAML"),
        ("port: 8000", "port: web", "http_options.port"),
        ("speculation: tree", "tensor_parallel_size: 2", "these do: 1, 3"),
        ("speculation: tree", "log_conversations: /no/such/folder/log", "log_conversations is /no/such/folder/log"),
    ],
)
def test_doctor_checks_a_config_file(tmp_path, capsys, old, new, message):
    text = (ROOT / "cluster.yaml").read_text().replace(old, new).replace(DEFAULT_MODEL, SMOL)
    (tmp_path / "cluster.yaml").write_text(text)
    assert main(["doctor", str(tmp_path / "cluster.yaml")]) == (2 if old else 0)
    assert message in "".join(capsys.readouterr())
