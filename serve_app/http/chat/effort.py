"""Telling a chat template whether to reason and how hard, in the words that it knows."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from coppice import RequestError
from coppice.text.chat import ChatRenderer
from coppice.text.controls import THINK, THINK_END

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_SWITCH = "enable_thinking"
_LIKELY_NAME = re.compile(r"\b(?!reasoning_effort)\w*(?:think|reason)\w*")
_QUESTION = {"role": "user", "content": "Hello"}


def _nearest(effort: str, known: list[str]) -> str:
    """Of two that are as near, the higher."""
    return min(reversed(known), key=lambda word: abs(EFFORTS.index(word) - EFFORTS.index(effort)))


class Switch(NamedTuple):
    """The variable by which a template turns reasoning on or off."""

    name: str
    on: bool = True  # the value that turns it on

    def set_to(self, thinks: bool) -> dict[str, bool]:
        return {self.name: thinks == self.on}


def _how_open(prompt: str) -> tuple[int, int]:
    """Greater for a prompt that leaves more room to reason."""
    return -prompt.count(THINK_END), prompt.count(THINK)


def _find_switch(renderer: ChatRenderer, defaults: dict[str, Any]) -> Switch | None:
    """Each variable with a likely name is tried both ways, to see whether it opens or closes the block."""
    if re.search(rf"\b{_USUAL_SWITCH}\b", renderer.source):
        return Switch(_USUAL_SWITCH)
    for name in dict.fromkeys(_LIKELY_NAME.findall(renderer.source)):
        with suppress(RequestError):
            on, off = (_how_open(renderer.render([_QUESTION], (), defaults | {name: value})) for value in (True, False))
            if on != off:
                return Switch(name, on > off)
    return None


class EffortWords:
    def __init__(self, renderer: ChatRenderer, default_variables: dict[str, Any]) -> None:
        self.switch = _find_switch(renderer, default_variables)
        self._defaults = self._with_switch(default_variables)
        thinking = default_variables | self._with_switch({_USUAL_SWITCH: True})
        self._known = [word for word in EFFORTS if renderer.accepts(thinking | {"reasoning_effort": word})]

    def _with_switch(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Clients use their usual model's name for the switch, so each sets this template's own too."""
        spellings = [*filter(None, [self.switch]), Switch(_USUAL_SWITCH), Switch("thinking")]
        for name, on in spellings:
            if isinstance(value := variables.get(name), bool):
                return variables | {_USUAL_SWITCH: value == on} | spellings[0].set_to(value == on)
        return variables

    def variables(self, thinking: bool | None, effort: str | None, own: dict[str, Any]) -> dict[str, Any]:
        """The request's `own` variables come first, then what its fields ask for, then the server's defaults."""
        effort = own["reasoning_effort"] if own.get("reasoning_effort") in EFFORTS else effort
        asked: dict[str, Any] = {"reasoning_effort": effort, _USUAL_SWITCH: effort != "none"} if effort else {}
        if thinking is not None:
            asked[_USUAL_SWITCH] = thinking
        variables = self._defaults | self._with_switch(asked) | self._with_switch(own)

        word = variables.get("reasoning_effort")
        levels = [known for known in self._known if known != "none"]
        if word in EFFORTS and word not in self._known:
            del variables["reasoning_effort"]
            the_switch_says_it = word == "none" and self.switch
            if levels and not the_switch_says_it:
                variables["reasoning_effort"] = _nearest(word, levels)
        return variables
