"""The form that a request requires of its answer, as a rule in llguidance's Lark syntax."""

import json
import re

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from coppice import RequestError
from coppice.text.calls.grammars import ANSWER_LAYOUT, json_rule, quoted
from coppice.text.calls.values import Values
from coppice.text.messages import Schema, Tool

from .conversation import AnswerForm

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
# GBNF is converted in this process, before any trial, in a time that can grow with its rules times its characters.
MOST_GBNF_CHARACTERS = 2**17
MOST_GBNF_WORK = 2**23


def as_json(schema: Schema, field: str) -> AnswerForm:
    def without_repeats(text: str) -> str:
        return Values(Tool(field, None, schema)).without_repeats(text)

    has_sets = '"uniqueItems": true' in json.dumps(schema)
    return AnswerForm(json_rule(schema, ANSWER_LAYOUT), field, without_repeats if has_sets else None)


def as_choice(choices: list[str], field: str) -> AnswerForm:
    return AnswerForm(" | ".join(map(quoted, choices)), field)


def as_regex(pattern: str, field: str) -> AnswerForm:
    """It must match the whole answer."""
    return AnswerForm(f"/{regex_to_lark(pattern, 'dw')}/", field)


def as_grammar(text: str, field: str) -> AnswerForm:
    """In Lark's syntax, or in GBNF, which llama.cpp and xgrammar take."""
    if rules := len(_GBNF_RULE.findall(text[: MOST_GBNF_CHARACTERS + 1])):
        if len(text) > MOST_GBNF_CHARACTERS or rules * len(text) > MOST_GBNF_WORK:
            limits = f"{MOST_GBNF_CHARACTERS} characters, or {MOST_GBNF_WORK} for its rules times its characters"
            raise RequestError(field, f"is GBNF of over {limits}; simplify it, or write it in Lark's syntax")
        try:
            text = gbnf_to_lark(text)
        except Exception as error:  # it raises the base class
            raise RequestError(field, f"is not valid GBNF: {error!s:.300}") from None
    return AnswerForm(f"%lark {{\n{text}\n}}", field)
