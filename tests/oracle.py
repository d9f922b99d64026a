"""An always-right drafter. A weak one accepts about a token a round, which hides most faults in verifying."""

import gc
import random

import torch

from coppice import Engine, SamplingParams, generate
from coppice.engine.executor import LocalExecutor
from coppice.pair import resolve
from coppice.workers.group import Workers
from coppice_kernels.layouts import CURSOR


class OracleWorkers(Workers):
    """Replaces each tree by one that holds the true continuation, with wrong branches mixed in unless it is a chain."""

    def know(self, texts):
        self.texts, self.fitting, self.heads, self.random = texts, {}, {}, random.Random(0)
        return self

    def submit(self, plan):
        self.fitting |= {admission.slot: self.texts for admission in plan.admissions}
        for slot, start, tokens, *_ in plan.spans:
            self.fitting[slot] = [text for text in self.fitting[slot] if text[start : start + len(tokens)] == tokens]
        trees = [self._tree(slot, plan.nodes) for slot in plan.tree_slots]
        tree = torch.tensor(trees, dtype=torch.int32, device=self.target.device).mT.contiguous() if trees else None
        result, features = self.target.step(plan, tree)
        if self.drafter:
            self.drafter.prepare_cache(plan)
        if self.drafter and features is not None:
            self.drafter.absorb(features)
        self.heads |= dict(enumerate(self.target.cursor[:, CURSOR.LENGTH].tolist()))
        return result

    def _tree(self, slot, size):
        pair, text = self.target.pair, next(iter(self.fitting.get(slot, [])), [])
        deepest = pair.speculation.path_width(size) - 1
        truth = (text[self.heads.get(slot, 0) + 1 :] + [0] * deepest)[:deepest]
        kinds = [True] * deepest + [False] * (size - 1 - deepest)
        self.random.shuffle(kinds)
        nodes, tip = [(0, 0, 0)], 0
        for true in kinds:
            parent = tip if true else self.random.choice([i for i, node in enumerate(nodes) if node[2] < deepest])
            depth = nodes[parent][2]
            # A wrong branch starts with a wrong token, and may go on with the true text.
            on_path = parent == tip or any(self._path(nodes, tip, parent))
            token = (
                truth[depth]
                if true or not on_path
                else (truth[depth] + self.random.randint(1, 9)) % pair.target.stack.vocab_size
            )
            tip = len(nodes) if true else tip
            nodes.append((token, parent, depth + 1))
        return nodes

    @staticmethod
    def _path(nodes, tip, wanted):
        while tip:
            tip = nodes[tip][1]
            yield tip == wanted


def oracle_engine(config, texts):
    """`texts` are whole sequences, prompt and output."""
    workers = OracleWorkers.load(resolve(config), with_drafter=False).know(texts)
    return Engine(config, _executor=LocalExecutor(workers))


def accepted_logits(config, prompt, drafts, count):
    """The greedy output, the logits that gave each of its tokens but the first, and the tokens of each round."""
    gc.collect()  # the spies of an earlier call keep its weights alive
    workers = OracleWorkers.load(resolve(config), with_drafter=False).know([prompt + drafts])
    target, draw, submit = workers.target, workers.target.draw_nodes, workers.submit
    seen, rows = torch.zeros(config.tree_nodes, target.pair.target.stack.vocab_size, device=target.device), []

    def spying_draw(hidden, *rest):
        seen.copy_(target.model.vocabulary.logits(target.ops, hidden))  # captured along with the round
        return draw(hidden, *rest)

    def spying_submit(plan):
        result = submit(plan)
        rows.extend(seen[outcome.path].cpu() for outcome in result() if outcome.path)
        return result

    target.draw_nodes, workers.submit = spying_draw, spying_submit
    engine = Engine(config, _executor=LocalExecutor(workers))
    (done,) = generate(engine, [prompt], SamplingParams(max_tokens=count, ignore_eos=True))
    return done.token_ids, torch.cat(rows), done.tokens_per_round
