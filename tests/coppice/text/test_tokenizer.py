"""A prompt gets the ids that the model's release gives it, whichever class its config names."""

import base64
import json
import lzma
import random
import shutil
from operator import itemgetter

import pytest
import tiktoken
import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from coppice import ConfigError, Engine, EngineConfig
from coppice.cli import main
from coppice.grammar import vocabulary
from coppice.grammar.judge import judge_for
from coppice.text.tokenizer import Tokenizer
from coppice.weights.tokenizer_files import KIMI_SPLIT_RULE
from tests.checkpoints import PARITY, shared

TEXTS = ["नमस्ते, आप कैसे हैं? मुझे हिन्दी में उत्तर दीजिए।", "สวัสดีครับ วันนี้อากาศดีมาก", "It's  12 o'clock"]
ALPHABET = pre_tokenizers.ByteLevel.alphabet()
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


KIMI_TEXTS = [*TEXTS, "你好世界 hello's HTTPServer I'LL 12345\r\n\n  x", "漢字かな交じりAbc文。 \t🦙"]
KIMI_ADDED = {0: ("[BOS]", True), 2: ("<|im_end|>", True), 11: ("<|tool_calls_section_begin|>", False)}


@pytest.fixture
def kimi(tmp_path):
    """A folder laid out as Kimi-K2.5's is, and tiktoken's own encoding of it."""
    made = tokenizers.Tokenizer(models.BPE())
    made.pre_tokenizer = split_by(r"\s?\S+|\s+")  # so that the rule, and not the vocabulary, stops some merges
    made.train_from_iterator(KIMI_TEXTS, trainers.BpeTrainer(show_progress=False, initial_alphabet=ALPHABET))
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    ranks = {bytes(map(byte_of.get, word)): rank for word, rank in made.get_vocab().items()}
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in sorted(ranks.items(), key=itemgetter(1)))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {len(ranks) + at: {"content": text, "special": special} for at, (text, special) in KIMI_ADDED.items()}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": added,
        "additional_special_tokens": ["<|im_end|>"],
        "bos_token": "[BOS]",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text('{"model_type": "kimi_k25", "auto_map": {"AutoConfig": "remote.Config"}}')
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}<|im_end|>")
    for name in ("tokenization_kimi.py", "remote.py"):
        (tmp_path / name).write_text("raise SystemExit('remote code was run')")
    specials = {entry["content"]: token for token, entry in added.items()}
    return tmp_path, tiktoken.Encoding("kimi", pat_str=KIMI_SPLIT_RULE, mergeable_ranks=ranks, special_tokens=specials)


def test_kimis_ranks_give_tiktokens_ids_with_no_remote_code(kimi):
    folder, theirs = kimi
    ours, rng = Tokenizer(str(folder)), random.Random(0)
    for _ in range(200):
        pieces = (text[(at := rng.randrange(len(text))) : at + 12] for text in rng.choices(KIMI_TEXTS, k=3))
        text = rng.choice(["", "<|im_end|>", "<|tool_calls_section_begin|>"]).join(pieces)
        assert ours.encode(text) == theirs.encode(text, allowed_special="all"), text
        assert "".join(map(ours.decoder(), ours.encode(text))) == text.replace("<|im_end|>", "")
    assert ours.encode_question("a<|im_end|>") == [*theirs.encode_ordinary("a<|im_end|>"), *ours.encode("<|im_end|>")]

    size, end = theirs.n_vocab + 256, ours.added_id("<|im_end|>")
    grammar = f'start: <[{ours.added_id("<|tool_calls_section_begin|>")}]> "a"'
    assert judge_for(str(folder), size, (end,)).fault(grammar).result() is None
    assert vocabulary(str(folder), size, (end,)).tokenize_str(KIMI_TEXTS[3]) == theirs.encode(KIMI_TEXTS[3])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tiktoken.model", lambda text: text[: text.index("\n", 900) + 1], "does not end where"),
        ("tiktoken.model", lambda _: "version https://git-lfs.github.com/spec/v1", "cannot be read"),
        ("tokenizer_config.json", lambda text: text.replace("TikToken", "Other"), "split rule is not known"),
        ("tokenizer.json", lambda _: '{"model": ', "cannot be read"),
    ],
)
def test_a_tokenizer_that_cannot_be_trusted_is_refused(kimi, name, change, message):
    path = kimi[0] / name
    path.write_text(change(path.read_text() if path.exists() else ""))
    with pytest.raises(ConfigError, match=message):
        Tokenizer(str(kimi[0]))


def test_the_tokenizer_can_come_from_another_folder(tmp_path, capsys):
    model = shutil.copytree(PARITY / "target", tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    other = shutil.copytree(PARITY / "target", tmp_path / "other", ignore=shutil.ignore_patterns("[cgm]*"))
    command = ["generate", "--model", str(model), "--speculation", "off", "--max-tokens", "3", "b j e k l"]
    assert main([*command, "--tokenizer", str(other)]) == 0 and capsys.readouterr().out == "h b b\n"
    for flags, words in (([], "set tokenizer"), (["--tokenizer", str(tmp_path)], f"tokenizer is {tmp_path}, which")):
        assert main([*command, *flags]) == 2 and words in capsys.readouterr().err

    (other / "tokenizer_config.json").write_text('{"eos_token": "h"}')
    limits = Engine(EngineConfig(model=str(model), tokenizer=str(other), speculation="off")).limits
    assert Tokenizer(str(other)).encode("h")[0] in limits.eos_token_ids and limits.model == str(other)
