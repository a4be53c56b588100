"""A policy's deterministic actions as a program that runs without this package."""

__lazy_modules__ = ["torch.onnx"]

import copy
import io
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import torch.onnx
from gymnasium import spaces
from torch import nn

from klr_rl.agents.networks.observations import (
    MASK_KEY,
    MEMORY_KEY,
    STEP_KEY,
    from_observation_dict,
    to_observation_dict,
)

FORMATS = (".onnx", ".pt2")
_STATE_KEY, _REWARD_KEY = "klr_rl.state", "klr_rl.reward"
_INPUT_NAMES = {"": "observation", STEP_KEY: "step", MASK_KEY: "action_masks"}
_INPUT_NAMES |= {_STATE_KEY: "state", _REWARD_KEY: "reward"}
Statistics = Mapping[str, tuple[np.ndarray, np.ndarray, float]]


class _Program(nn.Module):
    """Takes a batch of observations, then the step, masks, state and reward that it needs."""

    def __init__(
        self, policy: Any, statistics: Statistics, transposed_keys: Collection[str]
    ) -> None:
        super().__init__()
        self.policy, self.transposed_keys = copy.deepcopy(policy).cpu(), transposed_keys
        self.statistics, self.extra_keys = statistics, list_extra_keys(policy)

    def forward(self, observation: Any, *extras: torch.Tensor) -> Any:
        policy, batch = self.policy, to_observation_dict(observation)
        batch |= dict(zip(self.extra_keys, extras, strict=True))
        if policy.memory_size:
            state = batch.pop(_STATE_KEY)  # It is 0 at an episode's start, which has no reward.
            is_running = (state != 0).sum(1, keepdim=True) > 0
            batch[MEMORY_KEY] = (
                policy.encoder.join_memory(state, batch.pop(_REWARD_KEY)) * is_running
            )
        for key in self.transposed_keys:
            batch[key] = batch[key].permute(0, 3, 1, 2)
        for key, (mean, std, clip) in self.statistics.items():
            standardized = (batch[key].double() - torch.tensor(mean)) / torch.tensor(std)
            batch[key] = standardized.float().clip(-clip, clip)
        batch = policy.budget.insert_budgets(batch) if policy.budget else batch
        distribution = policy.compute_distribution(batch)
        encoded = distribution.to_action(distribution.get_mode())
        actions = policy.codec.decode_batch(encoded)
        return (
            (actions, policy.compute_next_state(batch, encoded)) if policy.memory_size else actions
        )


def list_extra_keys(policy: Any) -> list[str]:
    needs_masks = policy.masks is not None and not policy.masks.is_complete
    keys = [STEP_KEY] * bool(policy.horizon) + [MASK_KEY] * needs_masks
    return keys + [_STATE_KEY, _REWARD_KEY] * bool(policy.memory_size)


def list_input_names(policy: Any) -> list[str]:
    return [_INPUT_NAMES.get(key, key) for key in (*policy.subspaces, *list_extra_keys(policy))]


def export_program(
    policy: Any, statistics: Statistics, transposed_keys: Collection[str] = ()
) -> torch.export.ExportedProgram:
    """For any batch size. It first transposes images and applies VecNormalize's `statistics`."""
    batch = {}
    for key, space in policy.subspaces.items():
        if key in statistics and statistics[key][0].shape != space.shape:
            raise ValueError(
                "a wrapper reshapes the observations after VecNormalize, which a program cannot "
                "repeat: use agent.policy.export(), which takes what predict takes"
            )
        rows = np.zeros((2, *space.shape), space.dtype) + getattr(space, "start", False)
        batch[key] = torch.tensor(
            np.moveaxis(rows, 1, -1).copy() if key in transposed_keys else rows
        )
    if policy.budget and policy.budget.gamma < 1:
        warnings.warn(
            f"with cvar and gamma={policy.budget.gamma:g}, the program takes the budget to be the "
            "threshold less the return, which is exact only at gamma=1",
            stacklevel=2,
        )
    extras = tuple(_create_example(policy, key) for key in list_extra_keys(policy))
    axes = {0: torch.export.Dim.DYNAMIC}
    shapes = [
        from_observation_dict(dict.fromkeys(batch, axes)),
        *[(axes,) * len(extras)] * bool(extras),
    ]
    with _skip_distribution_checks(), torch.no_grad():
        module = _Program(policy, statistics, transposed_keys).requires_grad_(False)
        arguments = from_observation_dict(batch), *extras
        program = torch.export.export(module, arguments, dynamic_shapes=tuple(shapes))
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It has this machine's paths and source lines.
    return program


def serialize_program(program: torch.export.ExportedProgram, policy: Any, suffix: str) -> bytes:
    if suffix == ".pt2":
        torch.export.save(program, stream := io.BytesIO())
        return stream.getvalue()
    names = list_input_names(policy)
    outputs = list(_iterate_output_names(policy.action_space, "action"))
    outputs += ["next_state"] * bool(policy.memory_size)
    while set(outputs) & set(names):  # An observation may have the key "action".
        outputs = [f"selected_{name}" for name in outputs]
    with _silence_exporter():
        result = torch.onnx.export(program, input_names=names, output_names=outputs, verbose=False)
    assert result is not None
    for node in result.model.graph.all_nodes():
        node.metadata_props.clear()
    return result.model_proto.SerializeToString()


def check_format(suffix: str) -> None:
    if suffix not in FORMATS:
        raise ValueError(f"the output's name must end in {' or '.join(FORMATS)}, not {suffix!r}")
    if suffix == ".onnx" and not find_spec("onnxscript"):
        raise ImportError("ONNX export needs the onnx extra: pip install 'klr-rl[onnx]'")


def _create_example(policy: Any, key: str) -> torch.Tensor:
    if key == MASK_KEY:
        return torch.ones(2, policy.masks.size) > 0
    if key == _STATE_KEY:
        return torch.zeros(2, policy.memory_size - 2)
    return torch.zeros(2, dtype=torch.int64 if key == STEP_KEY else torch.float32)


def _iterate_output_names(space: Any, name: str) -> Iterator[str]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield name
        return
    for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        yield from _iterate_output_names(part, f"{name}.{key}")


@contextmanager
def _skip_distribution_checks() -> Iterator[None]:
    """A baseline's distributions validate their values, and a program cannot branch on those."""
    try:  # torch has a setter for this default, but no getter.
        torch.distributions.Normal(0.0, -1.0)
        was_validating = False
    except ValueError:
        was_validating = True
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(was_validating)


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """It warns of its own deprecations, and of libraries that the program does not use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
