"""transformers' vision tower, filled from our weights."""

import numpy as np
import torch
from torch import Tensor, nn

from ..devices import upload
from ..errors import ConfigError
from ..weights.sources import Weights
from .files import ImageReader
from .places import Image
from .spec import VisionSpec


def _fill(model: nn.Module, weights: Weights, prefix: str) -> None:
    for name, parameter in model.named_parameters():
        is_gain = "norm" in name and name.endswith(".weight")
        try:
            parameter.data.copy_(weights.read(prefix + name, tuple(parameter.shape), typical=float(is_gain)))
        except ConfigError as error:
            raise ConfigError(f"{error}, or set language_model_only to serve text alone") from None


def _as_product(convolution: nn.Conv3d) -> nn.Linear:
    """The same function, since its kernel covers a whole patch. cuDNN would plan anew for each size of image."""
    product = nn.Linear(1, 1, device="meta")
    product.weight = nn.Parameter(convolution.weight.data.flatten(1))
    product.bias = convolution.get_parameter("bias")
    return product


class Tower(nn.Module):
    def __init__(self, weights: Weights, spec: VisionSpec) -> None:
        from transformers import AutoModel
        from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5VisionConfig

        super().__init__()
        self._spec = spec
        self._device = weights.device
        self._dtype = weights.dtype
        self._black, white = torch.from_numpy(ImageReader(spec).levels())[..., None].to(weights.device)
        self._level = (white - self._black) / 255
        # The mixtures of experts have the same tower under another name.
        config = Qwen3_5VisionConfig(**{name: value for name, value in spec.tower.items() if name != "model_type"})
        with weights.device:
            self.model = AutoModel.from_config(config, dtype=weights.dtype, attn_implementation="sdpa").eval()
        _fill(self.model, weights, spec.prefix)
        self.model.patch_embed = _as_product(self.model.patch_embed.proj)
        self._patch_values = config.in_channels * spec.frames * spec.patch_size**2

    @property
    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters())

    @property
    def working_bytes(self) -> int:
        """An estimate for the largest image. Its peak is in attention, which turns queries and keys in float32."""
        patches = self._spec.most_tokens * self._spec.merge_size**2
        return patches * torch.float32.itemsize * (self._patch_values + 12 * self.model.config.hidden_size)

    def forward(self, image: Image, patches: np.ndarray) -> Tensor:
        """An embedding for each of its tokens, from `ImageReader.patches`."""
        values = (upload(self._device, torch.tensor(patches)) * self._level + self._black).to(self._dtype)
        frames = values[:, :, None].expand(-1, -1, self._spec.frames, -1)
        return self._encode(frames.flatten(1), image.rows, image.columns)

    def warm_up(self) -> None:
        """Encode a blank image of the most tokens, which shows at the start whether memory suffices."""
        tokens = self._spec.most_tokens
        shape = (tokens * self._spec.merge_size**2, self._patch_values)
        self._encode(torch.zeros(shape, dtype=self._dtype, device=self._device), 1, tokens)

    def _encode(self, patches: Tensor, rows: int, columns: int) -> Tensor:
        merge = self._spec.merge_size
        grid = torch.tensor([[1, rows * merge, columns * merge]], device=self._device)
        return self.model(patches, grid_thw=grid).pooler_output
