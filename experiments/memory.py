"""KLQ on Tiger against its exact value, and a recurrent KLPO against RecurrentPPO.

OMP_NUM_THREADS=1 python experiments/memory.py [tiger] [TASK ...]
"""

from functools import partial
from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from harness import parse_options, print_table, run_cases
from race import COLUMNS, Curve, format_race, train_curve
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from klr_rl import KLPO
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.validation.start_value import StartValueValidator

POSITIONS = {"CartPole-v1": [0, 2], "Pendulum-v1": [0, 1]}
TASKS = (*POSITIONS, "CountRecallEasy", "HigherLowerEasy")  # The last two are POPGym's, untuned.
PEER_STEPS, TEST_EPISODES = 51_200, 30
# RL Zoo's for CartPole without velocities. On Pendulum it has gamma=0.9.
PEER_SETTINGS: dict[str, Any] = {
    "n_steps": 32,
    "batch_size": 256,
    "n_epochs": 20,
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "learning_rate": lambda remaining: 1e-3 * remaining,
    "clip_range": lambda remaining: 0.2 * remaining,
    "policy_kwargs": {
        "ortho_init": False,
        "activation_fn": torch.nn.ReLU,
        "lstm_hidden_size": 64,
        "net_arch": [64],
    },
}


def make_task(task: str) -> gym.Env:
    if task not in POSITIONS:
        # RecurrentPPO fails on these tasks' discrete observations, so both agents get one-hot ones.
        return gym.wrappers.FlattenObservation(getattr(import_module("popgym.envs"), task)())
    env, rows = gym.make(task), POSITIONS[task]
    space = gym.spaces.Box(env.observation_space.low[rows], env.observation_space.high[rows])
    return gym.wrappers.TransformObservation(env, lambda x: x[rows], space)


def measure_curve(task: str, is_peer: bool, **settings: Any) -> Curve:
    make = partial(make_task, task)
    envs = make_vec_env(make, 8)
    if is_peer:
        settings |= PEER_SETTINGS | ({"gamma": 0.9} if task == "Pendulum-v1" else {})
        envs = VecNormalize(envs, gamma=settings["gamma"])
    agent = (RecurrentPPO if is_peer else KLPO)("MlpLstmPolicy", envs, **settings)
    if is_peer:
        return train_curve(agent, make, PEER_STEPS, 1, TEST_EPISODES)
    return train_curve(agent, make, 2 * PEER_STEPS, 10, TEST_EPISODES)


def measure_tiger(agent: Any = "KLQ", steps: int = 200_000, **settings: Any) -> dict[str, float]:
    recipe = Recipe(env="klr_rl/Tiger-v0", agent=agent, steps=steps, n_envs=8, settings=settings)
    rows = StartValueValidator(recipe).run().rows
    (learned, exact), listening = rows["V at the start"], rows["Fraction of steps with 'listen'"]
    return {"error": learned / exact - 1, "listening": listening[0], "exact": listening[1]}


if __name__ == "__main__":
    args, rows = parse_options(__doc__, ["tiger", *TASKS]), []
    if "tiger" in args.parts:
        cases = [(measure_tiger, {"lambda_s": weight}) for weight in (0, -0.03)]
        for (_, case), runs in zip(cases, run_cases(cases, args), strict=True):
            means = [f"{np.mean([run[key] for run in runs]):.0%}" for key in ("listening", "exact")]
            rows.append(
                [case["lambda_s"], ", ".join(f"{run['error']:+.1%}" for run in runs), *means]
            )
        print_table(["lambda_s", "V's errors", "Steps that listen", "Exact policy's"], rows)
    rows = []
    for task in (task for task in TASKS if task in args.parts):
        cases = [(measure_curve, {"task": task, "is_peer": x}) for x in (True, False)]
        rows.append([task, *format_race(*run_cases(cases, args))])
    print_table(["Task", *COLUMNS], rows)
