"""Prompts for `doctor`, `bench` and `verify` when the user gives none: code, sums and chat, in about equal parts."""

import random

from ..weights.tokenizer_files import has_tokenizer
from .tokenizer import Tokenizer

QUESTIONS = (
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 3 hours. How far does it go in 7 hours? Show your steps.",
    "Explain how rain forms.",
    "Write a short letter to thank a neighbour for watering the plants.",
    "Write a bash script that counts the lines of each file in a folder.",
    "Apples cost 3 dollars a bag and pears 4. What do 5 bags of apples and 2 of pears cost?",
    "List five ways to sleep better.",
    "What is the difference between a stack and a queue?",
    "Write a Python class for a cache that drops its least recently used entry, with tests.",
    "Write an SQL query that finds each customer's three largest orders, and explain it.",
    "A tank fills in 6 hours and drains in 9. How long does it take to fill with the drain open?",
    "Plan a weekend of cheap meals for two people, with a shopping list.",
    "Write a JavaScript function that retries a failed fetch with growing delays.",
    "Solve 3x + 7 = 5x - 11, and check the answer.",
    "Why do the seasons differ between the two hemispheres?",
    "Write a story about a lighthouse keeper who is afraid of the dark.",
    "Write a C function that reverses a linked list in place.",
    "Two fair dice are rolled. What is the chance that their sum is at least 9? Show your steps.",
    "Compare renting a flat with buying one, in a table.",
    "Write a Dockerfile for a small Python web service, and say what each line does.",
    "Prove that the sum of the first n odd numbers is n squared.",
    "How do I find the commit that broke a test, with git?",
    "Write an email that asks a landlord to repair a leaking tap.",
    "A coat costs 120 euros after a discount of 25%. What did it cost before?",
)
_LARGEST_TOY_VOCABULARY = 1024


def can_spell(model: str, vocab_size: int) -> bool:
    return vocab_size > _LARGEST_TOY_VOCABULARY and has_tokenizer(model)


def sample_prompts(model: str, vocab_size: int, count: int = 8, chat_template: str | None = None) -> list[list[int]]:
    """A model that cannot spell the questions gets random tokens."""
    if can_spell(model, vocab_size):
        return list(map(Tokenizer(model, chat_template).encode_question, QUESTIONS[:count]))
    return [random.Random(seed).choices(range(vocab_size), k=8) for seed in range(count)]
