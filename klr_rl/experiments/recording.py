"""Record what any policy does as a log."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from klr_rl.agents.data.mask_reader import read_env_mask
from klr_rl.datasets.dataset import TransitionDataset
from klr_rl.experiments.evaluation import Evaluator, Predictor
from klr_rl.utils.validation import validate_integer

_MAX_BATCH_EPISODES = 1024


class _StepRecorder(gym.Wrapper):
    """Appends a list of steps to `episodes` at each reset."""

    def __init__(self, env: gym.Env, episodes: list[list[Any]], mask_setting: Any) -> None:
        super().__init__(env)
        self._episodes, self._mask_setting = episodes, mask_setting

    def reset(self, **keywords: Any) -> Any:
        observation, info = self.env.reset(**keywords)
        self._last = deepcopy(observation), read_env_mask(self.env, info, self._mask_setting)
        self._episodes.append(steps := list[Any]())
        self._steps = steps
        return observation, info

    def step(self, action: Any) -> Any:
        if isinstance(space := self.action_space, gym.spaces.Box):
            action = np.asarray(action).reshape(space.shape).clip(space.low, space.high)
        result = observation, reward, terminated, _, info = self.env.step(action)
        previous, has_mask = self._last, self._last[1] is not None
        mask = (
            read_env_mask(self.env, info, self._mask_setting)
            if has_mask and not terminated
            else previous[1]
        )
        self._last = (
            observation.copy() if isinstance(observation, np.ndarray) else deepcopy(observation),
            mask,
        )
        self._steps.append((*previous, action, reward, terminated, *self._last))
        return result


def record_dataset(
    policy: Predictor,
    make: Callable[[], gym.Env],
    steps: int,
    *,
    seed: int = 0,
    deterministic: bool = False,
) -> TransitionDataset:
    """`steps` steps of `policy`. Episode i starts from `seed` + i."""
    steps, episodes, count = validate_integer("steps", steps), list[list[Any]](), 0
    mask_setting = getattr(getattr(policy, "settings", None), "use_action_masks", None)
    with make() as env:
        space, action_space = env.observation_space, env.action_space
    with Evaluator(lambda: _StepRecorder(make(), episodes, mask_setting)) as evaluator:
        while count < steps:
            needed = (
                min((steps - count) * len(episodes) // count + 1, _MAX_BATCH_EPISODES)
                if count
                else 1
            )
            count += evaluator.play(
                policy, needed, seed + len(episodes), deterministic
            ).lengths.sum()
    rows = [row for episode in episodes for row in episode][:steps]
    observations, masks, actions, rewards, terminated, following, next_masks = zip(
        *rows, strict=True
    )
    has_masks = masks[0] is not None
    return TransitionDataset(
        observation_space=space,
        action_space=action_space,
        observations=concatenate(space, observations, create_empty_array(space, steps)),  # type: ignore[arg-type]
        actions=actions,
        rewards=rewards,
        next_observations=concatenate(space, following, create_empty_array(space, steps)),  # type: ignore[arg-type]
        terminated=terminated,
        truncated=np.isin(np.arange(steps), np.cumsum(list(map(len, episodes))) - 1),
        action_masks=masks if has_masks else None,
        next_action_masks=next_masks if has_masks else None,
    )


class RandomPolicy:
    """Uniform over the legal actions."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        self.space: Any = deepcopy(env.action_space)
        self.space.seed(seed)

    def predict(
        self,
        observation: Any,
        state: Any,
        episode_start: Any,
        deterministic: bool,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        space = self.space
        if (
            isinstance(space, gym.spaces.Box)
            and np.issubdtype(space.dtype, np.floating)
            and space.is_bounded()
        ):
            shape = len(episode_start), *space.shape  # `Box.sample` costs as much as a cheap step.
            return space.np_random.uniform(space.low, space.high, shape).astype(space.dtype), None
        if action_masks is None:
            return [space.sample() for _ in episode_start], None
        masks = np.asarray(action_masks, np.int8)
        if isinstance(space, gym.spaces.MultiDiscrete):
            masks = [tuple(np.split(row, space.nvec.cumsum()[:-1])) for row in masks]  # type: ignore[assignment]
        elif isinstance(space, gym.spaces.MultiBinary):  # Gymnasium's 2 allows either value.
            masks = masks[:, 1::2] * (1 + masks[:, 0::2])
        return [space.sample(mask) for mask in masks], None
