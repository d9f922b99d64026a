"""A run that stopped, and what has changed by the time that the command is given again."""

import errno
import os
import re
import shutil

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from coppice import Request, SamplingParams
from coppice.cli import main
from coppice.text.conversation_log import ConversationLog
from coppice.text.tokenizer import Tokenizer
from coppice.train import answers, output, run, trainer
from coppice.train.config import TrainConfig
from coppice.train.data import distinct_prompts
from coppice.train.output import Output
from tests.checkpoints import PARITY, ROOT

STORED = ROOT / "tests/data/release-0.1.0"
DRAFTER = STORED / "drafter-bfloat16"


def add_answers(path, seeds):
    for seed in seeds:
        tokens = torch.randint(15, (16,), generator=torch.Generator().manual_seed(seed)).tolist()
        ConversationLog(str(path)).write(Request("", tokens[:8], SamplingParams(seed=1)), tokens[8:])


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "tokens_per_round", lambda *_, **__: 1)
    add_answers(tmp_path / "log", range(10))
    usual = f"--model {PARITY}/target --drafter {DRAFTER} --device cpu --conversations {tmp_path}/log --steps 3"
    usual += f" --batch-size 2 --anchors 2 --checkpoint-minutes 1e-9 --output {tmp_path}/out"
    return lambda flags="": main(["train", *usual.split(), *flags.split()])


@pytest.fixture
def killed(train, tmp_path, monkeypatch):
    """The checkpoint of a run that stopped after its second step."""
    take_step = trainer.Trainer._take_step

    def dying(self, pool):
        if self.step == 2:
            raise KeyboardInterrupt
        return take_step(self, pool)

    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "_take_step", dying)
        assert train("--features recorded") == 130
    return tmp_path / "out/training/checkpoint.pt"


def test_a_log_that_has_grown_is_used_as_it_was(train, killed, tmp_path, caplog):
    assert train(f"--output {tmp_path}/whole") == 0
    add_answers(tmp_path / "log", range(10, 20))
    caplog.clear()
    assert train("--features recorded") == 0
    assert "log has grown" in caplog.text and "after step 2" in caplog.text and "recording" not in caplog.text
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "whole")))


def test_other_answers_or_models_are_refused_and_nothing_is_lost(train, killed, tmp_path, capsys):
    add_answers(tmp_path / "other", range(10, 20))
    kept = sorted(killed.parent.rglob("*"))
    for flags, reason in {
        f"--conversations {tmp_path}/other": "other files",
        f"--conversations {tmp_path}/log {tmp_path}/other": "other files",
        "--max-model-len 12": "other files, lengths",
        f"--drafter {STORED}/drafter-int8": f"drafter was {DRAFTER}, and is now",
        "--freeze-drafter": "freeze_drafter was False",
    }.items():
        assert train(f"--features recorded {flags}") == 2
        assert re.search(f"cannot be resumed .*{re.escape(reason)}", capsys.readouterr().err)
        assert sorted(killed.parent.rglob("*")) == kept


def test_the_same_blocks_are_held_out_after_a_change_of_batch(train, killed, caplog):
    assert train("--batch-size 3 --anchors 1 --seed 1 --learning-rate 1e-12") == 0
    messages = [record.getMessage() for when in ("setup", "call") for record in caplog.get_records(when)]
    before, after = re.findall(r"step [23], held out: (.*)", "\n".join(messages))
    assert before == after


def test_a_run_with_no_steps_left_and_no_scores_writes_what_it_has(train, killed, tmp_path):
    """As in a checkpoint of release 0.1.0."""
    saved = torch.load(killed)
    names = ("format_version", "step", "seconds", "weights", "tap_scale", "optimisers")
    torch.save({name: saved[name] for name in names}, killed)
    assert train("--steps 2") == 0
    head = load_file(tmp_path / "out/head/model.safetensors")
    torch.testing.assert_close(head["out"], saved["weights"]["1.tensors.out"].bfloat16())


@pytest.mark.parametrize("content", [b"", b"half a checkpoint"])
def test_a_damaged_checkpoint_is_named(train, tmp_path, capsys, content):
    (tmp_path / "out/training").mkdir(parents=True)
    (tmp_path / "out/training/checkpoint.pt").write_bytes(content)
    assert train() == 2 and "checkpoint.pt cannot be resumed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (answers, "save_file", SafetensorError("I/O error: No space left on device")),
        (torch, "save", RuntimeError("unexpected pos 22976 vs 22870")),
        (output, "write_weights", OSError(errno.ENOSPC, "No space left on device")),
    ],
)
def test_a_full_disk_is_told_and_the_run_goes_on_later(train, tmp_path, monkeypatch, capsys, owner, name, error):
    def fail(*_):
        raise error

    flags = f"--prompts {STORED}/prompts.jsonl --max-tokens 3 --temperatures 0 --steps 1"
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, fail)
        assert train(flags) == 2
    assert re.search(r"out/training/\S+ cannot be written .* GiB free; make room", capsys.readouterr().err)
    assert train(flags) == 0


def test_two_runs_cannot_share_an_output(train, tmp_path, capsys):
    with (first := Output(tmp_path / "out")).claimed():
        assert train() == 2 and "in use by another run" in capsys.readouterr().err
        assert first.candidate.exists() and first.training.stat().st_mode & 0o077 == 0


def test_a_drafter_that_cannot_be_trained_is_refused_before_any_slow_work(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(answers, "running_engine", lambda _: pytest.fail("prompts were answered"))
    file = shutil.copytree(DRAFTER, tmp_path / "own") / "model.safetensors"
    tensors = load_file(file)
    flags = f"--drafter {file.parent} --prompts {STORED}/prompts.jsonl"
    save_file(tensors | {"embed_tokens.weight": torch.zeros(16, len(tensors["norm.weight"]))}, file)
    assert train(flags) == 2 and "has its own embedding" in capsys.readouterr().err
    del tensors["fc.weight"]
    save_file(tensors, file)
    assert train(flags) == 2 and "fc.weight" in capsys.readouterr().err


def test_a_template_that_writes_the_date_gives_the_same_prompts_on_any_day(tmp_path):
    model = shutil.copytree(PARITY / "target", tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{{ 'a' if strftime_now('%Y') == '2001' else 'b' }} {{ messages[0].content }}"
    )
    (file := tmp_path / "prompts.jsonl").write_text('{"messages": [{"role": "user", "content": "c"}]}')
    os.utime(file, (1e9, 1e9))
    (prompt,) = distinct_prompts(TrainConfig(model=str(model)), [file], 64)
    assert Tokenizer(str(model)).decode(prompt).split() == ["a", "c"]
