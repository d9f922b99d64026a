"""What workers and the engine tell each other outside of steps: at start-up, and while idle."""

from typing import NamedTuple


class MemoryReport(NamedTuple):
    """A worker's view of its device, once every worker has loaded."""

    device: str  # the same for workers that share one
    on_gpu: bool
    spare_bytes: int
    working_bytes: int  # what this worker's steps will take
    page_bytes: int
    unpackable_bytes: int = 0  # what it could use for unpacked copies of its weights


class CacheSize(NamedTuple):
    pages: int
    max_model_len: int
    unpacked_bytes: int = 0  # what each rank may take for those copies


class Learning(NamedTuple):
    """How far a drafter has come in learning its head."""

    has_work: bool = False  # another short step is due
    rounds: int = 0  # recorded so far
    heads: int = 0  # swapped in so far
    # Of a sample of recent rounds: the tokens that they gave, and those that plain DDTree would have.
    served_tokens: int = 0
    plain_tokens: int = 0
    tenants: frozenset[str] = frozenset()  # whose text the head in use has learnt from
    news: str = ""  # for the log
    warning: str = ""
