import gymnasium as gym
import numpy as np
import pytest
import torch

from klr_rl.experiments.evaluation import play
from klr_rl.experiments.peers import Peer, build_peer
from klr_rl.experiments.peers.zoo import find_zoo_settings


def make_stub_env(id, **kwargs):
    """Stands in for an environment whose simulator may not be installed."""
    env = gym.Env()
    env.spec = gym.envs.registration.EnvSpec(id, gym.spec(id).entry_point, kwargs=kwargs)
    return env


def test_build_peer_applies_the_zoos_environments_and_schedules():
    model = build_peer("ppo", "CartPole-v1", seed=0)
    assert (model.n_envs, model.n_steps, model.gamma) == (8, 32, 0.98)
    assert model.lr_schedule(0.5) == pytest.approx(0.0005)


@pytest.mark.parametrize(
    ("env", "source"),
    [
        (make_stub_env("Hopper-v5"), "Hopper-v4"),
        (make_stub_env("LunarLander-v3", continuous=True), "LunarLanderContinuous-v3"),
        (make_stub_env("LunarLander-v3", enable_wind=True), ", LunarLander-v3"),
        (make_stub_env("CarRacing-v3"), "without env_wrapper"),
        (make_stub_env("FrozenLake-v1"), "SB3 defaults"),
    ],
)
def test_find_zoo_settings_states_its_source(env, source):
    assert source in find_zoo_settings("ppo", env)[1]


def test_peer_instantiates_the_zoos_network():
    settings = find_zoo_settings("ppo", make_stub_env("Hopper-v5"))[0]
    model = Peer(algorithm="ppo", env="Pendulum-v1", settings=settings).build()
    assert model.policy.activation_fn is torch.nn.ReLU
    assert model.policy.net_arch == {"pi": [256, 256], "vf": [256, 256]}


def test_peer_policy_keeps_its_normalization(tmp_path):
    peer = Peer.from_zoo("ppo", "klr_rl/LQG-v0", normalize=True, n_steps=64, n_epochs=1)
    model = peer.build(seed=0).learn(64)
    peer.save_policy(model, tmp_path / "policy")
    restored = peer.load_policy(tmp_path / "policy")
    expected = play(model, peer.make_env, 3).returns
    assert np.array_equal(play(restored, peer.make_env, 3).returns, expected)
    restored.get_vec_normalize_env().norm_obs = False
    assert not np.array_equal(play(restored, peer.make_env, 3).returns, expected)


@pytest.mark.parametrize(("algorithm", "env"), [("sac", "Pendulum-v1"), ("dqn", "CartPole-v1")])
def test_peer_fits_learning_starts_to_the_budget(algorithm, env):
    peer = Peer.from_zoo(algorithm, env, learning_starts=20)
    assert peer.fitted_to(21) == peer
    assert "learning_starts cut from 20 to 2" in peer.fitted_to(20).source
    assert peer.fitted_to(20).build(seed=0).learn(20)._n_updates > 0
