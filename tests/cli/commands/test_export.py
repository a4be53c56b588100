"""`klr export`, and the user's own code in the commands."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import klr_rl
from klr_rl.experiments.recipes import Recipe

SOURCE = """
import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

class Taxi(gym.Env):
    observation_space = spaces.Dict(load=spaces.Box(500, 600, (2,)), zone=spaces.Box(0, 1, (3,)))
    action_space = spaces.Dict(stop=spaces.Discrete(3, start=1), speed=spaces.Box(10, 90, (1,)))

    def observe(self):
        self.state = {
            key: self.np_random.uniform(part.low, part.high).astype(np.float32)
            for key, part in self.observation_space.items()
        }
        return self.state

    def action_masks(self):
        return self.state["zone"] > self.state["zone"].min()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert self.action_masks()[action["stop"] - 1]
        reward = -abs(action["speed"][0] + 500 - self.state["load"][0])
        return self.observe(), float(reward), True, False, {}

def add_bonus(env, bonus):
    return gym.wrappers.TransformReward(env, lambda reward: reward + bonus)

def create_network(size):
    return torch.nn.Sequential(torch.nn.Linear(size, 8), torch.nn.Tanh())

class WriteSteps(BaseCallback):
    def _on_step(self):
        return True

    def _on_training_end(self):
        with open("steps.txt", "w") as file:
            file.write(str(self.num_timesteps))
"""


@pytest.fixture
def user_module(klr, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "user_project", raising=False)
    Path("user_project.py").write_text(SOURCE)


@pytest.mark.usefixtures("user_module")
def test_run_with_user_code_resumes_evaluates_and_exports(klr):
    status, result, _ = klr(
        "train user_project:Taxi --out run --steps 64 --n-steps 32 --normalize --eval-episodes 2 "
        '--wrappers {"user_project:add_bonus"={bonus=1000}} --callbacks user_project:WriteSteps '
        '--policy-kwargs {network_class="user_project:create_network"} --lambda-p 1 --json'
    )
    assert (status, result["agent"]) == (0, "KLPO")
    assert klr("train --resume run --steps 96")[0] == 0
    assert Path("steps.txt").read_text() == "96"
    assert klr("evaluate run --episodes 5 --json")[1]["mean"] > 900
    assert "was not passed" in klr("evaluate run/best.zip")[2]
    assert klr("evaluate run/best.zip run/recipe.toml --episodes 5")[0] == 0
    assert "pass these to load again" in klr("export run/best.zip --out policy.pt2")[2]

    recipe = Recipe.find("run/recipe.toml")
    agent, env = klr_rl.load("run/agent.zip", **recipe.import_settings()), recipe.make_env()
    rows = [(env.reset(seed=seed)[0], env.unwrapped.action_masks()) for seed in range(50)]
    batch = {key: np.array([row[0][key] for row in rows]) for key in env.observation_space}
    masks, normalized = (
        np.array([row[1] for row in rows]),
        agent.get_vec_normalize_env().normalize_obs(batch),
    )
    actions = agent.predict(normalized, deterministic=True, action_masks=masks)[0]
    expected = {key: np.array([action[key] for action in actions]) for key in env.action_space}
    for name in ("policy.pt2", "policy.onnx"):
        assert klr(f"export run --out {name} --json")[1]["inputs"] == [
            "load",
            "zone",
            "action_masks",
        ]
        assert str(Path(klr_rl.__file__).parent).encode() not in Path(name).read_bytes()
    tensors = {key: torch.tensor(value) for key, value in batch.items()}
    from_torch = torch.export.load("policy.pt2").module()(tensors, torch.tensor(masks))
    session = ReferenceEvaluator(onnx.load("policy.onnx"))
    for key, values in expected.items():
        assert from_torch[key].numpy() == pytest.approx(values, abs=1e-3)
        assert session.run([f"action.{key}"], batch | {"action_masks": masks})[0] == pytest.approx(
            values, abs=1e-3
        )


@pytest.mark.usefixtures("user_module")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train CartPole-v1 --wrappers user_project:missing", "cannot import user_project:missing"),
        ("train CartPole-v1 --wrappers user_project:add_bonus", "'bonus'"),
        (
            "train CartPole-v1 --callbacks user_project:Taxi",
            "must give a Stable-Baselines3 callback",
        ),
        ("export missing --out policy.bin", "must end in .onnx or .pt2"),
        ("export missing --out user_project.py.pt2", "no saved agent"),
    ],
)
def test_invalid_code_or_output_is_rejected(klr, command, message):
    status, _, errors = klr(command)
    assert (status, message in errors) == (1, True)
    assert not Path("runs").exists()
