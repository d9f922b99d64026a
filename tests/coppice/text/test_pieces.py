"""A conversation that is encoded in remembered pieces gets the tokens of its whole text."""

import json
import random

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers

from coppice.text.controls import MARK
from coppice.text.pieces import PieceCache
from coppice.text.tokenizer import Tokenizer

WORDS = ["a", "b", " ", "  ", "\n", "\u0301", "<", "s>", "<s>", "<e>", "<s>>", f"<{MARK}s>", "<w>"]
ADDED = {
    "plain": [],
    "one takes the space before it": [AddedToken("<w>", special=True, lstrip=True)],
    "one takes the space after it": [AddedToken("<w>", special=True, rstrip=True)],
    "one is only ever a whole word": [AddedToken("<w>", special=True, single_word=True)],
    "one runs into another": [AddedToken("a<", normalized=False)],
    "one begins with another": [AddedToken("<s>>", special=True, lstrip=True)],
}
SPLITS = {"bytes": pre_tokenizers.ByteLevel(), "metaspace": pre_tokenizers.Metaspace(prepend_scheme="first")}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("added", ADDED)
def test_pieces_give_the_tokens_of_the_whole(tmp_path, added, split):
    rng = random.Random(0)
    texts = ["".join(rng.choices(WORDS, k=rng.randint(0, 12))) for _ in range(300)]
    made = tokenizers.Tokenizer(models.BPE())
    made.normalizer, made.pre_tokenizer = normalizers.NFC(), SPLITS[split]
    made.train_from_iterator(
        [text.replace(MARK, "") for text in texts], trainers.BpeTrainer(vocab_size=40, show_progress=False)
    )
    made.add_special_tokens(["<s>", "<e>"])
    made.add_tokens(ADDED[added])
    made.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({}))
    tokenizer = Tokenizer(str(tmp_path))
    for text in texts:
        assert tokenizer.encode_rendered(text, "owner") == tokenizer.encode_rendered(text), text


def test_only_what_is_new_to_its_owner_is_encoded_and_the_oldest_is_forgotten(monkeypatch):
    monkeypatch.setattr("coppice.text.pieces._MOST_TOKENS", 400)
    encoded = []
    cache = PieceCache(lambda text: encoded.append(text) or list(text.encode()), ["<s>"])

    def new_pieces(text, owner):
        encoded.clear()
        assert cache.encode(text, owner) == list(text.encode())
        return encoded

    assert new_pieces("a<s>b", "one") == ["a", "<s>b"]
    assert new_pieces("a<s>b<s>c", "one") == ["<s>c"]
    assert new_pieces("a<s>b", "other") == ["a", "<s>b"]
    assert new_pieces("a<s>b<s>d<s>e", "one") == ["<s>d", "<s>e"]
    assert new_pieces("a<s>c", "one") == ["<s>c"]
