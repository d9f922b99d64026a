"""`coppice train`, on the tiny hybrid. What it learns is what it saw: these test the plumbing."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from fastapi.testclient import TestClient
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, Qwen3Model

from coppice import Request, SamplingParams, generate
from coppice.cli import main
from coppice.config import ServerConfig
from coppice.models.drafter_spec import read_drafter
from coppice.models.optimisers import Float32Muon
from coppice.models.weaver_spec import read_weaver
from coppice.text.conversation_log import ConversationLog
from coppice.text.tokenizer import Tokenizer
from coppice.train import output as output_folder
from coppice.train import recording, run, student, trainer
from coppice.train.conversations import read_conversations
from coppice.train.history import History
from coppice.train.output import Output
from coppice.train.recording import Recording
from coppice.workers.learning.folder import tenants_of
from serve_app.http.api import create_app
from tests.checkpoints import PARITY, ROOT, SMOL, greedy, random_prompt
from tests.parity import write_prompts
from tests.scripted import COMPLETIONS
from tests.servers import InProcess, talking_hybrid

STORED = ROOT / "tests/data/release-0.1.0"
PROMPTS = [random_prompt(6, seed) for seed in range(6)]
SMALL = "--max-tokens 24 --layers 1 --batch-size 4 --anchors 8 --learning-rate 0.02 --head-rank 32 --temperatures 0"


@pytest.fixture
def command(hybrid, tmp_path):
    def make(output, flags):
        source = [] if "--conversations" in flags else ["--prompts", write_prompts(tmp_path / "p", PROMPTS)]
        return [
            "train",
            "--model",
            str(hybrid.folder),
            *source,
            "--output",
            str(tmp_path / output),
            *SMALL.split(),
            *flags.split(),
        ]

    return make


def tokens_per_round(hybrid, drafter, **settings):
    engine = hybrid.engine(drafter=str(drafter), speculation="chain", **settings)
    done = generate(engine, PROMPTS, SamplingParams(max_tokens=24), 4)
    return 23 * len(PROMPTS) / sum(len(d.tokens_per_round) for d in done)


def alike(hybrid, path, lengths):
    """A log with each prompt's answer at several lengths, so that what is held out is like what is learnt."""
    for prompt in PROMPTS:
        answer = greedy(hybrid.oracle, prompt, max(lengths))
        for length in lengths:
            ConversationLog(str(path)).write(Request("a", prompt, SamplingParams(seed=1)), answer[:length])
    return path


def weights(folder):
    return load_file(folder / "model.safetensors") | load_file(folder / "head/model.safetensors")


def test_a_trained_drafter_is_accepted_and_nothing_is_overwritten(hybrid, command, tmp_path, capsys):
    output = tmp_path / "out"
    assert main(command("out", "--taps 0,9")) == 2 and "[0, 9]" in capsys.readouterr().err
    assert main(command("out", "--taps 0,3 --steps 120 --storage int8 --head none --device cpu")) == 0
    learnt = tokens_per_round(hybrid, output)
    assert learnt > 3 * tokens_per_round(hybrid, hybrid.drafter)
    assert main(command("out", "")) == 2 and "already holds" in capsys.readouterr().err

    assert main(command("more", f"--drafter {output} --steps 2 --learning-rate 1e-9 --head none --device cpu")) == 0
    assert tokens_per_round(hybrid, tmp_path / "more") > 0.9 * learnt

    (output / "model.safetensors").unlink()
    answers = (output / "training/answers-0.safetensors").stat().st_mtime_ns
    assert main(command("out", "--steps 1 --quantization fp8")) == 0
    assert (output / "training/answers-0.safetensors").stat().st_mtime_ns == answers
    released = {name for name in load_file(hybrid.drafter / "model.safetensors") if not name.startswith("layers.1.")}
    assert set(load_file(output / "model.safetensors")) == released


def test_a_head_learns_from_a_servers_log_and_leaves_its_drafter_as_it_was(hybrid, command, tmp_path):
    model, log = talking_hybrid(tmp_path), tmp_path / "log"
    config = ServerConfig(model=str(model.folder), log_conversations=str(log))
    with TestClient(create_app(config, InProcess(model.engine()))) as client:
        for prompt in PROMPTS:
            client.post(COMPLETIONS, json={"prompt": prompt, "temperature": 0, "max_tokens": 24}).raise_for_status()
            with log.open("a") as file:  # as a kill leaves it
                file.write('{"coppice_log_version":1,"prompt_tok')
    logged = [answer.tokens.tolist() for (answer,) in read_conversations(config.model, [log], 999)]
    assert logged == [prompt + greedy(hybrid.oracle, prompt, 24) for prompt in PROMPTS]
    logs = f"{log} {alike(hybrid, tmp_path / 'more', (22, 23))}"
    assert main(command("out", f"--conversations {logs} --drafter {hybrid.drafter} --freeze-drafter --steps 40")) == 0
    assert (tmp_path / "out/model.safetensors").read_bytes() == (hybrid.drafter / "model.safetensors").read_bytes()
    assert tokens_per_round(hybrid, tmp_path / "out") > 1.2 * tokens_per_round(hybrid, hybrid.drafter)


def test_a_weaver_head_is_trained_and_served_with_its_drafter_or_another(hybrid, command, tmp_path):
    output = tmp_path / "out"
    flags = f"--conversations {alike(hybrid, tmp_path / 'log', (22, 23, 24))} --freeze-drafter"
    assert main(command("out", f"{flags} --drafter {hybrid.drafter} --head weaver --steps 80")) == 0
    learnt = tokens_per_round(hybrid, output)
    assert learnt > 1.5 * tokens_per_round(hybrid, hybrid.drafter)
    assert learnt == tokens_per_round(hybrid, hybrid.drafter, drafter_head=str(output))


def test_a_released_weaver_head_is_trained_on_and_never_dropped_in_silence(hybrid, command, tmp_path, caplog, capsys):
    given = ROOT / "tests/data/weaver/learnt/weaver.pth"
    flags = "--steps 1 --learning-rate 1e-9 --max-tokens 6 --device cpu"
    tune = command("out", f"{flags} --drafter {hybrid.drafter} --drafter-head {given}")
    assert main(tune) == 2 and "leave head and head_rank out" in capsys.readouterr().err
    assert main([word for word in tune if word not in ("--head-rank", "32")]) == 0 and "warning" not in caplog.text
    (spec, tensors), (written_spec, written) = map(read_weaver, (given, tmp_path / "out/head/weaver.pth"))
    torch.testing.assert_close(written, tensors, check_dtype=False, atol=1e-6, rtol=0.004)
    assert written_spec == spec
    assert main(command("plain", f"{flags} --drafter {tmp_path}/out --head none")) == 0
    assert "both drafters are measured without one" in caplog.text
    after, before = re.findall(r"([\d.]+) tokens a round after training and ([\d.]+) before", caplog.text)[-1]
    assert after == before


def test_a_new_head_learns_faster_than_the_trained_drafter_under_it(tune, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "tokens_per_round", lambda *_, **__: 1)
    rates, step = [], Float32Muon.step
    monkeypatch.setattr(
        Float32Muon, "step", lambda self: rates.extend(g["lr"] for g in self.param_groups) or step(self)
    )
    assert tune("--steps 1 --head parent") == 0 and rates == [1e-4, 3e-3]


@pytest.mark.parametrize("change", [{"coppice_log_version": 2}, {"output_token_ids": ["a"]}, {"temperature": None}])
def test_a_log_line_of_another_form_is_named(command, tmp_path, capsys, change):
    ConversationLog(str(log := tmp_path / "log")).write(Request("a", [1, 2], SamplingParams(seed=1)), [3, 4])
    log.write_text(log.read_text() + json.dumps(json.loads(log.read_text()) | change))
    assert main(command("out", f"--conversations {log}")) == 2
    assert f"{log}, line 2: not a record of coppice_log_version 1" in capsys.readouterr().err


def test_every_assistant_turn_of_a_conversation_is_an_answer(tmp_path):
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, ["a", "One.", "b", "Two."], strict=True)
    ]
    (tmp_path / "c.json").write_text(json.dumps([{"messages": turns}]))
    (answers,) = read_conversations(SMOL, [tmp_path / "c.json"], 999)
    assert [Tokenizer(SMOL).decode(a.tokens[a.prompt_length :].tolist()).strip() for a in answers] == ["One.", "Two."]


def test_a_killed_run_resumes_to_the_same_weights(command, tmp_path, monkeypatch, capsys):
    flags, take_step, steps = "--steps 6 --checkpoint-minutes 1e-9 --temperatures 0,0.7", trainer.Trainer._take_step, []
    assert main(command("whole", flags)) == 0

    def dying(self, pool):
        steps.append(self.step)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return take_step(self, pool)

    monkeypatch.setattr(trainer.Trainer, "_take_step", dying)
    assert main(command("parts", flags)) == 130
    assert main(command("parts", f"{flags} --layers 2")) == 2 and "cannot be resumed" in capsys.readouterr().err
    assert main(command("parts", flags)) == 0 and steps == [0, 1, 2, 3, 3, 4, 5]
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(Recording, "known_rows", 5), (torch, "save", 3), (output_folder, "write_weights", 2), (Output, "publish", 1)],
)
def test_a_kill_in_any_phase_repeats_at_most_one_step(command, tmp_path, monkeypatch, owner, name, call):
    flags = "--steps 4 --checkpoint-minutes 1e-9 --max-tokens 6 --device cpu"
    assert main(command("whole", f"{flags} --features live")) == 0
    original, take_step, calls, steps = getattr(owner, name), trainer.Trainer._take_step, [], []

    def dying(*arguments):
        calls.append(name)
        if len(calls) != call:
            return original(*arguments)
        if name == "save":
            arguments[1].write_bytes(b"half a checkpoint")
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, name, dying)
    monkeypatch.setattr(trainer.Trainer, "_take_step", lambda self, pool: steps.append(1) or take_step(self, pool))
    monkeypatch.setattr(student, "Target", lambda *_: pytest.fail("the target was loaded for the steps"))
    assert [main(command("parts", f"{flags} --features recorded")) for _ in range(2)] == [130, 0]
    assert len(steps) == 4 + (name == "save")
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), atol=2e-3, rtol=0.01)
    assert [path.name for path in (tmp_path / "parts/training").iterdir()] == ["answers-0.safetensors"]


def test_features_that_the_disk_cannot_hold_are_refused_or_computed_live(command, monkeypatch, capsys, caplog):
    monkeypatch.setattr(recording.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert main(command("out", "--features recorded")) == 2 and "on a larger disk" in capsys.readouterr().err
    assert main(command("out", "--features live --tensor-parallel-size 2")) == 2
    assert "leave features out" in capsys.readouterr().err
    monkeypatch.setattr(run, "is_long", lambda _: True)
    assert main(command("out", "--steps 1")) == 0 and "the target runs again at each step" in caplog.text


def test_a_step_that_does_not_fit_says_what_to_change(command, monkeypatch, capsys):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(student.Student, "losses", fail)
    assert main(command("out", "--max-tokens 3")) == 2 and "set features to recorded" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["", "--sliding-window 8"])
def test_a_drafter_with_no_head_is_what_vllm_builds(command, tmp_path, flags):
    """vLLM 0.26 reads a Qwen3Config, makes Qwen3's layers with `fc` and `hidden_norm`, and refuses any other tensor."""
    assert main(command("out", f"--layers 2 --taps 0,3 --steps 1 --max-tokens 4 --head none {flags}")) == 0
    config = AutoConfig.from_pretrained(tmp_path / "out")
    assert config.architectures == ["DFlashDraftModel"] and config.sliding_window == (8 if flags else None)
    assert config.layer_types == ["sliding_attention" if flags else "full_attention", "full_attention"]
    assert config.dflash_config["target_layer_ids"] == [0, 3] and "mask_token_id" in config.dflash_config
    assert config.rope_parameters["rope_theta"] == read_drafter(tmp_path / "out").stack.attention.rope["rope_theta"]
    hidden = config.hidden_size
    wanted = {name: t.shape for name, t in Qwen3Model(config).state_dict().items() if "embed_tokens" not in name}
    wanted |= {"fc.weight": (hidden, 2 * hidden), "hidden_norm.weight": (hidden,)}
    assert {name: tensor.shape for name, tensor in load_file(tmp_path / "out/model.safetensors").items()} == wanted


@pytest.fixture
def tune(tmp_path):
    """Goes on from a trained drafter that has a head, on a log of its target's answers."""
    start = shutil.copytree(STORED / "drafter-bfloat16", tmp_path / "start")
    values = json.loads((start / "config.json").read_text()) | {"coppice_learned_for": "as in a learned_dir"}
    (start / "config.json").write_text(json.dumps(values))
    save_file(load_file(head := start / "head/model.safetensors"), head, {"tenants": '["a key"]'})
    files = ["--prompts", str(STORED / "prompts.jsonl"), "--output", str(tmp_path / "out")]
    common = f"--model {PARITY}/target --drafter {start} --device cpu --max-tokens 24 --temperatures 0 --anchors 2"
    return lambda flags: main(["train", *files, *common.split(), "--batch-size", "16", *flags.split()])


@pytest.mark.parametrize("flags", ["", "--freeze-drafter"])
def test_a_drafters_head_is_kept_and_trained_on(tune, tmp_path, caplog, flags):
    assert tune(f"--steps 1 --learning-rate 1e-9 {flags}") == 0
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "start"))
    assert read_drafter(tmp_path / "out") == read_drafter(tmp_path / "start")
    head = tmp_path / "out/head/model.safetensors"
    assert tenants_of(head) == {"", "a key"} and head.stat().st_mode & 0o077 == 0
    assert "as in a learned_dir" not in (tmp_path / "out/config.json").read_text()
    after, before = re.search(r"([\d.]+) tokens a round after training and ([\d.]+) before", caplog.text).groups()
    assert float(after) == float(before) > 1.5


@pytest.mark.parametrize(
    ("flags", "message"), [("--learning-rate 3", "it began with"), ("--learning-rate 1e30", "it began with|diverged")]
)
def test_nothing_worse_is_written_and_a_stalled_run_stops(tune, tmp_path, capsys, caplog, flags, message):
    assert tune(f"--steps 10 --patience 3 --checkpoint-minutes 1e-9 {flags}") == 2
    assert re.search(f"({message}).*no drafter was written; lower learning_rate", capsys.readouterr().err)
    assert "stopping" in caplog.text and "step 4" not in caplog.text
    assert [path.name for path in (tmp_path / "out").rglob("*")] == ["training", "answers-0.safetensors"]


def test_the_best_step_is_written_though_the_run_is_killed_and_spoilt_after_it(tune, tmp_path, monkeypatch, caplog):
    take_step, lives = trainer.Trainer._take_step, []

    def spoiling(self, pool):
        if self.step == 2 and not lives:
            lives.append(1)
            raise KeyboardInterrupt
        if self.step >= 1:
            self._student.head.tensors["out"].data.normal_(0, 9)
        return take_step(self, pool)

    monkeypatch.setattr(trainer.Trainer, "_take_step", spoiling)
    flags = "--steps 3 --learning-rate 1e-9 --checkpoint-minutes 1e-9"
    assert (tune(flags), tune(flags)) == (130, 0)
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "start"))
    assert re.search(r"at most 0:00:00 left", caplog.text) and re.search(r"\n +1 +[\d.]+ #{50} <- best\n", caplog.text)


def test_patience_grows_with_the_step_of_the_last_gain():
    assert History({0: (2, 1), 100: (1.9, 0), 200: (2, 1)}).has_stalled(200)
    assert not History({0: (1, 1), 1000: (2, 1), 1900: (1.9, 1)}).has_stalled(200)
    assert History({0: (1, 1), 1000: (2, 1), 2000: (1.9, 1)}).has_stalled(200)
    assert History({0: (1, 3), 1: (1, 2), 2: (1, 1), 3: (1, 2)}).best_step == 2


def test_a_new_drafter_can_have_sliding_layers(hybrid, command, tmp_path, capsys):
    assert main(command("out", "--sliding-window 8")) == 2 and "set layers to 2" in capsys.readouterr().err
    assert main(command("out", "--sliding-window 8 --layers 2 --steps 40 --head none --device cpu")) == 0
    assert [layer.window for layer in read_drafter(tmp_path / "out").stack.layers] == [8, 0]
    assert tokens_per_round(hybrid, tmp_path / "out") > 2


def test_a_block_of_two_serves_though_it_has_fewer_paths_than_a_tree_has_nodes(hybrid, command, tmp_path):
    assert main(command("out", "--block-size 2 --steps 1 --max-tokens 4")) == 0
    (done,) = generate(
        hybrid.engine(drafter=str(tmp_path / "out"), tree_nodes=64), PROMPTS[:1], SamplingParams(max_tokens=6)
    )
    assert done.token_ids == greedy(hybrid.oracle, PROMPTS[0], 6)


@pytest.mark.slow
def test_a_target_on_two_ranks_answers_records_and_measures_as_one_does(hybrid, command, tmp_path, caplog):
    flags = f"--drafter {hybrid.drafter} --steps 2 --learning-rate 1e-4 --max-tokens 8 --device cpu"
    assert main(command("one", flags)) == main(command("two", f"{flags} --tensor-parallel-size 2")) == 0
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-4, rtol=0.01)
    one, two = re.findall(r"step 0, held out: .*", caplog.text)
    assert one == two and "recording features" in caplog.text


@pytest.mark.slow
def test_two_ray_train_workers_match_one(hybrid, command, tmp_path):
    flags = "--steps 4 --device cpu"
    assert main(command("one", f"{flags} --accumulate 2")) == main(command("half", f"{flags} --batch-size 2")) == 0
    (tmp_path / "model").symlink_to(hybrid.folder)
    words = command("two", f"{flags} --workers 2 --features recorded --model model")  # a relative path
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}"}
    on_workers = partial(
        subprocess.run, [sys.executable, "-m", "coppice", *words], capture_output=True, text=True, cwd=tmp_path
    )
    (checkpoint := tmp_path / "two/training/checkpoint.pt").parent.mkdir(parents=True)
    torch.save({"format_version": 1, "weights": {}}, checkpoint)  # only a worker finds its fault
    refused = on_workers(env=environment)
    assert refused.returncode == 2 and "cannot be resumed" in refused.stderr.splitlines()[-1], refused.stderr
    checkpoint.unlink()
    done = on_workers(env=environment)
    assert done.returncode == 0 and "step 4 (100%" in done.stderr and "State API" not in done.stderr, done.stderr
    one, two, half = (weights(tmp_path / name) for name in ("one", "two", "half"))
    torch.testing.assert_close(two, one, atol=1e-3, rtol=0.01)
    assert (half["up"] - one["up"]).abs().max() > 5e-3
