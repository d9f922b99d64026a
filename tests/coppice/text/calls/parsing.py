"""Feeding a model's output to the parser."""

import json

from coppice.text.calls.forms import FORMS
from coppice.text.calls.parser import Parser
from coppice.text.messages import Tool
from tests.scripted import SAVE

TOOLS = [Tool(**SAVE)]


def parse(chunks, form="xml", start="answer", tools=TOOLS, cut=False, one_call=False):
    """(reasoning, text, [(name, arguments)], whether the calls are whole)."""
    parser = Parser(start, FORMS[form], tools, one_call)
    for chunk in chunks:
        parser.feed(chunk)
    parser.end(cut)
    said, calls = {"reasoning": "", "text": ""}, []
    for kind, text in parser.pieces:
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        else:
            said[kind] += text
    return *said.values(), calls, parser.called


def arguments(text, form="xml", **options):
    *_, calls, called = result = parse([text], form, **options)
    assert called and result == parse(text, form, **options)
    return [json.loads(written) for _, written in calls]
