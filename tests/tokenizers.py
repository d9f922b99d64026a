"""Tokenizers and chat templates."""

from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from coppice.weights.hub import SMALL_FILES, fetch
from tests.checkpoints import SMOL, shared
from tests.scripted import TEMPLATES

WORDS = ["<|end|>", "true", "false", '{"', '":', "</", "think", *map(chr, range(33, 122))]
WORDS[WORDS.index("^")], WORDS[WORDS.index("`")] = "{", "}"
TOKENIZER = Tokenizer(models.BPE({word: i for i, word in enumerate(WORDS)}, []))
TOKENIZER.pre_tokenizer, TOKENIZER.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
TOKENIZER.add_special_tokens(WORDS[:1])


def source_of(name):
    path = TEMPLATES[name] if name in TEMPLATES else shared(f"models/Qwen--{name}.chat_template.jinja")
    return path.read_text()


@cache
def transformers_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(fetch("model", SMOL, SMALL_FILES))
