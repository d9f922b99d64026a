"""What tuning a plain drafter on long conversations gains on others, and costs on short prompts. It needs a GPU.

    python -m scripts.bench.long_tuning --train train_*.jsonl --evaluate eval_*.jsonl

The target answers training prompts greedily, as the turns of conversations of 4k to 8k tokens. No question is in two
conversations. `coppice train` tunes the drafter on the log of most of them, with no head. Trees of 32 nodes, with no
copies, are then replayed over the last turns of the rest, and over the evaluation prompts. Engine flags pass through.
"""

import json
import random
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean

from coppice import Engine, EngineConfig, Request, SamplingParams, generate
from coppice.text.conversation_log import ConversationLog
from coppice.text.messages import Message
from coppice.text.prompts import read_records
from coppice.text.tokenizer import Tokenizer
from coppice.train.config import TrainConfig
from coppice.train.run import train
from scripts.bench.harness import Parser, free_memory, report
from scripts.bench.learning import Exam, without_head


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


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--train", nargs="+", type=Path, required=True)
    parser.add_argument("--evaluate", nargs="+", type=Path, required=True)
    parser.add_argument("--conversations", type=int, default=224, help="to train on")
    parser.add_argument("--each", type=int, default=32, help="conversations, and prompts of each file, to evaluate on")
    parser.add_argument("--lengths", nargs=2, type=int, default=[4096, 7000], help="of the conversations' last prompts")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--max-tokens", type=int, default=256)
    flags, config = parser.parse_with_engine(max_num_seqs=256)
    chance = random.Random(0)
    asked = (record.turns()[0][-1] for path in flags.train for record in read_records(path))
    questions = list({json.dumps(question): question for question in asked}.values())
    chance.shuffle(questions)
    sampling = SamplingParams(max_tokens=flags.max_tokens, seed=0)
    chats = [Chat(chance.randint(*flags.lengths)) for _ in range(flags.each + flags.conversations)]
    converse(config, chats, questions, sampling)
    free_memory()
    with tempfile.TemporaryDirectory() as scratch:
        log, unseen, tuned = (Path(scratch, name) for name in ("log.jsonl", "long.jsonl", "tuned"))
        last_prompts = (chat.turns[-1][0] for chat in chats[: flags.each])
        unseen.write_text("".join(json.dumps({"prompt_token_ids": prompt}) + "\n" for prompt in last_prompts))
        writer = ConversationLog(str(log))
        for chat in chats[flags.each :]:
            for prompt, output in chat.turns:
                writer.write(Request("", prompt, sampling), output)
        plain = without_head(config, Path(scratch, "plain"))
        train(TrainConfig(model=config.model, drafter=plain, head="none", steps=flags.steps), [], [log], tuned)
        exam = Exam(replace(config, max_num_seqs=16), [unseen, *flags.evaluate], flags.each, sampling)
        before, after = (exam.tokens_per_round(drafter, copies=False) for drafter in (plain, str(tuned)))
    for name in before:
        report(prompts=name, before=round(before[name], 3), after=round(after[name], 3))
    gains = {name: after[name] / before[name] for name in before}
    report(long_gain=round(gains.pop(unseen.stem), 3), short_gain=round(mean(gains.values()), 3))


if __name__ == "__main__":
    main()
