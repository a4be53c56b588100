"""The steps of the rollout that an on-policy agent is collecting."""

from collections.abc import Callable
from typing import Any

import numpy as np

from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.networks.observations import from_observation_dict


def _create_estimate_property(name: str) -> Any:
    def get_estimate(buffer: "RolloutBuffer") -> Any:
        value = buffer.estimate(buffer.concatenate_steps())[name]
        arrays = (
            {k: buffer.split_steps(x) for k, x in value.items()}
            if isinstance(value, dict)
            else {"": buffer.split_steps(value)}
        )
        for array in arrays.values():
            array.flags.writeable = False
        return from_observation_dict(arrays)

    return property(get_estimate)


class RolloutBuffer:
    """Stable-Baselines3's arrays have the shape (steps so far, environments, ...).

    A change to `rewards` is trained on. `estimate` derives the others, which are read-only.
    """

    def __init__(self, estimate: Callable[[Transitions], dict[str, Any]]) -> None:
        self.estimate = estimate
        self.steps: list[Transitions] = []
        self.valid_rows: list[np.ndarray | None] = []  # None if all are true transitions.
        self.first_starts: Any = True

    observations, actions, values, log_probs, advantages, returns = map(
        _create_estimate_property,
        ("observations", "actions", "values", "log_probs", "advantages", "returns"),
    )
    pos = buffer_size = property(lambda self: len(self.steps))
    n_envs = property(lambda self: len(self.steps[0].rewards) if self.steps else 0)

    @property
    def rewards(self) -> np.ndarray:
        rewards = np.array([step.rewards for step in self.steps], np.float32)
        self.steps = [x._replace(rewards=row) for x, row in zip(self.steps, rewards, strict=True)]
        return rewards

    @rewards.setter
    def rewards(self, values: Any) -> None:
        self.rewards[:] = values

    @property
    def episode_starts(self) -> np.ndarray:
        starts = [np.broadcast_to(self.first_starts, self.n_envs), *(x.dones for x in self.steps)]
        return np.array(starts, np.float32)[:-1]

    def size(self) -> int:
        return len(self.steps)

    def append(self, step: Transitions, is_valid: np.ndarray | None) -> None:
        self.steps.append(step)
        self.valid_rows.append(is_valid)

    def concatenate_steps(self) -> Transitions:
        if not self.steps:
            raise ValueError("the rollout is empty: read it in a callback's _on_rollout_end")
        return self.steps[0].map(lambda *steps: np.concatenate(steps), *self.steps[1:])

    def split_steps(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(len(self.steps), self.n_envs, *array.shape[1:])

    def get_validity(self) -> np.ndarray:
        """(steps, environments): which rows are true transitions."""
        is_valid = np.ones((len(self.steps), self.n_envs), bool)
        for index, row in enumerate(self.valid_rows):
            if row is not None:
                is_valid[index] = row
        return is_valid

    def take_transitions(self) -> tuple[Transitions, np.ndarray]:
        """Empty the buffer. Returns the true transitions in time order, and `get_validity()`."""
        transitions, is_valid = self.concatenate_steps(), self.get_validity()
        self.first_starts, self.steps, self.valid_rows = self.steps[-1].dones, [], []
        return transitions if is_valid.all() else transitions.map(
            lambda x: x[is_valid.ravel()]
        ), is_valid

    def end_episodes(self, env_count: int, keys: Any) -> None:
        """After a reset. Steps of other environments, or with other `keys`, cannot be continued."""
        if self.n_envs == env_count and self.steps[0].observations.keys() == keys:
            self.steps[-1] = self.steps[-1]._replace(dones=np.ones(env_count, bool))
        else:
            self.first_starts, self.steps, self.valid_rows = True, [], []

    def get_state(self) -> dict[str, Any]:
        if not self.steps:
            return {}
        stacked = self.concatenate_steps().map(self.split_steps)
        return {"rollout": stacked._asdict(), "is_valid": self.get_validity()}

    def set_state(self, state: dict[str, Any]) -> None:
        stacked = state.get("rollout", {})
        indices = range(len(stacked.get("rewards", ())))
        self.steps = [Transitions(**stacked).map(lambda x, t=t: x[t]) for t in indices]
        self.valid_rows = list(state.get("is_valid", [None] * len(indices)))
