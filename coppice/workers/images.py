"""A target worker's part in images: their embeddings, and the rotary positions of the sequences that have any."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..models.shards import Ranks
from ..pair import Pair
from ..steps.plan import Admission, Span
from ..vision.places import Image, rotary_positions
from ..vision.tower import Tower


def _overlaps(image: Image, span: Span) -> bool:
    return image.start < span.end and span.start < image.end


class ImageEncoder:
    """Only the last rank holds the tower, because rank 0 shares its card with the drafter."""

    def __init__(self, pair: Pair, device: torch.device, dtype: torch.dtype, ranks: Ranks) -> None:
        self._ranks = ranks
        self._images: dict[int, tuple[Image, ...]] = {}  # by slot
        self._unfinished: dict[int, Tensor] = {}  # by slot: the embeddings of the image that its last span ended in
        self.tower = None
        self.working_bytes = 0  # what the largest images add to a prefill
        spec = pair.vision()
        if spec is None:
            return
        # Two images: one that a long prompt is in the middle of, and one of a short prompt that passes it.
        self.working_bytes = 2 * spec.most_tokens * pair.target.stack.hidden_size * dtype.itemsize
        if ranks.rank == ranks.size - 1:
            self.tower = Tower(pair.target_weights(device, dtype), spec)
            self.working_bytes += self.tower.working_bytes

    @property
    def weight_bytes(self) -> int:
        return self.tower.weight_bytes if self.tower else 0

    def admit(self, admission: Admission) -> None:
        self._images[admission.slot] = admission.images
        self._unfinished.pop(admission.slot, None)

    def shift_before(self, span: Span) -> int:
        """For a span that has no part of an image."""
        return sum(image.shift for image in self._images.get(span.slot, ()) if image.end <= span.start)

    def has_images(self, spans: Sequence[Span]) -> bool:
        return any(_overlaps(image, span) for span in spans for image in self._images.get(span.slot, ()))

    def rotary_positions(self, spans: Sequence[Span]) -> np.ndarray:
        """[AXES, rows] for spans that lie end to end."""
        each = [rotary_positions(self._images[span.slot], span.start, span.end) for span in spans]
        return np.concatenate(each, axis=1)

    def embed_into(self, spans: Sequence[Span], embedded: Tensor) -> None:
        """Overwrite the image tokens' rows of `embedded`. Every rank must call this."""
        first_row = 0
        for span in spans:
            rows = embedded[first_row : first_row + len(span.tokens)]
            first_row += len(rows)
            patches = iter(span.patches)
            for image in self._images[span.slot]:
                if not _overlaps(image, span):
                    continue
                whole = self._unfinished.pop(span.slot, None)
                if whole is None:
                    whole = self._encode(image, next(patches), embedded)
                if image.end > span.end:
                    self._unfinished[span.slot] = whole
                start = max(image.start, span.start)
                end = min(image.end, span.end)
                rows[start - span.start : end - span.start] = whole[start - image.start : end - image.start]

    def _encode(self, image: Image, patches: np.ndarray, like: Tensor) -> Tensor:
        own = self.tower(image, patches) if self.tower else like.new_zeros(image.tokens, like.shape[1])
        return self._ranks.sum(own)  # the other ranks add zeros
