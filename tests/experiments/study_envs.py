"""Environments that fail on request, for studies run in other processes."""

import os
import time
from contextlib import suppress
from pathlib import Path

import gymnasium as gym

from klr_rl.envs.tasks.tables import CatastropheChainEnv


class FaultyEnv(CatastropheChainEnv):
    def __init__(self, raises_at=None, exits_at=None, hang_once=None):
        super().__init__(probability=0.1)
        self.raises_at, self.exits_at, self.hang_once = raises_at, exits_at, hang_once

    def reset(self, *, seed=None, options=None):
        if seed is not None and seed == self.raises_at:
            raise RuntimeError("the simulator broke")
        if seed is not None and seed == self.exits_at:
            os._exit(3)
        return super().reset(seed=seed)

    def step(self, action):
        if self.hang_once:
            with suppress(FileExistsError):
                Path(self.hang_once).symlink_to(str(os.getpid()))  # Atomic: only one run wins.
                time.sleep(600)
        return super().step(action)


class Factored(gym.Env):
    observation_space = gym.spaces.Discrete(1)

    def __init__(self, binary=False):
        self.action_space = (
            gym.spaces.MultiBinary(2) if binary else gym.spaces.MultiDiscrete([2, 3])
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(sum(action)), True, False, {}


gym.register("Faulty-v0", FaultyEnv)
gym.register("Factored-v0", Factored)
