"""The optimisers with which drafters and heads are trained."""

import torch
from torch import Tensor, nn

_TABLES = ("situations", "run_scores", "pos_emb")
_ADAMW_RMS = 0.2  # of a typical AdamW update; Muon's are scaled to it, so that one rate serves both


class Float32Muon(torch.optim.Muon):
    """Torch's Muon multiplies in bfloat16, which many CPUs do a hundred times more slowly. Its state is the same."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            rate, momentum = group["lr"], group["momentum"]
            for matrix in group["params"]:
                if matrix.grad is None:
                    continue
                average = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
                average.lerp_(matrix.grad, 1 - momentum)
                direction = self._orthogonalised(matrix.grad.lerp(average, momentum).float())
                matrix.mul_(1 - rate * group["weight_decay"])
                matrix.sub_(direction, alpha=rate * _ADAMW_RMS * max(matrix.shape) ** 0.5)

    def _orthogonalised(self, matrix: Tensor) -> Tensor:
        """Newton-Schulz steps, which bring each singular value near 1."""
        if len(matrix) > matrix.shape[1]:
            return self._orthogonalised(matrix.T).T
        linear, cubic, quintic = self.defaults["ns_coefficients"]
        matrix = matrix / matrix.norm().clamp(min=self.defaults["eps"])
        for _ in range(self.defaults["ns_steps"]):
            square = matrix @ matrix.T
            matrix = linear * matrix + (cubic * square + quintic * square @ square) @ matrix
        return matrix


def make_optimisers(*models: nn.Module, weight_decay: float = 0.1) -> list[torch.optim.Optimizer]:
    """Muon for matrices, which alone decay, and AdamW for vectors and tables.

    Each has a group of parameters for each model, whose rate the caller sets.
    """
    for_muon, for_adamw = [], []
    for model in models:
        named = dict(model.named_parameters())
        matrices = {name for name, p in named.items() if p.ndim == 2 and not name.endswith(_TABLES)}
        for_muon.append({"params": [named[name] for name in sorted(matrices)]})
        for_adamw.append({"params": [p for name, p in named.items() if name not in matrices]})
    muon = Float32Muon if next(models[0].parameters()).is_cpu else torch.optim.Muon
    return [
        muon(for_muon, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(for_adamw, betas=(0.9, 0.95), weight_decay=0.0),
    ]
