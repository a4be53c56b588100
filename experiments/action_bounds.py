"""Steps to a target return with the usual action bounds, and with bounds 100 times wider.

OMP_NUM_THREADS=1 python experiments/action_bounds.py [TASK ...]
"""

import math
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from harness import parse_options, print_table, run_cases
from stable_baselines3.common.env_util import make_vec_env

from klr_rl.agents.config.registry import get_agent_class
from klr_rl.envs import make_env
from klr_rl.experiments.evaluation import play

# The agent, the target, the steps between tests, and the most steps.
CASES = {
    "Pendulum-v1": [("KLAC", -200, 250, 8000), ("KLPO", -250, 4096, 160_000)],
    "klr_rl/LQG-v0": [("KLAC", -60, 250, 8000), ("KLPO", -60, 1024, 40_000)],
    "InvertedPendulum-v5": [("KLAC", 950, 500, 12_000)],
    "HalfCheetah-v5": [("KLAC", 2000, 2500, 40_000)],
    "LunarLanderContinuous-v3": [("KLAC", 150, 2500, 40_000)],
}
VARIANTS = [(1, {}), (100, {}), (100, {"max_unsearched_range": math.inf})]


def make_task(task: str, factor: float) -> gym.Env:
    """LQG charges for the whole action. The others clip it, and HalfCheetah does both."""
    if "LQG" in task:
        return make_env(task, max_action=2.0 * factor, max_episode_steps=200)
    env: Any = gym.Wrapper(make_env(task))
    env.action_space = gym.spaces.Box(env.action_space.low * factor, env.action_space.high * factor)
    return env


def measure_steps(task: str, case: Any, factor: float, hyperparameters: Any, seed: int) -> float:
    (name, target, interval, budget), make = case, partial(make_task, task, factor)
    envs = make_vec_env(make, 8 if name == "KLPO" else 1)
    agent = get_agent_class(name)("MlpPolicy", envs, seed=seed, hyperparameters=hyperparameters)
    while agent.num_timesteps < budget:
        agent.learn(interval, reset_num_timesteps=False)
        if play(agent, make, 3 if "HalfCheetah" in task else 10).returns.mean() >= target:
            return agent.num_timesteps
    return math.inf


if __name__ == "__main__":
    args, rows = parse_options(__doc__, CASES, seeds=3), []
    for task in args.parts:
        for case in CASES[task]:
            keywords = [{"factor": factor, "hyperparameters": x} for factor, x in VARIANTS]
            cases = [(measure_steps, {"task": task, "case": case} | x) for x in keywords]
            medians = [np.median(steps) for steps in run_cases(cases, args)]
            cells = [f"{x:,.0f}" if x < math.inf else f"> {case[3]:,}" for x in medians]
            rows.append([f"{task}, {case[1]:,}", case[0], *cells])
    print_table(["Task and target", "Agent", "Usual bounds", "Wide", "Wide, no search"], rows)
