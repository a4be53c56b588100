"""The agents' keywords."""

from dataclasses import fields
from unittest import mock

import pytest
import torch
from stable_baselines3.common.buffers import NStepReplayBuffer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import (
    SESSION_START_INFO_TAG,
    parse_session_start_info_plugin_data,
)

from klr_rl import KLAC, KLPO, KLQ
from tests.agents.helpers import (
    ENV_IDS,
    build_agent,
    build_toy_env,
    for_each_agent,
    get_fast_settings,
    get_learned_state,
)
from tests.fixtures.write_fixtures import EXTRACTOR


@for_each_agent
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lamda_s": 1}, "did you mean 'lambda_s'"),
        ({"lambda_s": float("nan")}, "lambda_s must not be NaN"),
        ({"lambda_p": -1}, "lambda_p=-1.*>= 0"),
        ({"lambda_mm": 0}, "lambda_mm=0.*> 0"),
        ({"lambda_p": 2, "target_kl": 0.1}, "not both"),
        ({"replay_buffer_class": NStepReplayBuffer}, "changes the objective"),
        ({"optimize_memory_usage": True}, "final observation"),
        ({"ent_coef": 0.2}, "lambda_p=1/ent_coef"),
        ({"policy_kwargs": {"net_ach": [8]}}, "did you mean 'net_arch'"),
        ({"policy_kwargs": {"net_arch": [10**6, 10**6]}}, "exceeds"),
    ],
)
def test_invalid_setting_is_rejected_with_reason(cls, settings, message):
    with pytest.raises(ValueError, match=message):
        build_agent(cls, build_toy_env(cls), **settings)


@pytest.mark.parametrize("cls", [KLQ, KLAC])
def test_n_step_returns_are_rejected_by_constructor_and_load(cls, tmp_path):
    build_agent(cls, build_toy_env(cls), n_steps=1).save(tmp_path / "agent")
    for create in (
        lambda **s: build_agent(cls, build_toy_env(cls), **s),
        lambda **s: cls.load(tmp_path / "agent", **s),
    ):
        with pytest.raises(ValueError, match="changes the objective"):
            create(n_steps=3)


@for_each_agent
def test_ignored_sb3_keyword_warns(cls):
    kwargs = {"net_arch": [8]}
    with pytest.warns(UserWarning, match="max_grad_norm is ignored"):
        build_agent(cls, build_toy_env(cls), max_grad_norm=0.5, policy_kwargs=kwargs).learn(20)
    assert kwargs == {"net_arch": [8]}


@for_each_agent
def test_schedule_continues_across_learn_calls(cls):
    problems = []
    agent = build_agent(
        cls,
        build_toy_env(cls),
        lambda_p=lambda remaining: 5 - 4 * remaining,
        lambda_s=lambda remaining: remaining - 1,
        **get_fast_settings(cls),
    )
    agent.learn(64).learn(64, callback=lambda *_: problems.append(agent.problem) or True)
    assert problems[0]["lambda_p"] == 3
    assert agent.temperatures.lambda_p == pytest.approx(5, abs=0.3)
    assert agent.risk_scheduler.target_lambda_s == pytest.approx(-1, abs=0.1)


def get_keywords(agent):
    return {field.name: getattr(agent.settings, field.name) for field in fields(agent.settings)}


@for_each_agent
def test_settings_leave_no_default_unresolved(cls):
    agent = cls("MlpPolicy", ENV_IDS[cls])
    optional = "radius horizon baseline baseline_spread target_kl seed tensorboard_log"
    optional += " use_action_masks cvar"
    optional += " n_steps refresh_interval" if cls is KLPO else " train_freq gradient_steps"
    assert {key for key, value in get_keywords(agent).items() if value is None} == set(
        optional.split()
    )
    assert agent.settings.policy_kwargs["net_arch"] == agent.policy.network.sizes[1:-1]
    assert agent.settings.learning_rate.start == agent.diagnostics()["train/learning_rate"]
    if cls is not KLPO:
        assert agent.settings.buffer_size == len(agent.replay_buffer.storage.rewards)


@pytest.mark.parametrize("cls", [KLAC, KLPO])
def test_settings_show_learning_rates_of_optimizers(cls):
    agent = build_agent(cls, learning_rate=0.01, **EXTRACTOR)
    config = agent.settings.hyperparameters
    scales = {
        agent.critic_optimizer: 1,
        agent.actor_optimizer: 1,
        agent.policy.encoder.optimizer: config.extractor_learning_rate_scale,
    }
    for optimizer in scales:
        optimizer.step = mock.Mock(wraps=optimizer.step)
    agent.learn(40)
    for optimizer, scale in scales.items():
        assert {call.args[1] for call in optimizer.step.call_args_list} == {0.01 * scale}


@pytest.mark.parametrize(
    ("cls", "env_id"),
    [*ENV_IDS.items(), (KLQ, "CliffWalking-v1"), (KLPO, "CliffWalking-v1"), (KLAC, "Reacher-v5")],
)
def test_settings_passed_back_repeat_run(cls, env_id):
    first = build_agent(cls, env_id, lambda_s=-0.1, batch_size=None).learn(70)
    second = cls("MlpPolicy", env_id, **get_keywords(first)).learn(70)
    assert first.update_count > 0
    assert get_learned_state(second) == get_learned_state(first)


def test_klpo_refresh_interval_adds_iterations_within_rollout():
    default, frequent, unreached = (
        build_agent(KLPO, n_epochs=6, refresh_interval=interval).learn(64)
        for interval in (None, 4, 1000)
    )
    # Each of the 2 rollouts takes 12 updates, and ends with a refresh.
    assert default.diagnostics()["mm/refreshes"] == unreached.diagnostics()["mm/refreshes"] == 2
    assert frequent.diagnostics()["mm/refreshes"] >= 24 // 4
    assert get_learned_state(unreached) == get_learned_state(default)
    assert not torch.equal(frequent.online_actor.flat, default.online_actor.flat)


@for_each_agent
def test_tensorboard_hparams_list_every_setting(cls, tmp_path):
    agent = build_agent(cls, gamma=0.75, tensorboard_log=tmp_path).learn(1)
    agent.logger.close()
    content = (
        EventAccumulator(str(tmp_path / f"{cls.__name__}_1")).Reload().PluginTagToContent("hparams")
    )
    hparams = parse_session_start_info_plugin_data(content[SESSION_START_INFO_TAG]).hparams
    assert set(get_keywords(agent)) <= set(hparams)
    assert (hparams["gamma"].number_value, hparams["batch_size"].number_value) == (0.75, 16)
    for name in agent.settings.get_hyperparameters():
        assert repr(name) in hparams["hyperparameters"].string_value
