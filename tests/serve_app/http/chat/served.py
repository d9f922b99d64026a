"""A scripted server, and what its requests' grammars allow."""

from typing import NamedTuple

import numpy as np

from coppice.grammar import Constraint, vocabulary
from tests import scripted
from tests.scripted import CHAT, EOS, HELLO, RESPONSES, VOCABULARY


class Served(NamedTuple):
    script: scripted.Script
    client: object
    form: str

    def thought(self, text):
        return ("<think>\n" if self.form == "json" else "") + text

    def answer(self, text, **fields):
        return scripted.answer(self.script, self.client, text, **fields)

    def request(self, route=CHAT, **fields):
        reply = self.client.post(route, json=({} if route == RESPONSES else HELLO) | fields)
        assert reply.status_code == 200, reply.text
        return self.script.requests[-1]

    def constraint(self, **fields):
        sampling = self.request(**fields).sampling
        tokens = vocabulary(self.script.model, VOCABULARY, (EOS,))
        budget = sampling.thinking_token_budget
        return Constraint(tokens, sampling.grammar, sampling.reasoning_end, budget, sampling.call_marks)

    def allows(self, text, **fields):
        constraint = self.constraint(**fields)
        for token in [*self.script.encode(text), EOS]:
            if not allowed(constraint)[token]:
                return False
            constraint.advance([token])
        return True


def allowed(constraint):
    mask = np.full((1, VOCABULARY // 32), -1, np.int32)
    constraint.fill(mask, [0], [0])
    return np.unpackbits(mask.view(np.uint8), bitorder="little")
