"""`coppice doctor`: set-ups, and drafters whose config is missing or wrong."""

import json
import re
import shutil
import socket

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from coppice import SamplingParams, generate
from coppice.cli import main
from coppice.config import EngineConfig
from coppice.doctor.guesses import config_values, first_guess, read_sizes
from coppice.doctor.host import Host, check_host
from coppice.doctor.probe import Probe
from coppice.models.drafter_spec import parse_drafter, read_drafter
from coppice.models.spec import LayerSpec
from coppice.models.target_spec import read_target
from coppice.pair import BUNDLED_DRAFTER
from coppice.weights.config_file import ConfigFile
from tests.checkpoints import PARITY, PRESETS, SMOL, random_prompt
from tests.parity import write_prompts
from tests.quantised import edited

GIB, TAPS, MASK = 2**30, [0, 1, 3], 37
PROMPTS = [random_prompt(6, seed) for seed in range(6)]
THE_27B = f"--model {PRESETS}/qwen3.6-27b --drafter {PRESETS}/qwen3.6-27b-dflash --load-format dummy"


def doctor(capsys, flags):
    status = main(["doctor", *flags.split()])
    return status, "".join(capsys.readouterr())


def bare(folder, path):
    save_file(load_file(folder / "model.safetensors"), path)  # without metadata
    return path


@pytest.fixture(scope="module")
def trained(hybrid, tmp_path_factory):
    """A drafter's folder, and the flags for its target."""
    folder = tmp_path_factory.mktemp("trained")
    target = f"--model {hybrid.folder} --prompts {write_prompts(folder / 'prompts', PROMPTS)}"
    flags = "--max-tokens 64 --layers 1 --batch-size 4 --anchors 16 --learning-rate 0.02 --temperatures 0 --steps 150"
    own = f"--head none --taps {','.join(map(str, TAPS))} --mask-token-id {MASK} --output {folder}/drafter"
    assert main(["train", *f"{target} {flags} {own}".split()]) == 0
    return folder / "drafter", target


@pytest.mark.slow
def test_the_bundled_drafters_config_is_recovered(tmp_path, capsys):
    weights = bare(BUNDLED_DRAFTER, tmp_path / "x.safetensors")
    (tmp_path / "prompts.txt").write_text("Write a Python function that reverses a list.\nWhy is the sea salty?\n")
    fewer = "" if torch.cuda.is_available() else f"--prompts {tmp_path}/prompts.txt"
    status, report = doctor(capsys, f"--model {SMOL} --drafter {weights} --write {tmp_path}/out {fewer}")
    found, true = read_drafter(tmp_path / "out"), read_drafter(BUNDLED_DRAFTER)
    assert status == 0 and found.stack == true.stack
    assert (found.taps, found.mask_token_id, found.block_size) == (true.taps, true.mask_token_id, true.block_size)
    assert "rope_theta: 100000" in report and "sliding_window: not determined" in report


def test_uneven_taps_and_an_odd_mask_are_recovered(hybrid, trained, tmp_path, capsys):
    folder, target = trained
    flags = f"{target} --drafter {bare(folder, tmp_path / 'x.safetensors')}"
    status, report = doctor(capsys, flags)
    assert status == 2 and "add --write" in report
    assert doctor(capsys, f"{flags} --write {tmp_path}/out")[0] == 0
    assert read_drafter(tmp_path / "out") == read_drafter(folder)

    def rounds(drafter):
        engine = hybrid.engine(drafter=str(drafter))
        return [done.tokens_per_round for done in generate(engine, PROMPTS[:2], SamplingParams(max_tokens=24))]

    assert rounds(tmp_path / "out") == rounds(folder)
    status, report = doctor(capsys, f"{flags} --write {tmp_path}/out")
    assert status == 2 and "already holds config.json" in report


@pytest.mark.parametrize("taps", [[1, 2, 3], [0, 2, 3]])
def test_taps_that_are_off_by_one_are_spotted_and_mended(trained, tmp_path, capsys, taps):
    folder, target = trained
    assert doctor(capsys, f"{target} --drafter {folder}")[0] == 0
    file = shutil.copytree(folder, tmp_path / "wrong") / "config.json"
    values = json.loads(file.read_text())
    values["dflash_config"]["target_layer_ids"] = taps
    file.write_text(json.dumps(values))
    status, report = doctor(capsys, f"{target} --drafter {file.parent}")
    assert status == 1 and f"problem target_layer_ids: {taps} gets" in report and "and [0, 1, " in report
    assert doctor(capsys, f"{target} --drafter {file.parent} --write {tmp_path}/out")[0] == 0
    assert read_drafter(tmp_path / "out").taps[:2] == (0, 1)  # this drafter makes little of its last tap


@pytest.fixture
def quick_target(hybrid, tmp_path, monkeypatch):
    """The flags for measuring on two prompts, with the taps left as they are."""
    monkeypatch.setattr("coppice.doctor.drafters.near_taps", lambda taps, layers: [])
    return f"--model {hybrid.folder} --prompts {write_prompts(tmp_path / 'prompts', PROMPTS[:2])}"


def test_sliding_layers_are_measured_causal_and_not(hybrid, quick_target, tmp_path, capsys):
    found = []
    for way, fields in (("causal", {}), ("not causal", {"is_causal": False})):
        sliding = edited(hybrid.drafter, tmp_path / way[:3], **fields)
        report = doctor(capsys, f"{quick_target} --drafter {sliding}")[1]
        line = rf"is_causal: sliding layers get (\S+) tokens a round {way}, as configured, and (\S+) .*\((\S+) loss"
        found.append([float(figure) for figure in re.search(line, report).groups()])
    (causal, not_causal, lead), reverse = found
    assert reverse == [not_causal, causal, -lead]
    assert abs(lead) > 0.002


@pytest.mark.parametrize(
    ("fields", "causal"),
    [({}, True), ({"is_causal": True}, True), ({"is_causal": False}, False), ({"causal": False}, False)],
)
def test_a_clearly_better_causality_is_named_and_written(
    hybrid, quick_target, tmp_path, capsys, monkeypatch, fields, causal
):
    """A tiny drafter's loss hardly depends on it, so here the configured way is handicapped."""
    measured = Probe.losses

    def handicapped(probe, spec, sample, long=False):
        return measured(probe, spec, sample, long) + (spec.stack.layers[0].causal == causal)

    monkeypatch.setattr(Probe, "losses", handicapped)
    drafter = edited(hybrid.drafter, tmp_path / "drafter", **fields)
    flags = f"{quick_target} --drafter {drafter}"
    assert "warning is_causal: " in doctor(capsys, f"{flags} --write {tmp_path}/out")[1]
    wanted = LayerSpec(window=24, causal=not causal), LayerSpec(causal=False)
    assert read_drafter(tmp_path / "out").stack.layers == wanted
    if not fields:
        assert re.search(r'problem is_causal: .*"is_causal": false.*--write', doctor(capsys, flags)[1])


@pytest.mark.parametrize("matrix", ["fc", "layers.0.mlp.down_proj"])
def test_a_drafter_that_would_overflow_float16_drafts_as_well_beside_a_target_in_it(
    hybrid, trained, tmp_path, capsys, matrix
):
    folder, target = trained
    tensors = load_file(folder / "model.safetensors")
    weight = tensors[f"{matrix}.weight"]
    loud = edited(folder, tmp_path / "loud", tensors | {f"{matrix}.weight": weight * (6e4 / weight.abs().max())})
    assert "NaN" not in doctor(capsys, f"{target} --drafter {loud} --dtype float16")[1]

    def answer(**way):
        engine = hybrid.engine(**{"drafter": str(loud), "dtype": "float16", "tree_nodes": 16} | way)
        return next(generate(engine, PROMPTS[:1], SamplingParams(max_tokens=52, ignore_eos=True)))

    drafted, in_float32 = answer(), answer(dtype="float32")
    assert drafted.token_ids == answer(speculation="off").token_ids
    assert len(drafted.tokens_per_round) <= len(in_float32.tokens_per_round) + 2 < 50


def test_a_config_without_taps_is_replaced(trained, tmp_path, capsys):
    folder, target = trained
    file = shutil.copytree(folder, tmp_path / "partial") / "config.json"
    file.write_text(file.read_text().replace("target_layer_ids", "layers"))
    status, report = doctor(capsys, f"{target} --drafter {file.parent}")
    assert status == 2 and "doctor --write" in report
    assert doctor(capsys, f"{target} --drafter {file.parent} --write {tmp_path}/out")[0] == 0
    assert read_drafter(tmp_path / "out") == read_drafter(folder)


def test_weights_that_predict_nothing_are_a_problem_and_others_are_refused(hybrid, tmp_path, capsys):
    status, report = doctor(capsys, f"--model {hybrid.folder} --drafter {hybrid.drafter}")
    assert status == 1 and "problem acceptance" in report
    tensors = load_file(hybrid.drafter / "model.safetensors")
    for changed, message in (
        ({"x": torch.ones(1)}, "is not a DFlash drafter"),
        (tensors | {"fc.weight": torch.ones(8, 16)}, "has hidden_size 8"),
        (tensors | {"extra.weight": torch.ones(1)}, "extra.weight"),
    ):
        save_file(changed, tmp_path / "x")
        status, report = doctor(capsys, f"--model {hybrid.folder} --drafter {tmp_path}/x --write {tmp_path}/out")
        assert status == 2 and message in report


def test_the_first_guess_for_the_27b_is_its_release(tmp_path):
    target, released = read_target(PRESETS / "qwen3.6-27b"), read_drafter(PRESETS / "qwen3.6-27b-dflash")
    rows = {"self_attn.q_proj": 4096, "self_attn.k_proj": 1024, "mlp.up_proj": 17408}
    shapes = {f"layers.{i}.{name}.weight": [count, 5120] for i in range(5) for name, count in rows.items()}
    sizes = read_sizes(
        tmp_path, shapes | {"fc.weight": [5120, 25600], "layers.0.self_attn.q_norm.weight": [128]}, target
    )
    assert parse_drafter(ConfigFile(tmp_path, config_values(sizes, first_guess(sizes, target, [])))) == released


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--gpus 47.4", 1, "problem GPU 0: of 47.4 GiB, 42.7 may be used; weights take 4"),
        ("--gpus 47.4 --quantization fp8 --placement fused --max-num-seqs 2 --max-model-len 32768", 0, "2 streams of"),
        ("--gpus 40,40 --tensor-parallel-size 2 --max-model-len 262144", 1, "the cache has room for"),
        ("--gpus 47.4 --tensor-parallel-size 2", 1, "tensor_parallel_size is 2 and there are 1"),
        ("--gpus two", 2, "--gpus is 'two'"),
    ],
)
def test_memory_is_forecast_without_weights(capsys, flags, status, message):
    found, report = doctor(capsys, f"{THE_27B} {flags}")
    assert found == status and message in report


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", '{"model": ', "tokenizer"),
        ("tokenizer_config.json", '{"chat_template": "{% if %}"}', "template"),
        ("generation_config.json", '{"top_k": "20"}', "top_k is '20'"),
        ("model.safetensors", None, "has no .safetensors file"),
    ],
)
def test_what_would_stop_a_server_is_a_problem(capsys, tmp_path, name, text, message):
    folder = edited(PARITY / "target", tmp_path / "m")
    assert "can be deployed" in doctor(capsys, f"--model {folder} --device cpu")[1]
    (folder / name).write_text(text) if text else (folder / name).unlink()
    status, report = doctor(capsys, f"--model {folder} --device cpu")
    assert status and message in report and "can be deployed" not in report


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--disk-cache-dir {}/config.json/cache", "disk_cache_dir is"),
        ("--host-cache-gb 999999", "host_cache_gb is"),
        (f"--drafter {PARITY}/drafter --no-measure --learn --learned-dir {{}}", "not learnt for this drafter"),
        ("--tokenizer {}/larger", "is another model's"),
        *([] if torch.cuda.is_available() else [("--device cuda", "device is cuda")]),
    ],
)
def test_a_setting_that_would_stop_a_server_is_a_problem(capsys, tmp_path, flags, message):
    folder = edited(PARITY / "target", tmp_path / "m")
    values = json.loads((folder / "tokenizer.json").read_text())
    values["model"]["vocab"] |= {f"word{n}": n for n in range(len(values["model"]["vocab"]), 999)}
    (folder / "larger").mkdir()
    (folder / "larger/tokenizer.json").write_text(json.dumps(values))
    status, report = doctor(capsys, f"--model {folder} {flags.format(folder)}")
    assert status and message in report and "can be deployed" not in report


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--port 99999", "problem address: port is 99999"),
        ("--device cpu --tensor-parallel-size 2 --link peer", "link is peer, which needs GPUs"),
        ("--gpus 40,40,40,40 --tensor-parallel-size 4 --link host", "link is host, which joins two ranks"),
        ("--device cpu --max-model-len 90000000", "max_model_len is 90000000 and the cache has room for"),
        ('--gpus 40 --load-format dummy --hf-overrides {"head_dim":80}', "head_dim is 80"),
    ],
)
def test_what_would_stop_a_server_only_once_it_starts_is_foreseen(capsys, tiny, tmp_path, flags, message):
    folder = edited(tiny("qwen3").folder, tmp_path / "m", max_position_embeddings=10**8, rope_parameters=None)
    shutil.copy(PARITY / "target/tokenizer.json", folder)
    assert doctor(capsys, f"{folder} --device cpu --max-model-len 9000")[0] == 0
    status, report = doctor(capsys, f"{folder} {flags}")
    assert status and message in report


def test_the_port_of_a_running_server_is_no_problem(capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert doctor(capsys, f"{PARITY}/target --device cpu --port {server.getsockname()[1]}")[0] == 0


def test_a_template_that_no_chat_would_pass_is_reported(capsys, caplog, tmp_path):
    folder = edited(PARITY / "target", tmp_path / "m")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ 1 / 0 }}")
    assert doctor(capsys, f"{folder} --device cpu")[0] == 0
    assert "will get a 400: the chat template refused them: division by zero" in caplog.text

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<|{number}|>" for number in range(99)])
    tokenizer.save(str(folder / "tokenizer.json"))
    for tail, status in (("", 0), ("<|98|>", 1)):  # the model has no row for that token
        (folder / "chat_template.jinja").write_text("{{ messages[0].content }}" + tail)
        assert doctor(capsys, f"{folder} --device cpu")[0] == status


def test_the_check_of_folders_leaves_none(capsys, tmp_path):
    folders = f"--disk-cache-dir {tmp_path}/a/cache --learn --learned-dir {tmp_path}/a/b/learnt"
    flags = f"--model {PARITY}/target --drafter {PARITY}/drafter --no-measure --device cpu {folders}"
    assert doctor(capsys, flags)[0] == 0 and not any(tmp_path.iterdir())


def test_a_tensor_that_the_vision_tower_lacks_is_a_problem(capsys, tiny, tmp_path):
    source = tiny("seeing-hybrid").folder
    tensors = load_file(source / "model.safetensors")
    del tensors["model.visual.blocks.1.attn.proj.bias"]
    status, report = doctor(capsys, f"--model {edited(source, tmp_path / 'm', tensors)} --device cpu")
    assert status and "blocks.1.attn.proj.bias is missing" in report


def test_a_cramped_container_is_reported():
    def levels(host):
        return {finding.topic: finding.level for finding in check_host(host, EngineConfig(tensor_parallel_size=2))}

    roomy = Host(8, 32 * GIB, 8 * GIB, (48 * GIB,) * 2)
    assert set(levels(roomy).values()) == {"ok"}
    assert levels(roomy._replace(shared_memory=2**26))["/dev/shm"] == "problem"
    assert levels(roomy._replace(cpus=2))["host"] == levels(roomy._replace(memory=4 * GIB))["host"] == "warning"
    assert levels(roomy._replace(unlinked=((0, 1),)))["peer-to-peer"] == "warning"


@pytest.mark.parametrize(
    ("flags", "best", "wanted"),
    [
        ("", 256, "warning drafter_window: .* set drafter_window to 256"),
        ("--drafter-window 256", 256, "ok +drafter_window: .* a window of 256"),
        ("--drafter-window 256", 0, "warning drafter_window: .* leave drafter_window out"),
    ],
)
def test_a_window_that_does_clearly_better_on_a_long_text_is_named(
    hybrid, quick_target, capsys, monkeypatch, flags, best, wanted
):
    measured = Probe.losses

    def losses(probe, spec, sample, long=False):
        return measured(probe, spec, sample, long) + 9 * (long and spec.stack.layers[1].window != best)

    monkeypatch.setattr(Probe, "losses", losses)
    assert re.search(wanted, doctor(capsys, f"{quick_target} --drafter {hybrid.drafter} {flags}")[1])
