"""The largest logits of each row."""

from torch import Tensor


def top_k(logits: Tensor, k: int, temperatures: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The k largest of float32 logits [R, V] in falling order, their ids, and logsumexp(logits / temperature) [R].

    The results for a row of temperature 0 are undefined.
    """
    values, ids = logits.topk(k)
    scaled = logits if temperatures is None else logits / temperatures[:, None]
    return values, ids.int(), scaled.logsumexp(1)
