"""What tuning a plain drafter on long conversations gains on others, and costs on short prompts. It needs a GPU.

    python -m scripts.bench.long_tuning --train train_*.jsonl --evaluate eval_*.jsonl

The target answers training prompts greedily, as the turns of conversations of 4k to 8k tokens. No question is in two
conversations. `coppice train` tunes the drafter on the log of most of them, with no head. Trees of 32 nodes, with no
copies, are then replayed over the last turns of the rest, and over the evaluation prompts, with answers cut where they
begin to loop. Engine flags pass through.
"""

import argparse
import json
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean

from coppice import Engine, EngineConfig, Request, SamplingParams, generate
from coppice.bench.replay import before_loop
from coppice.text.conversation_log import ConversationLog, read_log
from coppice.text.messages import Message
from coppice.text.prompts import read_records
from coppice.text.tokenizer import Tokenizer
from coppice.train.config import TrainConfig
from coppice.train.run import train
from scripts.bench.harness import Parser, free_memory, report, working_folder
from scripts.bench.learning import Exam, answer_files, without_head

LONGEST_QUESTION = 1500  # characters
TURNS_MEASURED = 3  # at the end of each conversation, if they are long


@dataclass
class Chat:
    length: int  # it ends with the first prompt that is this long
    messages: list[Message] = field(default_factory=list)
    turns: list[tuple[list[int], list[int]]] = field(default_factory=list)  # each prompt, and its answer

    @property
    def is_over(self) -> bool:
        return bool(self.turns) and len(self.turns[-1][0]) >= self.length


def converse(config: EngineConfig, chats: list[Chat], questions: list[Message], sampling: SamplingParams) -> None:
    """`questions` are used up."""
    tokenizer = Tokenizer(config.tokenizer_source)
    engine = Engine(replace(config, speculation="off", drafter=None, enable_prefix_caching=True, host_cache_gb=0))
    while going := [chat for chat in chats if not chat.is_over]:
        if len(questions) < len(going):
            raise SystemExit("the training prompts ran out; give more, or lower --conversations")
        for chat in going:
            chat.messages.append(questions.pop())
        prompts = [tokenizer.encode_chat(chat.messages, [], "header") for chat in going]
        answers = generate(engine, prompts, sampling, config.max_num_seqs or 1)
        for chat, prompt, done in zip(going, prompts, answers, strict=True):
            chat.turns.append((prompt, done.token_ids))
            text = done.token_ids[:-1] if done.finish_reason == "stop" else done.token_ids
            chat.messages.append({"role": "assistant", "content": tokenizer.decode(text)})


def write_logs(flags: argparse.Namespace, config: EngineConfig, sampling: SamplingParams, folder: Path) -> None:
    chance = random.Random(0)
    asked = (record.turns()[0][-1] for path in flags.train for record in read_records(path))
    questions = [json.loads(text) for text in dict.fromkeys(map(json.dumps, asked)) if len(text) <= LONGEST_QUESTION]
    chance.shuffle(questions)
    chats = [Chat(chance.randint(*flags.lengths)) for _ in range(flags.unseen + flags.conversations)]
    converse(replace(config, max_num_seqs=len(chats)), chats, questions[: flags.prompts], sampling)
    last = [turn for chat in chats[: flags.unseen] for turn in chat.turns[-TURNS_MEASURED:]]
    by_log = {
        "unseen.jsonl": [(prompt, output) for prompt, output in last if len(prompt) >= flags.lengths[0]],
        "log.jsonl": [turn for chat in chats[flags.unseen :] for turn in chat.turns],
    }
    for name, turns in by_log.items():
        log = ConversationLog(str(folder / name))
        for prompt, output in turns:
            log.write(Request("", prompt, sampling), output)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--conversations", type=int, default=64, help="to train on")
    parser.add_argument("--unseen", type=int, default=20, help="conversations to evaluate on")
    parser.add_argument("--lengths", nargs=2, type=int, default=[4096, 7000], help="of the conversations' last prompts")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, help="by default that of `coppice train`")
    flags, config = parser.parse_for_training(steps=120, max_num_seqs=12, max_num_batched_tokens=8192)
    sampling = SamplingParams(max_tokens=flags.max_tokens, seed=0)
    with working_folder(flags.folder) as folder:
        if not (folder / "log.jsonl").exists():
            write_logs(flags, config, sampling, folder)
            free_memory()
        plain = without_head(config, folder / "plain")
        schedule = {name: getattr(flags, name) for name in ("steps", "max_minutes", "batch_size", "learning_rate")}
        settings = TrainConfig(model=config.model, drafter=plain, head="none", **schedule)
        with working_folder(None) as tuned:
            train(settings, [], [folder / "log.jsonl"], tuned)
            turns = (
                (one.prompt_token_ids, before_loop(one.output_token_ids)) for one in read_log(folder / "unseen.jsonl")
            )
            long = [(prompt, output, sampling) for prompt, output in turns if len(output) > 1]
            exam = Exam(config, {"long": long} | answer_files(config, flags.evaluate, flags.each, sampling))
            before, after = (exam.tokens_per_round(drafter, copies=False) for drafter in (plain, str(tuned)))
    for name in before:
        report(prompts=name, before=round(before[name], 3), after=round(after[name], 3))
    gains = {name: after[name] / before[name] for name in before}
    report(long_gain=round(gains.pop("long"), 3), short_gain=round(mean(gains.values()), 3))


if __name__ == "__main__":
    main()
