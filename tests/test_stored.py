"""What users stored with release 0.1.0 opens whole."""

import json
import shutil
from collections import Counter

import pytest
import torch
import yaml
from safetensors.torch import load_file

from coppice import Engine, EngineConfig, Request, SamplingParams, generate
from coppice.bench import client, report
from coppice.cli import main
from coppice.config import ServerConfig
from coppice.text.conversation_log import ConversationLog
from coppice.train import answers, trainer
from coppice.train.conversations import read_conversations
from tests.checkpoints import ROOT

STORED = ROOT / "tests/data/release-0.1.0"
TARGET = str(ROOT / "tests/data/parity/target")
EXPECTED = json.loads((STORED / "expected.json").read_text())


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", ["drafter-bfloat16", "drafter-int8"])
def test_a_drafter_and_its_head_are_accepted_as_they_were(name, tmp_path):
    def rounds(drafter):
        engine = Engine(EngineConfig(model=TARGET, drafter=str(drafter), device="cpu", tree_nodes=8, max_model_len=64))
        prompts = [record["prompt_token_ids"] for record in json_lines(STORED / "prompts.jsonl")]
        return [done.tokens_per_round for done in generate(engine, prompts, SamplingParams(max_tokens=24))]

    assert rounds(STORED / name) == EXPECTED["tokens_per_round"][name]

    # Those figures depend on the head, so it cannot have been skipped.
    headless = shutil.copytree(STORED / name, tmp_path / name, ignore=shutil.ignore_patterns("head"))
    config = json.loads((headless / "config.json").read_text())
    del config["coppice_head"]
    (headless / "config.json").write_text(json.dumps(config))
    assert rounds(headless) != EXPECTED["tokens_per_round"][name]


def test_an_interrupted_run_goes_on_from_its_answers_and_checkpoint(tmp_path, monkeypatch):
    output = shutil.copytree(STORED / "interrupted", tmp_path / "output")
    take_step = trainer.Trainer._take_step
    steps = []

    def counting(self, pool):
        steps.append(self.step)
        return take_step(self, pool)

    monkeypatch.setattr(trainer.Trainer, "_take_step", counting)
    monkeypatch.setattr(answers, "running_engine", lambda _: pytest.fail("the stored answers were not used"))
    monkeypatch.chdir(ROOT)  # the answers are tied to the model's name, which is a relative path
    files = ["--prompts", str(STORED / "prompts.jsonl"), "--output", str(output)]
    assert main(["train", *EXPECTED["training_flags"].split(), *files]) == 0
    assert steps == list(range(EXPECTED["killed_after"], 40))
    for name in ("model.safetensors", "head/model.safetensors"):
        finished_then = load_file(STORED / "drafter-bfloat16" / name)
        torch.testing.assert_close(load_file(output / name), finished_then, atol=1e-3, rtol=0.02)


def test_a_conversation_log_is_read_and_added_to(tmp_path):
    path = tmp_path / "log"
    shutil.copy(STORED / "conversations.jsonl", path)
    ConversationLog(str(path)).write(Request("new", [1, 2], SamplingParams(temperature=0.25, seed=7)), [3, 4])
    stored = [
        (line["prompt_token_ids"], line["output_token_ids"], line["temperature"], line["seed"])
        for line in json_lines(STORED / "conversations.jsonl")
    ]
    read = [
        (tokens[:length].tolist(), tokens[length:].tolist(), temperature, seed)
        for ((tokens, length, temperature, seed),) in read_conversations(TARGET, [path], 64)
    ]
    assert len(stored) == 3 and read == [*stored, ([1, 2], [3, 4], 0.25, 7)]


def test_benchmark_results_give_the_same_report(tmp_path):
    results = json.loads((STORED / "benchmark/results.json").read_text())
    runs = results["runs"]
    lines = report.table(runs).splitlines()[1:]
    assert len(lines) == len(runs) == 3
    for run, line in zip(runs, lines, strict=True):
        assert line.startswith(run["name"]) and f"{run['tokens_per_second']:.1f}" in line
    assert report.best(runs) == results["best"]
    advice = yaml.safe_load((STORED / "benchmark/best.yaml").read_text())
    assert yaml.safe_load(report.best_as_yaml(results["best"])) == advice
    still_written = {"name", "url", "model", "settings", "concurrency", *client.summarise([], 1.0, Counter())}
    assert set(runs[0]) <= still_written


@pytest.mark.parametrize("path", sorted((STORED / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_a_config_keeps_every_setting(path):
    (application,) = yaml.safe_load(path.read_text())["applications"]
    assert application["import_path"] == "serve_app.deployments:build"
    config = ServerConfig.from_mapping(application["args"])
    wanted = application["args"] | {"transport": "refs"}
    assert {name: getattr(config, name) for name in wanted} == wanted


@pytest.mark.parametrize("gone", [{"transport": "compiled"}, {"alternate_groups": True}, {"alternate-groups": False}])
def test_a_config_that_names_a_removed_setting_opens_and_says_so(gone, caplog):
    others = {"tree_nodes": 8, "transport": "refs"}
    assert ServerConfig.from_mapping(others | gone) == ServerConfig(**others)
    assert next(iter(gone)) in caplog.text
