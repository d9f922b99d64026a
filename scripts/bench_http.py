"""Streaming speed through HTTP, with the openai client.

    python scripts/bench_http.py URL eval_*.jsonl    tokens per second on the first 4 prompts of each file
    python scripts/bench_http.py URL                 milliseconds per round at 1k context, for random weights

A folder of shapes has no tokenizer; give_tokenizer.py makes one.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import httpx
from openai import OpenAI


def chat_speed(client: OpenAI, model: str, files: list[Path]) -> dict[str, Any]:
    def answer(messages: Any) -> int:
        *_, last = client.chat.completions.create(
            model=model,
            messages=messages,
            temperature=0,
            max_tokens=256,
            stream=True,
            stream_options={"include_usage": True},
        )
        assert last.usage
        return last.usage.completion_tokens

    conversations = [json.loads(line)["messages"] for file in files for line in file.read_text().splitlines()[:4]]
    answer([{"role": "user", "content": "Hello"}])
    began = time.perf_counter()
    tokens = sum(map(answer, conversations))
    return {"tokens": tokens, "tokens_per_second": round(tokens / (time.perf_counter() - began), 1)}


def round_time(client: OpenAI, model: str, url: str) -> dict[str, Any]:
    def rounds() -> int:
        return httpx.get(f"{url}/health").json()["rounds"]

    def stream(tokens: int) -> tuple[float, int]:
        before = rounds()
        chunks = client.completions.create(
            model=model,
            prompt=list(range(1024)),
            temperature=0,
            max_tokens=tokens,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        times = [time.perf_counter() for _ in chunks]
        return times[-1] - times[0], rounds() - before

    stream(8)
    seconds, count = stream(150)
    return {"rounds": count, "round_ms": round(seconds / count * 1e3, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("files", type=Path, nargs="*")
    flags = parser.parse_args()
    client = OpenAI(base_url=f"{flags.url}/v1", api_key="none")
    model = client.models.list().data[0].id
    print(json.dumps(chat_speed(client, model, flags.files) if flags.files else round_time(client, model, flags.url)))


if __name__ == "__main__":
    main()
