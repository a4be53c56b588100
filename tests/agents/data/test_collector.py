"""Truncation, termination, normalization and invalid environments."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from klr_rl import KLAC, KLQ
from klr_rl.agents.networks.observations import DEFAULT_KEY
from tests.agents.helpers import (
    UNIT_BOX,
    build_agent,
    build_toy_env,
    for_each_agent,
    get_fast_settings,
    observe_time,
)


@for_each_agent
def test_truncation_bootstraps(cls):
    agent = build_agent(cls, build_toy_env(cls), gamma=0.9, **get_fast_settings(cls)).learn(2000)
    assert agent.values([0]) == pytest.approx(10, rel=0.02)


@for_each_agent
def test_termination_at_time_limit_does_not_bootstrap(cls):
    env = observe_time(build_toy_env(cls, terminates=True))
    agent = build_agent(cls, env, gamma=0.9, **get_fast_settings(cls)).learn(1500)
    assert agent.values([0, 1, 2]) == pytest.approx([2.71, 1.9, 1], abs=0.06)


@for_each_agent
def test_horizon_makes_values_depend_on_step(cls):
    agent = build_agent(
        cls, build_toy_env(cls), gamma=1, horizon=3, **get_fast_settings(cls)
    ).learn(1500)
    assert agent.values([0, 0, 0], step=[0, 1, 2]) == pytest.approx([3, 2, 1], abs=0.06)


@for_each_agent
def test_vec_normalize_leaves_values_in_reward_units(cls):
    observations = spaces.Dict(far=spaces.Box(50, 60, (2,)), kind=spaces.Discrete(2))
    env = make_vec_env(lambda: build_toy_env(cls, observations, reward=-100.0), 2)
    env = VecNormalize(env, norm_obs_keys=["far"])
    agent = build_agent(
        cls, env, "MultiInputPolicy", gamma=0.5, lambda_s=-0.01, **get_fast_settings(cls)
    ).learn(2000)
    assert agent.values(env.reset()) == pytest.approx([-200, -200], rel=0.02)
    normalized = agent._prepare_transitions(
        agent.replay_buffer.get_by_age(np.arange(500))
    ).next_observations
    assert normalized["far"].mean() == pytest.approx(0, abs=0.2)
    assert normalized["far"].std() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("cls", [KLQ, KLAC])
def test_truncation_stores_final_observation(cls):
    env = observe_time(build_toy_env(cls))
    stored = build_agent(cls, env).learn(6).replay_buffer.get_by_age(np.arange(6)[::-1])
    assert stored.next_observations[DEFAULT_KEY].tolist() == [1, 2, 3, 1, 2, 3]
    assert not stored.terminated.any()


@for_each_agent
def test_unsupported_environment_is_rejected(cls):
    largest = np.finfo(np.float32).max
    for env, message in [
        (build_toy_env(cls, spaces.Tuple([UNIT_BOX, UNIT_BOX])), "Tuple observations"),
        (build_toy_env(cls, actions=spaces.Box(-np.inf, np.inf, (1,))), "need bounds"),
        (build_toy_env(cls, actions=spaces.Box(-largest, largest, (1,))), "need bounds"),
        (gym.wrappers.NormalizeReward(build_toy_env(cls)), "NormalizeReward"),
    ]:
        with pytest.raises(ValueError, match=message):
            build_agent(cls, env, lambda_s=-1)


@for_each_agent
def test_invalid_reward_and_observation_are_rejected(cls):
    with pytest.raises(ValueError, match="reward that is NaN"):
        build_agent(cls, build_toy_env(cls, reward=float("nan"))).learn(5)
    with pytest.raises(ValueError, match="outside Discrete"):
        build_agent(cls, build_toy_env(cls)).values([1])


@for_each_agent
def test_external_reset_stores_no_false_transition(cls):
    env = gym.make("Pendulum-v1" if cls is KLAC else "CartPole-v1")
    agent, steps = build_agent(cls, env).learn(3), []
    stale = agent.collector.raw_observations[DEFAULT_KEY]
    env.reset(seed=1)
    agent.learn(
        1,
        lambda variables, _: steps.append(variables["transitions"]) or True,
        reset_num_timesteps=False,
    )
    assert not np.array_equal(steps[0].observations[DEFAULT_KEY], stale)
