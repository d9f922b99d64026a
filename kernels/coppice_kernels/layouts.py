"""The tensor layouts that operations share. Each numbered field has its name here, and is read by that name.

B is the number of sequences, N the nodes of each tree, R = B * N the rows, and P the longest path.

kv      [2, kv_heads, locations, head_dim]   keys, then values; or an `Int8Kv` of that shape
pages   [slots, max_pages]                   each slot's page ids

Position p of a sequence lies at the cache location `pages[slot, p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE`.

A class in capitals numbers the fields of one tensor, and its FIELDS is how many there are. Neighbouring fields that
are read together have a slice, because a slice is a view, where a list of fields would cost a copy.
"""

from typing import NamedTuple

from torch import Tensor

PAGE_SIZE = 64
NOWHERE = -1  # the cache location of a padding row
MOST_MATCHED = 16  # of a text's last tokens, when looking for an earlier copy of them
NARROW_TILE = 8  # choices in a tile of `Routes`, when each expert has few
DISCOURAGED = -1e9  # a logit that wins only where a mask leaves nothing else


def pages_for(tokens: int) -> int:
    """The pages that hold this many tokens."""
    return (tokens + PAGE_SIZE - 1) // PAGE_SIZE


class CURSOR:
    """cursor [slots, FIELDS]: how far each slot's sequence has come."""

    LENGTH = 0  # the tokens in the cache
    ANCHOR = 1  # the token sampled last, which is not in the cache yet
    TOKENS_LEFT = 2  # 0 once the sequence has ended
    FIELDS = 3
    LENGTH_AND_ANCHOR = slice(LENGTH, ANCHOR + 1)


class TREE:
    """tree [B, FIELDS, N]. Node 0 is the root and its own parent. Every other node comes after its parent."""

    TOKEN = 0
    PARENT = 1
    DEPTH = 2
    FIELDS = 3
    PARENT_AND_DEPTH = slice(PARENT, DEPTH + 1)


class SPAN:
    """spans [S, FIELDS]: the pieces of prompts in a prefill, whose rows lie end to end."""

    SLOT = 0
    START = 1  # the position of its first token
    FIRST_ROW = 2
    ROWS = 3
    FIELDS = 4


class PLACE:
    """places [FIELDS, rows]: where each committed row belongs.

    A row of features, which the target sends to the drafter, starts with the same fields. The bits of its tapped
    hidden states follow, so that one int32 tensor, and one copy, carries both.
    """

    POSITION = 0
    LOCATION = 1  # in the cache; NOWHERE for padding
    SLOT = 2
    LENGTH = 3  # the slot's, after the step
    ANCHOR = 4  # likewise
    TOKEN = 5
    USED = 6  # the fields from here on are zeros, which keep the hidden states aligned
    FIELDS = 8
    POSITION_AND_LOCATION = slice(POSITION, LOCATION + 1)
    LENGTH_AND_ANCHOR = slice(LENGTH, ANCHOR + 1)
    ALL = slice(0, FIELDS)  # of a row of features
    HIDDEN_STATES = slice(FIELDS, None)  # likewise


class REPORT:
    """report [B, 1 + 2P]: what the host reads of a step. The count, then P tokens, then P nodes of the path."""

    COUNT = 0  # how many of the tokens and of the nodes are real
    TOKENS = 1  # the first of them

    @staticmethod
    def fields(width: int) -> int:
        return REPORT.TOKENS + 2 * width

    @staticmethod
    def tokens(width: int) -> slice:
        return slice(REPORT.TOKENS, REPORT.TOKENS + width)

    @staticmethod
    def path(width: int) -> slice:
        return slice(REPORT.TOKENS + width, REPORT.fields(width))


class SAMPLING:
    """settings [rows, FIELDS] float32: how a token is drawn. The cutoffs apply in this order."""

    TEMPERATURE = 0  # 0 is greedy
    TOP_K = 1  # 0 is off
    TOP_P = 2  # 1 is off
    MIN_P = 3  # 0 is off
    FIELDS = 4


class ADJUSTMENT:
    """`Adjustments.settings` [slots, FIELDS] float32: what is done to the logits before the draw."""

    USES_TABLES = 0  # 1 if the slot's counts and bias apply
    PRESENCE_PENALTY = 1
    FREQUENCY_PENALTY = 2
    REPETITION_PENALTY = 3
    FIRST_STOP = 4  # the first position that a stop token may take
    MASKED = 5  # 1 if a mask of allowed tokens applies
    FIELDS = 6


class CLUE:
    """clues [B, depths, K, FIELDS] float32: what a head is told about each candidate token."""

    BEFORE = 0  # its log-probability at the depth before
    OWN = 1  # at its own depth
    NEXT = 2  # at the next
    NOISE = 3  # what the sampler will add to its logit
    FIELDS = 4


class OFFER:
    """offers [slots, FIELDS, depths]: the copy that each slot was last given, kept until the text shows its worth."""

    POSITION = 0  # where in the text the token would come; 0 if there was no copy
    TOKEN = 1
    KIND = 2  # its row of the tally
    FIELDS = 3


class MIXTURE:
    """mixture [..., FIELDS] float32: how a drafter's opinion of a node's children is mixed with an MTP head's."""

    DRAFTER = 0  # the weight of its log-probabilities
    HEAD = 1
    TRUST = 2  # how often the drafter's first child is true, as a share of how often it expects that
    FIELDS = 3
    WEIGHTS = slice(DRAFTER, HEAD + 1)
    UNLISTED_GAP = 1.0  # how far a token that the drafter did not list is taken to lie under all that it did
    LEAST_OPINION = -20.0  # under a node's best child
    STEEPEST = 4.0  # of what one token teaches a weight


class TALLY:
    """tally [KINDS, FIELDS]: how copied tokens have fared. A kind is `match * OPINIONS + opinion`.

    The match is 0 to 4 for a run of at least 1, 2, 4, 8 or 16 tokens. The opinion is how many of the whole numbers
    from -4 to 3 the drafter's log-odds for the token reach, or NO_OPINION where the drafter scored nothing.
    """

    TRIES = 0
    HITS = 1
    FIELDS = 2
    NO_OPINION = 9
    OPINIONS = 10
    KINDS = 5 * OPINIONS


class Choices(NamedTuple):
    """What a drafter offers for its trees, as `build_tree` takes it. Each is [B, states, K]."""

    scores: Tensor
    ids: Tensor
    below: Tensor


class Noise(NamedTuple):
    """What fixes the noise that `sample` will add to each sequence's logits. Each is [B]."""

    lengths: Tensor  # the anchor's position
    temperatures: Tensor
    seeds: Tensor


class TreeRows(NamedTuple):
    """A batch of trees laid out as rows."""

    tokens: Tensor  # [R]
    positions: Tensor  # [R]
    slots: Tensor  # [R]
    mask: Tensor  # [B, N, N] int8; 1 where the column is the row's node or an ancestor of it
    history: Tensor  # [R, conv_width - 1] rows of the nearest ancestors, oldest first; -k is k back in the slot's tail
    rotary: Tensor  # [R] the positions that RoPE takes, which are lower after an image


class Accepted(NamedTuple):
    """The path that each sequence keeps."""

    report: Tensor  # see REPORT
    path: Tensor  # [B, P] rows; the last one repeats past the count
    places: Tensor  # see PLACE; of the B * P rows, those past the count are padding


class Adjustments(NamedTuple):
    """What each slot does to its logits. The tables cover one rank's share of the vocabulary."""

    settings: Tensor  # see ADJUSTMENT
    counts: Tensor  # [slots, V] twice a token's count in the output, plus 1 if the prompt has it
    bias: Tensor  # [slots, V] float32
    stops: Tensor  # [slots, K], padded with -1


class History(NamedTuple):
    """The text so far of B sequences."""

    tokens: Tensor  # by cache location
    pages: Tensor
    slots: Tensor  # [B]
    lengths: Tensor  # [B]
    anchors: Tensor  # [B] the token at the length

    def at(self, positions: Tensor) -> Tensor:
        """The tokens at `positions` [B, P], or -1 where the text has none."""
        lengths = self.lengths[:, None]
        held = positions.minimum(lengths - 1).clamp(min=0)
        tokens = self.tokens[self.pages[self.slots[:, None], held // PAGE_SIZE] * PAGE_SIZE + held % PAGE_SIZE]
        return self.anchors[:, None].where(positions == lengths, tokens.where(positions == held, -1))


class Copy(NamedTuple):
    """What followed the latest longest earlier match of each text's end."""

    runs: Tensor  # [B] how many tokens match, up to MOST_MATCHED; 0 if the anchor has not occurred before
    tokens: Tensor  # [B, depths]; -1 where the run is 0


class Routes(NamedTuple):
    """Each row's k choices of expert. Choice j of row i is number i * k + j.

    The choices are also sorted by expert into tiles, so that a product has programs for the tiles and not for every
    expert. If b choices go to the experts before e, then e's tiles start at tile min(b, e + b // width). That leaves
    each expert enough of them, and needs no count but b.
    """

    experts: Tensor  # [R, k]
    weights: Tensor  # [R, k] float32
    tiles: Tensor  # [T, width] one expert's choices, rising, and then -1; some tiles hold none
    owners: Tensor  # [T] each tile's expert

    @staticmethod
    def tiles_shape(choices: int, experts: int) -> tuple[int, int]:
        """Only the longest and the shortest prefill are sure to run at start-up, so there are two widths."""
        width = NARROW_TILE if choices <= 12 * experts else 64
        return min(choices, experts + choices // width), width


class DeltaGates(NamedTuple):
    """What a Gated DeltaNet layer makes its decay and write strength from."""

    a: Tensor  # [R, value_heads]
    b: Tensor  # [R, value_heads], with the row stride of `a`
    a_log: Tensor  # [value_heads] float32
    dt_bias: Tensor  # [value_heads] float32


class DeltaStash(NamedTuple):
    """What verifying leaves for the commit. The commit takes all layers at once, on a leading axis."""

    keys: Tensor  # [rows, key_heads, key_dim]
    updates: Tensor  # [rows, value_heads, value_dim] float32
    decays: Tensor  # [rows, value_heads] float32; log-decay summed from the root, or as `walk_delta` says
