"""Small agents, environments and comparisons that the agents' tests share."""

import io
from collections.abc import Mapping

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from klr_rl import KLAC, KLPO, KLQ
from klr_rl.agents.networks.fused_mlp import FusedMLP
from klr_rl.experiments.recording import RandomPolicy, record_dataset

ENV_IDS = {KLQ: "CartPole-v1", KLAC: "Pendulum-v1", KLPO: "CartPole-v1"}
FULL_STATE = ["replay_buffer", "random_state"]
UNIT_BOX = spaces.Box(-1, 1, (1,))
IMAGE_SPACE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
LOG_STD_RANGE = (-9.0, 2.0)
for_each_agent = pytest.mark.parametrize("cls", ENV_IDS)
for_each_seed = pytest.mark.parametrize("seed", range(3))


class ToyEnv(gym.Env):
    """Random observations and a constant reward, for 3 steps. Actions must be in their space."""

    def __init__(self, observation_space, action_space, reward=1.0, terminates=False):
        self.observation_space, self.action_space = observation_space, action_space
        self.reward, self.terminates, self.time = reward, terminates, 0
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        is_last = self.time == 3
        terminated = is_last and self.terminates
        return self.observation_space.sample(), self.reward, terminated, is_last, {}


def build_toy_env(cls, observations=None, actions=None, **options):
    actions = actions or (UNIT_BOX if cls is KLAC else spaces.Discrete(2))
    return ToyEnv(observations or spaces.Discrete(1), actions, **options)


def observe_time(env):
    return gym.wrappers.TransformObservation(env, lambda _: env.time, spaces.Discrete(4))


def build_agent(cls, env=None, policy=None, **settings):
    """A small seeded agent that starts its updates early."""
    if env is None:
        env = next(env_id for base, env_id in ENV_IDS.items() if issubclass(cls, base))
    is_dict = isinstance(getattr(env, "observation_space", None), spaces.Dict)
    defaults = {"seed": 0, "batch_size": 16, "policy_kwargs": {"net_arch": [8]}}
    defaults |= {"n_steps": 32} if issubclass(cls, KLPO) else {"learning_starts": 20}
    policy = policy or ("MultiInputPolicy" if is_dict else "MlpPolicy")
    return cls(policy, env, **defaults | settings)


def get_fast_settings(cls):
    """Settings with which an agent fits a ToyEnv's values in few steps."""
    updates = {"n_steps": 16} if cls is KLPO else {"learning_starts": 8, "gradient_steps": 1}
    return updates | {"policy_kwargs": {"net_arch": [16]}}


def record_random_log(cls):
    env = gym.make(ENV_IDS[cls])
    return record_dataset(RandomPolicy(env, 0), lambda: gym.make(ENV_IDS[cls]), 300)


def save_to_stream(agent, **options):
    stream = io.BytesIO()
    agent.save(stream, **options)
    return stream


def compute_outputs(agent):
    """The actions, values and Q at fixed Box observations, as lists."""
    shape = agent.observation_space.shape
    observations = np.random.default_rng(0).normal(size=(5, *shape)).astype(np.float32)
    actions = agent.predict(observations, deterministic=True)[0]
    values = agent.values(observations), agent.q_values(observations, actions)
    return [array.tolist() for array in (actions, *values)]


def flatten_tree(tree, key_path=""):
    """The leaves of nested mappings and sequences, by key path."""
    if not isinstance(tree, Mapping | list | tuple):
        return {key_path: tree}
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    subtrees = (flatten_tree(item, f"{key_path}/{key}") for key, item in items)
    return {key: leaf for subtree in subtrees for key, leaf in subtree.items()}


def get_learned_state(agent):
    """The bytes of the parameters and of the newest transitions, by key path."""
    tree = agent.get_parameters()
    if not isinstance(agent, KLPO):
        tree["replay_buffer"] = agent.replay_buffer.get_by_age(np.arange(100))
    return {key: np.asarray(leaf).tobytes() for key, leaf in flatten_tree(tree).items()}


def sample_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def build_random_network(activation="ReLU", use_rms_norm=True, output_size=2):
    """An ensemble of 2 with 3 inputs, whose output layer is not zero."""
    network = FusedMLP(
        [3, 5, 4, output_size], np.random.default_rng(0), 2, activation, use_rms_norm
    )
    network.flat.data.copy_(0.4 * sample_normal(len(network.flat)))
    return network
