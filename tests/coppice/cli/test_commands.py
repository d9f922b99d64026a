"""`coppice generate`, `train` and `bench`."""

import json
import logging
import shutil
import socket

import pytest
import yaml

from coppice import ConfigError
from coppice.cli import bench_http, main, parse
from coppice.config import DEFAULT_MODEL, EngineConfig
from coppice.pair import resolve
from coppice.steps.reports import CacheSize
from tests.checkpoints import PARITY, PRESETS, ROOT, SMOL
from tests.parity import CASES, PAIR
from tests.servers import write_config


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


def test_a_forced_path_is_taken_by_random_weights_alone(capsys):
    command = ["generate", "--model", str(PARITY / "target"), "--drafter", str(PARITY / "drafter"), "b j e"]
    command += ["--forced-path=4", "--max-tokens=13", "--json"]
    assert main([*command, "--load-format=dummy", "--tree-nodes=8"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens_per_round"] == [4, 4, 4]
    refusals = {
        "--tree-nodes=8": "needs load_format dummy",
        "--load-format=dummy": "set it to a number",
        "--load-format=dummy --tree-nodes=3": "longest path is 3",
    }
    for flags, message in refusals.items():
        assert main([*command, *flags.split()]) == 2 and message in capsys.readouterr().err


@pytest.mark.slow
def test_bench_rounds_joins_real_ranks_and_says_so(hybrid, capsys):
    flags = f"--model {hybrid.folder} --speculation off --device cpu --context 9 --rounds 3 --warm-up-rounds 1 --json"
    assert main(["bench", "rounds", *flags.split(), "--tensor-parallel-size", "2", "--link", "host"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["link"] == "2 real ranks, by host memory" and report["link_ms"] < report["round_ms"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("", "", "can be deployed"),
        ("tree_nodes: auto", "tree_nodes: many", "tree_nodes is 'many'"),
        ("port: 8000", "port: [", "cannot be read as YAML"),
        ("port: 8000", "port: web", "http_options.port"),
        ("speculation: tree", "tensor_parallel_size: 2", "these do: 1, 3"),
        ("speculation: tree", "log_conversations: /no/such/folder/log", "log_conversations is /no/such/folder/log"),
        ("    args:", "    api_key: secret\n    args:", "applications.0.api_key would be ignored; indent it under"),
        ("applications:", "api-key: secret\napplications:", "api-key would be ignored; indent it under"),
        ("  port: 8000", "  api_key: secret", "http_options.api_key would be ignored"),
        ("    args:", "    runtime_env: {api_key: secret}\n    args:", "runtime_env.api_key would be ignored"),
        ("    args:", "    arg:", "applications.0.arg would be ignored; did you mean args?"),
        ("    args:", "    args: {api_key: secret}\n    args:", "args is given again on line"),
        ("http_options:", "http_option:", "did you mean http_options?"),
        ("    args:", "    deployments: [{name: Router, replicas: 2}]\n    args:", "did you mean num_replicas?"),
        (
            "    args:",
            "    deployments: [{name: Api, autoscaling_config: {max_replica: 2}}]\n    args:",
            "max_replicas?",
        ),
        ("speculation: tree", "max_model_len: 65\n      num_gpu_blocks_override: 1", "raise num_gpu_blocks_override"),
        ("speculation: tree", "tree-nodes: 4", "tree_nodes is given twice"),
        ("speculation: tree", "api_key: ${KEY}", "set COPPICE_API_KEY"),
        ("speculation: tree", "override_generation_config: {top_p: 7}", "override_generation_config: top_p"),
    ],
)
def test_doctor_checks_a_config_file(tmp_path, capsys, old, new, message):
    text = (ROOT / "cluster.yaml").read_text().replace(old, new).replace(DEFAULT_MODEL, SMOL)
    (tmp_path / "cluster.yaml").write_text(text)
    assert main(["doctor", str(tmp_path / "cluster.yaml")]) == (2 if old else 0)
    assert message in "".join(capsys.readouterr())
    if old:  # refused before Ray is asked for anything
        assert main(["deploy", str(tmp_path / "cluster.yaml")]) == 2
        assert message in capsys.readouterr().err


def test_empty_args_serve_the_default_model_with_a_warning(monkeypatch):
    from serve_app import deployments

    warnings = []
    monkeypatch.setattr(logging.getLogger("ray.serve"), "warning", lambda text, *values: warnings.append(text % values))
    monkeypatch.setattr(deployments, "cluster_gpus", tuple)
    monkeypatch.setattr(deployments, "application", lambda config: config)
    assert deployments.build({}).model == DEFAULT_MODEL
    assert "args is missing, misspelt or empty" in warnings[0] and DEFAULT_MODEL in warnings[0]


@pytest.mark.parametrize("path", sorted((ROOT / "docs/configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_ready_configs_have_no_key_that_ray_ignores(tmp_path, path):
    from serve_app.cluster.checkup import check_file

    values = yaml.safe_load(path.read_text())
    values["applications"][0]["args"] = {"model": str(PARITY / "target"), "speculation": "off"}
    (tmp_path / "file").write_text(yaml.safe_dump(values))
    assert len(check_file(tmp_path / "file").configs) == 1


@pytest.mark.parametrize(
    ("options", "args", "warned"),
    [
        ({"host": "0.0.0.0"}, {}, True),
        ({}, {}, True),
        ({}, {"api_key": "secret"}, False),
        ({}, {"allow_open_access": True}, False),
        ({"host": "::1"}, {}, False),
    ],
)
def test_doctor_warns_of_an_open_server(tmp_path, capsys, monkeypatch, options, args, warned):
    monkeypatch.setenv("COPPICE_API_KEY", "which the head might not see")
    args = args | {"model": str(PARITY / "target"), "speculation": "off"}
    application = {"import_path": "serve_app.deployments:build", "args": args}
    (tmp_path / "file").write_text(yaml.safe_dump({"http_options": options, "applications": [application]}))
    assert main(["doctor", str(tmp_path / "file")]) == 0
    assert ("warning api_key: host is 0.0.0.0" in capsys.readouterr().out) == warned


@pytest.mark.parametrize("damaged", ["target", "drafter"])
def test_a_file_that_is_cut_short_is_found_with_no_cluster(tmp_path, capsys, damaged):
    folders = {name: str(shutil.copytree(PARITY / name, tmp_path / name)) for name in ("target", "drafter")}
    file = tmp_path / damaged / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    config = write_config(tmp_path / "file", {}, None, {"model": folders["target"], "drafter": folders["drafter"]})
    flags = ["--model", folders["target"], "--drafter", folders["drafter"], "--no-measure"]
    for command in (["doctor", str(config)], ["deploy", str(config)], ["doctor", *flags]):
        assert main(command) == 2 and f"{file} cannot be read" in capsys.readouterr().err


def test_verify_needs_no_prompts_file(capsys):
    assert main(["verify", *PAIR, "--max-tokens", "8", "--json"]) == 0
    assert [row["label"] for row in json.loads(capsys.readouterr().out)["prompts"]] == ["same"] * 8


@pytest.mark.parametrize(
    ("flags", "chat"), [(["--url", "http://127.0.0.1:1"], True), (["--model", SMOL], True), (PAIR, False)]
)
def test_bench_needs_no_prompts_file(flags, chat):
    work = bench_http._workload(parse(["bench", *flags]))
    assert (work.chat, work.concurrencies, len(work.records)) == (chat, [1, 4], 24)


def test_rays_remarks_are_shown_only_if_the_start_fails(capsys):
    from serve_app.cluster.progress import only_progress

    def start():
        print("\x1b[36m(ServeController pid=1)\x1b[0m WARNING slow")
        print("\x1b[36m(ServeReplica:coppice:Router pid=2)\x1b[0m warming up")

    with only_progress():
        start()
    assert capsys.readouterr() == ("", "warming up\n")
    with pytest.raises(ConfigError), only_progress():
        start()
        raise ConfigError
    assert "WARNING slow" in capsys.readouterr().err


def test_the_summary_names_the_devices_drafter_format_and_context():
    from serve_app.cluster.summary import summarise

    drafter = str(PRESETS / "qwen3.6-27b-dflash")
    config = EngineConfig(model=str(PRESETS / "qwen3.6-27b-int4"), drafter=drafter, drafter_quantization="fp8")
    places = {"rank 0": {"device": "cuda", "gpu_ids": ["0"]}, "the drafter": {"device": "cuda", "gpu_ids": ["1"]}}
    text = summarise(resolve(config), CacheSize(pages=4096, max_model_len=131072), places)
    wanted = [
        "rank 0 on GPU 0, the drafter on GPU 1",
        f"{drafter}, in fp8",
        "gptq weights",
        "bfloat16",
        "131,072 tokens",
    ]
    assert all(part in text for part in wanted) and "holds 262,144" in text
