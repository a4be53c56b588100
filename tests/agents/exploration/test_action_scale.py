import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

from klr_rl import KLAC, KLPO, solve_lqg
from klr_rl.envs import make_env


def make_wide_pendulum(low=-200, high=200):
    """Pendulum clips its torque to ±2, whatever the space says."""
    env = gym.Wrapper(gym.make("Pendulum-v1"))
    env.action_space = gym.spaces.Box(low, high, (1,), np.float32)
    return env


class ServoEnv(gym.Env):
    """The action is a target angle, which the servo approaches by at most `rate` a step."""

    observation_space = gym.spaces.Box(-180, 180, (2,), np.float32)
    action_space = gym.spaces.Box(-180, 180, (1,), np.float32)

    def __init__(self, rate):
        self.rate = rate

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([0, self.np_random.uniform(-180, 180)])
        return self.state.copy(), {}

    def step(self, action):
        self.state[0] += np.clip(action[0] - self.state[0], -self.rate, self.rate)
        return self.state.copy(), -float(np.ptp(self.state)), False, False, {}


def make_wide_lqg():
    return make_env("klr_rl/LQG-v0", max_action=1000.0)


@pytest.mark.parametrize(
    ("make", "settings", "low", "high"),
    [
        (make_wide_pendulum, {}, 0.5, 3),
        (lambda: make_wide_pendulum(-2, 1e4), {}, 0.5, 8),
        (make_wide_lqg, {}, 0.5, 3),
        # The best position is 7.5 for an averse agent, and the bound for a neutral one.
        (lambda: make_env("klr_rl/Trading-v0", max_position=1500), {"lambda_s": -1}, 5, 30),
        (lambda: make_env("klr_rl/Trading-v0", max_position=1500), {}, math.inf, math.inf),
        (lambda: gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -99, 99), {}, 1e9, math.inf),
        (lambda: ServoEnv(rate=1), {}, math.inf, math.inf),
        (lambda: ServoEnv(rate=5), {}, math.inf, math.inf),
        (make_wide_pendulum, {"lambda_p": 1.0}, math.inf, math.inf),
    ],
)
def test_search_finds_size_of_useful_actions(make, settings, low, high):
    agent = KLAC("MlpPolicy", make(), seed=0, **settings).learn(490)
    assert agent.action_search is None
    assert low <= agent.policy.codec.action_std <= high


@pytest.mark.parametrize(("cls", "steps"), [(KLAC, 2500), (KLPO, 12_000)])
def test_wide_bounds_give_optimal_gain(cls, steps):
    env, x = make_wide_lqg(), np.linspace(-1, 1, 21)[:, None]
    agent = cls("MlpPolicy", env, gamma=0.9, seed=0).learn(steps)
    gain = np.linalg.lstsq(x, agent.predict(x, deterministic=True)[0])[0]
    assert pytest.approx(solve_lqg(**env.unwrapped.system, gamma=0.9).K, abs=0.25) == gain.T


@pytest.mark.parametrize("steps", [50, 400])
def test_resuming_within_or_after_search_is_exact(steps, tmp_path):
    env = make_wide_lqg()
    agent = KLAC("MlpPolicy", env, seed=0).learn(steps)
    agent.save(tmp_path / "agent", include=["replay_buffer", "random_state"])
    resumed = KLAC.load(tmp_path / "agent", make_wide_lqg())
    actions = [
        x.learn(800 - steps, reset_num_timesteps=False).predict([1.0], deterministic=True)[0]
        for x in (agent, resumed)
    ]
    assert actions[0] == actions[1] != 0


def test_export_and_baseline_keep_scale(tmp_path):
    agent, x = KLAC("MlpPolicy", make_wide_lqg(), seed=0).learn(900), np.float32([[1.0], [-2.0]])
    expected = agent.predict(x, deterministic=True)[0]
    agent.export(tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()(torch.tensor(x))
    assert exported.numpy() == pytest.approx(expected, abs=1e-4)
    KLAC("MlpPolicy", make_wide_lqg(), baseline=agent).save(tmp_path / "child")
    child = KLAC.load(tmp_path / "child")
    assert child.predict(x, deterministic=True)[0] == pytest.approx(expected, abs=1e-4)
    agent.save(tmp_path / "agent")
    with pytest.raises(ValueError, match="narrowed its baseline"):
        KLAC.load(tmp_path / "agent", lambda_p=1.0)


def test_search_continues_with_other_env_count(tmp_path):
    KLAC("MlpPolicy", make_wide_lqg(), seed=0).learn(50).save(tmp_path / "agent")
    agent = KLAC.load(tmp_path / "agent", make_vec_env(make_wide_lqg, 2)).learn(300)
    assert 0.5 <= agent.policy.codec.action_std <= 3
