import sys
from pathlib import Path

import pytest

from klr_rl.experiments.plan.expansion import build_plan
from klr_rl.experiments.plan.study import AgentEntry
from klr_rl.experiments.reporting.comparison import run_comparison
from tests.experiments.helpers import InlineExecutor, build_small_study

SOURCE = """
import gymnasium as gym

class CountEnv(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(9)
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return 0, float(action), False, False, {}

if "Count-v0" not in gym.registry:
    gym.register("Count-v0", CountEnv, max_episode_steps=3)

def select_constant(observation, env, offset=0):
    return env.action_space.n - 1 - offset

class Counter:
    def __init__(self, start):
        self.count = start
    def __call__(self, observation):
        self.count += 1
        return self.count

class Batched:
    def predict(self, observation, state, episode_start, deterministic):
        return observation + 1, None
"""


@pytest.fixture(autouse=True)
def rules_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "fixed_rules", raising=False)
    Path("fixed_rules.py").write_text(SOURCE)


def test_study_scores_fixed_policies_without_training():
    agents = (AgentEntry(agent="fixed_rules:Counter", name="Count", settings={"start": 1}),)
    against = ("fixed_rules:select_constant", "fixed_rules:Batched")
    study = build_small_study("fixed_rules:Count-v0", agents=agents, against=against, episodes=70)
    results = run_comparison(study, Path("out"), InlineExecutor())
    means = {row["agent"]: row["mean"] for row in results.summary if row["agent"] != "KLQ"}
    assert means == {"Count": 2 + 3 + 4, against[0]: 24, against[1]: 3}
    assert {row["against"] for row in results.improvement} == set(means)
    assert not any(row["untrained"] for row in results.summary if row["agent"] in means)


def test_editing_a_fixed_policy_changes_only_its_runs():
    study = build_small_study(against=("fixed_rules:Batched",), seeds=1)
    before = [run.key for run in build_plan(study).runs]
    Path("fixed_rules.py").write_text(SOURCE.replace("observation + 1", "observation + 2"))
    is_same = [run.key == key for run, key in zip(build_plan(study).runs, before, strict=True)]
    assert is_same == [True, True, False]


@pytest.mark.parametrize(
    ("name", "message"),
    [("fixed_rules:missing", "cannot import"), ("fixed_rules:Counter", "'strat'")],
)
def test_plan_rejects_invalid_fixed_policy(name, message):
    with pytest.raises(ValueError, match=message):
        build_plan(build_small_study(agents=(AgentEntry(agent=name, settings={"strat": 1}),)))
