"""What `save` stores, and what `load` rejects."""

import io
import pickle

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import FlattenExtractor

import klr_rl
from klr_rl import KLAC, KLPO, KLQ
from klr_rl.agents.checkpoint.archive import CheckpointError, read_archive, write_archive
from klr_rl.agents.checkpoint.persistence import translate_errors
from klr_rl.agents.checkpoint.serialization import (
    serialize_setting,
)
from klr_rl.envs import make_env
from tests.agents.helpers import (
    ENV_IDS,
    build_agent,
    compute_outputs,
    save_to_stream,
)


@pytest.mark.parametrize("cls", ENV_IDS)
def test_load_restores_outputs_without_unpickling(cls, monkeypatch):
    agent = build_agent(cls, lambda_s=-0.1, gamma=0.9).learn(100)
    file, before = (
        save_to_stream(agent),
        (np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
    )
    for module, name in [
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ]:
        monkeypatch.delattr(module, name)
    loaded = klr_rl.load(file)
    assert type(loaded) is cls
    assert compute_outputs(loaded) == compute_outputs(agent)
    assert (loaded.problem, loaded.num_timesteps) == (agent.problem, 100)
    assert (np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == before


def test_load_requires_code_settings_and_names_them():
    class CustomExtractor(FlattenExtractor):
        pass

    def get_rate(_):
        return 1e-3

    code = {
        "learning_rate": get_rate,
        "policy_kwargs": {"features_extractor_class": CustomExtractor},
    }
    agent = build_agent(KLQ, **code).learn(60)
    with pytest.raises(
        CheckpointError, match=r"learning_rate=.*get_rate.*policy_kwargs=.*CustomExtractor"
    ):
        KLQ.load(save_to_stream(agent))
    assert compute_outputs(KLQ.load(save_to_stream(agent), **code)) == compute_outputs(agent)
    assert compute_outputs(KLQ.load(save_to_stream(agent), custom_objects=code)) == compute_outputs(
        agent
    )


def test_replay_buffer_is_saved_only_on_request(tmp_path):
    agent = build_agent(KLQ).learn(70)
    assert KLQ.load(save_to_stream(agent)).replay_buffer.size() == 0
    assert KLQ.load(save_to_stream(agent, include=["replay_buffer"])).replay_buffer.size() == 70
    agent.save_replay_buffer(tmp_path / "buffer.pkl")
    other = build_agent(KLQ)
    other.load_replay_buffer(tmp_path / "buffer.pkl")
    assert repr(other.replay_buffer.get_state()) == repr(agent.replay_buffer.get_state())
    with pytest.raises(CheckpointError, match="other spaces"):
        build_agent(KLAC).load_replay_buffer(tmp_path / "buffer.pkl")


@pytest.mark.parametrize("cls", ENV_IDS)
def test_set_parameters_accepts_file_or_mapping(cls):
    agent = build_agent(cls).learn(100)
    for source in (save_to_stream(agent), agent.get_parameters()):
        other = build_agent(cls, seed=1)
        other.set_parameters(source)
        assert compute_outputs(other) == compute_outputs(agent)
    with pytest.raises(ValueError, match="exact_match"):
        other.set_parameters({"policy": agent.get_parameters()["policy"]})


@pytest.mark.parametrize("cls", ENV_IDS)
@pytest.mark.parametrize(("saved", "loaded"), [(0, -1), (-1, 0), (-1, 1)])
def test_parameters_move_between_risk_weights(cls, saved, loaded):
    agent = build_agent(cls, lambda_s=saved).learn(70)
    other = build_agent(cls, lambda_s=loaded, seed=1)
    other.set_parameters(agent.get_parameters())
    for copy in (other, cls.load(save_to_stream(agent), ENV_IDS[cls], lambda_s=loaded)):
        assert compute_outputs(copy) == compute_outputs(agent)
        assert np.sign(copy.learn(70).risk_scheduler.effective_lambda_s) == loaded


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"lamda_s": -1}, "did you mean 'lambda_s'"),
        ({"custom_objects": {"gama": 0.5}}, "did you mean 'gamma'"),
        ({"gamma": 2}, "gamma must be"),
        ({"n_steps": 3}, "n-step"),
        ({"buffer_size": 10**12}, "lower buffer_size"),
        ({"env": "Acrobot-v1"}, "spaces do not match"),
        ({"policy_kwargs": {"net_arch": [9]}}, "does not fit these settings"),
    ],
)
def test_load_validates_keywords(keywords, reason):
    with pytest.raises(ValueError, match=reason):
        KLQ.load(save_to_stream(build_agent(KLQ)), **keywords)


def test_load_keywords_replace_saved_settings():
    agent = KLQ.load(
        save_to_stream(build_agent(KLQ).learn(60)), "CartPole-v1", lambda_p=3.0, gamma=0.5
    ).learn(60)
    assert (agent.temperatures.lambda_p, agent.gamma) == (3.0, 0.5)


def test_save_rejects_misspelled_part():
    with pytest.raises(ValueError, match="did you mean 'replay_buffer'"):
        save_to_stream(build_agent(KLQ), include=["replay-buffer"])


def test_load_rejects_foreign_files():
    with pytest.raises(CheckpointError, match="holds a KLQ, not a KLPO"):
        KLPO.load(save_to_stream(build_agent(KLQ)))
    with pytest.raises(CheckpointError, match="Stable-Baselines3 file"):
        KLQ.load(save_to_stream(DQN("MlpPolicy", "CartPole-v1", buffer_size=1)))
    with pytest.raises(CheckpointError, match="not a klr_rl file"):
        KLQ.load(io.BytesIO(pickle.dumps({})))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("activation_fn", {"class": "collections.Counter"}),
        ("activation_fn", {"schedule": "print", "arguments": {}}),
        ("net_arch", [9000, 9000]),
    ],
)
def test_load_rejects_arbitrary_classes_and_oversized_networks(key, value):
    tree, file = read_archive(save_to_stream(build_agent(KLQ)), "agent"), io.BytesIO()
    tree["settings"]["policy_kwargs"]["table"][key] = value
    write_archive(file, "agent", tree)
    with pytest.raises(CheckpointError, match=r"Counter|print|larger than the weights"):
        KLQ.load(file)


def test_load_keeps_saved_hyperparameters_over_preset():
    env, hyperparameters = make_env("klr_rl/LQG-v0", A=np.eye(5)), {"critic_activation": "Tanh"}
    agent = build_agent(KLAC, env, hyperparameters=hyperparameters).learn(60)
    assert compute_outputs(KLAC.load(save_to_stream(agent))) == compute_outputs(agent)


def test_exclude_omits_setting_and_device():
    file = save_to_stream(build_agent(KLQ, gamma=0.5, lambda_p=2.0), exclude=["gamma", "env"])
    assert not {"gamma", "device"} & set(read_archive(file, "agent")["settings"])
    assert (KLQ.load(file).gamma, KLQ.load(file).lambda_p) == (0.99, 2.0)


def test_load_ignores_rl_zoo_placeholders():
    custom_objects = {"learning_rate": 0.0, "lr_schedule": abs, "clip_range": abs}
    agent = build_agent(KLQ)
    loaded = KLQ.load(save_to_stream(agent), custom_objects=custom_objects)
    assert loaded.settings.learning_rate == agent.settings.learning_rate


def test_load_merges_hyperparameter_overrides_with_saved_values():
    file = save_to_stream(build_agent(KLQ, hyperparameters={"block_size": 2, "popart_rate": 0.5}))
    config = KLQ.load(file, hyperparameters={"block_size": 4}).settings.hyperparameters
    assert (config.block_size, config.popart_rate) == (4, 0.5)


def test_load_does_not_deserialize_overridden_setting():
    tree, file = read_archive(save_to_stream(build_agent(KLQ)), "agent"), io.BytesIO()
    tree["settings"]["lambda_s"] = {"class": "Unknown"}
    write_archive(file, "agent", tree)
    assert KLQ.load(file, lambda_s=-1).settings.lambda_s == -1


def test_load_rejects_unknown_agent():
    tree, file = read_archive(save_to_stream(build_agent(KLQ)), "agent"), io.BytesIO()
    write_archive(file, "agent", tree | {"agent": "Other"})
    with pytest.raises(CheckpointError, match=r": it holds an unknown agent, 'Other'$"):
        klr_rl.load(file)


def test_set_parameters_without_exact_match_changes_only_given_parts():
    source, agent = build_agent(KLQ).learn(40), build_agent(KLQ, seed=1)
    agent.set_parameters(
        {"critic": source.get_parameters()["critic"], "policy": {}}, exact_match=False
    )
    assert torch.equal(agent.online_critic.flat, source.online_critic.flat)
    assert not torch.equal(agent.target_critic.flat, source.target_critic.flat)


def test_load_with_env_id_prints_nothing(capsys):
    KLQ.load(save_to_stream(build_agent(KLQ)), "CartPole-v1")
    assert capsys.readouterr().out == ""


def test_translate_errors_limits_reason_to_one_short_line():
    with pytest.raises(CheckpointError) as error, translate_errors("a.zip"):
        raise ValueError("x\n" * 1000)
    assert str(error.value) == "cannot load a.zip: " + "x " * 200


@pytest.mark.parametrize(
    ("widths", "message"),
    [([10**7], "corrupt"), ({"qf": [10**7 + 1]}, "larger than the weights")],
)
def test_load_limits_net_arch_of_small_file_to_ten_million_weights(widths, message):
    tree, file = read_archive(save_to_stream(build_agent(KLQ)), "agent"), io.BytesIO()
    tree["settings"]["policy_kwargs"] = serialize_setting({"net_arch": widths})
    # This fails the next check, so that a network within the limit is not allocated.
    tree["settings"]["hyperparameters"] = None
    write_archive(file, "agent", tree)
    with pytest.raises(CheckpointError, match=message):
        KLQ.load(file, hyperparameters={})
