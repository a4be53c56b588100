"""Outliers, offsets and rare values, in observations and in rewards."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from klr_rl import KLPO, KLQ
from klr_rl.agents.config.hyperparameters import PolicyHyperparameters
from klr_rl.agents.data.reward_limit import RewardLimit
from klr_rl.agents.networks.standardizer import Standardizer
from tests.agents.helpers import UNIT_BOX, build_agent, build_toy_env

NORMAL = np.random.default_rng(0).normal(size=(2000, 1))


def fit_standardizer(values, batch_count=4):
    standardizer = Standardizer(
        spaces.Box(-np.inf, np.inf, (1,), values.dtype), PolicyHyperparameters()
    )
    for batch in np.array_split(values, batch_count):
        standardizer.update_moments(batch)
    return standardizer


@pytest.mark.parametrize("offset", [0, 1e6, 1e11])
def test_features_are_z_scores_at_any_offset(offset):
    expected = (NORMAL - NORMAL.mean()) / NORMAL.std()
    assert pytest.approx(expected, abs=1e-3) == fit_standardizer(NORMAL + offset)(NORMAL + offset).T


@pytest.mark.parametrize("outlier", [-9999, 1e30])
@pytest.mark.parametrize(("index", "batch_count"), [(0, 4), (1500, 4), (1500, 1000)])
def test_outliers_leave_the_moments_unchanged(outlier, index, batch_count):
    values = NORMAL.astype(np.float32)
    values[index : index + 3] = outlier
    standardizer = fit_standardizer(values, batch_count)
    assert standardizer(np.float32([[-1], [1]]))[0] == pytest.approx([-1, 1], abs=0.05)
    features = standardizer(values)
    assert abs(features).max() == 10
    assert standardizer(torch.tensor(values)).numpy() == pytest.approx(features, abs=1e-4)


def test_lasting_change_of_scale_is_no_outlier():
    values = np.concatenate([NORMAL[:500], 1e5 * NORMAL[500:]])
    assert fit_standardizer(values)(values).std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("noise", [0, 1e-5])
@pytest.mark.parametrize(("unit", "period"), [(1, 300), (50, 300), (0.01, 1000)])
def test_rare_levels_get_moderate_distinct_features(unit, period, noise):
    values = np.tile(noise * NORMAL, (3, 1)).astype(np.float32)
    values[250::period], values[251::period] = unit, 2 * unit
    zero, one, two = fit_standardizer(values, 12)(np.float32([[0], [unit], [2 * unit]]))[0]
    assert 0.5 < one - zero == pytest.approx(two - one, rel=1e-3)
    assert two < 10


def test_outlier_leaves_vec_normalize_usable():
    scales = itertools.chain([1] * 70, [1e5], itertools.repeat(1))
    toy = build_toy_env(KLQ, UNIT_BOX)
    env = VecNormalize(
        make_vec_env(
            lambda: gym.wrappers.TransformObservation(toy, lambda x: x * next(scales), None)
        )
    )
    build_agent(KLQ, env, learning_starts=999).learn(150)
    assert env.obs_rms.var == pytest.approx(1 / 3, abs=0.1)


@pytest.mark.parametrize("cls", [KLQ, KLPO])
def test_reward_outlier_counts_in_full_once_it_recurs(cls):
    rewards = itertools.chain([1] * 5, [-1e9], [1] * 60, [-2e9], itertools.repeat(1))
    agent = build_agent(
        cls, gym.wrappers.TransformReward(build_toy_env(cls), lambda _: next(rewards)), gamma=0
    )
    with pytest.warns(match="counts as 1 until"):
        assert abs(agent.learn(64).values([0])) < 2
    assert agent.learn(64).value_normalizer.std > 1e6


def test_lone_terminal_reward_keeps_a_large_signal():
    limit = RewardLimit()
    for reward, terminated in [(-0.1, False), (0.05, False), (99.0, True)]:
        limit.update(np.array([reward, 0]), np.array([terminated, False]))
    assert (limit.get_limit(100), limit.get_limit(10)) == (np.inf, 10)


def test_recurring_reward_that_would_overflow_is_rejected():
    with pytest.raises(ValueError, match="scale them down"):
        build_agent(KLQ, build_toy_env(KLQ, reward=1e20)).learn(2)
