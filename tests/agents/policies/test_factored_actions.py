"""Actions with independent components."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from klr_rl import KLAC, KLPO, KLQ
from klr_rl.experiments.evaluation import play
from tests.agents.helpers import (
    FULL_STATE,
    UNIT_BOX,
    ToyEnv,
    build_agent,
    get_learned_state,
    save_to_stream,
)

MIXED = spaces.Dict(
    gear=spaces.Discrete(3, start=1),
    rest=spaces.Tuple(
        [spaces.Box(0, 10, (1,)), spaces.MultiBinary(20), spaces.MultiDiscrete([4, 2])]
    ),
)


class TargetEnv(gym.Env):
    """One step. Each component is rewarded for its own value."""

    observation_space, action_space = spaces.Discrete(1), MIXED

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        (level,), switches, pair = action["rest"]
        reward = (action["gear"] == 3) - abs(level - 7) + np.sum(switches == np.arange(20) % 2)
        return 0, float(reward + np.sum(pair == [2, 0])), True, False, {}


def test_klpo_learns_every_component_of_a_mixed_action():
    agent = build_agent(KLPO, make_vec_env(TargetEnv, 8), batch_size=64, learning_rate=0.02).learn(
        4000
    )
    action = KLPO.load(save_to_stream(agent)).predict(0, deterministic=True)[0]
    assert MIXED.contains(action)
    assert TargetEnv().step(action)[1] == pytest.approx(23, abs=0.5)
    assert play(agent, TargetEnv, 2).returns[0] == TargetEnv().step(action)[1]
    assert agent.q_values([0], [action]).shape == (1,)


def test_mixed_action_run_resumes_exactly_under_risk():
    def make():
        return gym.make_vec(gym.envs.registration.EnvSpec("Target", TargetEnv), 2)

    agent = build_agent(KLPO, make(), lambda_s=-0.1, hyperparameters={"advantage_sample_count": 64})
    resumed = KLPO.load(save_to_stream(agent.learn(30), include=FULL_STATE), make())
    states = [get_learned_state(x.learn(40, reset_num_timesteps=False)) for x in (agent, resumed)]
    assert states[0] == states[1]


def test_log_prob_gradient_matches_autograd():
    policy, rng = build_agent(KLPO, TargetEnv()).policy, np.random.default_rng(0)
    output = torch.tensor(rng.normal(size=(policy.codec.size + 1, 5)), requires_grad=True)
    distribution = policy.create_distribution(policy.reference({}, output), output)
    sample = distribution.sample(rng).detach()
    expected = torch.autograd.grad(distribution.compute_log_ratio(sample).sum(), output)[0]
    actual = distribution.compute_log_prob_gradient(sample, 1.0)
    assert actual.detach() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("cls", [KLQ, KLPO])
def test_baseline_of_any_form_gives_the_same_joint_policy(cls):
    env = ToyEnv(UNIT_BOX, spaces.MultiDiscrete([2, 3]))
    first, second = torch.tensor([[0.2, 0.8]]), torch.tensor([[0.1, 0.3, 0.6]])
    expected = np.outer(first, second).ravel()

    def get_components(batch):
        return [torch.distributions.Categorical(p.expand(len(batch), -1)) for p in (first, second)]

    factored = build_agent(KLPO, env, baseline=get_components)
    assert factored.policy.is_factored
    for baseline in (expected, lambda _: expected, get_components, factored):
        agent = build_agent(cls, env, baseline=baseline)
        assert agent.action_probabilities([[0.0]])[0] == pytest.approx(expected, abs=1e-6)
        assert agent.q_values([[0.0]]).shape == (1, 6)


def test_sb3_baseline_with_many_switches_is_reproduced():
    env = ToyEnv(UNIT_BOX, spaces.MultiBinary(20))
    ppo = PPO("MlpPolicy", env)
    ppo.policy.action_net.bias.data = torch.linspace(-2, 2, 20)
    agent, batch = (
        KLPO.load(save_to_stream(build_agent(KLPO, env, baseline=ppo))),
        torch.zeros(1, 1),
    )
    expected, actual = (x.policy.get_distribution(batch).distribution.probs for x in (ppo, agent))
    assert actual.detach() == pytest.approx(expected.detach(), abs=1e-5)


@pytest.mark.parametrize("cls", [KLQ, KLAC])
@pytest.mark.parametrize("actions", [spaces.MultiBinary(13), spaces.MultiBinary(20_000), MIXED])
def test_other_agents_name_klpo(cls, actions):
    with pytest.raises(ValueError, match="KLPO"):
        build_agent(cls, ToyEnv(UNIT_BOX, actions))
