"""Runs a function of arrays and numbers on a GPU, and replays it as a CUDA graph.

Launching a small kernel takes longer than running it, and a graph launches thousands at once. It
reads fixed addresses, so each call copies its arguments there. Numbers become 0-d tensors, except
0 and ±inf, which turn terms off: those and the arrays' shapes select the graph.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

WARMUP_CALLS = 2  # Libraries allocate their workspaces in these, which a capture forbids.
MAX_GRAPHS = 32


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to everything in nested dicts, tuples, lists and dataclasses."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, value) for value in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if hasattr(tree, "__dataclass_fields__"):
        return dataclasses.replace(tree, **map_leaves(function, vars(tree)))
    return function(tree)


def restore_precision(values: list[float], arguments: Any) -> list[float]:
    """`values`, with each float32 rounding of a magnitude in `arguments` undone, so that a stated
    weight reads back exactly."""
    leaves: list[Any] = []
    map_leaves(leaves.append, arguments)
    numbers = [abs(leaf) for leaf in leaves if isinstance(leaf, float)]
    originals = dict(zip(torch.tensor(numbers, dtype=torch.float32).tolist(), numbers, strict=True))
    return [math.copysign(originals.get(abs(value), value), value) for value in values]


def capture_cuda_graph(function: Callable[[], Any]) -> Callable[[], Any]:
    """A function that repeats the kernels of `function`, and returns the same output tensors."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = function()

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay


@dataclasses.dataclass
class _Program:
    """The inputs at their fixed addresses, and the graph once it is captured."""

    numbers: torch.Tensor | None = None
    arrays: list[torch.Tensor] = dataclasses.field(default_factory=list)
    call_count: int = 0
    replay: Callable[[], Any] | None = None


class DeviceRunner:
    """`capture` is None if the function may call a user's code, which a graph cannot repeat."""

    def __init__(self, device: torch.device, capture: Callable[..., Any] | None) -> None:
        self.device, self.capture = device, capture
        self._get_program = lru_cache(MAX_GRAPHS)(lambda signature: _Program())

    def run(self, function: Callable[..., Any], *arguments: Any, variant: Hashable) -> Any:
        """`function(*arguments)`, whose result the next call may overwrite.

        `variant` must tell apart the functions, and whatever else they branch on.
        """
        leaves: list[Any] = []
        map_leaves(leaves.append, arguments)
        program = self._get_program((variant, *map(_describe_leaf, leaves)))
        numbers = [leaf for leaf in leaves if _is_variable(leaf)]
        arrays = [torch.as_tensor(leaf) for leaf in leaves if _is_array(leaf)]
        if program.numbers is None:
            program.numbers = torch.empty(len(numbers), device=self.device)
            program.arrays = [torch.empty_like(x, device=self.device) for x in arrays]
        if numbers:
            program.numbers.copy_(torch.tensor(numbers, dtype=torch.float32), non_blocking=True)
        for target, source in zip(program.arrays, arrays, strict=True):
            target.copy_(source, non_blocking=True)

        def call() -> Any:
            assert program.numbers is not None
            scalars, tensors = iter(program.numbers.unbind()), iter(program.arrays)

            def replace_leaf(x: Any) -> Any:
                return next(tensors) if _is_array(x) else next(scalars) if _is_variable(x) else x

            return function(*map_leaves(replace_leaf, arguments))

        program.call_count += 1
        if self.capture and program.call_count == WARMUP_CALLS + 1:
            program.replay = self.capture(call)
        return (program.replay or call)()


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | torch.Tensor)


def _is_variable(leaf: Any) -> bool:
    return isinstance(leaf, float | int) and not isinstance(leaf, bool) and 0 < abs(leaf) < math.inf


def _describe_leaf(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype) if _is_array(leaf) else float if _is_variable(leaf) else leaf
