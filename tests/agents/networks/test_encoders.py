"""Observation spaces, and the running moments of features."""

import numpy as np
import pytest
from gymnasium import spaces

from klr_rl.agents.networks.observations import DEFAULT_KEY
from tests.agents.helpers import (
    ENV_IDS,
    IMAGE_SPACE,
    build_agent,
    build_toy_env,
    for_each_agent,
    get_fast_settings,
)

OBSERVATIONS = {
    "matrix": ("MlpPolicy", spaces.Box(-5, 5, (2, 3), np.float64)),
    "offset": ("MlpPolicy", spaces.Discrete(4, start=-2)),
    "multi": ("MlpPolicy", spaces.MultiDiscrete([2, 3], start=[1, -1])),
    "binary": ("MlpPolicy", spaces.MultiBinary([2, 2])),
    "image": ("CnnPolicy", IMAGE_SPACE),
    "dict": ("MultiInputPolicy", spaces.Dict(image=IMAGE_SPACE, kind=spaces.Discrete(3, start=5))),
}


@for_each_agent
@pytest.mark.parametrize(("policy", "space"), OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_agent_trains_on_observation_space(cls, policy, space):
    env = build_toy_env(cls, space)
    agent = build_agent(
        cls, env, policy, gamma=0, batch_size=4, learning_rate=0.01, **get_fast_settings(cls)
    ).learn(48)
    observation = space.sample()
    assert env.action_space.contains(agent.predict(observation)[0])
    assert agent.values(observation) == pytest.approx([1], abs=0.7)


@for_each_agent
def test_moment_update_preserves_ema_outputs(cls):
    settings = {"seed": 0, "hyperparameters": {"max_input_rescale": 1.0}}
    agent = cls("MlpPolicy", ENV_IDS[cls], **settings).learn(600)
    x = np.random.default_rng(0).normal(0, 0.1, (20, *agent.observation_space.shape))
    encoder, batch = agent.policy.encoder, agent.policy.prepare_batch(x)[0]
    features, values = encoder(batch), agent.values(x)
    outputs = agent.policy.network(features)
    agent._update_observation_moments({DEFAULT_KEY: np.tile(x + 0.1, (10, 1))})
    assert np.abs(encoder(batch) - features).max() > 0.05
    assert agent.policy.network(encoder(batch)) == pytest.approx(outputs, abs=1e-4)
    assert agent.values(x) == pytest.approx(values, abs=1e-3)
