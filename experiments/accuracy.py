"""The agents against exact solutions, with default settings. Cells are: mean (worst seed).

OMP_NUM_THREADS=1 python experiments/accuracy.py [PART ...]
"""

import argparse
from functools import partial
from math import inf
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation, TransformReward
from harness import parse_options, print_table, run_cases
from stable_baselines3.common.env_util import make_vec_env

from klr_rl import KLAC, KLQ, solve, solve_lqg
from klr_rl.agents.config.registry import get_agent_class
from klr_rl.envs import make_env
from klr_rl.exact import breakdown_weight
from klr_rl.experiments.evaluation import FIRST_SEED, play
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.validation.tabular import Validator

# Each table's id, keywords, and gamma and lambda_p. No random table here was used in tuning.
TABLES: dict[str, tuple[str, dict[str, Any], float, float]] = {
    "FrozenLake": ("FrozenLake-v1", {}, 0.95, 20.0),
    "Slippery Cliff": ("CliffWalkingSlippery-v1", {}, 0.95, 1.0),
    "1% catastrophe": ("klr_rl/CatastropheChain-v0", {}, 0.95, 2.0),
    "Random table": ("klr_rl/RandomTable-v0", {"seed": 7}, 0.9, 2.0),
    "Random × 0.01": ("klr_rl/RandomTable-v0", {"seed": 8, "reward_scale": 0.01}, 0.9, 200.0),
    "Random × 100": ("klr_rl/RandomTable-v0", {"seed": 9, "reward_scale": 100.0}, 0.9, 0.02),
}
KLQ_WEIGHTS = {
    "FrozenLake": (-3, 0, 3, 30),
    "Slippery Cliff": (-10, -1, -0.1, 0.5),
    "1% catastrophe": (-1,),
    "Random × 0.01": (-100,),
    "Random × 100": (0.01,),
}
TABULAR: dict[str, list[tuple[str, str, int, dict[str, Any]]]] = {
    "klq": [("KLQ", t, 100_000, {"lambda_s": w}) for t, ws in KLQ_WEIGHTS.items() for w in ws],
    "mm": [("KLQ", "FrozenLake", 50_000, {"lambda_p": inf, "lambda_s": w}) for w in (0, -3)]
    + [("KLQ", "Random table", 50_000, {"lambda_s": -1, "lambda_mm": w}) for w in (0.5, 20, inf)],
    "ball": [
        ("KLQ", "FrozenLake", 50_000, {"radius": 0.02}),
        ("KLQ", "Random table", 50_000, {"radius": 0.3}),
    ],
    "klpo": [
        ("KLPO", table, 100_000, {"lambda_s": weight})
        for table, weight in [
            ("FrozenLake", -3),
            ("FrozenLake", 3),
            ("Random table", -1),
            ("Random table", 1),
            ("Slippery Cliff", -0.1),
        ]
    ],
}
SYSTEMS = {
    "1-D": {"A": 1.0, "B": 0.6, "R": 0.3, "W": 0.15},
    "3-D, 2 actions": {
        "A": [[0.8, 0.3, 0.0], [-0.1, 0.9, 0.1], [0.0, 0.2, 0.7]],
        "B": [[0.6, 0.0], [0.2, 0.5], [0.0, 0.4]],
    },
    # Rotation was never used in tuning, and the double integrator only in the ablation.
    "Double integrator": {"A": [[1.0, 0.3], [0.0, 1.0]], "B": [[0.0], [0.6]]},
    "Rotation": {"A": [[0.7, -0.6], [0.6, 0.7]], "B": [[0.5, 0.0], [0.0, 0.3]]},
}
LQG_CASES = [("1-D", -0.5), *((system, 1 / 3) for system in list(SYSTEMS)[1:])]
CONTROL = [("Pendulum-v1", "KLAC", 8000), ("CartPole-v1", "KLQ", 16_000)]
RISKS = [{"lambda_s": weight} for weight in (-10, -1, 1, 10)] + [{"radius": 0.1}]


def measure_tabular(agent: Any, table: str, steps: int, **settings: Any) -> dict[str, float]:
    env, env_kwargs, gamma, lambda_p = TABLES[table]
    settings = {"gamma": gamma, "lambda_p": lambda_p} | settings
    recipe = Recipe(
        env=env, agent=agent, steps=steps, n_envs=8, env_kwargs=env_kwargs, settings=settings
    )
    return Validator(recipe).run().compute_metrics()


def measure_lqg(system: str, fraction: float, steps: int, **settings: Any) -> dict[str, float]:
    """`fraction` of the breakdown weight, against the baseline N(0, I)."""
    env = make_env("klr_rl/LQG-v0", **SYSTEMS[system])
    matrices, problem = env.get_wrapper_attr("system"), {"gamma": 0.9, "lambda_p": 2.0}
    problem["lambda_s"] = fraction * breakdown_weight(**matrices, **problem)
    exact, (states, actions) = solve_lqg(**matrices, **problem), matrices["B"].shape
    standard = torch.distributions.Normal(torch.zeros(actions), 1.0)
    agent = KLAC("MlpPolicy", env, **problem, baseline=lambda _: standard, **settings).learn(steps)
    x = 0.7 * np.random.default_rng(0).standard_normal((1000, states))
    gain = np.linalg.lstsq(x, agent.predict(x, deterministic=True)[0])[0].T
    value_error = np.abs(agent.values(x) / exact.values(x) - 1).mean()
    return {"value": float(value_error), "gain": float(np.abs(gain - exact.K).max())}


def measure_trading(steps: int, **settings: Any) -> dict[str, float]:
    env = make_env("klr_rl/Trading-v0")
    agent = KLAC("MlpPolicy", env, gamma=1, lambda_s=-1, **settings).learn(steps)
    times, (position, value) = np.arange(10)[:, None] / 10, env.unwrapped.optimum(-1)
    learned = agent.predict(times, deterministic=True)[0].mean(), agent.values(times)[0]
    return {
        "position": abs(float(learned[0]) / position - 1),
        "value": abs(float(learned[1]) / value - 1),
    }


def measure_pixels(steps: int, **settings: Any) -> dict[str, float]:
    """A table with a lit square for each state. The risk premium is the error of ignoring risk."""
    problem, side = {"gamma": 0.9, "lambda_p": 2.0}, 36
    env = make_env("klr_rl/RandomTable-v0", seed=7, exploring_starts=True)
    exact, neutral = (solve(env, **problem, lambda_s=x).q for x in (settings["lambda_s"], 0))
    cells = np.eye(len(exact), 36, dtype=np.uint8).reshape(-1, 6, 6)
    frames = 255 * cells.repeat(side // 6, 1).repeat(side // 6, 2)[:, None]
    space = Box(0, 255, frames.shape[1:], np.uint8)
    images = TransformObservation(env, lambda state: frames[state], space)
    agent = KLQ("CnnPolicy", images, **problem, **settings).learn(steps)
    errors = agent.q_values(frames) - exact, neutral - exact
    return {
        key: float(abs(x).mean() / np.ptp(exact))
        for key, x in zip(("error", "premium"), errors, strict=True)
    }


def measure_control(
    env: str, agent: Any, steps: int, scale: float = 1.0, **settings: Any
) -> dict[str, float]:
    """The mean return and the mean first V of 50 episodes, in the original reward units."""
    n_envs = 8 if agent == "KLPO" else 1
    envs = make_vec_env(lambda: TransformReward(make_env(env), lambda r: scale * r), n_envs)
    trained = get_agent_class(agent)("MlpPolicy", envs, **settings).learn(steps)
    starts = np.array([make_env(env).reset(seed=FIRST_SEED + i)[0] for i in range(50)])
    return {
        "return": float(play(trained, lambda: make_env(env), 50).returns.mean()),
        "value": float(trained.values(starts).mean()) / scale,
    }


def format_cell(results: list[Any], key: str, percent: bool = True) -> str:
    values = np.array([result[key] for result in results])
    if np.isnan(values).all():  # No pair was tried often enough.
        return ""
    if percent:
        return f"{100 * np.nanmean(values):.1f}% ({100 * np.nanmax(values):.1f}%)"
    return f"{values.mean():.3f} ({values.max():.3f})"


def format_range(results: list[Any], key: str) -> str:
    values = [result[key] for result in results]
    return f"{np.mean(values):.0f} ({min(values):.0f} to {max(values):.0f})"


def report_tabular(part: str, args: argparse.Namespace) -> None:
    cases = [
        (measure_tabular, {"agent": a, "table": t, "steps": n} | s) for a, t, n, s in TABULAR[part]
    ]
    keys = ("mean_error", "max_error", "v_error", "mean_regret")
    rows = [
        [agent, table, f"{steps:,}", ", ".join(f"{k}={v:g}" for k, v in settings.items())]
        + [format_cell(results, key) for key in keys]
        for (agent, table, steps, settings), results in zip(
            TABULAR[part], run_cases(cases, args), strict=True
        )
    ]
    print_table(
        ["Agent", "Problem", "Steps", "Settings", "Q", "Q, worst pair", "V", "Regret"], rows
    )


def report_lqg(args: argparse.Namespace) -> None:
    cases = [(measure_lqg, {"system": s, "fraction": x, "steps": 25_000}) for s, x in LQG_CASES]
    rows = [
        [
            case["system"],
            f"{case['fraction']:+.2f}",
            format_cell(results, "value"),
            format_cell(results, "gain", False),
        ]
        for (_, case), results in zip(cases, run_cases(cases, args), strict=True)
    ]
    print_table(["System", "lambda_s ÷ breakdown", "V", "Gain"], rows)


def report_trading(args: argparse.Namespace) -> None:
    (results,) = run_cases([(measure_trading, {"steps": 50_000})], args)
    print_table(
        ["Position", "Value"], [[format_cell(results, "position"), format_cell(results, "value")]]
    )


def report_pixels(args: argparse.Namespace) -> None:
    cases = [(measure_pixels, {"steps": 10_000, "lambda_s": weight}) for weight in (-1, 1)]
    rows = [
        [case["lambda_s"], format_cell(results, "error"), f"{results[0]['premium']:.0%}"]
        for (_, case), results in zip(cases, run_cases(cases, args), strict=True)
    ]
    print_table(["lambda_s", "Q's error", "That of the neutral Q"], rows)


def report_sweep(variants: list[dict[str, float]], tasks: Any, args: argparse.Namespace) -> None:
    rows, header = [], ["Setting"]
    for variant in [{}, *variants]:
        cases = [
            (measure_control, {"env": e, "agent": a, "steps": n} | variant) for e, a, n in tasks
        ]
        cells = [
            format_range(x, key) for x in run_cases(cases, args) for key in ("return", "value")
        ]
        rows.append(["".join(f"`{k}={v}`" for k, v in variant.items()) or "Neutral", *cells])
    for env, agent, steps in tasks:
        header += [f"{agent}, {env}, {steps:,} steps", "V"]
    print_table(header, rows)


PARTS = {part: partial(report_tabular, part) for part in TABULAR} | {
    "lqg": report_lqg,
    "trading": report_trading,
    "pixels": report_pixels,
    "collapse": partial(report_sweep, RISKS, CONTROL),
    "scale": partial(
        report_sweep, [{"scale": 0.01}, {"scale": 100}], [*CONTROL, ("CartPole-v1", "KLPO", 40_000)]
    ),
}

if __name__ == "__main__":
    arguments = parse_options(__doc__, PARTS)
    for name in arguments.parts:
        PARTS[name](arguments)
