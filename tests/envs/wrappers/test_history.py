import gymnasium as gym
import numpy as np

from klr_rl.envs import ObserveHistory, make_env


def test_history_has_the_last_steps_and_restarts_with_each_episode():
    env = ObserveHistory(make_env("klr_rl/Tiger-v0", accuracy=1.0), length=2)
    first = env.reset(seed=0)[0]
    assert first.tolist() == [0] * 7 + [0, 0, 1, 0, 0, 0, 0]
    heard = np.eye(3)[env.unwrapped.state].tolist()
    assert env.step(0)[0].tolist() == [0, 0, 1, 0, 0, 0, 0, *heard, 1, 0, 0, -1]
    assert env.reset()[0].tolist() == first.tolist()


def test_padding_lies_in_the_space():
    env = ObserveHistory(
        gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), *np.float32([[1], [2]])), length=3
    )
    assert env.reset(seed=0)[0] in env.observation_space
    assert env.step(np.float32([1.5]))[0][-2] == 1.5
