import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv

from klr_rl.exact import TabularMDP, solve


def test_from_env_keeps_rewards_and_termination_per_outcome():
    slippery = solve(gym.make("CliffWalkingSlippery-v1"), horizon=1, lambda_s=-0.1)
    expected = -10 * np.log((2 * np.exp(0.1) + np.exp(10)) / 3)
    assert slippery.q[0, 36, 0] == pytest.approx(expected)
    assert solve(gym.make("CliffWalking-v1")).v[36] == pytest.approx(-(1 - 0.99**13) / 0.01)


def test_from_env_drops_zero_and_rejects_negative_probabilities():
    lake = solve(gym.make("FrozenLake-v1", success_rate=1), lambda_s=-np.inf)
    assert (lake.v[0], lake.formulation) == (pytest.approx(0.99**5), "DOC")
    rainy = gym.make("Taxi-v4", is_rainy=True, rainy_probability=1)
    assert TabularMDP.from_env(rainy).is_deterministic
    with pytest.raises(ValueError, match=r"state 0, action 0: probability -0\.1"):
        solve(gym.make("FrozenLake-v1", success_rate=1.2))


def test_solve_warns_that_it_ignores_the_time_limit():
    env = gym.make("FrozenLake-v1")
    with pytest.warns(UserWarning, match="horizon=100"):
        assert solve(env, gamma=1).start_value == pytest.approx(14 / 17)
    assert solve(env, gamma=1, horizon=100).start_value == pytest.approx(0.7442, abs=1e-4)


class BonusLake(FrozenLakeEnv):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, reward + 1, *rest


class SingleStateEnv(gym.Env):
    def __init__(self, listed):
        self.P = {0: {0: [(1.0, 0, listed, False)]}}

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, False, {}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda env: wrappers.TransformReward(env, abs), "TransformReward"),
        (lambda env: wrappers.TransformAction(env, abs, env.action_space), "TransformAction"),
        (wrappers.FlattenObservation, "FlattenObservation"),
        (lambda env: wrappers.TimeLimit(wrappers.StickyAction(env, 0.2), 9), "StickyAction"),
        (wrappers.Autoreset, "Autoreset"),
        (lambda _: gym.make("Taxi-v4", fickle_passenger=True), "fickle"),
        (lambda _: BonusLake(), "overrides"),
        (lambda _: SingleStateEnv(listed=2.0), "does not list"),
        (lambda _: gym.make("Blackjack-v1"), "no transition table"),
    ],
)
def test_from_env_rejects_a_table_that_differs_from_step(make, message):
    with pytest.raises(ValueError, match=message):
        solve(make(gym.make("FrozenLake-v1")))


def test_from_env_accepts_transparent_wrappers():
    assert solve(
        wrappers.RecordEpisodeStatistics(SingleStateEnv(listed=1.0)), gamma=0.9
    ).v == pytest.approx(10)
