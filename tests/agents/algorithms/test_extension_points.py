"""A new critic loss, network or agent takes one definition."""

import copy
import itertools
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import klr_rl
from klr_rl import KLAC, KLPO, KLQ
from klr_rl.agents.config.registry import AGENTS, AgentSpec
from klr_rl.agents.config.settings import OffPolicySettings
from klr_rl.agents.losses.critic import CriticLoss, LinexLoss
from tests.agents.helpers import (
    build_agent,
    build_toy_env,
    compute_outputs,
    for_each_agent,
    get_fast_settings,
    save_to_stream,
)


@dataclass
class ExpectileLoss(CriticLoss):
    expectile: float = 0.9

    def compute_loss(self, outputs, targets, weight, max_exponent):
        td_error = targets - outputs
        return (torch.where(td_error > 0, self.expectile, 1 - self.expectile) * td_error**2).sum()


@pytest.mark.parametrize("base", [KLQ, KLAC])
def test_custom_critic_loss_determines_learned_values(base):
    class ExpectileAgent(base):
        def create_critic_loss(self):
            return ExpectileLoss()

    # Rewards of 0 and 1 in equal numbers have the mean 0.5 and the 0.9-expectile 0.9.
    rewards = itertools.cycle([0.0, 1.0])
    env = gym.wrappers.TransformReward(build_toy_env(base), lambda _: next(rewards))
    agent = build_agent(ExpectileAgent, env, gamma=0, batch_size=64, **get_fast_settings(base))
    assert agent.learn(500).values([0]) == pytest.approx([0.9], abs=0.08)


def create_module(input_size):
    return nn.Sequential(nn.Linear(input_size, 8), nn.GELU())


def create_batch_norm_module(input_size):
    return nn.Sequential(nn.Linear(input_size, 8), nn.BatchNorm1d(8), nn.ReLU())


@for_each_agent
@pytest.mark.parametrize("factory", [create_module, create_batch_norm_module])
def test_custom_network_trains_saves_and_exports(cls, factory):
    settings = {"policy_kwargs": {"network_class": factory}}
    env = build_toy_env(cls, spaces.Box(-1, 1, (2,)), reward=3.0)
    agent = build_agent(cls, env, gamma=0, learning_rate=0.02, **settings)
    initial = copy.deepcopy(agent.policy.network.members.state_dict())
    agent.learn(128)
    batch = np.random.default_rng(0).uniform(-1, 1, (5, 2)).astype(np.float32)
    assert agent.values(batch).mean() == pytest.approx(3, abs=0.6)
    trained = agent.policy.network.members.state_dict()
    assert [key for key in initial if torch.equal(initial[key], trained[key])] == []
    assert agent.values(batch[:1]) == pytest.approx(agent.values(batch)[:1], abs=1e-5)

    loaded = klr_rl.load(save_to_stream(agent), **settings)
    assert compute_outputs(loaded) == compute_outputs(agent)
    exported = loaded.policy.export().module()(torch.tensor(batch)).detach().numpy()
    assert exported == pytest.approx(agent.predict(batch, deterministic=True)[0], abs=1e-5)


@dataclass(frozen=True, kw_only=True, eq=False)
class ExpectileSettings(OffPolicySettings):
    expectile: float = 0.5


class ExpectileQ(KLQ):
    def create_critic_loss(self):
        return ExpectileLoss(self.settings.expectile)


def test_registered_agent_trains_saves_and_loads(monkeypatch):
    spec = AgentSpec(f"{__name__}:ExpectileQ", ExpectileSettings, (spaces.Discrete,))
    monkeypatch.setitem(AGENTS, "ExpectileQ", spec)
    agent = build_agent(ExpectileQ, expectile=0.8).learn(60)
    loaded = klr_rl.load(save_to_stream(agent))
    assert (type(loaded), loaded.critic_loss) == (ExpectileQ, ExpectileLoss(0.8))
    assert loaded.update_count == agent.update_count > 0
    assert compute_outputs(loaded) == compute_outputs(agent)


class NoisyExtractor(nn.Sequential):
    """It has no `features_dim`, and takes no space."""

    def __init__(self):
        super().__init__(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout(0.5))


@for_each_agent
def test_any_module_extracts_features_in_the_right_mode(cls):
    settings = {
        "policy_kwargs": {"features_extractor_class": NoisyExtractor, "activation_fn": nn.GELU}
    }
    settings |= {"n_steps": 33} if cls is KLPO else {}  # That leaves a minibatch of one.
    global_state = torch.get_rng_state()
    agent, same = (build_agent(cls, **settings).learn(36) for _ in range(2))
    assert torch.equal(torch.get_rng_state(), global_state)
    assert compute_outputs(agent) == compute_outputs(agent) == compute_outputs(same)
    extractor = agent.policy.features_extractor
    assert extractor[1].num_batches_tracked == (12 if cls is KLPO else agent.update_count)
    frozen, trained = extractor[0].weight.requires_grad_(False).clone(), extractor[1].weight.clone()
    agent.learn(36)
    assert torch.equal(frozen, extractor[0].weight)
    assert not torch.equal(trained, extractor[1].weight)


@for_each_agent
def test_extra_loss_moves_the_policy(cls):
    class Imitating(cls):
        def compute_extra_loss(self, observations):
            if cls is KLQ:
                return (self.q_net(observations)[:, 0] + 5).square().mean()
            if cls is KLAC:
                return 100 * (self.policy(observations) - 0.8).square().mean()
            distribution = self.policy.get_distribution(observations)
            return -100 * distribution.log_prob(torch.ones(len(observations))).mean()

    agent = build_agent(Imitating, build_toy_env(cls), gamma=0, learning_rate=0.02).learn(300)
    assert agent.predict([0] * 50)[0].mean() == pytest.approx(0.8 if cls is KLAC else 1, abs=0.1)


@for_each_agent
def test_term_added_to_the_builtin_critic_loss_counts(cls):
    class ShiftedLoss(LinexLoss):
        def compute_loss(self, outputs, targets, weight, max_exponent):
            return super().compute_loss(outputs, targets, weight, max_exponent) + outputs.sum()

    class Shifted(cls):
        def create_critic_loss(self):
            return ShiftedLoss()

    # δ²/2 + Q is least where Q is one normalized unit below the target, and that unit is 1.
    agent = build_agent(Shifted, build_toy_env(cls), gamma=0, learning_rate=0.02).learn(300)
    assert agent.values([0]) == pytest.approx([0], abs=0.2)


def test_minigrid_trains_by_the_errors_advice():
    env = gym.make("minigrid:MiniGrid-Empty-5x5-v0")
    with pytest.raises(ValueError, match=r"FilterObservation\(env, \['direction', 'image'\]\)"):
        build_agent(KLQ, env)
    env = gym.wrappers.FilterObservation(env, ["direction", "image"])
    agent = build_agent(KLQ, env, hyperparameters={"wait_for_reward": False}).learn(40)
    assert agent.update_count > 0
    assert env.action_space.contains(agent.predict(env.reset()[0])[0])
