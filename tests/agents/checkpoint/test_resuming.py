"""A run that is stopped, saved and loaded equals an uninterrupted one, bit for bit."""

import io
import itertools

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from klr_rl import KLAC, KLPO, KLQ
from klr_rl.agents.networks.observations import DEFAULT_KEY
from tests.agents.helpers import (
    FULL_STATE,
    build_agent,
    get_learned_state,
    save_to_stream,
)

STOP, END = 138, 330


class AddImage(gym.ObservationWrapper):
    """A Dict observation with an image, which brings in a feature extractor."""

    def __init__(self, env):
        super().__init__(env)
        image = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8)
        self.observation_space = gym.spaces.Dict(image=image, state=env.observation_space)

    def observation(self, state):
        return {
            "image": np.full((36, 36, 1), 100 + 20 * state[0], np.uint8),
            "state": state,
        }


ENVS = {
    "one": gym.make,
    "three": lambda env_id: make_vec_env(env_id, 3),
    "normalized": lambda env_id: VecNormalize(VecFrameStack(make_vec_env(env_id, 2), 2)),
    "image": lambda env_id: AddImage(gym.make(env_id)),
}

PAIRS = [(KLQ, "CartPole-v1"), (KLAC, "Pendulum-v1"), (KLPO, "CartPole-v1"), (KLPO, "Pendulum-v1")]

CASES = [(*pair, env, {}) for pair, env in itertools.product(PAIRS, ["one", "three", "normalized"])]

CASES += [
    (KLQ, "FrozenLake-v1", "one", {"baseline": [0.4, 0.2, 0.2, 0.2], "lambda_p": 5.0}),
    (KLQ, "CartPole-v1", "three", {"radius": 0.1, "lambda_s": 0, "horizon": 9, "gamma": 1}),
    (KLQ, "CartPole-v1", "image", {"batch_size": 2, "train_freq": 16}),
    (KLAC, "klr_rl/LQG-v0", "one", {"radius": 0.1, "lambda_s": 0, "train_freq": 5}),
    (KLAC, "Pendulum-v1", "one", {"lambda_p": LinearSchedule(1, 9, 1), "learning_starts": 200}),
    (KLAC, "klr_rl/Portfolio-v0", "one", {"refresh_interval": 9}),
    (KLPO, "Pendulum-v1", "one", {"learning_rate": LinearSchedule(1e-2, 0, 1), "horizon": 50}),
]


def build_resumable_agent(cls, env, **settings):
    defaults = {} if cls is KLPO else {"learning_starts": 30, "buffer_size": 100}
    return build_agent(cls, env, **defaults | {"seed": 3, "lambda_s": -0.2} | settings)


def save_to_bytes(agent):
    return save_to_stream(agent, include=FULL_STATE).getvalue()


@pytest.mark.parametrize(("cls", "env_id", "kind", "settings"), CASES)
def test_resumed_run_equals_uninterrupted_run(cls, env_id, kind, settings):
    uninterrupted = build_resumable_agent(cls, ENVS[kind](env_id), **settings).learn(END)
    first = build_resumable_agent(cls, ENVS[kind](env_id), **settings)
    first.learn(END, callback=lambda *_: first.num_timesteps < STOP)
    resumed = cls.load(io.BytesIO(save_to_bytes(first)), ENVS[kind](env_id))
    assert get_learned_state(first) != get_learned_state(uninterrupted)
    for agent in (first, resumed):
        agent.learn(END - STOP, reset_num_timesteps=False)
        assert get_learned_state(agent) == get_learned_state(uninterrupted)


@pytest.mark.parametrize(("cls", "env_id"), PAIRS)
def test_checkpoint_resumes_from_every_step(cls, env_id):
    agent, files = build_resumable_agent(cls, gym.make(env_id, max_episode_steps=9)), []
    agent.learn(70, callback=lambda *_: files.append(save_to_bytes(agent)) is None)
    for step in range(25, 66):
        resumed = cls.load(io.BytesIO(files[step]), gym.make(env_id, max_episode_steps=9))
        assert save_to_bytes(resumed) == files[step]
        resumed.learn(69 - step, reset_num_timesteps=False)
        assert save_to_bytes(resumed) == files[-1]


@pytest.mark.parametrize(("cls", "env_id"), PAIRS)
def test_run_resumes_with_different_env_count(cls, env_id):
    first = build_resumable_agent(cls, make_vec_env(env_id, 3)).learn(120)
    resumed = cls.load(io.BytesIO(save_to_bytes(first)), make_vec_env(env_id, 2))
    assert resumed.learn(120, reset_num_timesteps=False).update_count > first.update_count


@pytest.mark.parametrize(("cls", "env_id"), PAIRS)
def test_seed_determines_run(cls, env_id):
    one, same, other = (
        build_resumable_agent(cls, gym.make(env_id), seed=seed).learn(100) for seed in (1, 1, 2)
    )
    assert save_to_bytes(one) == save_to_bytes(same)
    assert get_learned_state(one) != get_learned_state(other)


class CountingEnv(gym.Env):
    """Each step adds 1, so a false transition shows. No two episodes start alike, seed or not."""

    observation_space, action_space = gym.spaces.Box(0, 1e6, (1,)), gym.spaces.Discrete(2)
    starts = itertools.count(0, 1000)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = next(self.starts) % 10**6
        return np.float32([self.count]), {}

    def step(self, action):
        self.count += 1
        return np.float32([self.count]), 1.0, False, self.count % 1000 == 25, {}


def test_unseeded_environment_resumes_with_new_episodes():
    agent = build_resumable_agent(KLQ, CountingEnv(), buffer_size=1000).learn(40)
    with pytest.warns(UserWarning, match="not reproducible"):
        agent = KLQ.load(io.BytesIO(save_to_bytes(agent)), CountingEnv())
    agent.learn(40, callback=lambda *_: agent.num_timesteps < 50, reset_num_timesteps=False)
    updates = agent.update_count
    agent.learn(29)  # Fewer steps than the warm-up, which must not start again.
    stored = agent.replay_buffer.get_by_age(np.arange(agent.replay_buffer.size()))
    assert (
        stored.next_observations[DEFAULT_KEY] - stored.observations[DEFAULT_KEY]
    ).ravel().tolist() == [1] * 79
    assert agent.update_count > updates


def test_agent_without_saved_buffer_collects_before_training():
    stream, agent = io.BytesIO(), build_resumable_agent(KLQ, gym.make("CartPole-v1")).learn(100)
    agent.save(stream)
    loaded = KLQ.load(stream, gym.make("CartPole-v1")).learn(29, reset_num_timesteps=False)
    assert loaded.update_count == agent.update_count
    assert loaded.learn(100, reset_num_timesteps=False).update_count > agent.update_count
