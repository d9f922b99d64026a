"""A prompt gets the ids that the model's release gives it, whichever class its config names."""

import json
import lzma
import shutil

import pytest
import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers, trainers

from coppice.text.tokenizer import Tokenizer
from tests.checkpoints import shared

TEXTS = ["नमस्ते, आप कैसे हैं? मुझे हिन्दी में उत्तर दीजिए।", "สวัสดีครับ วันนี้อากาศดีมาก", "It's  12 o'clock"]
WITH_MARKS = r" ?[\p{L}\p{M}]+|\s+|."


def split_by(rule):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(rule), "isolated"), as_bytes])


@pytest.mark.parametrize("files", ["release", "saved again", "vocab and merges"])
def test_the_releases_split_rule_is_kept(tmp_path, files):
    made = tokenizers.Tokenizer(models.BPE())
    made.pre_tokenizer, made.decoder = split_by(WITH_MARKS), decoders.ByteLevel()
    made.train_from_iterator(TEXTS, trainers.BpeTrainer(show_progress=False))
    wanted = [made.encode(text).ids for text in TEXTS]
    settings = {"tokenizer_class": "Qwen2Tokenizer"}
    if files != "release":
        settings["pretokenize_regex"] = WITH_MARKS
        made.pre_tokenizer = split_by(r" ?\p{L}+|\s+|.")
    if files == "vocab and merges":
        made.model.save(str(tmp_path))
    else:
        made.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert list(map(Tokenizer(str(tmp_path)).encode, TEXTS)) == wanted


@pytest.mark.slow
def test_qwens_own_vocabulary(tmp_path):
    source = shared("models/qwen3.6-tokenizer")
    (tmp_path / "tokenizer.json").write_bytes(lzma.decompress((source / "tokenizer.json.xz").read_bytes()))
    shutil.copy(source / "tokenizer_config.json", tmp_path)
    shutil.copy(shared("models/Qwen--Qwen3.6-27B.json"), tmp_path / "config.json")
    ours, release = Tokenizer(str(tmp_path)), tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for text in TEXTS:
        assert ours.encode(text) == release.encode(text).ids
        assert ours.encode_question(text) == release.encode(ours.chat.render([{"role": "user", "content": text}])).ids
