"""Small studies and environments that several test modules use."""

import tarfile
from pathlib import Path

from klr_rl import TabularMDP
from klr_rl.envs import TabularEnv
from klr_rl.experiments.jobs import execute
from klr_rl.experiments.plan.study import AgentEntry, EnvEntry, Study

ROOT = Path(__file__).parents[2]
FAULTY_ENV = "study_envs:Faulty-v0"
QUICK_PPO = AgentEntry(agent="PPO", settings={"n_steps": 32, "n_epochs": 1, "learning_rate": 0.1})
# Action 0 pays 1 for sure. Action 1 pays 10 or -4 with equal probability.
GAMBLE = {0: {0: [(1.0, 0, 1.0, True)], 1: [(0.5, 0, 10.0, True), (0.5, 0, -4.0, True)]}}
SAFE, RISKY = [1.0, 0.0], [0.0, 1.0]


class InlineExecutor:
    """Runs jobs in this process, records them, and raises KeyboardInterrupt after `stop_after`."""

    def __init__(self, stop_after=None):
        self.jobs, self.stop_after = [], stop_after

    def __call__(self, jobs):
        for key, job in jobs.items():
            if len(self.jobs) == self.stop_after:
                raise KeyboardInterrupt
            self.jobs.append(job)
            yield key, execute(job)


def make_gamble():
    return TabularEnv(TabularMDP.from_table(GAMBLE))


def extract_fixtures(directory):
    """A run directory and a study directory that release 0.1.0 wrote."""
    with tarfile.open(ROOT / "tests/fixtures/format_1/directories.tar.xz") as archive:
        archive.extractall(directory, filter="data")


def build_small_study(env="klr_rl/IcyRoad-v0", env_kwargs=None, sweep=None, **changes):
    entry = EnvEntry(env=env, env_kwargs=env_kwargs or {}, sweep=sweep or {})
    quick = {"seeds": 2, "steps": 64, "episodes": 20, "curve_points": 2, "curve_episodes": 2}
    return Study(envs=(entry,), **quick | {"agents": (QUICK_PPO,), "against": ()} | changes)


def list_scores(results):
    return [(row["agent"], row["seed"], row["mean"], row["cvar"]) for row in results.runs]
