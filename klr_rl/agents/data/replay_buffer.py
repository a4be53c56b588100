"""Transitions, and the buffer that replays them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from klr_rl.agents.config.hyperparameters import OffPolicyHyperparameters
from klr_rl.agents.networks.observations import MEMORY_KEY, STEP_KEY, Observations
from klr_rl.agents.policies.policy import Policy

MAX_DEFAULT_BYTES = 4 * 10**9


class Transitions(NamedTuple):
    """A batch, one row each. Rewards are in the environment's own units."""

    observations: Observations
    actions: Any  # As the action codec encodes them.
    rewards: Any
    next_observations: Observations  # At the end of an episode, its true final observation.
    terminated: Any  # A time-out is not termination.
    dones: Any

    @property
    def action_columns(self) -> Any:
        """The actions, with the batch as their last axis."""
        return self.actions.swapaxes(0, -1)

    def map(self, function: Callable[..., Any], *others: Any) -> "Transitions":
        """Apply `function` to each array, and the matching arrays of `others`."""
        return Transitions._make(
            {key: function(*(field[key] for field in fields)) for key in fields[0]}
            if isinstance(fields[0], dict)
            else function(*fields)
            for fields in zip(self, *others, strict=True)
        )

    def iterate_arrays(self) -> Iterator[Any]:
        for field in self:
            yield from map(field.get, sorted(field)) if isinstance(field, dict) else (field,)


class ReplayBuffer:
    """A ring buffer of transitions. The system allocates its pages as it fills."""

    def __init__(self, policy: Policy, capacity: int | None, default: int = 1_000_000) -> None:
        """Without a `capacity`, it holds `default` transitions, or as many as fit in 4 GB."""
        observation: Observations = {
            key: np.zeros(s.shape, s.dtype) for key, s in policy.subspaces.items()
        }
        observation |= {STEP_KEY: np.int64(0)} if policy.horizon else {}
        if policy.memory_size:
            observation[MEMORY_KEY] = np.zeros(policy.memory_size, np.float32)
        action = np.int64(0) if policy.is_discrete else np.zeros(policy.codec.size, np.float32)
        row = Transitions(observation, action, np.float32(0), observation, np.False_, np.False_)
        row_bytes = sum(array.nbytes for array in row.iterate_arrays())
        self.buffer_size = size = capacity or min(default, MAX_DEFAULT_BYTES // row_bytes)
        if size * row_bytes > (available := psutil.virtual_memory().available):
            raise ValueError(
                f"a replay buffer of {size:,} transitions needs {size * row_bytes / 1e9:.1f} GB, "
                f"but {available / 1e9:.1f} GB is free: lower buffer_size"
            )
        self.storage, self.added_count = row.map(lambda x: np.zeros((size, *x.shape), x.dtype)), 0
        self._arrays = list(self.storage.iterate_arrays())
        self.device_storage: Transitions | None = None
        self._uploaded_count = 0

    def size(self) -> int:
        return min(self.added_count, self.buffer_size)

    def append(self, batch: Transitions) -> None:
        if len(batch.rewards) > self.buffer_size:
            batch = batch.map(lambda array: array[-self.buffer_size :])
        count, start = len(batch.rewards), self.added_count % self.buffer_size
        rows: Any = slice(start, start + count)
        if start + count > self.buffer_size:
            rows = np.arange(start, start + count) % self.buffer_size
        for array, values in zip(self._arrays, batch.iterate_arrays(), strict=True):
            array[rows] = values
        self.added_count += count

    def get_rows(self, ages: np.ndarray) -> np.ndarray:
        """The indices of the transitions that were added `ages` transitions before the newest."""
        return (self.added_count - 1 - ages) % self.buffer_size

    def get_by_age(self, ages: np.ndarray) -> Transitions:
        rows = self.get_rows(ages)
        return self.storage.map(lambda array: array.take(rows, axis=0))

    def update_device_storage(self, device: torch.device) -> None:
        """Copy the new transitions to `device_storage`, which mirrors `storage` on a GPU."""
        if self.device_storage is None:
            self.device_storage = self.storage.map(
                lambda x: torch.empty_like(torch.from_numpy(x), device=device)
            )
        count = min(self.added_count - self._uploaded_count, self.buffer_size)
        start = (self.added_count - count) % self.buffer_size
        wrapped_count = start + count - self.buffer_size
        for rows in [slice(start, start + count), *[slice(wrapped_count)] * (wrapped_count > 0)]:
            for target, array in zip(
                self.device_storage.iterate_arrays(), self._arrays, strict=True
            ):
                target[rows].copy_(torch.from_numpy(array[rows]), non_blocking=True)
        self._uploaded_count = self.added_count

    def sample_ages(
        self, count: int, rng: np.random.Generator, recency_bias: float, excluded_fraction: float
    ) -> np.ndarray:
        """The newest is `recency_bias` times as likely as the average. The oldest are excluded."""
        draws = 1 - (1 - rng.random(count)) ** (1 / recency_bias)
        return (draws * (self.size() * (1 - excluded_fraction))).astype(np.int64)

    def compute_excluded_fraction(self, config: OffPolicyHyperparameters) -> float:
        """The fraction of the oldest transitions whose rewards are outliers beside the newest.

        An unstable system diverges until a policy stabilizes it, and those values would dominate
        the loss. Quantiles keep rare catastrophes from counting.
        """
        if config.reward_outlier_factor == np.inf:
            return 0.0
        segments, samples = config.outlier_segment_count, config.outlier_sample_count
        ages = np.linspace(0, self.size() - 1, segments * samples).astype(np.int64)
        magnitudes = np.abs(self.storage.rewards[self.get_rows(ages)]).reshape(segments, samples)
        newest, older = np.split(magnitudes, [config.outlier_newest_segments])
        new_quantile, old_quantile = config.outlier_quantiles
        typical = np.sort(newest, axis=None)[int(new_quantile * newest.size)]
        levels = np.sort(older[::-1])[:, int(old_quantile * samples)]
        outliers = np.flatnonzero(levels > config.reward_outlier_factor * typical)
        if not (len(outliers) and typical):
            return 0.0
        return min(int(outliers[-1]) + 1 + config.outlier_margin_segments, len(older)) / segments

    def get_state(self) -> dict[str, Any]:
        filled = self.storage.map(lambda array: array[: self.size()])
        return {"transitions": filled._asdict(), "added_count": self.added_count}

    def set_state(self, state: dict[str, Any]) -> None:
        saved = Transitions(**state["transitions"])
        count = len(saved.rewards)
        if count > self.buffer_size:
            raise ValueError(f"buffer_size {self.buffer_size:,} cannot hold {count:,} transitions")
        for array, values in zip(self._arrays, saved.iterate_arrays(), strict=True):
            if values.shape != (count, *array.shape[1:]):
                raise ValueError("the saved replay buffer is for other spaces or another horizon")
        # Oldest first, so that the ring may have another size than the one that was saved.
        oldest = state["added_count"] % count if count else 0
        self.added_count = self._uploaded_count = 0
        for rows in (slice(oldest, count), slice(0, oldest)):
            self.append(saved.map(lambda array, rows=rows: array[rows]))
