"""Conversations whose turns share a prefix. Here a sequence is long from 32 tokens, and not from 4,096."""

import json
import logging
from itertools import chain

import numpy as np
import pytest
import torch

from coppice import ConfigError, Request, SamplingParams
from coppice.models.decoder import Target
from coppice.models.drafter_spec import read_drafter
from coppice.models.shards import Ranks
from coppice.pair import resolve
from coppice.text.conversation_log import ConversationLog
from coppice.text.tokenizer import Tokenizer
from coppice.train import batches, blocks, conversations, features, student
from coppice.train.answers import Answer
from coppice.train.batches import Pool
from coppice.train.config import LONGEST_CONVERSATION, TrainConfig
from coppice.train.conversations import read_conversations
from coppice.train.export import with_head
from coppice.train.prefixes import PrefixTree
from coppice.train.recording import Recording, record
from coppice.weights.writing import write_config
from tests.checkpoints import SMOL, random_prompt

CPU = torch.device("cpu")
TAPS = (0, 3)


@pytest.fixture
def short_spans(monkeypatch):
    monkeypatch.setattr(features, "LONGEST_SHORT", 32)
    monkeypatch.setattr(batches, "LONGEST_SHORT", 32)


def turns(seed):
    """The second extends the first. The third and fourth lack the reasoning of those before them."""
    text = random_prompt(110, seed)
    reasoning = random_prompt(9, seed + 100)
    sequences = [(text[:20] + reasoning, 20), (text[:20] + reasoning + text[:15], 35), (text[:70] + reasoning, 70)]
    return [Answer(np.array(tokens), length) for tokens, length in [*sequences, (text, 95)]]


@pytest.fixture
def pair(hybrid):
    return resolve(hybrid.config(device="cpu", drafter_quantization="none"))


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_has_one_row_for_each_distinct_prefix(seed):
    random = np.random.default_rng(seed)
    sequences = [random.choice([0, 1, 256], random.integers(1, 7)) for _ in range(12)]
    tree = PrefixTree(sequences)
    rows = {(tuple(tokens[: i + 1]), row) for tokens in sequences for i, row in enumerate(tree.rows_of(tokens))}
    assert sorted(row for _, row in rows) == list(range(tree.rows)) and len(dict(rows)) == tree.rows


def test_turns_that_extend_each_other_are_one_branch():
    text = np.arange(50)
    tree = PrefixTree([text[:30], text, text[:10], text[:30]])
    assert len(tree.branches) == 1 and tree.rows_of(text[:30]).tolist() == list(range(30))


def test_shared_and_recorded_features_are_each_answers_own(pair, short_spans, tmp_path):
    answers = turns(1) + turns(2)[:2]
    target = Target(pair.target_weights(CPU, torch.float32), pair.target, Ranks())
    wanted = features.tap(target, answers, TAPS)
    recording = Recording(tmp_path / "features", pair, TAPS, answers)

    def check(found):
        assert len(found.tapped) == recording.tree.rows < 0.7 * len(wanted)
        torch.testing.assert_close(found.tapped[np.concatenate(found.rows)], wanted, atol=1e-3, rtol=1e-3)

    check(features.LiveFeatures(target, TAPS)(answers))
    for kept in (0, 0.13, 0.55, 0.999):  # as a kill leaves the file
        recording.trim()
        recording.path.write_bytes(recording.path.read_bytes()[: int(kept * recording.nbytes)])
        record(recording)
        assert recording.path.stat().st_size == recording.nbytes
        check(recording.read(CPU, answers))
    assert recording.path.stat().st_mode & 0o077 == 0

    other = Recording(tmp_path / "features", pair, (1, 3), answers)
    record(other)
    assert list(other.path.parent.iterdir()) == [other.path] != [recording.path]


@pytest.mark.parametrize("head", ["full", "weaver"])
def test_the_gradient_is_the_same_however_the_work_is_split(hybrid, pair, short_spans, tmp_path, monkeypatch, head):
    config = TrainConfig(drafter=str(hybrid.drafter), head=head, head_rank=16)
    write_config(tmp_path, with_head(config, json.loads((hybrid.drafter / "config.json").read_text())))
    answers = turns(1)
    anchors = np.array([[answer.prompt_length, len(answer.tokens) - 2] for answer in answers])
    learner = student.Student(config, pair, read_drafter(tmp_path), CPU, answers)

    def gradients(*groups):
        learner.learning.zero_grad()
        losses = sum(learner.losses(answers[some], anchors[some], 10) for some in groups)
        return losses, {name: weight.grad for name, weight in learner.learning.named_parameters()}

    apart = gradients(*(slice(i, i + 1) for i in range(4)))
    assert all(gradient.any() for name, gradient in apart[1].items() if name.startswith("0."))
    torch.testing.assert_close(gradients(slice(4)), apart, atol=1e-4, rtol=1e-2)
    monkeypatch.setattr(student, "_CONTEXT_ROWS_AT_ONCE", 50)
    monkeypatch.setattr(blocks, "LONGEST_SHORT", 32)
    monkeypatch.setattr(student, "_MOST_ACTIVATION_BYTES", 1)
    torch.testing.assert_close(gradients(slice(4)), apart, atol=1e-4, rtol=1e-2)


def test_a_long_conversation_gives_its_answers_together_and_no_more_than_its_share():
    text = np.arange(65536)
    long = [[Answer(text[:end] + seed, end - 500) for end in range(8192, 65537, 8192)] for seed in range(3)]
    short = [[Answer(text[:600] + seed, 100)] for seed in range(10, 34)]  # as many answer tokens
    pool = Pool(long + short, batch_size=48, anchors=32, seed=0)
    drawn = [pool.draw(step) for step in range(200)]
    assert 0.42 < np.mean([len(answer.tokens) > 600 for batch in drawn for answer in batch.answers]) < 0.55
    for batch in drawn[:20]:
        for answer, anchors in zip(batch.answers, batch.anchors, strict=True):
            assert answer.prompt_length <= anchors.min() <= anchors.max() < len(answer.tokens) - 1
        passes = [numbers for part in range(2) for numbers in batch.passes(part, 2)]
        assert sorted(chain(*passes)) == list(range(48)) and len(passes) <= 6
        assert all(PrefixTree(batch.answers[i].tokens for i in one).rows <= LONGEST_CONVERSATION for one in passes)


def test_a_logs_turns_are_gathered_and_what_is_left_out_is_told(tmp_path, caplog):
    system, think = list(range(100, 12100)), [7, 8]
    log = ConversationLog(str(path := tmp_path / "log"))
    for prompt, output in [
        ([*system, 1, 1, 1, 1, *think], [20, 21, 22]),
        ([*system, 2, 2, 2, 2, *think], [30, 31]),
        ([*system, 1, 1, 1, 1, 22, 3, 3, *think], [23, 24, 25, 26]),
        ([*system, 2, 2, 2, 2, *think, 30, 31, 4], [32]),
        ([*system, 2, 2, 2, 2, *think, 30, 31, 4, 32, 5], [33, 34]),
    ]:
        log.write(Request("", prompt, SamplingParams(seed=1)), output)

    def first_tokens(longest):
        return [[a.tokens[a.prompt_length] for a in answers] for answers in read_conversations("", [path], longest)]

    with caplog.at_level(logging.INFO, "coppice"):
        assert first_tokens(LONGEST_CONVERSATION) == [[20, 23], [30, 33]]
        assert first_tokens(12011) == [[20, 23], [30]]
    assert caplog.messages == [
        f"{path}: using 4 of 5 answers, and 11 of their 12 tokens; 1 end at their first token",
        f"{path}: using 3 of 5 answers, and 7 of their 12 tokens; 1 end at their first token; 1 have prompts that "
        "leave no room in 12011 tokens; 1 are used only up to token 12011. All would fit with a max_model_len of 12013",
    ]


def test_logs_that_overlap_give_each_answer_once(tmp_path, caplog):
    for name, count in (("copy", 2), ("log", 3)):
        for number in range(count):
            ConversationLog(str(tmp_path / name)).write(Request("", [number] * 9, SamplingParams(seed=1)), [5, 6, 7])
    with caplog.at_level(logging.INFO, "coppice"):
        assert len(read_conversations("", [tmp_path / "copy", tmp_path / "log"], 11, limit=11)) == 3
    assert caplog.messages[1] == (
        f"{tmp_path}/log: using 1 of 3 answers, and 2 of their 3 distinct tokens; 2 repeat others; "
        "1 are used only up to token 11. The longest has 12 tokens, and the model's limit is 11"
    )


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(SMOL)


@pytest.fixture
def answers_in(tmp_path, tokenizer, monkeypatch):
    """Of chats whose turns are texts: an answer is in capitals."""
    monkeypatch.setattr(conversations, "Tokenizer", lambda _: tokenizer)

    def read(*chats):
        records = [[{"role": "assistant" if x.isupper() else "user", "content": x} for x in chat] for chat in chats]
        (tmp_path / "chats").write_text("\n".join(json.dumps({"messages": messages}) for messages in records))
        found = read_conversations(SMOL, [tmp_path / "chats"], 9999)
        return ["".join(tokenizer.decode(a.tokens[a.prompt_length :].tolist()).strip() for a in one) for one in found]

    return read


@pytest.mark.parametrize(
    ("chats", "wanted"),
    [
        (["aA", "xX", "aAbB", "xXyY", "aAbBcC"], ["ABC", "XY"]),  # one for each request
        (["aAbBcC", "aAbB", "aA"], ["ABC"]),
        (["aAbB", "aAcC", "aAdD"], ["AB", "C", "D"]),  # they share an example
        (["aA", "b", "HcC"], ["A", "C"]),  # one has no answer, and one opens with a greeting
    ],
)
def test_each_answer_of_saved_chats_is_in_one_conversation(answers_in, chats, wanted):
    assert answers_in(*chats) == wanted


def test_chats_with_no_answer_are_counted_or_if_all_are_so_refused(answers_in, caplog):
    with caplog.at_level(logging.INFO, "coppice"):
        answers_in("aA", "b", "c")
    assert caplog.messages[-1].endswith("; 2 chats have no assistant turn")
    with pytest.raises(ConfigError, match="give such a file as --prompts"):
        answers_in("b", "c")


def test_a_chat_is_not_encoded_again_for_each_turn(answers_in, tokenizer, monkeypatch):
    encode, texts = tokenizer._tokenizer.encode, []
    monkeypatch.setattr(tokenizer._tokenizer, "encode", lambda text, **more: texts.append(text) or encode(text, **more))
    answers_in(["the first question", "A", *"bBcCdD"])
    assert sum("the first question" in text for text in texts) == 1
