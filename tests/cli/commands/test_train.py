import importlib
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import klr_rl
from klr_rl.agents.config.registry import AGENTS
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.storage.directories import lock_directory
from klr_rl.experiments.training.estimates import Score
from klr_rl.experiments.training.scoring import Evaluation, ObjectiveScorer
from klr_rl.risk import cvar

SMALL_RUN = "--batch-size 16 --policy-kwargs {net_arch=[8]} --eval-every 200 --eval-episodes 2"
USER_ENV_MODULE = """
import signal, gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Own(CartPoleEnv):
    steps, signal_at = 0, None

    def __init__(self, reward=1.0):
        super().__init__()
        print("Hello from the environment")
        self.reward = reward

    def step(self, action):
        Own.steps += 1
        if Own.signal_at and Own.steps == Own.signal_at[0]:
            signal.raise_signal(Own.signal_at[1])
        observation, _, *rest = super().step(action)
        return observation, self.reward, *rest

gym.register("Own-v0", Own, max_episode_steps=50)
"""


@pytest.fixture
def user_env(klr, monkeypatch):
    Path("my_own_envs.py").write_text(USER_ENV_MODULE)
    monkeypatch.syspath_prepend(".")
    return importlib.import_module("my_own_envs").Own


def read_logged_steps(directory):
    events = EventAccumulator(f"{directory}/tensorboard").Reload()
    return [event.step for event in events.Scalars("eval/objective")]


@pytest.mark.parametrize(("env", "agent"), [("FrozenLake-v1", "KLQ"), ("Pendulum-v1", "KLAC")])
def test_train_writes_settings_logs_and_agents(klr, env, agent):
    status, result, _ = klr(f"train {env} --steps 400 --learning-starts 50 {SMALL_RUN} --json")
    directory = Path(result["folder"])
    assert (status, result["agent"], result["steps"]) == (0, agent, 400)
    assert result["best_score"] >= result["score"]
    assert klr_rl.load(directory / "agent.zip").num_timesteps == 400
    events = EventAccumulator(str(directory / "tensorboard")).Reload()
    scores = {event.step: event.value for event in events.Scalars("eval/objective")}
    best_step = klr_rl.load(directory / "best.zip").num_timesteps
    assert scores[best_step] == pytest.approx(result["best_score"])
    expected = (
        """eval/predicted_risk eval/realized_risk_low eval/cvar_high rollout/ep_rew_cvar_low"""
    )
    assert set(expected.split()) <= set(events.Tags()["scalars"])
    assert klr(f"train {env} --steps 1 {SMALL_RUN} --json")[1]["folder"] == f"{directory}-2"


@pytest.mark.parametrize(("later_returns", "expected_step"), [([-9, 1], 400), ([-9, -1], 200)])
def test_train_keeps_an_earlier_agent_only_if_it_is_significantly_better(
    klr, monkeypatch, later_returns, expected_step
):
    def score_agent(_, agent, training_steps):
        returns = np.array([0, 0] if agent.num_timesteps == 200 else later_returns, float)
        score = Score.from_sample(returns, cvar)
        return Evaluation(score, returns, score, returns)

    monkeypatch.setattr(ObjectiveScorer, "__call__", score_agent)
    klr(f"train CartPole-v1 --steps 400 --seed 0 {SMALL_RUN} --out run")
    assert klr_rl.load("run/best.zip").num_timesteps == expected_step


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_train_resumes_exactly_after_a_signal(klr, user_env, number):
    command = f"train my_own_envs:Own-v0 --agent KLPO --steps 600 --seed 1 {SMALL_RUN} --json --out"
    klr(f"{command} whole")
    user_env.signal_at, handler = (user_env.steps + 137, number), signal.getsignal(number)
    status, result, _ = klr(f"{command} stopped")
    assert (status, result["steps"], result["stopped_by"]) == (128 + number, 137, number.name)
    assert signal.getsignal(number) is handler
    assert klr("train --resume stopped")[0] == 0
    for name in ("agent.zip", "best.zip"):
        assert Path("stopped", name).read_bytes() == Path("whole", name).read_bytes()


def test_resume_extends_the_run_and_purges_stale_logs(klr, monkeypatch):
    # TensorBoard sorts one process's files of one second by this counter as text, where 10 < 9.
    monkeypatch.setattr("tensorboard.summary.writer.event_file_writer._global_uid._value", 1000)
    klr(f"train CartPole-v1 --steps 200 {SMALL_RUN} --out run")
    shutil.copy("run/checkpoint.zip", "early.zip")
    klr("train --resume run --steps 600")
    shutil.copy("early.zip", "run/checkpoint.zip")  # As if it had been killed before saving again.
    assert klr("train --resume run --steps 800 --json")[1]["steps"] == 800
    assert Recipe.find("run/recipe.toml").steps == 800
    assert read_logged_steps("run") == [200, 400, 600, 800]
    assert "already taken 800" in klr("train --resume run --steps 100")[2]


def test_commands_reject_the_directory_of_another_run(klr):
    klr(f"train CartPole-v1 --steps 50 {SMALL_RUN} --out run")
    before = Path("run/agent.zip").read_bytes()
    for command in ("train Pendulum-v1", "validate FrozenLake-v1", "demo"):
        status, _, err = klr(f"{command} --out run")
        assert (status, "--resume run" in err) == (1, True)
    with lock_directory(Path("run")):
        assert "another process" in klr("train --resume run --steps 100")[2]
    assert Path("run/agent.zip").read_bytes() == before


def test_train_stops_at_a_nan_reward(klr, user_env):
    status, _, err = klr("train my_own_envs:Own-v0 --env-kwargs reward=nan")
    assert status == 1
    assert err.splitlines()[-1].startswith(
        "klr: error: the environment returned a reward that is NaN"
    )


@pytest.mark.parametrize("agent", AGENTS)
def test_train_stores_a_resolved_recipe_that_repeats_the_run(klr, agent):
    env = "Pendulum-v1" if agent == "KLAC" else "CartPole-v1"
    start = "--n-steps 50" if agent == "KLPO" else "--learning-starts 50"
    options = "--hyperparameters {popart_rate=0.1} --lambda-mm {start=1,end=2} --out first"
    assert klr(f"train {env} --agent {agent} --steps 150 {start} {SMALL_RUN} {options}")[0] == 0
    settings, saved = Recipe.find("first/recipe.toml").settings, klr_rl.load("first/agent.zip")
    assert settings["learning_rate"]["start"] == saved.settings.learning_rate.start
    assert settings["hyperparameters"].keys() == saved.settings.get_hyperparameters().keys()
    assert klr("train first/recipe.toml --out second")[0] == 0
    assert Path("second/agent.zip").read_bytes() == Path("first/agent.zip").read_bytes()


def test_train_options_override_a_stored_recipe(klr):
    klr(f"train CartPole-v1 --steps 9 {SMALL_RUN} --hyperparameters {{popart_rate=0.1}} --out a")
    klr("train a/recipe.toml --radius 0.1 --tau 0.5 --hyperparameters {one_hot_scale=2} --out b")
    settings = klr_rl.load("b/agent.zip").settings
    assert (settings.radius, settings.tau) == (0.1, 0.5)
    assert (settings.hyperparameters.popart_rate, settings.hyperparameters.one_hot_scale) == (
        0.1,
        2,
    )
    status, _, err = klr("train a/recipe.toml --agent KLPO --out c")
    assert (status, "KLPO ignores KLQ's" in err) == (0, True)
