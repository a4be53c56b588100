"""The defaults that the spaces select."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from klr_rl import KLAC, KLPO, KLQ
from klr_rl.experiments.evaluation import play
from tests.agents.helpers import UNIT_BOX, ToyEnv

POLICY_CASES = [
    ("MlpPolicy", spaces.Box(-1, 1, (8, 8, 2)), False),
    ("MlpPolicy", spaces.Box(-1, 1, (8, 8, 3)), True),
    ("CnnPolicy", spaces.Box(0, 255, (1, 36, 36), np.uint8), False),
]


@pytest.mark.parametrize(("policy", "observations", "has_preset"), POLICY_CASES)
def test_only_an_mlp_on_a_large_grid_gets_fewer_updates(policy, observations, has_preset):
    discrete, box = (ToyEnv(observations, actions) for actions in (spaces.Discrete(2), UNIT_BOX))
    assert KLQ(policy, discrete).config.updates_per_step == (0.125 if has_preset else 0.5)
    assert KLPO(policy, discrete).n_epochs == (3 if has_preset else 6)
    assert KLPO(policy, box).n_epochs == (5 if has_preset else 10)


def test_klq_keeps_its_update_rate_on_a_long_vector():
    env = ToyEnv(spaces.Box(-1, 1, (200,)), spaces.Discrete(2))
    assert KLQ("MlpPolicy", env).config.updates_per_step == 0.5


def test_klac_holds_the_pendulum_upright_after_it_has_learned_the_swing():
    """The optimum is about -137. Holding it at the torque's limit gives under -170."""
    agent = KLAC("MlpPolicy", "Pendulum-v1", seed=1).learn(6000)
    assert play(agent, lambda: gym.make("Pendulum-v1"), 50).returns.mean() > -160
