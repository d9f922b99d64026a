"""Qwen3.5's and 3.6's form: within `<tool_call>`, `<function=NAME>` and a `<parameter=KEY>` for each value."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ...messages import Schema, Tool
from ..form import CALL, CALL_END, CALL_STEM, Form, as_spelt
from ..grammars import ANY, Grammar, quoted, without
from ..parameters import branches, properties, types
from ..reader import Reading, Sink
from ..schemas import enforceable
from ..values import Options, allows_empty_string

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"
FUNCTION_STEM = FUNCTION_END.removesuffix(">")
PARAMETER_STEM = "</param"
_CALL_START = re.compile(rf"{CALL}\s*({FUNCTION}|{{)")
Kind = Literal["parameter", "parameter end", "function end", "call end", "text"]
_OPENING_FUNCTION = FUNCTION.removesuffix("=")
_OPENING_PARAMETER = "<parameter"
_KINDS: dict[str, Kind] = {
    _OPENING_PARAMETER: "parameter",
    PARAMETER_STEM: "parameter end",
    FUNCTION_STEM: "function end",
    CALL_STEM: "call end",
}
_ENDS = ("function end", "call end")
_INSIDE_TAG = re.compile(r"[^<>\n]*")
_ELEMENT_NAME = re.compile(r"\w{1,64}")
_NAMING = re.compile(r"(?:\s++name)?\s*+=(.+)")


class Tag(NamedTuple):
    kind: Kind  # text, if it only began like a tag
    text: str  # all that was read
    key: str = ""  # a parameter's


def _drop(text: str) -> None:
    pass


def _raw_string(schema: Schema, raw: str) -> str:
    """A string as the XML form writes it, with no quotes or escapes."""
    if isinstance(schema.get("enum"), list):
        return " | ".join(map(quoted, schema["enum"]))
    terms = [raw]
    if "minLength" in schema or "maxLength" in schema:
        least = schema["minLength"] if type(schema.get("minLength")) is int else 0
        most = schema["maxLength"] if type(schema.get("maxLength")) is int else ""
        terms.append(f"/(?s:.{{{least},{most}}})/")
    parts = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
    patterns = (part.get("pattern") for part in (schema, *parts))
    for pattern in (pattern for pattern in patterns if isinstance(pattern, str)):
        from llguidance import regex_to_lark  # only a server needs it

        # A schema's pattern may match anywhere, unless it is anchored.
        anchored_at_start = pattern.startswith("^")
        anchored_at_end = pattern.endswith("$") and not pattern.endswith("\\$")
        inner = pattern.removeprefix("^")
        if anchored_at_end:
            inner = inner.removesuffix("$")
        before = "" if anchored_at_start else ANY
        after = "" if anchored_at_end else ANY
        terms.append(f"({before} /(?:{regex_to_lark(inner, 'dw')})/ {after})")
    return " & ".join(terms)


def _call_rule(grammar: Grammar, tool: Tool) -> str:
    shapes = []
    for shape in branches(tool.parameters, tool.parameters):
        listed = shape.get("required")
        names = listed if isinstance(listed, list) else []
        required = dict.fromkeys(name for name in names if isinstance(name, str))
        declared = properties(shape)
        items = [
            _parameter_rule(grammar, tool, key, declared.get(key)) + ("" if key in required else "?")
            for key in dict.fromkeys([*declared, *required])
        ]
        shapes.append(" ".join([*items, quoted(FUNCTION_END + "\n")]))
    head = f"\n{FUNCTION}{tool.name}>\n"
    return f"{quoted(head)} ({' | '.join(shapes)})"


def _parameter_rule(grammar: Grammar, tool: Tool, key: str, schema: Any) -> str:
    head = quoted(f"{PARAMETER}{key}>\n")
    end = quoted(f"\n{PARAMETER_END}\n")
    raw = grammar.rule(without(PARAMETER, PARAMETER_END, FUNCTION_END), "RAW")
    found = list(branches(tool.parameters, schema))
    strings = [_raw_string(enforceable(branch), raw) for branch in found if branch.get("type", "string") == "string"]
    # A value and its closing tag are one lexeme, as the lexer would otherwise run past the value's end.
    values = [grammar.rule(f"({string}) {end}", "VALUE") for string in strings]
    takes_any_text = raw in strings  # which covers the JSON of every other type
    if not takes_any_text:
        others = (branch for branch in found if branch.get("type", "string") != "string")
        values += [f"{grammar.value(tool, branch)} {end}" for branch in others]
    return grammar.rule(f"{head} ({' | '.join(values)})")


class XmlForm(Form):
    OPENING = CALL
    HEAD = FUNCTION
    CLOSING = CALL_END
    TAGS = (CALL, CALL_END)
    OPENERS = (CALL, FUNCTION, as_spelt(CALL))

    @classmethod
    def is_shown_in(cls, text: str) -> bool:
        """The first call decides, since Hermes' form has the same outer tag."""
        start = _CALL_START.search(text)
        return start[1] == FUNCTION if start else CALL in text and FUNCTION in text

    @classmethod
    def written(cls, name: str, arguments: dict[str, Any]) -> str:
        texts = {key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for key, v in arguments.items()}
        parameters = "".join(f"{PARAMETER}{key}>\n{text}\n{PARAMETER_END}\n" for key, text in texts.items())
        return f"{CALL}\n{FUNCTION}{name}>\n{parameters}{FUNCTION_END}\n{CALL_END}"

    @classmethod
    def after_opening(cls, grammar: Grammar, tools: Sequence[Tool], several: bool) -> str:
        return cls._each_in_its_tags(grammar, " | ".join(_call_rule(grammar, tool) for tool in tools), several)

    def _name(self, start: str = "") -> Reading[tuple[str, str]]:
        """The rest of an opening tag: its name, or nothing if it has none, and the text that was read.

        Besides `=NAME>`, models write `="NAME">` and ` name="NAME">`, and forget the `>` at the end of the line.
        """
        inside = yield from self._reader.span(_INSIDE_TAG)
        end = yield from self._reader.take(">")
        naming = _NAMING.fullmatch(start + inside)
        name = naming[1].strip().strip("\"'") if naming else ""
        is_whole = end or (" " not in name and (yield from self._reader.peek()) == "\n")
        return name if is_whole else "", inside + (end or "")

    def _tag_after(self, mark: str) -> Reading[Tag]:
        """`mark` is the stem that was just read, with any line break before it."""
        kind = _KINDS.get(mark.removeprefix("\n"))
        if kind is None:  # a value's own closing tag, as in `</path>`
            return Tag("parameter end", mark)
        if kind == "parameter":
            key, text = yield from self._name()
            return Tag(kind if key else "text", mark + text, key)
        tail = yield from self._tail(mark)
        is_cut_off = not tail.endswith(">") and not (yield from self._reader.peek()) and self._reader.cut
        return Tag("text" if is_cut_off else kind, mark + tail)

    def _tag(self) -> Reading[Tag]:
        """The tag that comes next. If none does, it is of the kind text."""
        stem = yield from self._reader.take(*_KINDS)
        return (yield from self._tag_after(stem)) if stem else Tag("text", "")

    def _next_parameter_or_end(self) -> Reading[Tag | None]:
        while stem := (yield from self._reader.until(_drop, *_KINDS)):
            tag = yield from self._tag_after(stem)
            if tag.kind == "parameter" or tag.kind in _ENDS:
                return tag
        return None

    def read(self, opener: str) -> Reading[None]:
        reader = self._reader
        if opener == as_spelt(CALL):  # what it opens is quoted too
            yield from reader.span()
            yield from reader.take(FUNCTION)
            return
        has_outer_tag = opener == CALL
        if has_outer_tag:
            yield from self._skip_repeated_openers()
            if not (yield from reader.take(_OPENING_FUNCTION)):
                return
        name, _ = yield from self._name("" if has_outer_tag else "=")
        # Models do forget the outer tag. Without it, only the name of a known tool makes a call.
        if not name or not (has_outer_tag or name in self._tools):
            return
        yield from reader.span()
        first = yield from self._tag()
        if first.kind == "text":  # words follow, so the tag was only mentioned
            return
        self._begin(name)
        self._write("{")
        tag = (yield from self._next_parameter_or_end()) if first.kind == "parameter end" else first
        while tag and tag.kind == "parameter":
            tag = yield from self._argument(tag.key)
        if tag:
            self._write("}")
            self.unfinished = False
            if tag.kind == "function end":
                yield from self._close()

    def _argument(self, key: str) -> Reading[Tag | None]:
        """A string is passed on as it arrives. Any other value is held, since its type depends on all of it."""
        options = self._values.member(self._values.shapes, key)
        yield from self._reader.take("\n")
        if types(options) == {"string"}:
            return (yield from self._string(key, options))
        pieces: list[str] = []
        tag = yield from self._value(key, pieces.append)
        text = "".join(pieces)
        if tag and (text.strip() or allows_empty_string(options)):
            self._write_key(key)
            self._write(self._values.from_xml(text, options))
        elif tag:
            self._write_blank(key, options)
        return tag

    def _string(self, key: str, options: Options) -> Reading[Tag | None]:
        has_begun = False

        def write(text: str) -> None:
            nonlocal has_begun
            if not has_begun and (text or allows_empty_string(options)):
                has_begun = True
                self._write_key(key)
                self._write('"')
            self._write(json.dumps(text, ensure_ascii=False)[1:-1])

        tag = yield from self._value(key, write)
        if tag and has_begun:
            self._write('"')
        return tag

    def _value(self, key: str, sink: Sink) -> Reading[Tag | None]:
        """Passes a value to `sink`, and returns the tag that comes after it, or None if the output ends first."""
        marks = (PARAMETER_STEM, *(f"\n{stem}" for stem in _KINDS))
        # Models also close a value with its own name. That is the value's if it has opened such an element.
        own_element = f"<{key}"
        is_like_a_stem = _OPENING_PARAMETER.startswith(own_element) or own_element.startswith(_OPENING_PARAMETER)
        can_be_a_tag = _ELEMENT_NAME.fullmatch(key) and not is_like_a_stem
        own_marks = (f"\n</{key}>", f"</{key}>", own_element) if can_be_a_tag else ()
        while mark := (yield from self._reader.until(sink, *marks, *own_marks)):
            if mark == own_element:
                own_marks = ()
                sink(mark)
            elif ending := (yield from self._ending((yield from self._tag_after(mark)), sink)):
                return ending
        return None

    def _ending(self, tag: Tag, sink: Sink) -> Reading[Tag | None]:
        """What comes after the value, if `tag` ends it. If not, all that was read goes to `sink`.

        A closing tag is part of the value unless the call's next tag comes after it. If the model forgets the closing
        tag, the value ends with the call, or at a parameter that the tool has and the call still lacks.
        """
        reader = self._reader
        while tag.kind not in ("text", "parameter"):
            gap = yield from reader.span()
            if not (yield from reader.peek()):
                return tag._replace(kind="call end") if self._may_end_here() else None
            after = yield from self._tag()
            value_is_closed = tag.kind == "parameter end" and (after.kind == "parameter" or after.kind in _ENDS)
            call_is_closed = tag.kind == "function end" and after.kind == "call end" and tag.text.startswith("\n")
            if value_is_closed or call_is_closed:
                return after
            if after.kind == "text" and not (yield from reader.peek()):
                return None
            # The line break before a tag belongs to that tag.
            line_break = "\n" if gap.endswith("\n") else ""
            sink(tag.text + gap.removesuffix("\n"))
            tag = after._replace(text=line_break + after.text)
        is_due = tag.kind == "parameter" and tag.key not in self._keys and self._values.declares(tag.key)
        if is_due and tag.text.startswith("\n"):
            return tag
        if (yield from reader.peek()):
            sink(tag.text)
        return None

    def _may_end_here(self) -> bool:
        """Whether a call is whole though the output ends short of its last closing tags."""
        return not self._reader.cut and self._keys.issuperset(self._required)
