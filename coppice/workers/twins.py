"""How far one call of a kernel lies from the same call of its torch twin."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from coppice_kernels import Ops, reference
from coppice_kernels.int8_kv import Int8Kv
from coppice_kernels.packing import TILE, Packed

TOLERANCE = 0.1  # rounding gives up to 0.02 in 16 bits, and a wrong kernel about 1
_MOST_TWIN_WEIGHTS = 2**25  # of a larger matrix only the last outputs are compared, since a twin unpacks wastefully
Arguments = tuple[Any, ...]


def _copied(value: Any) -> Any:
    """Weights are only read, so they are shared."""
    if isinstance(value, nn.Parameter | Packed):
        return value
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, Int8Kv):
        return Int8Kv(value.words.clone(), value.scales.clone())
    if isinstance(value, tuple):
        return type(value)(*map(_copied, value)) if hasattr(value, "_fields") else tuple(map(_copied, value))
    return value


def tensors(value: Any) -> Iterator[Tensor]:
    """Those that a kernel may have written."""
    if isinstance(value, Int8Kv):
        yield value.decode(torch.float32)
    elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, tuple) and not isinstance(value, Packed):
        for part in value:
            yield from tensors(part)


def form(value: Any) -> Any:
    """What may decide a kernel's code and its tiling."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, Int8Kv):
        return form(value.words)
    if isinstance(value, Packed):  # each matrix has its own number of outliers
        return value.format, value.outputs, form((value.words, value.scales))
    return tuple(map(form, value)) if isinstance(value, tuple) else value


def _error(ours: Tensor, twin: Tensor) -> float:
    """The worst row's, as a share of its size."""
    if ours.shape != twin.shape or not twin.is_floating_point():
        return float(not torch.equal(ours, twin))
    if not twin.numel():
        return 0
    if not torch.equal(ours.isfinite(), twin.isfinite()):
        return 1
    ours, twin = (tensor.float().nan_to_num(0, 0, 0) for tensor in (ours, twin))
    size = twin.norm(dim=-1)
    return ((ours - twin).norm(dim=-1) / (size + size.mean() + 1e-20)).max().item()


def spread(shape: Sequence[int], device: torch.device) -> Tensor:
    """Logits with no two near each other, since a kernel and its twin may break a tie differently."""
    order = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device).argsort(dim=-1)
    return torch.special.ndtri(torch.linspace(1e-3, 1 - 1e-3, shape[-1])).to(device)[order]


def difference(ours: Any, theirs: Any) -> float:
    """Of two results with the same tensors."""
    return max(map(_error, tensors(ours), tensors(theirs)), default=0)


def _random_scores(like: Tensor, seed: int) -> Tensor:
    """Log-probabilities that fall along the last axis, with the same gaps for children that do not exist."""
    logits = 3 * torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))
    return logits.log_softmax(-1).sort(descending=True).values.to(like.device).where(like.isfinite(), like)


def _inputs_to_try(name: str, arguments: Arguments) -> list[Arguments]:
    """A kernel is right if it agrees on any of these.

    One that ranks numbers may settle a tie otherwise than its twin, and real scores have ties. Where it ranks sums of
    scores, even random ones can nearly tie, but not twice.
    """
    first, *others = arguments
    if name == "route":
        bias = others.pop(0)
        return [(spread(first.shape, first.device), None if bias is None else torch.zeros_like(bias), *others)]
    if name == "top_k":
        return [(4 * spread(first.shape, first.device), *others)]
    if name == "list_children":
        return [(first, spread(others[0].shape, others[0].device), *others[1:])]
    if name == "build_tree":
        return [(_random_scores(first, seed), *others) for seed in (0, 1)]
    if name == "add_copy_path":
        return [(first._replace(scores=_random_scores(first.scores, seed)), *others) for seed in (0, 1)]
    if name == "rescore":  # or the logits that it leaves alone would hide the others
        return [(torch.zeros_like(first), *others)]
    return [arguments]


def _both(
    ops: Ops, name: str, kernel: Callable[..., Any], twin: Callable[..., Any], arguments: Arguments
) -> tuple[Any, Any]:
    """What each gives, and what each writes."""
    if name == "packed_silu_mul":  # its halves cannot be cut, so it is held to the product
        return kernel(*arguments), reference.silu_mul(ops.packed_product(*arguments))
    if name == "packed_exchange":  # what comes back is the peer's, so this too is held to the product
        return kernel(*arguments)[0], ops.packed_product(*arguments[:2])
    if name in ("packed_product", "unpack"):
        weight = next(argument for argument in arguments if isinstance(argument, Packed))
        strip = max(weight.outputs - _MOST_TWIN_WEIGHTS // weight.inputs, 0) // TILE
        ours = kernel(*arguments)
        last_outputs = ours[strip * TILE :] if name == "unpack" else ours[:, strip * TILE :]
        return last_outputs, twin(*(weight.from_strip(strip) if a is weight else a for a in arguments))
    if name in ("gather_rows", "tree_attention"):  # they write nothing, and what they read can be too large to copy
        return kernel(*arguments), twin(*arguments)
    for_kernel, for_twin = _copied(arguments), _copied(arguments)
    return (kernel(*for_kernel), for_kernel), (twin(*for_twin), for_twin)


def distance_from_twin(
    ops: Ops, name: str, kernel: Callable[..., Any], twin: Callable[..., Any], *arguments: Any, **options: Any
) -> float:
    """The arguments are left as they were. A product with something fused to it is held to the plain one of `ops`."""
    both = partial(_both, ops, name, partial(kernel, **options), partial(twin, **options))
    return min(difference(*both(inputs)) for inputs in _inputs_to_try(name, arguments))
