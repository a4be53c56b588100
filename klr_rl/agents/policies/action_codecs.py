"""Between an environment's actions and the networks': indices from 0, or columns in [−1, 1]."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from klr_rl.agents.networks.arrays import DeviceConstant, convert_like, encode_one_hot
from klr_rl.risk import Array

MAX_ACTION_COUNT = 65_536
MAX_BOUND = 1e9
COMPOSITE_SPACES = spaces.Dict | spaces.Tuple


class DiscreteActionCodec:
    """Discrete, MultiDiscrete or MultiBinary actions, with an index for every combination."""

    def __init__(self, space: Any, max_joint_actions: int = MAX_ACTION_COUNT) -> None:
        self.space, (self.sizes, start) = space, get_components(space)
        self.size, is_joint = math.prod(self.sizes), len(self.sizes) > 1
        if self.size > (limit := max_joint_actions if is_joint else MAX_ACTION_COUNT):
            advice = ". KLPO learns each component by itself, and has no such limit"
            raise ValueError(f"{space!s:.80} has more than {limit:,} actions{advice * is_joint}")
        offsets = np.stack(np.unravel_index(np.arange(self.size), self.sizes))
        self.table = (offsets.T + start).reshape(self.size, *space.shape).astype(space.dtype, "C")
        self._component_rows = DeviceConstant(offsets + np.cumsum([0, *self.sizes])[:-1, None])

    def decode(self, indices: Array) -> Array:
        return convert_like(self.table, indices)[indices]

    decode_batch = decode

    def encode(self, actions: Any) -> np.ndarray:
        offsets = get_component_offsets(self.space, actions)
        return np.ravel_multi_index(tuple(offsets.T), self.sizes)

    def gather_components(self, x: Array) -> Array:
        """From a row for each value of each component, to (components, combinations, n)."""
        return x[self._component_rows.get(x)]

    def join_masks(self, masks: Array) -> Array:
        """From (n, each component's values) to (combinations, n)."""
        return self.gather_components(masks.T).all(axis=0) if len(self.sizes) > 1 else masks.T

    def are_allowed(self, indices: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return masks[np.arange(len(indices)), self._component_rows.array[:, indices]].all(axis=0)

    def to_features(self, indices: Array) -> Array:
        return encode_one_hot(indices, self.size)


class BoxActionCodec:
    """Bounded Box actions."""

    def __init__(self, space: spaces.Box) -> None:
        low, high = (np.ravel(bound).astype(float) for bound in (space.low, space.high))
        if space.dtype is None or space.dtype.kind != "f":
            raise ValueError(f"Box actions must be floats, not {space.dtype}: use MultiDiscrete")
        if not np.abs([low, high]).max() <= MAX_BOUND:
            raise ValueError(
                f"Box actions need bounds within ±{MAX_BOUND:g}, but the space is {space}: "
                "set low and high to the range of useful actions"
            )
        self.space, self.size = space, len(low)
        self.low, self.high = np.ravel(space.low), np.ravel(space.high)
        self.middle = ((high + low) / 2).astype(space.dtype)
        # A component with low == high is clipped back to that value.
        self.half_range = np.where(high > low, (high - low) / 2, 1).astype(space.dtype)
        self.set_action_std(math.inf)

    def get_region(self, action_std: float) -> np.ndarray:
        """The encoded center and scale, (2, size, 1), of actions of that size around 0."""
        scale = np.minimum(action_std / self.half_range, 0.5)
        center = (-self.middle / self.half_range).clip(scale - 1, 1 - scale)
        return np.array([center, scale], np.float32)[..., None]

    def set_action_std(self, action_std: float) -> None:
        """The default baseline and the critics' inputs get this scale. With inf, the bounds'."""
        self.action_std, is_narrow = action_std, math.isfinite(action_std)
        self.region = DeviceConstant(self.get_region(action_std)) if is_narrow else None

    def decode(self, columns: Array) -> Array:
        low, high = convert_like(self.low, columns), convert_like(self.high, columns)
        actions = columns.T * convert_like(self.half_range, columns)
        actions = (actions + convert_like(self.middle, columns)).clip(low, high)
        return actions.reshape(-1, *self.space.shape)

    decode_batch = decode

    def encode(self, actions: Any) -> np.ndarray:
        rows = np.reshape(actions, (-1, self.size))
        return ((rows - self.middle) / self.half_range).T.astype(np.float32)

    def to_features(self, columns: Array) -> Array:
        if self.region is None:
            return columns
        center, scale = self.region.get(columns)
        return (columns - center) / scale

    def backpropagate(self, grad_features: Array) -> Array:
        """The gradient with respect to the argument of `to_features`."""
        return grad_features / self.region.get(grad_features)[1] if self.region else grad_features


def get_components(space: Any) -> tuple[tuple[int, ...], np.ndarray]:
    """Each discrete component's number of values, and its first value."""
    if isinstance(space, spaces.MultiBinary):
        return (2,) * math.prod(space.shape), np.zeros(1, np.int64)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        raise ValueError(
            f"{type(space).__name__} actions are not supported: use Box, Discrete, MultiDiscrete "
            "or MultiBinary. KLPO also takes a Tuple or Dict of them"
        )
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return tuple(np.ravel(sizes).tolist()), np.ravel(space.start).astype(np.int64)


def get_component_offsets(space: Any, actions: Any) -> np.ndarray:
    """(n, components), counted from each component's first value."""
    sizes, start = get_components(space)
    offsets = np.reshape(actions, (-1, len(sizes))) - start
    if np.any((offsets < 0) | (offsets >= sizes) | (offsets % 1 != 0)):
        raise ValueError(f"an action lies outside {space}")
    return offsets.astype(np.int64)
