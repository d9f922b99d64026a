"""Looking up rows of a table."""

import torch.nn.functional as F
from torch import Tensor


def gather_rows(table: Tensor, ids: Tensor) -> Tensor:
    """[..., width] on the device of `ids`. For a GPU, the contiguous `table` may be in pinned host memory."""
    return F.embedding(ids.to(table.device), table).to(ids.device)
