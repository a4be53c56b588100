"""Baselines in checkpoints."""

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC, TD3

from klr_rl import KLAC, KLPO, KLQ
from klr_rl.agents.checkpoint.archive import CheckpointError
from tests.agents.helpers import (
    build_agent,
    compute_outputs,
    save_to_stream,
)


@pytest.mark.parametrize(
    ("cls", "create", "spread"),
    [
        (KLQ, lambda: [0.9, 0.1], None),
        (KLQ, lambda: build_agent(KLPO).learn(64), None),
        (KLQ, lambda: DQN("MlpPolicy", "CartPole-v1", buffer_size=1), 0.2),
        (KLPO, lambda: PPO("MlpPolicy", "CartPole-v1", device="cpu"), None),
        (KLAC, lambda: SAC("MlpPolicy", "Pendulum-v1", buffer_size=1), None),
        (KLAC, lambda: TD3("MlpPolicy", "Pendulum-v1", buffer_size=1), 0.2),
    ],
)
def test_baseline_round_trips(cls, create, spread):
    agent = build_agent(cls, baseline=create(), baseline_spread=spread).learn(40)
    assert compute_outputs(cls.load(save_to_stream(agent))) == compute_outputs(agent)


def test_load_requires_baseline_function():
    agent = build_agent(KLQ, baseline=lambda observations: torch.tensor([0.5, 0.5]))
    with pytest.raises(CheckpointError, match="baseline="):
        KLQ.load(save_to_stream(agent))


def test_nested_baseline_round_trips_without_changing_global_generator():
    inner = build_agent(KLPO, baseline=PPO("MlpPolicy", "CartPole-v1", device="cpu"))
    agent = build_agent(KLQ, baseline=inner)
    file, generator_state = save_to_stream(agent), torch.get_rng_state()
    observations = np.eye(4)
    actual = KLQ.load(file).action_probabilities(observations)
    assert actual.tolist() == agent.action_probabilities(observations).tolist()
    assert torch.equal(torch.get_rng_state(), generator_state)
