"""What the replay buffer stores, samples and excludes."""

import itertools
from math import inf

import gymnasium as gym
import numpy as np
import pytest

from klr_rl import KLAC, KLQ
from klr_rl.agents.config.hyperparameters import (
    OffPolicyHyperparameters,
)
from tests.agents.helpers import (
    UNIT_BOX,
    build_agent,
    build_toy_env,
)


def build_buffer(rewards):
    buffer = build_agent(KLAC, buffer_size=len(rewards)).replay_buffer
    buffer.append(buffer.storage._replace(rewards=rewards))
    return buffer


def compute_excluded_fraction(rewards):
    return build_buffer(rewards).compute_excluded_fraction(OffPolicyHyperparameters())


def test_excluded_fraction_covers_initial_reward_outliers():
    rewards = -np.random.default_rng(0).chisquare(1, 16_000)
    assert compute_excluded_fraction(rewards) == 0
    rewards[:3000] *= 100
    assert 3 / 16 <= compute_excluded_fraction(rewards) <= 4 / 16


@pytest.mark.parametrize("typical_reward", [0.0, -1.0])
def test_excluded_fraction_ignores_rare_catastrophes(typical_reward):
    rewards = np.full(16_000, typical_reward)
    rewards[:4000][np.random.default_rng(0).random(4000) < 0.1] = -1000
    assert compute_excluded_fraction(rewards) == 0


@pytest.mark.parametrize(("excluded_fraction", "count"), [(0, 10), (0.4, 6)])
@pytest.mark.parametrize("bias", [1, 4])
def test_sample_ages_follows_a_power_law_over_included_transitions(bias, excluded_fraction, count):
    rng = np.random.default_rng(0)
    ages = build_buffer(np.zeros(10)).sample_ages(100_000, rng, bias, excluded_fraction)
    expected = -np.diff(np.linspace(1, 0, count + 1) ** bias)
    assert np.bincount(ages) / len(ages) == pytest.approx(expected, abs=0.005)


def test_buffer_keeps_newest_transitions_across_wraparound_and_resizing():
    buffer, larger = build_buffer(np.arange(5)), build_buffer(np.zeros(8))
    buffer.append(buffer.get_by_age(np.arange(3))._replace(rewards=np.arange(5, 8)))
    buffer.append(buffer.get_by_age(np.arange(3))._replace(rewards=np.arange(8, 11)))
    larger.set_state(buffer.get_state())
    for x in (buffer, larger):
        assert x.get_by_age(np.arange(x.size())).rewards.tolist() == [10, 9, 8, 7, 6]
    with pytest.raises(ValueError, match="cannot hold 5"):
        build_buffer(np.zeros(4)).set_state(buffer.get_state())


@pytest.mark.parametrize("cls", [KLQ, KLAC])
@pytest.mark.parametrize(("factor", "samples_outliers"), [(4.0, False), (inf, True)])
def test_training_skips_excluded_transitions(cls, factor, samples_outliers):
    rewards = itertools.chain([-1000.0] * 100, itertools.repeat(-1.0))
    env = gym.wrappers.TransformReward(build_toy_env(cls, UNIT_BOX), lambda _: next(rewards))
    agent = build_agent(
        cls, env, gamma=0, learning_starts=400, hyperparameters={"reward_outlier_factor": factor}
    )
    agent.learn(500)
    # With gamma=0, PopArt's moments are those of the sampled rewards.
    assert agent.update_count > 0
    assert (agent.value_normalizer.std > 2) == samples_outliers
