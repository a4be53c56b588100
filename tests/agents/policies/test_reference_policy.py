"""The `baseline` keyword: models, functions and controllers."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3

from klr_rl import KLAC, KLPO, KLQ


def sample_observations(env):
    env.observation_space.seed(0)
    return np.array([env.observation_space.sample().clip(-1, 1) for _ in range(20)])


@pytest.mark.parametrize(
    ("cls", "source", "env_id", "spread"),
    [
        (KLAC, SAC, "Pendulum-v1", None),
        (KLAC, PPO, "Pendulum-v1", None),
        (KLAC, TD3, "Pendulum-v1", 0.1),
        (KLAC, KLPO, "Pendulum-v1", None),
        (KLPO, SAC, "Pendulum-v1", None),
        (KLPO, A2C, "CartPole-v1", None),
        (KLQ, DQN, "CartPole-v1", 0.1),
        (KLQ, KLPO, "CartPole-v1", None),
    ],
)
def test_policy_equals_baseline_during_critic_warmup(cls, source, env_id, spread):
    env, torch_state = gym.make(env_id), torch.manual_seed(0)
    model = source("MlpPolicy", env_id, policy_kwargs={"net_arch": [8]}, device="cpu")
    for parameter in model.policy.parameters():
        parameter.data.normal_(0, 0.4, generator=torch_state)
    x = sample_observations(env)
    expected = model.predict(x, deterministic=True)[0]
    agent = cls("MlpPolicy", env, baseline=model, baseline_spread=spread, seed=0, batch_size=16)
    for parameter in model.policy.parameters():
        parameter.data.zero_()
    agent.learn(600)
    assert agent.update_count > 0
    assert agent.predict(x, deterministic=True)[0] == pytest.approx(expected, abs=1e-5)


def test_function_baseline_determines_action_distribution():
    covariance = torch.tensor([[0.04, 0.03], [0.03, 0.09]])
    env = gym.make("klr_rl/LQG-v0", A=np.eye(2))
    agent = KLAC(
        "MlpPolicy",
        env,
        baseline=lambda x: torch.distributions.MultivariateNormal(-x, covariance),
        seed=0,
    )
    actions = agent.predict(np.tile([1.0, -2.0], (20_000, 1)))[0]
    assert actions.mean(axis=0) == pytest.approx([-1, 2], abs=0.01)
    assert np.cov(actions.T) == pytest.approx(covariance.numpy(), abs=0.003)


def test_deterministic_baseline_requires_spread():
    def compute_action(x):
        return -x[:, 2:]

    with pytest.raises(ValueError, match="baseline_spread"):
        KLAC("MlpPolicy", "Pendulum-v1", baseline=compute_action).learn(1)
    agent = KLAC("MlpPolicy", "Pendulum-v1", baseline=compute_action, baseline_spread=0.1, seed=0)
    actions = agent.predict(np.tile([1.0, 0.0, 0.5], (5000, 1)))[0]
    assert (actions.mean(), actions.std()) == pytest.approx((-0.5, 0.2), abs=0.01)
