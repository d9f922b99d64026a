"""The DFlash drafter: a short Qwen3 stack whose context comes from the target's hidden states."""

from torch import Tensor, nn

from coppice_kernels import Ops

from ..weights.sources import Weights
from .decoder import Stack
from .drafter_spec import DrafterSpec
from .layers import Attention, Norm
from .linear import Linear, Part
from .shards import Ranks


class DFlash(nn.Module):
    def __init__(self, weights: Weights, spec: DrafterSpec) -> None:
        super().__init__()
        self.spec, hidden = spec, spec.stack.hidden_size
        self.fc = Linear.read(weights, Part("fc", (hidden, len(spec.taps) * hidden)))
        self.hidden_norm = Norm(weights, "hidden_norm", hidden, spec.stack.eps)
        self.stack = Stack(weights, "", spec.stack, Ranks())
        self.attentions = [layer.mixer for layer in self.stack.layers if isinstance(layer.mixer, Attention)]
        weights.refuse_unread()

    def context(self, ops: Ops, tapped: Tensor) -> list[Tensor]:
        """Each layer's keys and values for the tapped rows, before norm and rotation."""
        feature, _ = self.hidden_norm(ops, self.fc(tapped), None)
        return [attention.keys_and_values(feature) for attention in self.attentions]

    def stored(self) -> dict[str, Tensor]:
        """Every tensor under its name in z-lab's format."""
        return {
            name: tensor
            for module in self.modules()
            if isinstance(module, Linear | Norm)
            for name, tensor in module.stored()
        }
