"""An executor that keeps tokens where the workers keep tensors, and checks every use of the cache."""

from coppice.steps.moves import Drop, Erase, Origin, Restore, Save, Shard, Snapshot
from coppice.steps.plan import StepPlan, TreeSegment
from coppice.steps.reports import CacheSize
from coppice.steps.results import Outcome
from coppice.workers.offload.storage import Storage
from coppice_kernels.layouts import PAGE_SIZE

MIB = 2**20


def next_token(tokens):
    return hash(tuple(tokens)) % 96


class Drawn(int):
    """A token of an answer, as against one of a prompt."""


class Simulator:
    """Keeps tokens in pages and reads them back, so that a page that is missing or shared changes the output.

    A restore lands at a random later time, and spoils its places until then. `loss` is the chance that a file is bad.
    """

    on_gpu = False
    restores_hang = False

    def __init__(self, pair, pages, lookahead, rng, loss=0):
        self.pair, self.size, self.lookahead, self.rng = pair, CacheSize(pages, pages * PAGE_SIZE), lookahead, rng
        self.memory, self.tables, self.slots, self.states, self.last = {}, {}, {}, {}, StepPlan()
        self.storage = Storage(pair.config, [Shard("rank0", MIB, 2 * MIB, "", Origin({}, False, []))])
        self.loss = loss
        self.host, self.disk, self.restore = {}, {}, None

    def submit(self, plan):
        for move in plan.moves:
            self.move(move)
        for a in plan.admissions:
            self.slots[a.slot], self.tables[a.slot] = {"left": a.tokens_left, "stops": a.stop_tokens}, []
            self.states[a.slot] = self.states[a.snapshot] if a.snapshot else ()
        for new in plan.new_pages:
            self.tables[new.slot][new.first :] = new.pages
        self.last = plan
        assert plan.segments == (*(TreeSegment(slot, plan.nodes) for slot in plan.tree_slots), *plan.spans)
        assert not any(span.snapshot for span in plan.spans[:-1])
        slots = [segment.slot for segment in plan.segments if segment.slot != self.pair.capacity.null_slot]
        assert len(set(slots)) == len(slots)
        outcomes = [*(self.verify(slot, plan.nodes) for slot in plan.tree_slots), *map(self.read, plan.spans)]
        return lambda: outcomes

    def read(self, span):
        assert span.start == self.slots[span.slot].setdefault("length", span.start)
        drawn = self.feed(span.slot, span.tokens, span.last)
        if self.pair.config.exact:
            assert span.start % PAGE_SIZE == 0 and Drawn not in map(type, self.text(span.slot))
        if span.snapshot:
            assert span.snapshot.later_tokens < len(span.tokens)
            self.states[span.snapshot.slot] = self.states[span.slot][: -span.snapshot.later_tokens or None]
        return Outcome([drawn] * span.last, [])

    def verify(self, slot, nodes):
        tokens = []
        for _ in range(self.rng.randint(1, self.pair.speculation.path_width(nodes))):
            if self.slots.get(slot, {}).get("left"):
                tokens.append(self.feed(slot, [self.slots[slot]["anchor"]], True))
        return Outcome(tokens, [])

    def feed(self, slot, tokens, spend):
        state, table = self.slots[slot], self.tables[slot]
        for token in tokens:
            page = self.memory.setdefault(table[state["length"] // PAGE_SIZE], [None] * PAGE_SIZE)
            page[state["length"] % PAGE_SIZE] = token
            state["length"] += 1
        text = self.text(slot)
        self.states[slot] += tuple(tokens)
        assert not self.pair.target.stack.delta or self.states[slot] == text
        state["anchor"] = Drawn(next_token(text))
        if spend:
            state["left"] = 0 if state["anchor"] in state["stops"] else state["left"] - 1
        return state["anchor"]

    def text(self, slot):
        cached = tuple(token for page in self.tables[slot] for token in self.memory.get(page, ()))
        return cached[: self.slots[slot]["length"]]

    def move(self, move):
        match move:
            case Snapshot():
                self.states[move.snapshot_slot] = self.states[move.slot]
            case Save():
                content = tuple((self.states if move.location.is_snapshot else self.memory)[move.location.number])
                if move.to_host:
                    self.host[move.name] = content
                if move.to_disk:
                    self.disk[move.name] = content if self.rng.random() >= self.loss else None
            case Drop():
                del self.host[move.name]
            case Erase():
                assert not move.unowned_endings
                for name in move.names:
                    del self.disk[name]
            case Restore():
                assert self.restore is None
                self.restore = move, {name: self.host.get(name) or self.disk[name] for name in move.locations}
                for location in move.locations.values():
                    self.put(location, [None] * PAGE_SIZE)

    def put(self, location, content):
        if location.is_snapshot:
            self.states[location.number] = tuple(content)
        else:
            self.memory[location.number] = list(content)

    def restored(self, number):
        move, contents = self.restore
        assert move.number == number
        if self.restores_hang or self.rng.random() < 0.7:
            return None
        self.restore = None
        for name, location in move.locations.items():
            self.put(location, contents[name] or [None] * PAGE_SIZE)
        return {name for name, content in contents.items() if content is None}
