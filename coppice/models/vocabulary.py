"""The target's embedding and head, and the cheap copy of that head through which a drafter guesses."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coppice_kernels import Ops, ops_for
from coppice_kernels.packing import TILE, pack

from ..weights.quantise import to_int4, to_int8_rows
from ..weights.sources import Part, Weights
from .linear import Dense, Linear, PackedBlock, frozen, read_matrix
from .shards import Ranks
from .spec import TargetSpec

_RESCORED = 32
_ROWS_UNPACKED_AT_ONCE = 2**14


class CheapHead(nn.Module):
    """A head in about a quarter of the bytes. Every token is scored in int4, and the best few again in int8."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.rough = PackedBlock(pack(to_int4(matrix, TILE)))
        rows, scales = to_int8_rows(matrix)
        self.rows = frozen(rows.contiguous())
        self.scales = frozen(scales)
        self._rescored = min(_RESCORED, len(matrix))

    def read_bytes(self, rows: int) -> int:
        """What scoring this many rows reads."""
        rough = sum(tensor.nbytes for tensor in self.rough.packed.tensors)
        return rough + rows * self._rescored * self.rows.shape[1]

    def in_float32(self, ops: Ops, x: Tensor) -> Tensor:
        logits = self.rough.in_float32(ops, x)
        best = ops.top_k(logits, self._rescored)[1]
        ops.rescore(logits, x, self.rows, self.scales, best)
        return logits


def in_host_memory(table: Tensor) -> Tensor:
    """Where a GPU can still read its rows, with `ops.gather_rows`."""
    return torch.empty(table.shape, dtype=table.dtype, pin_memory=True).copy_(table) if table.is_cuda else table


def _shape(spec: TargetSpec) -> tuple[int, int]:
    return spec.stack.vocab_size, spec.stack.hidden_size


def _is_stored(weights: Weights, matrix: str) -> bool:
    return any(weights.has(f"{matrix}.{suffix}") for suffix in ("weight", "qweight", "weight_packed"))


def _read_embedding(weights: Weights, spec: TargetSpec, rows: slice) -> nn.Parameter:
    """Of two tied matrices, a checkpoint may store either."""
    name = "model.embed_tokens"
    if spec.tied and not _is_stored(weights, name) and _is_stored(weights, "lm_head"):
        name = "lm_head"
    whole = Part(name, _shape(spec), rows, delicate=True)
    if not spec.quantisation or not _is_stored(weights, name):
        return frozen(read_matrix(weights, whole))
    # It may be quantised. Rows are looked up in the model's dtype, and unpacking all at once takes several copies.
    first, end = whole.slices[0].start, whole.slices[0].stop
    table = torch.empty(end - first, whole.shape[1], device=weights.device, dtype=weights.dtype)
    for start in range(first, end, _ROWS_UNPACKED_AT_ONCE):
        stop = min(start + _ROWS_UNPACKED_AT_ONCE, end)
        table[start - first : stop - first] = read_matrix(weights, whole._replace(rows=slice(start, stop)))
    return frozen(table)


def _head_is_embedding(weights: Weights, spec: TargetSpec, embedding: Tensor, rows: slice) -> bool:
    """As in transformers, a stored head that differs from the embedding is used, whatever tie_word_embeddings says."""
    if not spec.tied:
        return False
    if not _is_stored(weights, "lm_head"):
        return True
    head = weights.matrix(Part("lm_head", _shape(spec), rows, delicate=True))
    return isinstance(head, Tensor) and (head.is_meta or torch.equal(head, embedding))


class Vocabulary(nn.Module):
    """Each rank has the rows of an equal share of the tokens."""

    def __init__(self, embedding: nn.Parameter, head: Linear | CheapHead, ranks: Ranks) -> None:
        super().__init__()
        self.embedding = embedding
        self.head = head
        self._ranks = ranks
        self._on_host: Tensor | None = None

    @classmethod
    def empty(cls) -> "Vocabulary":
        """For a drafter that looks up no token."""
        return cls(frozen(torch.empty(0)), Linear([]), Ranks())

    @classmethod
    def read(cls, weights: Weights, spec: TargetSpec, ranks: Ranks) -> "Vocabulary":
        mine = ranks.share(spec.stack.vocab_size)
        embedding = _read_embedding(weights, spec, mine)
        if _head_is_embedding(weights, spec, embedding, mine):
            return cls(embedding, Linear([Dense(embedding, keep_rows=True)]), ranks)
        head = Part("lm_head", _shape(spec), mine, delicate=True)
        return cls(embedding, Linear.read(weights, head, keep_rows=True), ranks)

    @classmethod
    def with_cheap_head(cls, weights: Weights, spec: TargetSpec, shared: "Vocabulary | None") -> "Vocabulary":
        """For a drafter. It reads an embedding of its own unless it can share the target's."""
        embedding = shared.embedding if shared else _read_embedding(weights, spec, slice(None))
        matrix = embedding.data
        if not _head_is_embedding(weights, spec, embedding, slice(None)):
            matrix = read_matrix(weights, Part("lm_head", _shape(spec), delicate=True))
        return cls(embedding, CheapHead(matrix), Ranks())

    def move_embedding_to_host(self) -> None:
        """For a drafter's own copy: it looks up few rows, which a GPU can read over its link."""
        self._on_host = in_host_memory(self.embedding.data)
        self.embedding = frozen(self.embedding.data[:0].clone())

    @property
    def is_on_host(self) -> bool:
        return self._on_host is not None

    def head_matrix(self) -> Tensor:
        """The exact head, in the model's dtype. That takes memory only if the head is packed."""
        assert isinstance(self.head, Linear)
        return self.head.matrix().to(self.embedding.dtype)

    def keep_outputs(self) -> None:
        """Make `output_rows` and `outputs` work."""
        if isinstance(self.head, Linear):
            matrix = self.head_matrix()
            self._outputs = matrix if isinstance(matrix, nn.Parameter) else frozen(matrix)  # counted as a weight

    def output_rows(self) -> tuple[Tensor, Tensor | None]:
        """The head as a plain matrix, and a scale for each row if that is in int8."""
        return (self.head.rows, self.head.scales) if isinstance(self.head, CheapHead) else (self._outputs, None)

    def outputs(self, tokens: Tensor) -> Tensor:
        """The head's rows for these tokens."""
        rows, scales = self.output_rows()
        picked = F.embedding(tokens, rows)
        return picked if scales is None else (picked * scales[tokens, None]).to(self.embedding.dtype)

    def first_logits(self, ops: Ops, hidden: Tensor, count: int) -> Tensor:
        """Roughly, for the first tokens, which in a BPE vocabulary are the commonest. `count` is a multiple of TILE."""
        if not isinstance(self.head, CheapHead):
            return ops.dense_product(hidden, self._outputs[:count], torch.float32)
        whole = self.head.rough.packed
        assert whole.scales is not None
        strips = count // TILE
        first = whole._replace(
            outputs=min(count, whole.outputs), words=whole.words[:strips], scales=whole.scales[:strips]
        )
        return ops.packed_product(hidden, first, torch.float32)

    def embed(self, tokens: Tensor) -> Tensor:
        if self._on_host is not None:
            return ops_for(tokens.device).gather_rows(self._on_host, tokens)
        if self._ranks.size == 1:
            return F.embedding(tokens, self.embedding)
        each = len(self.embedding)
        is_mine = self._ranks.is_mine(tokens // each)
        return self._ranks.sum(F.embedding(tokens % each, self.embedding) * is_mine[:, None])

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        """This rank's share, in float32: bfloat16 spaces logits near 20 by 0.125, turning close calls into ties."""
        return self.head.in_float32(ops, hidden)
