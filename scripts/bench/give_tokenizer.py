"""Gives a copy of a folder of shapes a byte-level tokenizer of its full size. Its one argument is the folder.

The words are random, so they share fewer prefixes than a real vocabulary's, which makes a grammar's masks no cheaper.
"""

import random
import string
import sys
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from coppice.models.target_spec import read_target


def give_tokenizer(folder: Path) -> None:
    draw, size = random.Random(0), read_target(folder).stack.vocab_size
    words = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    while len(words) < size:
        letters = string.ascii_lowercase if draw.random() < 0.97 else string.punctuation
        words["Ġ" * draw.randrange(2) + "".join(draw.choices(letters, k=draw.randint(2, 10)))] = None
    tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


if __name__ == "__main__":
    give_tokenizer(Path(sys.argv[1]))
