"""Reading a value that is JSON or nearly so: models also write Python's literals, and mixtures of the two."""

import json
import re
from typing import Any, Self

_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_BRACKETS = {"(": "[", ")": "]"}
# A string's closing quote is optional here, so that an unclosed one is scanned only once.
_TOKEN = re.compile(
    r"""(?P<quote>["'])(?P<body>(?:\\.|(?!(?P=quote))[^\\])*+)(?P<closed>(?P=quote))?"""
    r"|(?P<word>[\w.+-]++)(?P<colon>\s*+:)?"
    r"|(?P<last_comma>,(?=\s*+[])}]))"
    r"|[()]",
    re.DOTALL,
)
_NUMBER = re.compile(r"[+-]?(?:(?P<whole>[0-9]++)|(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?)")
_NEEDS_A_LOOK = re.compile(r'\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|["\'\\/bfnrt])?|["\x00-\x1f]')


class Fraction(float):
    """A number that remembers how it was written, in case it was meant as a string: 3.10 is not 3.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def _escaped(found: re.Match[str]) -> str:
    text = found[0]
    if len(text) == 1:  # a quote, a control character, or a backslash that escapes nothing, as in a pattern's \d
        return json.dumps(text)[1:-1]
    if text == "\\'":
        return "'"
    return text.replace("\\x", "\\u00")


def string_body(text: str) -> str:
    """What stands between the quotes of a string, as JSON has it. Valid JSON is unchanged."""
    return _NEEDS_A_LOOK.sub(_escaped, text)


def _token_as_json(token: re.Match[str]) -> str:
    if token["quote"]:
        if not token["closed"]:
            raise ValueError("a string is not closed")
        return f'"{string_body(token["body"])}"'
    if word := token["word"]:
        if token["colon"]:
            return f'"{word}":'
        if number := _NUMBER.fullmatch(word):
            is_json = re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?", word)
            return word if is_json else repr(int(word) if number["whole"] else float(word))
        return _WORDS.get(word.lower(), word)
    return "" if token["last_comma"] else _BRACKETS[token[0]]


def _refuse(constant: str) -> None:
    """Python reads NaN and Infinity, which are not JSON."""
    raise ValueError(constant)


def read_json(text: str) -> Any:
    """Raises ValueError if the text is no JSON."""
    try:
        return json.loads(text, parse_float=Fraction, parse_constant=_refuse)
    except RecursionError:
        raise ValueError("the value is nested too deeply") from None


def read_literal(text: str) -> Any:
    """Also takes single quotes, True and None, tuples, bare keys and a last comma. Nothing is evaluated."""
    try:
        return read_json(text)
    except ValueError:
        return read_json(_TOKEN.sub(_token_as_json, text))
