"""The prefix cache's disk tier. Whatever is wrong with an entry, the result is a miss."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
import stat
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from coppice import ConfigError, Engine, EngineConfig
from coppice.config import ServerConfig
from coppice.pair import resolve
from coppice.steps.moves import Origin, Shard
from coppice.workers.drafters.worker import DrafterWorker
from coppice.workers.group import Workers
from coppice.workers.offload import files, origin
from coppice.workers.offload.disk import Disk
from coppice.workers.offload.storage import Storage
from coppice.workers.target import TargetWorker
from tests.checkpoints import ROOT, random_prompt
from tests.conversations import ask, served

PROMPT = random_prompt(200)


def entries(config, pattern="[ps]-*"):
    return sorted(config.disk_cache_folder.glob(pattern))


@pytest.fixture(params=["hybrid"])
def config(tiny, tmp_path, request):
    return tiny(request.param).config(disk_cache_dir=str(tmp_path / "cache"))


@pytest.mark.parametrize("config", ["hybrid", "llama", "kimi"], indirect=True)
def test_a_conversation_survives_a_restart(config):
    cold, warm = served(config, PROMPT), served(config, PROMPT)
    assert (cold.cached, warm.cached, warm.reuse.from_disk, warm.rounds) == (0, 192, 192, cold.rounds)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in entries(config)}
    assert modes == {0o600} and stat.S_IMODE(entries(config)[0].parent.stat().st_mode) == 0o700


@pytest.mark.parametrize("size", [0, 1, 4096 - files.HEADER_BYTES, 2**22])
def test_a_file_of_any_size_comes_back_whole(tmp_path, size):
    data = torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    files.write(tmp_path / "entry", data)
    files.read(tmp_path / "entry", read := torch.empty_like(data))
    assert torch.equal(read, data)


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def other_version(path):
    content = path.read_bytes()
    path.write_bytes(content[:16] + (files.VERSION + 1).to_bytes(4, "little") + content[20:])


def put_in_place(make):
    def damage(path):
        path.unlink()
        make(path)

    return damage


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path: os.truncate(path, 0),
    "flipped": flip_last_byte,
    "missing": os.unlink,
    "another version": other_version,
    "another entry": lambda path: shutil.copy(next(path.parent.glob(f"p-64-*{path.suffix}")), path),
    "a folder": put_in_place(os.mkdir),
    "a pipe": put_in_place(os.mkfifo),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("config", "pattern", "left"),
    [("llama", "p-128-*.drafter", 64), ("hybrid", "s-192-*.rank0", 0)],
    indirect=["config"],
)
def test_a_damaged_entry_is_a_miss_and_is_written_again(config, pattern, left, damage):
    cold = served(config, PROMPT)
    (path,) = entries(config, pattern)
    DAMAGE[damage](path)
    turn = served(config, PROMPT)
    assert (turn.cached, turn.rounds) == (left, cold.rounds)
    assert served(config, PROMPT).cached == (left if damage == "a folder" else 192)


@pytest.mark.parametrize("config", ["llama"], indirect=True)
def test_a_slow_worker_does_not_erase_what_another_has_written_again(config, monkeypatch):
    served(config, PROMPT)
    (path,) = entries(config, "p-128-*.drafter")
    flip_last_byte(path)
    rewritten = threading.Event()
    erase, write = Disk._erase, files.write

    def late_erase(disk, *arguments):
        if disk._ending == "rank0":
            rewritten.wait(30)
        erase(disk, *arguments)

    def watched_write(written, data):
        write(written, data)
        if written == path:
            rewritten.set()

    monkeypatch.setattr(Disk, "_erase", late_erase)
    monkeypatch.setattr(files, "write", watched_write)
    assert served(config, PROMPT).cached == 64 and rewritten.is_set()
    assert served(config, PROMPT).cached == 192


def test_another_users_file_is_not_read(config, monkeypatch):
    served(config, PROMPT)
    (path,) = entries(config, "s-192-*.rank0")
    data = torch.empty(path.stat().st_size - files.HEADER_BYTES, dtype=torch.uint8)
    files.read(path, data)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(OSError, match="another user"):
        files.read(path, data)


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "bfloat16"},
        {"quantization": "fp8"},
        {"drafter_quantization": "fp8"},
        {"speculation": "off"},
        {"hf_overrides": {"rms_norm_eps": 0.01}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_entries_are_tied_to_the_settings_that_shape_them(config, change):
    served(config, PROMPT)
    assert served(replace(config, **change), PROMPT).reuse.parted_at == 0
    assert served(replace(config, tree_nodes=4, max_num_seqs=2), PROMPT).cached == 192


@pytest.mark.parametrize("setting", ["model", "drafter"])
def test_entries_are_tied_to_the_weights_even_if_size_and_date_stay(config, tmp_path, setting):
    folder = shutil.copytree(getattr(config, setting), tmp_path / "copy")
    config = replace(config, **{setting: str(folder)})
    assert [served(config, PROMPT).cached for _ in range(2)] == [0, 192]
    weights = folder / "model.safetensors"
    before = weights.stat()
    flip_last_byte(weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert served(config, PROMPT).cached == 0


def replace_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensor.flip(0) for name, tensor in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def replace_config(folder):
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | {"rms_norm_eps": 0.5}))


# Each stage of a start, as the call that begins it.
STAGES = {
    "target": (TargetWorker, "__init__"),
    "drafter": (DrafterWorker, "__init__"),
    "cache": (Workers, "allocate"),
    "warm-up": (Storage, "__init__"),
}


@pytest.mark.parametrize(
    ("setting", "change", "stage"),
    [
        *(("model", replace_weights, stage) for stage in ("drafter", "cache", "warm-up")),
        ("drafter", replace_weights, "warm-up"),
        ("model", replace_config, "target"),
        ("drafter", replace_config, "target"),
    ],
)
def test_files_replaced_during_a_start_leave_the_next_server_nothing(
    config, tmp_path, monkeypatch, setting, change, stage
):
    folder = shutil.copytree(getattr(config, setting), tmp_path / "copy")
    config = replace(config, **{setting: str(folder)})
    original = getattr(*STAGES[stage])
    with monkeypatch.context() as patch:
        patch.setattr(*STAGES[stage], lambda *arguments: change(folder) or original(*arguments))
        old = served(config, PROMPT)
    new = served(config, PROMPT)
    assert entries(config) and new.cached == 0 and new.rounds != old.rounds


def test_workers_that_loaded_different_files_have_no_identity(config):
    def shards(*times):
        return [Shard(f"rank{i}", 1, 1, "", Origin({"model": [time]}, True, [])) for i, time in enumerate(times)]

    assert origin.identity(config, shards(1, 1)) and origin.identity(config, shards(1, 2)) is None


@pytest.mark.parametrize("exact", [False, True])
def test_only_with_exact_entries_are_tied_to_all_that_rounds(config, monkeypatch, exact):
    card = SimpleNamespace(name="RTX A6000", multi_processor_count=84)
    versions = {"triton": "3.6.0", "transformers": "5.17.0"}
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(origin, "version", versions.get)

    def identity(**settings):
        pair = resolve(replace(config, exact=exact, **settings))
        return origin.identity(pair.config, [Shard("rank0", 1, 1, "", origin.Watch(pair).origin(torch.device("cuda")))])

    found = [identity(), identity(), identity(pack_weights=False)]
    for change in (
        lambda: setattr(card, "name", "RTX PRO 6000"),
        lambda: versions.update(triton="3.7.0"),
        lambda: versions.update(transformers="5.18.0"),
        lambda: monkeypatch.setattr(torch, "__version__", "2.99"),
        lambda: monkeypatch.setattr(torch.version, "cuda", "99.0"),
        lambda: monkeypatch.setattr(origin.coppice_kernels, "__file__", __file__),
    ):
        change()
        found.append(identity())
    assert all(found) and len(set(found)) == (len(found) - 1 if exact else 1)


def empty_folder(folder):
    for path in folder.iterdir():
        path.unlink()


@pytest.mark.parametrize("clear", [shutil.rmtree, lambda folder: shutil.rmtree(folder.parent), empty_folder])
@pytest.mark.parametrize("config", ["hybrid", "llama"], indirect=True)
def test_the_tier_goes_on_after_its_folder_is_cleared(config, clear):
    """The next turn shares its first pages with one whose files have gone."""
    engine, longer = Engine(config), PROMPT + random_prompt(99)
    ask(engine, PROMPT)
    engine._executor.workers.flush()
    clear(config.disk_cache_folder)
    turn = ask(engine, longer)
    engine._executor.workers.flush()
    assert engine.counts()["disk_cache_bytes"] == sum(path.stat().st_size for path in entries(config))
    assert stat.S_IMODE(config.disk_cache_folder.stat().st_mode) == 0o700
    again = served(config, longer)
    assert (again.reuse.from_disk, again.rounds) == (256, turn.rounds)


def test_a_write_makes_its_folder_again_for_its_owner_alone(tmp_path):
    files.write(tmp_path / "gone/user/entry", torch.zeros(3, dtype=torch.uint8))
    assert stat.S_IMODE((tmp_path / "gone/user").stat().st_mode) == 0o700


def test_no_tier_lets_a_prefix_cross_tenants(config):
    config = replace(config, num_gpu_blocks_override=8, prefix_snapshots=3)
    engine = Engine(config)
    on_device = [ask(engine, PROMPT, tenant=tenant) for tenant in ("a", "a", "b")]
    ask(engine, random_prompt(500, 1))
    on_host = [ask(engine, PROMPT, **who) for who in ({"tenant": "a"}, {"tenant": "c"}, {"cache_salt": "a"}, {})]
    engine._executor.workers.flush()
    on_disk = [served(config, PROMPT, tenant=tenant) for tenant in ("a", "d")]
    for own, *others in (on_device[1:], on_host, on_disk):
        assert own.cached == 192 and {(turn.cached, turn.reuse.parted_at) for turn in others} == {(0, 0)}
    assert (on_host[0].reuse.from_host, on_disk[0].reuse.from_disk) == (192, 192)


def test_entries_are_tied_to_the_salt(config):
    assert [served(config, PROMPT, cache_salt=salt).cached for salt in "aba"] == [0, 0, 192]


def test_a_full_disk_is_a_warning(config, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(files, "_header", full)
    config = replace(config, host_cache_gb=0, num_gpu_blocks_override=5)
    turn = served(config, PROMPT, random_prompt(300, 1), PROMPT)
    assert turn.rounds == served(replace(config, disk_cache_dir=None), PROMPT).rounds
    assert not entries(config) and "No space left" in caplog.text


def test_the_cap_holds_and_only_our_own_files_are_erased(config):
    def size():
        return sum(path.stat().st_size for path in entries(config, "[ps]-*"))

    served(config, PROMPT)
    one = size()
    (notes := entries(config)[0].with_name("notes.txt")).write_text("mine")
    served(config, *(random_prompt(200, seed) for seed in range(1, 5)), random_prompt(400, 9))
    assert size() > 5 * one
    capped = replace(config, disk_cache_gb=2.5 * one / 2**30)
    assert served(capped, random_prompt(400, 9)).cached == 384  # the dearest to compute again
    served(replace(capped, dtype="bfloat16"), *(random_prompt(450, seed) for seed in range(10, 14)))
    assert one < size() <= 2.5 * one and notes.read_text() == "mine"


def test_the_files_of_another_number_of_ranks_are_erased_too(config):
    served(config, PROMPT)
    for path in entries(config, "*.rank0"):
        shutil.copy(path, path.with_suffix(".rank1"))
    assert {path.suffix for path in entries(config)} == {".rank0", ".rank1", ".drafter"}
    served(replace(config, disk_cache_gb=1e-6), PROMPT)
    assert not entries(config)


def killed_in_a_write(config):
    header = files._header

    def dying(path, data):
        if path.name.startswith("p-256-"):
            path.write_bytes(header(path, data) + b"half")
            os.kill(os.getpid(), signal.SIGKILL)
        return header(path, data)

    files._header = dying
    served(config, PROMPT + random_prompt(99))


def test_a_kill_during_a_write_loses_only_that_entry(config):
    served(config, PROMPT)
    child = multiprocessing.get_context("spawn").Process(target=killed_in_a_write, args=(config,))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and entries(config, "p-256-*")
    longer = PROMPT + random_prompt(99)
    turn = served(config, longer)
    assert (turn.cached, turn.rounds) == (192, served(replace(config, disk_cache_dir=None), longer).rounds)
    assert served(config, longer).cached == 256


@pytest.mark.parametrize("cut_off", [lambda path: path.write_bytes(b"half"), lambda path: path.unlink()])
def test_a_page_that_was_cut_off_is_written_again_though_nothing_read_it(config, cut_off):
    served(config, PROMPT)
    for snapshot in entries(config, "s-*"):
        snapshot.unlink()
    cut_off(entries(config, "p-192-*")[0])
    assert [served(config, PROMPT).cached for _ in range(2)] == [0, 192]


def test_a_folder_that_cannot_be_used_is_refused(config, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"disk_cache_dir is .*give a folder"):
        Engine(replace(config, disk_cache_dir=str(tmp_path / "file")))
    with pytest.raises(ConfigError, match=r"disk_cache_dir is .*absolute"):
        ServerConfig.from_mapping({"disk_cache_dir": "cache"})


def test_the_files_of_release_0_1_0_are_found(tmp_path, monkeypatch):
    """With random weights an entry is named after the models' paths, and not after their files' times."""
    monkeypatch.chdir(ROOT)
    pair = {"model": "tests/data/parity/target", "drafter": "tests/data/parity/drafter"}
    config = EngineConfig(**pair, load_format="dummy", device="cpu", disk_cache_dir=str(tmp_path))
    shutil.copytree("tests/data/release-0.1.0/disk-cache", config.disk_cache_folder)
    assert served(config, [1, 2, 3, 4, 5] * 13, count=1).reuse.from_disk == 64
