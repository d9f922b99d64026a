"""The DFlash drafter: a short Qwen3 stack whose context comes from the target's hidden states."""

import torch
from torch import Tensor, nn

from coppice_kernels import Ops

from ..weights.sources import Part, Weights
from .decoder import Stack
from .drafter_spec import DrafterSpec
from .heads import ProductHead
from .layers import Attention, Norm
from .linear import Linear, frozen
from .shards import Ranks

# Training's inverse of d2t, and DSpark's estimate of acceptance, for which a tree has its own scores.
_NOT_FOR_SERVING = ("t2d", "confidence_head.")


class DFlash(nn.Module):
    """Some releases bring their own embedding, or their own output head for a part of the vocabulary."""

    def __init__(self, weights: Weights, spec: DrafterSpec) -> None:
        super().__init__()
        self.spec, hidden, vocab_size = spec, spec.stack.hidden_size, spec.stack.vocab_size
        self.fc = Linear.read(weights, Part("fc", (hidden, len(spec.taps) * hidden), delicate=True))
        self.hidden_norm = Norm(weights, "hidden_norm", hidden, spec.stack.eps)
        self.stack = Stack(weights, "", spec.stack, Ranks())
        self.attentions = [layer.mixer for layer in self.stack.layers if isinstance(layer.mixer, Attention)]
        self.product_head = ProductHead(weights, spec, spec.head) if spec.head and spec.head.kind != "parent" else None
        self.embedding, self.output, self.token_ids = None, None, None
        if weights.has("embed_tokens.weight"):
            self.embedding = frozen(weights.read("embed_tokens.weight", (vocab_size, hidden)))
        if spec.draft_vocab_size < vocab_size or weights.has("lm_head.weight"):
            head = Part("lm_head", (spec.draft_vocab_size, hidden), delicate=True)
            self.output = Linear.read(weights, head, keep_rows=True)
        if spec.draft_vocab_size < vocab_size or weights.has("d2t"):
            offsets = weights.read("d2t", (spec.draft_vocab_size,), exact=True)
            self.token_ids = (
                (offsets.int() + torch.arange(len(offsets), device=offsets.device)).clamp(0, vocab_size - 1).int()
            )
        weights.refuse_unread(spare=_NOT_FOR_SERVING)

    def context(self, ops: Ops, tapped: Tensor) -> list[Tensor]:
        """Each layer's keys and values for the tapped rows, before norm and rotation."""
        feature, _ = self.hidden_norm(ops, self.fc(ops, tapped), None)
        return [attention.keys_and_values(ops, feature) for attention in self.attentions]

    def predicting(self, hidden: Tensor) -> Tensor:
        """[blocks, depths, hidden_size]: of the stack's output, the rows that predict each depth."""
        return hidden.unflatten(0, (-1, self.spec.block_size))[:, -self.spec.depths :]

    def tokens(self, columns: Tensor) -> Tensor:
        """The target's ids for columns of the logits."""
        return columns if self.token_ids is None else self.token_ids[columns]

    def stored(self) -> dict[str, Tensor]:
        """A plain drafter's tensors, under their names in z-lab's format."""
        return {
            name: tensor
            for module in self.modules()
            if isinstance(module, Linear | Norm)
            for name, tensor in module.stored()
        }
