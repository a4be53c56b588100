"""A stored run keeps its problem, survives its environment's exceptions, and spares other files."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import klr_rl
from klr_rl.experiments.storage.directories import RECORD
from tests.experiments.helpers import extract_fixtures

SMALL_RUN = "--steps 60 --seed 0 --policy-kwargs {net_arch=[8]} --eval-episodes 2"
EVALUATE = "evaluate run --episodes 10 --alpha 1"
RESUME = "train --resume run --steps 90"
HEADER = "state,action,next_state,probability,reward,terminated\n"
ROWS = ["a,left,end,1,0,yes\n", "a,right,end,1,1,yes\n"]
MAP = "G = reward 1, ends\n\nS . G\n"
ENV_MODULE = """
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Failing(CartPoleEnv):
    step_count, failing_step, failure = 0, None, None

    def step(self, action):
        Failing.step_count += 1
        observation, *rest = super().step(action)
        if Failing.step_count == Failing.failing_step:
            if Failing.failure is None:
                return observation * float("nan"), *rest
            raise Failing.failure("simulator fault")
        return observation, *rest

gym.register("Failing-v0", Failing, max_episode_steps=20)
"""


TRAIN_FAILING = f"train failing_envs:Failing-v0 {SMALL_RUN} --out run"


@pytest.fixture
def failing_env(klr, monkeypatch):
    Path("failing_envs.py").write_text(ENV_MODULE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield importlib.import_module("failing_envs").Failing
    del sys.modules["failing_envs"], sys.modules["gymnasium"].registry["Failing-v0"]


def replace_text(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def assert_rejected(klr, reason):
    checkpoint = Path("run/checkpoint.zip").read_bytes()
    for command in (EVALUATE, RESUME):
        status, _, err = klr(command)
        assert (status, reason in err) == (1, True), err
    assert Path("run/checkpoint.zip").read_bytes() == checkpoint


def assert_warned(klr, reason):
    for command in (EVALUATE, RESUME):
        status, _, err = klr(command)
        assert (status, reason in err) == (0, True), err


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("table.csv", HEADER + "".join(ROWS), HEADER + "".join(reversed(ROWS))),
        ("map.txt", MAP, MAP.replace("reward 1", "reward 2")),
    ],
    ids=["table", "map"],
)
def test_stored_run_rejects_an_edited_model(klr, name, before, after):
    Path(name).write_text(before)
    klr(f"train {name} {SMALL_RUN} --out run")
    Path(name).write_text(after)
    assert_rejected(klr, name)
    status, _, err = klr(f"evaluate run {name} --episodes 10 --alpha 1")
    assert (status, name in err) == (0, True)


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [("g = 9\n", "g = 2\n", "env_kwargs.g"), ("gamma = 0.5", "gamma = 0.6", "settings.gamma")],
)
def test_stored_run_rejects_an_edited_recipe(klr, old, new, key):
    klr(f"train Pendulum-v1 --env-kwargs g=9 --gamma 0.5 {SMALL_RUN} --out run")
    replace_text("run/recipe.toml", old, new)
    assert_rejected(klr, key)


def test_stored_run_rejects_a_relative_path_to_another_file(klr, monkeypatch):
    Path("map.txt").write_text(MAP)
    klr(f"train klr_rl/HazardGrid-v0 --env-kwargs map=map.txt {SMALL_RUN} --out other/run")
    monkeypatch.chdir("other")
    Path("map.txt").write_text(MAP.replace("S . G", "G . S"))
    assert_rejected(klr, "the working directory")
    Path("map.txt").write_text(MAP)
    assert klr(EVALUATE)[::2] == (0, "")


def test_stored_run_warns_of_an_edited_module(klr, failing_env):
    klr(TRAIN_FAILING)
    assert klr(EVALUATE)[::2] == (0, "")
    replace_text("failing_envs.py", "return observation, *rest", "return -observation, *rest")
    assert_warned(klr, "the module failing_envs")


def test_stored_run_warns_of_an_edited_baseline(klr):
    klr_rl.KLQ("MlpPolicy", "CartPole-v1", seed=0).save("baseline.zip")
    klr(f"train CartPole-v1 --baseline baseline.zip {SMALL_RUN} --out run")
    klr_rl.KLQ("MlpPolicy", "CartPole-v1", seed=1).save("baseline.zip")
    assert_warned(klr, "baseline.zip")


def test_resume_accepts_an_upgrade_and_a_run_without_a_record(klr):
    Path("map.txt").write_text(MAP)
    klr(f"train map.txt {SMALL_RUN} --out run")
    record = json.loads(Path("run", RECORD).read_text())
    record["inputs"]["the transition table"] = "digest of another release"
    Path("run", RECORD).write_text(json.dumps(record))
    assert_warned(klr, "the transition table")
    Path("run", RECORD).unlink()
    assert klr(EVALUATE)[0] == klr("train --resume run --steps 120")[0] == 0


def test_resume_keeps_recipe_comments_and_an_agent_without_a_checkpoint(klr):
    klr(f"train CartPole-v1 {SMALL_RUN} --out run")
    replace_text("run/recipe.toml", "steps = 60", "steps = 6_0  # My note.")
    assert klr(RESUME)[0] == 0
    assert "steps = 90  # My note." in Path("run/recipe.toml").read_text()
    Path("run/checkpoint.zip").unlink()
    assert klr("train --resume run --steps 10")[0] == 1
    assert klr_rl.load("run/agent.zip").num_timesteps == 90


@pytest.mark.parametrize(
    ("failure", "failing_step", "options", "saved_steps"),
    [
        (ValueError, 38, "--normalize", 37),
        (BrokenPipeError, 38, "--agent KLPO --n-envs 2", 36),
        (SystemExit, 1, "--agent KLPO", 0),
        (KeyError, 33, "--eval-every 30", 30),  # Raised in evaluation.
    ],
)
def test_train_saves_and_prints_the_traceback_of_an_environment_exception(
    klr, failing_env, failure, failing_step, options, saved_steps
):
    failing_env.failure, failing_env.failing_step = failure, failing_step
    status, _, err = klr(f"{TRAIN_FAILING} {options}")
    assert (status, 'failing_envs.py", line' in err, "simulator fault" in err) == (1, True, True)
    assert klr_rl.load("run/checkpoint.zip").num_timesteps == saved_steps
    assert klr("train --resume run --json")[1]["steps"] == 60


def test_train_keeps_the_previous_checkpoint_after_nan_statistics(klr, failing_env):
    failing_env.failing_step = 38
    assert klr(f"{TRAIN_FAILING} --normalize --checkpoint-seconds 0")[0] == 1
    assert klr("train --resume run --json")[1]["steps"] == 60


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_train_reports_a_failed_log_write_in_one_line(tmp_path):
    script = """
import resource, sys
from klr_rl.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
sys.exit(main("train CartPole-v1 --agent KLPO --steps 9000 --out run".split()))
"""
    result = subprocess.run(
        [sys.executable, "-B", "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert "cannot write run/tensorboard" in result.stderr


def test_train_gives_same_named_runs_separate_shared_logs(klr):
    for parent in "ab":
        klr(f"train CartPole-v1 {SMALL_RUN} --tensorboard-log logs --out {parent}/run")
    klr("train --resume b/run --steps 90")
    assert {path.name: len(list(path.iterdir())) for path in Path("logs").iterdir()} == {
        "run": 1,
        "run-2": 2,
    }


def test_evaluate_gif_replaces_only_its_own_output(klr):
    klr(f"train klr_rl/HazardGrid-v0 --horizon 3 {SMALL_RUN} --out run")
    assert klr(f"{EVALUATE} --gif episode.gif")[0] == klr(f"{EVALUATE} --gif episode.gif")[0] == 0
    assert klr(f"{EVALUATE} --gif run/agent.zip")[0] == 1
    assert klr(f"{EVALUATE} --json")[1]["length"] <= 3


def test_released_run_directory_evaluates_and_resumes(klr, tmp_path):
    extract_fixtures(tmp_path)
    status, result, _ = klr(f"{EVALUATE} --json")
    assert (status, result["env"], result["entropic_weight"]) == (0, "CartPole-v1", -0.01)
    normalizer = klr_rl.load("run/agent.zip").get_vec_normalize_env()
    assert klr("train --resume run --steps 700 --json")[1]["steps"] == 700
    resumed = klr_rl.load("run/agent.zip")
    assert resumed.get_vec_normalize_env().obs_rms.count >= normalizer.obs_rms.count + 100
    assert resumed.settings.policy_kwargs["net_arch"] == [8]
