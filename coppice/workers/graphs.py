"""One function, replayed from CUDA graphs on a GPU and called as it is on CPU."""

import copy
import gc
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Outputs = TypeVar("Outputs")
Others = TypeVar("Others")
Input = Tensor | tuple["Input", ...] | None


def tensors_in(inputs: Input) -> list[Tensor]:
    if isinstance(inputs, Tensor):
        return [inputs]
    return [tensor for part in inputs or () for tensor in tensors_in(part)]


class Graphs(Generic[Outputs]):
    """One graph for each set of input shapes. An input is a tensor, a tuple of inputs, or None.

    Graphs share memory, so outputs hold only until the next replay, unless that graph was captured after theirs.
    """

    def __init__(self, function: Callable[..., Outputs], device: torch.device) -> None:
        self._function = function
        self._on_gpu = device.type == "cuda"
        self._graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Outputs]] = {}
        if self._on_gpu:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(device)

    def beside(self, function: Callable[..., Others]) -> "Graphs[Others]":
        """Graphs of another function, which work in the same memory.

        They may be captured with this one's outputs as their inputs, and then read those in place.
        """
        other: Graphs[Any] = copy.copy(self)
        other._function = function
        other._graphs = {}
        return other

    def capture(self, *inputs: Input) -> None:
        """Capture the largest shapes first. The inputs become the graph's own buffers.

        Capturing really runs the function, so the inputs must be such that it changes no live sequence.
        """
        fixed = tensors_in(inputs)
        key = tuple(tensor.shape for tensor in fixed)
        if not self._on_gpu or key in self._graphs:
            return
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            self._function(*inputs)  # compiling and loading kernels cannot be captured
            collecting = gc.isenabled()
            gc.disable()  # collecting another engine's graphs would spoil the capture
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = self._function(*inputs)
            finally:
                graph.capture_end()
                if collecting:
                    gc.enable()
        torch.cuda.synchronize()
        self._graphs[key] = graph, fixed, outputs

    def __call__(self, *inputs: Input) -> Outputs:
        if not self._on_gpu:
            return self._function(*inputs)
        tensors = tensors_in(inputs)
        graph, fixed, outputs = self._graphs[tuple(tensor.shape for tensor in tensors)]
        for buffer, tensor in zip(fixed, tensors, strict=True):
            if tensor is not buffer:
                buffer.copy_(tensor, non_blocking=True)
        graph.replay()
        return outputs
