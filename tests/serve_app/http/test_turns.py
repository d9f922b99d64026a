"""A hybrid's prefix cache over the turns of a chat, through the routes."""

import shutil
import string

import tokenizers
from fastapi.testclient import TestClient
from transformers import PreTrainedTokenizerFast

from coppice.config import ServerConfig
from serve_app.http.api import create_app
from tests.scripted import CHAT, TEMPLATES
from tests.servers import InProcess


def spelling_tokenizer(folder):
    """A token for each character, few enough for the tiny models."""
    words = [*string.ascii_letters, *string.digits, *" \n.,:?", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, []))
    made.add_tokens(words[-4:])
    made.decoder = tokenizers.decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=made).save_pretrained(folder)


def test_a_turn_reuses_the_last_up_to_its_question_though_the_reasoning_is_stripped(hybrid, tmp_path):
    spelling_tokenizer(model := shutil.copytree(hybrid.folder, tmp_path / "model"))
    config = ServerConfig(model=str(model), chat_template=str(TEMPLATES["xml"]))
    with TestClient(create_app(config, InProcess(hybrid.engine()))) as client:

        def ask(messages, **fields):
            reply = client.post(CHAT, json={"messages": messages, "temperature": 0, "max_tokens": 12, **fields}).json()
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            return reply["choices"][0]["message"], reply["speculation"], cached

        messages, history = [{"role": "system", "content": "Be brief and kind. " * 30}], 0
        for turn in range(3):
            messages.append({"role": "user", "content": f"Question {turn}: " + "why? " * 15})
            message, rounds, cached = ask(messages)
            assert ask(messages, cache_salt=f"cold {turn}") == (message, rounds, 0) and message["reasoning"]
            assert history - 64 < cached <= history
            history = client.post("/tokenize", json={"messages": messages, "add_generation_prompt": False}).json()[
                "count"
            ]
            messages.append(message | {"content": "Because."})
            ask([{"role": "user", "content": f"A title for chat {turn}, please. " * 4}])


def test_a_long_tool_loop_does_not_evict_the_start_of_its_turn(hybrid, tmp_path):
    spelling_tokenizer(model := shutil.copytree(hybrid.folder, tmp_path / "model"))
    config = ServerConfig(model=str(model), chat_template=str(TEMPLATES["xml"]))
    with TestClient(create_app(config, InProcess(hybrid.engine(prefix_snapshots=3)))) as client:
        messages = [{"role": "user", "content": "Please fix it. " * 14}]

        def cached():
            reply = client.post(CHAT, json={"messages": messages, "max_tokens": 1}).json()
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert cached() == 0
        for step in range(4):
            call = {"id": f"c{step}", "type": "function", "function": {"name": "f", "arguments": "{}"}}
            messages.append({"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": f"c{step}", "content": "done"})
            latest = cached()
        messages.append({"role": "user", "content": "Thanks."})
        assert cached() == 192 < latest
