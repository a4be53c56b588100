"""Stable-Baselines3's calls on models, policies, buffers and loggers."""

import copy
import io

import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.ppo import MlpPolicy

from klr_rl import KLAC, KLPO, KLQ
from tests.agents.helpers import (
    ENV_IDS,
    build_agent,
    build_toy_env,
    compute_outputs,
    for_each_agent,
    get_fast_settings,
    save_to_stream,
)


def sample_batch(agent):
    shape = agent.observation_space.shape
    return np.random.default_rng(0).normal(0, 0.1, (5, *shape)).astype(np.float32)


@for_each_agent
def test_assigned_settings_equal_stated_ones(cls):
    settings = {"gamma": 0.5, "learning_rate": 1e-3, "batch_size": 8, "lambda_p": 2.0}
    settings |= {"n_steps": 16, "gae_lambda": 0.5} if cls is KLPO else {"tau": 0.5, "train_freq": 2}
    assigned = build_agent(cls)
    for name, value in settings.items():
        setattr(assigned, name, value)
    assert compute_outputs(assigned.learn(64)) == compute_outputs(
        build_agent(cls, **settings).learn(64)
    )
    loaded = cls.load(save_to_stream(assigned))
    assert {name: getattr(loaded, name) for name in settings} == settings


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("gamma", 2, "gamma"),
        ("horizon", 3, "constructor"),
        ("ent_coef", 0.1, "lambda_p"),
        ("clip_range", 0.1, "lambda_mm"),
    ],
)
def test_assignment_without_effect_raises(name, value, message):
    with pytest.raises((AttributeError, ValueError), match=message):
        setattr(build_agent(KLPO), name, value)


def test_learning_rate_follows_schedule_and_optimizer():
    agent = build_agent(KLQ)
    agent.lr_schedule = lambda progress: 0.01 * progress**2
    assert KLQ.load(save_to_stream(agent)).lr_schedule(0.3) == pytest.approx(9e-4)
    agent.policy.optimizer.param_groups[0]["lr"] = 0.125
    assert agent.learn(40).logger.name_to_value["train/learning_rate"] == 0.125


def test_assigned_risk_weight_and_exploration_rate_apply():
    agent = build_agent(KLQ)
    agent.lambda_s, agent.exploration_rate = -0.01, 0
    batch = np.zeros((200, 4))
    assert (
        agent.learn(60).predict(batch)[0].std()
        == 0
        == agent.diagnostics()["rollout/exploration_rate"]
    )
    agent.exploration_rate = 1
    assert agent.predict(batch)[0].mean() == pytest.approx(0.5, abs=0.1)
    assert agent.problem["lambda_s"] == -0.01
    assert agent.pivot_model is not None


@for_each_agent
def test_loaded_policy_weights_survive_training(cls):
    source = build_agent(cls).learn(96)
    target = build_agent(
        cls, seed=1, learning_rate=1e-9, hyperparameters={"normalize_observations": False}
    )
    target.policy.load_state_dict(source.policy.state_dict())
    expected, actual = (compute_outputs(x) for x in (source, target.learn(64)))
    assert np.allclose(actual[0], expected[0], atol=1e-3)
    assert np.allclose(actual[1], expected[1], rtol=0.02)


def test_behavior_cloning_initializes_training():
    agent = build_agent(KLPO, learning_rate=1e-9)
    batch, optimizer = (
        torch.tensor(sample_batch(agent)),
        torch.optim.SGD(agent.policy.parameters(), 1),
    )
    for _ in range(20):
        optimizer.zero_grad()
        (-agent.policy.evaluate_actions(batch, torch.ones(5))[1].mean()).backward()
        optimizer.step()
    assert agent.learn(64).action_probabilities(batch.numpy())[:, 1].min() > 0.9


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_on_policy_tensor_methods_agree_with_predict(env_id):
    agent = build_agent(KLPO, env_id, MlpPolicy).learn(64)
    batch, policy = sample_batch(agent), agent.policy
    tensor = policy.obs_to_tensor(batch)[0]
    with torch.no_grad():
        actions, values, log_probs = policy(tensor, deterministic=True)
        distribution = policy.get_distribution(tensor[:1].expand(4000, -1))
        samples = distribution.sample()
    assert actions == pytest.approx(agent.predict(batch, deterministic=True)[0], abs=1e-5)
    assert values[:, 0] == pytest.approx(agent.values(batch), rel=1e-5)
    assert abs(log_probs[0] - distribution.log_prob(actions[:1].expand_as(samples))[0]) < 1e-5
    assert abs(distribution.log_prob(samples).mean() + distribution.entropy()[0]) < 0.05


def test_off_policy_networks_agree_with_q_values():
    dqn, sac = build_agent(KLQ).learn(40), build_agent(KLAC).learn(40)
    batch = sample_batch(dqn)
    assert dqn.q_net(torch.tensor(batch)).detach() == pytest.approx(dqn.q_values(batch), rel=1e-5)
    batch = sample_batch(sac)
    scaled = sac.actor(torch.tensor(batch), deterministic=True).detach()
    actions = sac.policy.unscale_action(scaled.numpy())
    assert actions == pytest.approx(sac.predict(batch, deterministic=True)[0], abs=1e-5)
    q = torch.cat(sac.critic(torch.tensor(batch), scaled), 1).mean(1).detach()
    assert q == pytest.approx(sac.q_values(batch, actions), rel=1e-4)


@for_each_agent
def test_policy_and_agent_copies_act_alike(cls):
    agent, stream = build_agent(cls).learn(40), io.BytesIO()
    agent.policy.save(stream)
    batch = sample_batch(agent)
    expected = agent.predict(batch, deterministic=True)[0].tolist()
    for other in (
        type(agent.policy).load(stream),
        copy.deepcopy(agent.policy),
        copy.deepcopy(agent),
    ):
        assert other.predict(batch, deterministic=True)[0].tolist() == expected


def test_added_transitions_are_sampled_and_trained_on():
    agent = build_agent(KLQ, build_toy_env(KLQ), learning_rate=0.02)
    infos = [{}, {"TimeLimit.truncated": True}]
    agent.replay_buffer.add(np.zeros(2), np.zeros(2), np.arange(2), [4, 1], [True, True], infos)
    sample = agent.replay_buffer.sample(20)
    rows = torch.cat([sample.actions, sample.rewards, sample.dones], 1).unique(dim=0)
    assert rows.tolist() == [[0, 4, 1], [1, 1, 0]]
    agent.gamma = 0
    agent.train(gradient_steps=301, batch_size=32)
    assert (agent.update_count, agent.batch_size) == (301, 16)
    assert agent.q_values([0])[0] == pytest.approx([4, 1], abs=0.2)


class AddBonus(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_end(self):
        buffer = self.model.rollout_buffer
        assert buffer.returns == pytest.approx(np.ones((16, 1)), abs=1e-5)
        assert np.exp(buffer.log_probs).max() < 1
        assert buffer.episode_starts.sum() in (5, 6)
        with pytest.raises(ValueError, match="read-only"):
            buffer.advantages += 1
        buffer.rewards += 2


def test_callback_changes_the_rollouts_rewards():
    agent = build_agent(KLPO, build_toy_env(KLPO), gamma=0, **get_fast_settings(KLPO))
    assert agent.learn(400, AddBonus()).values([0]) == pytest.approx([3], abs=0.1)


@for_each_agent
def test_logger_holds_the_latest_training_values(cls):
    agent, counts = build_agent(cls), []

    def record(*_):
        counts.append((agent.logger.name_to_value.get("train/n_updates", 0), agent.update_count))
        return True

    agent.learn(70, record, log_interval=1)
    assert all(logged == actual for logged, actual in counts)
    assert counts[-1][0] > 0


@for_each_agent
def test_load_returns_the_subclass_with_its_attributes(cls):
    class Tuned(cls):
        def __init__(self, env, bonus):
            super().__init__("MlpPolicy", env, gamma=0.5)
            self.bonus, self.history = bonus, []

    agent = Tuned(ENV_IDS[cls], bonus=3)
    agent.history.append(1.5)
    loaded = Tuned.load(save_to_stream(agent))
    assert (type(loaded), loaded.bonus, loaded.history, loaded.gamma) == (Tuned, 3, [1.5], 0.5)
    assert Tuned.load(save_to_stream(agent), bonus=4).bonus == 4
