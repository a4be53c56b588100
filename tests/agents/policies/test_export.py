"""`Policy.export`."""

import subprocess
import sys

import numpy as np
import torch
from stable_baselines3 import PPO, SAC

from klr_rl import KLAC, KLPO
from tests.agents.helpers import (
    ENV_IDS,
    build_agent,
)


def test_exported_policy_runs_without_package(tmp_path):
    baselines = {
        KLAC: SAC("MlpPolicy", "Pendulum-v1", buffer_size=1),
        KLPO: PPO("MlpPolicy", "CartPole-v1"),
    }
    for cls, env_id in ENV_IDS.items():
        agent = build_agent(cls, env_id, baseline=baselines.get(cls)).learn(100)
        shape = agent.observation_space.shape
        batch = np.random.default_rng(0).normal(size=(9, *shape)).astype(np.float32)
        actions = agent.predict(batch, deterministic=True)[0]
        torch.export.save(agent.policy.export(), tmp_path / f"{cls.__name__}.pt2")
        np.savez(tmp_path / cls.__name__, batch=batch, actions=actions)
    script = """
import sys
sys.modules.update(klr_rl=None, stable_baselines3=None, gymnasium=None)
import numpy as np, torch
for name in ("KLQ", "KLAC", "KLPO"):
    policy, data = torch.export.load(f"{name}.pt2").module(), np.load(f"{name}.npz")
    for rows in (slice(None), slice(1)):
        actions = policy(torch.tensor(data["batch"][rows])).detach()
        np.testing.assert_allclose(actions, data["actions"][rows], atol=1e-5)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
