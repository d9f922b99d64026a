"""Prompts with images give transformers' tokens, however they are cut, cached, drafted for or shared out."""

import json
import multiprocessing
import shutil
import struct
import threading
from concurrent.futures import wait
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import PIL.Image
import PIL.PngImagePlugin
import pytest
import torch
from safetensors.torch import load_file, save_file

from coppice import ConfigError, Engine, Request, RequestError, SamplingParams
from coppice.engine.executor import LocalExecutor
from coppice.models.shards import Ranks
from coppice.pair import resolve
from coppice.vision.files import MOST_IMAGE_BYTES, ImageReader
from coppice.vision.tower import Tower
from coppice.workers.group import Workers
from tests.checkpoints import IMAGE_END, IMAGE_START, IMAGE_TOKEN, random_prompt
from tests.conversations import ask
from tests.oracle import oracle_engine
from tests.pictures import picture, saved, transformers_answer
from tests.scores import transformers_scores

COUNT = 20
GREEDY = SamplingParams(max_tokens=COUNT, logprobs=0)
# A number is that much text, and a tuple is a picture's width, height and seed.
PROMPTS = {
    "three sizes": [5, (90, 41, 0), 3, (30, 100, 1), (200, 150, 2), 70],
    "starts and ends with one": [(5, 7, 3), 9, (64, 64, 4)],
    "one": [70, (80, 80, 5), 40],
    "another of that size": [70, (80, 80, 6), 40],
    "the same number of tokens": [70, (160, 40, 5), 40],
    "text": [30],
}


class Case(NamedTuple):
    request: Request
    tokens: list[int]
    logprobs: list[float]


@pytest.fixture(scope="module")
def seeing(tiny):
    return tiny("seeing-hybrid")


@pytest.fixture(scope="module")
def reader(seeing):
    return ImageReader(resolve(seeing.config()).vision())


@pytest.fixture(scope="module")
def cases(seeing, reader):
    made = {}
    for name, parts in PROMPTS.items():
        tokens, files = [], []
        for part in parts:
            if isinstance(part, int):
                tokens += [token % IMAGE_START for token in random_prompt(part)]
            else:
                tokens += [IMAGE_START, IMAGE_TOKEN, IMAGE_END]
                files.append(picture(*part))
        wanted_prompt, *answer = transformers_answer(seeing.oracle, tokens, files, COUNT)
        prompt, images = reader.place(tokens, [reader.read(file) for file in files])
        assert prompt == wanted_prompt
        made[name] = Case(Request(name, prompt, GREEDY, images=images), *answer)
    return made


def check(engine, *cases):
    """Run the cases together, hold each to transformers' answer, and give each one's deltas."""
    for case in cases:
        engine.add(case.request)
    deltas = {case.request.id: [] for case in cases}
    while engine.busy:
        for delta in engine.step():
            deltas[delta.request_id].append(delta)
    for case, own in zip(cases, deltas.values(), strict=True):
        assert [token for delta in own for token in delta.token_ids] == case.tokens, case.request.id
        assert [row.chosen for delta in own for row in delta.logprobs] == pytest.approx(case.logprobs, abs=2e-3)
    return list(deltas.values())


@pytest.mark.parametrize("speculation", ["off", "chain", "tree"])
def test_cold_and_warm(seeing, cases, speculation):
    engine = seeing.engine(speculation=speculation, tree_nodes=24 if speculation == "tree" else "auto")
    check(engine, *cases.values())
    for name, cached in (("three sizes", 256), ("starts and ends with one", 64), ("text", 0)):
        (deltas,) = check(engine, cases[name])  # the second resumes in the middle of an image
        assert deltas[0].cached_tokens == cached


def test_an_answer_about_an_image_is_reused_with_that_image_alone(seeing, reader):
    def turn(engine, seed, earlier=(), **options):
        tokens = [*[3] * 130, IMAGE_START, IMAGE_TOKEN, IMAGE_END]
        prompt, images = reader.place(tokens, [reader.read(picture(16, 16, seed))])
        return ask(engine, [*prompt, *earlier], 12, images=images, stable_tokens=64, **options)

    engine = seeing.engine()
    first = turn(engine, 0)
    ended = len(first.prompt) + 11
    assert ended < 192  # so the image begins in the page in which the answer ends
    for seed, cached in ((1, 64), (0, ended)):
        later = turn(engine, seed, [*first.answer, 5])
        assert (later.cached, later.rounds) == (
            cached,
            turn(engine, seed, [*first.answer, 5], cache_salt=str(seed)).rounds,
        )


def test_long_paths(seeing, cases):
    chosen = [cases["three sizes"], cases["text"], cases["one"]]
    engine = oracle_engine(seeing.config(), [case.request.prompt_token_ids + case.tokens for case in chosen])
    for deltas in check(engine, *chosen):
        assert [len(delta.token_ids) for delta in deltas] == [1, 16, 3]


def test_chunks_cut_through_images_and_each_is_encoded_once(seeing, cases, monkeypatch):
    encoded, forward = [], Tower.forward
    monkeypatch.setattr(Tower, "forward", lambda *given: encoded.append(given[1].digest) or forward(*given))
    engine = seeing.engine(max_num_batched_tokens=37)
    chosen = [cases["three sizes"], cases["starts and ends with one"]]
    check(engine, *chosen)
    assert encoded == [image.digest for case in chosen for image in case.request.images]
    check(engine, chosen[0])
    assert len(encoded) == 5  # a cached image is not encoded again


def test_an_image_is_encoded_once_though_a_prompt_with_others_passes_it(seeing, cases, monkeypatch):
    encoded, forward = [], Tower.forward
    monkeypatch.setattr(Tower, "forward", lambda *given: encoded.append(given[1].digest) or forward(*given))
    engine = seeing.engine(max_num_batched_tokens=90, speculation="off")
    engine._executor.lookahead = 0  # or a GPU would be past the image before the short prompt comes
    long, short = cases["three sizes"], cases["starts and ends with one"]
    engine.add(replace(long.request, id="long"))
    while len(encoded) < 2:  # a span has now ended inside its second image
        engine.step()
    engine.add(replace(short.request, id="short"))
    engine._admitter.prepare_next()
    wait(engine._admitter._preparing.sequence.patches.values())
    tokens = {"long": [], "short": []}
    while engine.busy:
        for delta in engine.step():
            tokens[delta.request_id] += delta.token_ids
    assert tokens == {"long": long.tokens, "short": short.tokens}
    assert len(encoded) == len(set(encoded)) == 5 and encoded[2] == short.request.images[0].digest


def test_streams_and_text_prompts_go_on_while_an_image_is_decoded(seeing, cases, monkeypatch):
    may_end, patches = threading.Event(), ImageReader.patches
    monkeypatch.setattr(ImageReader, "patches", lambda *given: may_end.wait(60) and patches(*given))
    engine = seeing.engine(speculation="off")
    tokens = {"one": [], "text": []}
    for name in tokens:
        engine.add(cases[name].request)
    while engine.busy:
        for delta in engine.step():
            tokens[delta.request_id] += delta.token_ids
            if delta.request_id == "text" and delta.finish_reason:
                assert not tokens["one"]
                may_end.set()
    assert may_end.is_set() and tokens == {name: cases[name].tokens for name in tokens}


def test_other_images_share_only_the_text_before_them(seeing, cases):
    engine = seeing.engine()
    alike = [cases[name] for name in ("one", "another of that size", "the same number of tokens")]
    assert len({tuple(case.request.prompt_token_ids) for case in alike}) == 1
    assert len({tuple(case.tokens) for case in alike}) == 3
    cached = [check(engine, case)[0][0].cached_tokens for case in alike * 2]
    assert cached == [0, 0, 64, 192, 192, 192]


@pytest.mark.parametrize("caching", [True, False])
def test_after_a_preemption(seeing, reader, caching):
    """Three prompts of 115 tokens get two pages each, and the two pages left cannot serve them all."""
    crowd = []
    for seed in range(3):
        tokens = [seed, IMAGE_START, IMAGE_TOKEN, IMAGE_END, *range(12)]
        file = picture(80, 80, seed)
        prompt, images = reader.place(tokens, [reader.read(file)])
        _, *answer = transformers_answer(seeing.oracle, tokens, [file], COUNT)
        crowd.append(Case(Request(str(seed), prompt, GREEDY, images=images), *answer))
    engine = seeing.engine(num_gpu_blocks_override=8, tree_nodes=2, enable_prefix_caching=caching)
    check(engine, *crowd)
    assert engine.counts()["preemptions"]


def test_a_resumed_answer_goes_on(seeing, cases):
    request, tokens, logprobs = cases["three sizes"]
    prompt = request.prompt_token_ids + tokens[:7]
    rest = replace(request, prompt_token_ids=prompt, resumed_tokens=7, sampling=replace(GREEDY, max_tokens=COUNT - 7))
    check(seeing.engine(), Case(rest, tokens[7:], logprobs[7:]))


def rank_main(config, rank, meeting_file, cases):
    torch.set_num_threads(1)
    cpu = torch.device("cpu")
    workers = Workers.load(resolve(config), cpu, Ranks.join(rank, 2, cpu, meeting_file, 120))
    _, (first, *_) = check(Engine(config, _executor=LocalExecutor(workers)), *cases)
    return workers.target.images.tower is not None, [row.chosen for row in first.prompt_logprobs]


def test_two_ranks_with_the_tower_on_the_last(seeing, cases, tmp_path):
    config = seeing.config(device="cpu", tensor_parallel_size=2, max_num_batched_tokens=100)
    scored = cases["text"]._replace(request=replace(cases["text"].request, score_prompt=True))
    wanted = pytest.approx(transformers_scores(seeing.oracle, scored.request.prompt_token_ids)[0], abs=2e-3)
    jobs = [(config, rank, str(tmp_path / "meet"), [cases["three sizes"], scored]) for rank in range(2)]
    multiprocessing.set_forkserver_preload([__name__])  # torch is then imported once, not by each rank
    with multiprocessing.get_context("forkserver").Pool(2) as pool:
        assert pool.starmap(rank_main, jobs, chunksize=1) == [(False, wanted), (True, wanted)]


def with_tensors(seeing, folder, change):
    shutil.copytree(seeing.folder, folder)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return {"model": str(folder)}


@pytest.mark.parametrize("reason", ["asked", "absent", "quantised"])
def test_text_is_served_with_no_tower(seeing, cases, tmp_path, caplog, reason):
    changes = {
        "absent": lambda tensors: {name: tensor for name, tensor in tensors.items() if "visual" not in name},
        "quantised": lambda tensors: tensors | {"model.visual.blocks.0.attn.qkv.weight_scale": torch.ones(1)},
    }
    if reason == "asked":
        engine = seeing.engine(language_model_only=True)
    else:
        engine = seeing.engine(**with_tensors(seeing, tmp_path / "copy", changes[reason]))
    assert ("serves text alone" in caplog.text) == (reason != "asked")
    assert engine._executor.workers.target.images.tower is None
    check(engine, cases["text"])
    with pytest.raises(RequestError, match="images: need a vision tower"):
        engine.add(cases["one"].request)


def test_a_tower_that_lacks_a_tensor_is_refused_by_name(seeing, tmp_path):
    lost = "model.visual.merger.norm.bias"
    settings = with_tensors(seeing, tmp_path / "copy", lambda tensors: {n: t for n, t in tensors.items() if n != lost})
    with pytest.raises(ConfigError, match=f"{lost} is missing.*language_model_only"):
        seeing.engine(**settings)


def test_images_must_lie_on_image_tokens(seeing, cases, reader):
    limits = seeing.engine(speculation="off").limits
    request = cases["three sizes"].request
    for images in (request.images[::-1], (replace(request.images[0], start=0),)):
        with pytest.raises(RequestError, match="do not lie on"):
            limits.check(replace(request, images=images))
    with pytest.raises(RequestError, match="1 image tokens for 3 images"):
        reader.place([IMAGE_TOKEN], request.images)


def test_the_processors_settings_are_found_and_capped(seeing, tmp_path):
    folder = shutil.copytree(seeing.folder, tmp_path / "copy")

    def areas(**settings):
        spec = resolve(seeing.config(model=str(folder), **settings)).vision()
        return spec.least_pixels, spec.most_pixels

    assert areas() == (256, 96 * 96) and areas(max_image_tokens=10) == (256, 640)
    (folder / "preprocessor_config.json").unlink()
    assert areas(max_image_tokens=65536) == (256 * 256, 65536 * 64)
    (folder / "processor_config.json").write_text(
        json.dumps({"image_processor": {"min_pixels": 99, "max_pixels": 999}})
    )
    assert areas() == (99, 999)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"])
def test_every_shape_gives_the_patches_that_its_grid_promises(reader, mode):
    for size in ((1, 1), (3, 1), (1, 3), (3, 3), (400, 2), (2, 400), (97, 131)):
        file = saved(PIL.Image.new(mode, size))
        image = reader.read(file)
        assert reader.patches(image).shape == (4 * image.tokens, 3, 16) and reader.measure(file) == image.tokens


def test_pictures_are_seen_as_a_viewer_shows_them(reader):
    def patches(file):
        return reader.patches(reader.read(file))

    clear, white = (saved(PIL.Image.new("RGBA", (16, 16), colour)) for colour in ((0, 0, 0, 0), "white"))
    assert np.array_equal(patches(clear), patches(white))
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    turned = reader.read(picture(64, 32, format="JPEG", exif=exif))
    assert (turned.rows, turned.columns) == (8, 4)
    assert all(reader.read(picture(64, 32, format=format)).columns == 8 for format in ("JPEG", "WEBP", "GIF"))


def test_sixteen_bit_grey_is_scaled(reader):
    levels = np.random.default_rng(0).integers(256, size=(16, 16), dtype=np.uint8)
    deep, plain = (reader.read(saved(PIL.Image.fromarray(grey))) for grey in (levels * np.uint16(257), levels))
    assert np.array_equal(reader.patches(deep), reader.patches(plain))


def test_metadata_that_a_viewer_passes_over_fails_no_picture(reader):
    notes = PIL.PngImagePlugin.PngInfo()
    notes.add_text("workflow", "a" * 2**21, zip=True)
    for metadata in ({"icc_profile": bytes(2**21)}, {"pnginfo": notes}):
        found = reader.patches(reader.read(picture(32, 16, **metadata)))
        assert np.array_equal(found, reader.patches(reader.read(picture(32, 16))))
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    turned = reader.read(picture(64, 32, format="JPEG", exif=exif))
    assert (turned.rows, turned.columns) == (8, 4)


def test_bad_files_are_refused_and_limits_come_before_decoding(reader):
    header = 100  # bytes, after which the pixels are missing
    for file, message in (
        (b"", "not an image"),
        (picture(8, 8, format="TIFF"), "not an image"),
        (picture(64, 64)[:header], "cannot be decoded"),
        (picture(8, 8) + bytes(MOST_IMAGE_BYTES), "bytes, and the limit"),
        (saved(PIL.Image.new("1", (8193, 8192)))[:header], "8193 by 8192 pixels"),
        (saved(PIL.Image.new("1", (14000, 14000)))[:header], "scale it down"),
        (picture(201, 1)[:header], "at most 200 times"),
    ):
        with pytest.raises(RequestError, match=f"shot: .*{message}"):
            reader.read(file, "shot")
