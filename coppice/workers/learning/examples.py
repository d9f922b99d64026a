"""What a head learns from: a round as the device records it, and a bounded store of its labelled rows."""

import numpy as np
import torch
from torch import Tensor

from coppice_kernels.layouts import CLUE, History

from ...devices import upload
from ...models.drafter_spec import DrafterSpec, HeadSpec
from ...models.heads import Evidence, Questions, examples


class Layout:
    """Hidden states are kept as the bits of bfloat16, which numpy lacks."""

    def __init__(self, spec: DrafterSpec, head: HeadSpec, window: int) -> None:
        """`window` is the most tokens that one round can add to a text."""
        self.depths = spec.depths
        self.window = window
        depths = spec.depths
        count = head.candidates
        width = spec.stack.hidden_size
        self.round = np.dtype(
            [
                ("length", "i4"),
                ("text", "i4", (window,)),  # its last tokens, up to the anchor
                ("temperatures", "f4"),
                ("hidden", "i2", (depths, width)),
                ("ids", "i4", (depths, count)),
                ("clues", "f4", (depths, count, CLUE.FIELDS)),
                ("rest", "f4", (depths,)),
                ("runs", "u1", (depths, count, count)),
            ],
            align=True,
        )
        # One depth of a round, given its true parent. The first fields are those of `Questions`.
        self.row = np.dtype(
            [
                ("hidden", "i2", (width,)),
                ("parents", "i4", (1,)),
                ("parent_clues", "f4", (1, CLUE.FIELDS)),
                ("temperatures", "f4"),
                ("ids", "i4", (count,)),
                ("clues", "f4", (count, CLUE.FIELDS)),
                ("rest", "f4"),
                ("runs", "i4", (1, count)),
                ("truth", "i8"),  # the true token's place among `ids`, or their count if it is not there
                ("depth", "i4"),
            ]
        )

    def pack(self, out: Tensor, hidden: Tensor, evidence: Evidence, history: History) -> None:
        """On the device: write each sequence's `round` to the bytes `out` [B, size]."""
        back = torch.arange(1 - self.window, 1, dtype=torch.int32, device=hidden.device)
        for name, dtype, values in (
            ("length", torch.int32, history.lengths),
            ("text", torch.int32, history.at(history.lengths[:, None] + back)),
            ("temperatures", torch.float32, evidence.temperatures),
            ("hidden", torch.bfloat16, hidden),
            ("ids", torch.int32, evidence.ids),
            ("clues", torch.float32, evidence.clues),
            ("rest", torch.float32, evidence.rest),
            ("runs", torch.uint8, evidence.runs),
        ):
            assert self.round.fields
            kind, offset, *_ = self.round.fields[name]
            out[:, offset : offset + kind.itemsize].view(dtype).copy_(values.reshape(len(out), -1))

    def label(self, recorded: np.void, following: list[int]) -> np.ndarray:
        """A row for each depth that a tree could have reached: up to the first whose token was no candidate."""

        def field(name: str) -> Tensor:
            return torch.from_numpy(np.array([recorded[name]]))

        labels = torch.tensor([(following + [-1] * self.depths)[: self.depths]])
        found = examples(field("hidden"), Evidence(*map(field, Evidence._fields)), field("text")[:, -1], labels)
        rows = np.zeros(self.depths, self.row)
        for name, values in found.questions._asdict().items():
            rows[name] = values[0].numpy()
        rows["truth"] = found.truths[0].numpy()
        rows["depth"] = np.arange(self.depths)
        return rows[found.reached[0].numpy()]


def on_device(rows: np.ndarray, device: torch.device, dtype: torch.dtype) -> tuple[Questions, Tensor, Tensor]:
    """Each row as a block of one depth; then the rows' truths and depths."""

    def field(name: str) -> Tensor:
        return upload(device, torch.from_numpy(rows[name].copy()))

    questions = Questions(*(field(name)[:, None] for name in Questions._fields))
    hidden = questions.hidden.view(torch.bfloat16).to(dtype)
    return questions._replace(hidden=hidden, temperatures=questions.temperatures[:, 0]), field("truth"), field("depth")


class Store:
    """The latest rows. Its memory is taken only as it fills."""

    def __init__(self, row: np.dtype, most_bytes: int) -> None:
        self._rows = np.empty(max(most_bytes // row.itemsize, 1), row)
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self._rows))

    def add(self, rows: np.ndarray) -> None:
        self._rows[(self.added + np.arange(len(rows))) % len(self._rows)] = rows
        self.added += len(rows)

    def at(self, ages: np.ndarray) -> np.ndarray:
        """The newest row has age 0."""
        return self._rows[(self.added - 1 - ages) % len(self._rows)]
