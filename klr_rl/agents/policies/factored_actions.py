"""Actions with independent components, at a cost that is linear in their number.

An encoded action is a column: every discrete component in one-hot form, then the Box components.
A network's output is the same logits, then the Box components' means and log standard deviations.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from klr_rl.agents.networks.arrays import (
    DeviceConstant,
    compute_log_softmax,
    convert_like,
    get_indices,
    get_namespace,
    to_float32,
)
from klr_rl.agents.networks.observations import stack_samples
from klr_rl.agents.policies.action_codecs import (
    COMPOSITE_SPACES,
    BoxActionCodec,
    get_component_offsets,
    get_components,
)
from klr_rl.agents.policies.distributions import LOG_ZERO, Gaussian, ReferenceGaussian
from klr_rl.risk import Array

MAX_LOGIT_COUNT = 1_000_000


class FactoredActionCodec:
    """MultiDiscrete or MultiBinary actions, or nested Tuples and Dicts of any action spaces."""

    def __init__(self, space: spaces.Space) -> None:
        self.space, self.leaves = space, list(_iterate_leaves(space, space))
        self.boxes = [BoxActionCodec(x) for x in self.leaves if isinstance(x, spaces.Box)]
        discrete = [x for x in self.leaves if not isinstance(x, spaces.Box)]
        self.sizes = tuple(size for leaf in discrete for size in get_components(leaf)[0])
        self.logit_count, self.box_size = sum(self.sizes), sum(box.size for box in self.boxes)
        self.size = self.logit_count + self.box_size
        if not 0 < self.size <= MAX_LOGIT_COUNT:
            raise ValueError(f"{space} must have from 1 to {MAX_LOGIT_COUNT:,} values in all")
        # Components of one size are processed together, through rows of shape (size, count).
        sizes, self.offsets = np.array(self.sizes), np.cumsum([0, *self.sizes])[:-1]
        members = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
        rows = [self.offsets[group] + np.arange(sizes[group[0]])[:, None] for group in members]
        self._groups = list(map(DeviceConstant, rows))
        self._row_order, self._component_order = (
            DeviceConstant(np.argsort([index for x in groups for index in x.flat]))
            for groups in (rows, members)
        )

    def map_components(self, function: Callable[[Array], Array], x: Array) -> Array:
        """Apply a function of the first axis to each discrete component's rows of `x`."""
        blocks = [function(x[rows.get(x)]).reshape(rows.array.size, -1) for rows in self._groups]
        return get_namespace(x).concatenate(blocks)[self._row_order.get(x)] if blocks else x

    def decode_batch(self, columns: Array) -> Any:
        """The space's structure, with a batch at each leaf."""
        indices = columns[:0]
        if blocks := [columns[rows.get(columns)].argmax(axis=0) for rows in self._groups]:
            indices = get_namespace(columns).concatenate(blocks)[self._component_order.get(columns)]
        values, boxes, columns = [], iter(self.boxes), columns[self.logit_count :]
        for leaf in self.leaves:
            count = math.prod(leaf.shape)
            if isinstance(leaf, spaces.Box):
                value, columns = next(boxes).decode(columns[:count]), columns[count:]
            else:
                value = indices[:count].T + convert_like(get_components(leaf)[1], columns)
                value, indices = _cast(value.reshape(-1, *leaf.shape), leaf.dtype), indices[count:]
            values.append(value)
        return _build_tree(self.space, iter(values))

    def decode(self, columns: np.ndarray) -> Any:
        """An action for each environment, as a VecEnv takes them."""
        batch = self.decode_batch(columns)
        is_composite = isinstance(self.space, COMPOSITE_SPACES)
        return list(iterate(self._batch_space, batch)) if is_composite else batch

    def encode(self, actions: Any) -> np.ndarray:
        if isinstance(self.space, COMPOSITE_SPACES):
            actions = actions if isinstance(actions, list) else [actions]
            actions = stack_samples(self.space, actions)
        one_hot, continuous, boxes = [], [], iter(self.boxes)
        for leaf, values in zip(self.leaves, _iterate_leaves(self.space, actions), strict=True):
            if isinstance(leaf, spaces.Box):
                continuous.append(next(boxes).encode(values))
                continue
            for size, row in zip(
                get_components(leaf)[0], get_component_offsets(leaf, values).T, strict=True
            ):
                one_hot.append(row == np.arange(size)[:, None])
        return np.concatenate([*one_hot, *continuous], dtype=np.float32)

    def are_allowed(self, columns: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return (columns[: self.logit_count] <= masks.T).all(axis=0)

    def to_features(self, columns: Array) -> Array:
        return columns

    @cached_property
    def _batch_space(self) -> spaces.Space:
        return batch_space(self.space)


@dataclass
class FactoredReference:
    """The reference policy at a batch of states."""

    log_probabilities: Array  # (logits, n)
    gaussian: ReferenceGaussian

    def __getitem__(self, index: tuple[slice, Array]) -> "FactoredReference":
        return FactoredReference(self.log_probabilities[index], self.gaussian[index])


class Factored:
    """A product of categorical distributions and a `Gaussian`, at a batch of states."""

    def __init__(
        self,
        codec: FactoredActionCodec,
        reference: FactoredReference,
        output: Array,
        log_std_range: tuple[float, float],
    ) -> None:
        self.codec, self.count = codec, codec.logit_count
        self.log_reference = reference.log_probabilities
        self.logits = self.log_reference + output[: self.count]
        self.gaussian = Gaussian(reference.gaussian, output[self.count :], log_std_range)

    @cached_property
    def log_probabilities(self) -> Array:
        return self.codec.map_components(compute_log_softmax, self.logits)

    @property
    def probabilities(self) -> Array:
        return get_namespace(self.logits).exp(self.log_probabilities)

    @property
    def log_ratios(self) -> Array:
        """log π/ρ of each value of each discrete component."""
        return self.log_probabilities.clip(LOG_ZERO, 0.0) - self.log_reference.clip(LOG_ZERO, 0.0)

    def sample(self, rng: np.random.Generator) -> Array:
        noisy = self.logits + convert_like(rng.gumbel(size=self.logits.shape), self.logits)
        return self._join(
            self.codec.map_components(_mark_maximum, noisy), self.gaussian.sample(rng)
        )

    def get_mode(self) -> Array:
        return self._join(self.codec.map_components(_mark_maximum, self.logits), self.gaussian.mean)

    def to_action(self, sample: Array) -> Array:
        return self._join(sample[: self.count], self.gaussian.to_action(sample[self.count :]))

    def compute_log_prob(self, sample: Array) -> Array:
        discrete = (sample[: self.count] * self.log_probabilities.clip(LOG_ZERO, 0.0)).sum(axis=0)
        return discrete + self.gaussian.compute_log_prob(sample[self.count :])

    def compute_log_ratio(self, sample: Array) -> Array:
        """log π(a)/ρ(a)."""
        discrete = (sample[: self.count] * self.log_ratios).sum(axis=0)
        return discrete + self.gaussian.compute_log_ratio(sample[self.count :])

    def compute_log_prob_gradient(self, sample: Array, weight: Array) -> Array:
        """The gradient of weight·log π(a) with respect to the network's output."""
        continuous = self.gaussian.compute_log_prob_gradient(sample[self.count :], weight)
        return self._join(weight * (sample[: self.count] - self.probabilities), continuous)

    def _join(self, discrete: Array, continuous: Array) -> Array:
        blocks = [to_float32(block) for block in (discrete, continuous) if block.shape[0]]
        return get_namespace(discrete).concatenate(blocks)


def _mark_maximum(x: Array) -> Array:
    return to_float32(x.argmax(axis=0) == get_indices(x.shape[0], x)[:, None, None])


def _cast(x: Array, dtype: Any) -> Array:
    return x.astype(dtype) if isinstance(x, np.ndarray) else x.to(getattr(torch, dtype.name))


def _iterate_leaves(space: Any, tree: Any) -> Iterator[Any]:
    """Of `tree`, which has the structure of `space`."""
    if not isinstance(space, COMPOSITE_SPACES):
        yield tree
        return
    for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        yield from _iterate_leaves(part, tree[key])


def _build_tree(space: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _build_tree(part, leaves) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_build_tree(part, leaves) for part in space)
    return next(leaves)
