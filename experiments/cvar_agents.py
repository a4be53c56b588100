"""The agents with `cvar`, on tables against the optimum, and on Box tasks against other choices.

OMP_NUM_THREADS=1 python experiments/cvar_agents.py [tables] [boxes]
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from harness import parse_options, print_table, run_cases
from rules import drive_at_safe_speed, hold_position, order_up_to

from klr_rl.envs import make_env
from klr_rl.experiments.evaluation import play
from klr_rl.experiments.peers import build_peer
from klr_rl.experiments.peers.fixed_policy import FunctionPolicy
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.validation.start_value import StartValueValidator
from klr_rl.risk import cvar

BUDGETS = {"KLQ": (50_000, 1), "KLAC": (50_000, 1), "KLPO": (240_000, 8)}  # steps, n_envs
TABLES = {  # The first two were used in tuning.
    "HazardGrid": ("klr_rl/HazardGrid-v0", {}, {"cvar": 0.05}),
    "CatastropheChain": ("klr_rl/CatastropheChain-v0", {}, {"cvar": 0.1}),
    "Random table": ("klr_rl/RandomTable-v0", {"seed": 7}, {"cvar": 0.2, "horizon": 6}),
}
# α, the off-policy agent, the weights to sweep, and a rule with the values of its parameter.
BOXES: dict[str, tuple[float, str, list[float], Callable[..., Any], list[float]]] = {
    "Warehouse": (0.05, "KLQ", [-0.005, -0.02], order_up_to, [12, 16, 20, 24, 28]),
    "IcyRoad": (0.05, "KLAC", [-0.1, -0.25], drive_at_safe_speed, [1.0, 1.05, 1.1, 1.15]),
    "Trading": (0.25, "KLAC", [-0.3, -1.0], hold_position, [0, 5, 10, 15]),
}
TEST_EPISODES = 5000


def build_recipe(env: str, agent: str, settings: dict[str, Any], **keywords: Any) -> Recipe:
    steps, n_envs = BUDGETS[agent]
    return Recipe(
        env=env,
        agent=agent,
        steps=steps,
        n_envs=n_envs,
        settings=settings | {"gamma": 1},
        **keywords,
    )


def measure_table(table: str, agent: str, seed: int) -> float:
    env, env_kwargs, settings = TABLES[table]
    recipe = build_recipe(env, agent, settings | {"seed": seed}, env_kwargs=env_kwargs)
    return StartValueValidator(recipe).run().compute_metrics()["error"]


def measure_agent(task: str, agent: str, **settings: Any) -> float:
    env = f"klr_rl/{task}-v0"
    if agent == "PPO":
        model, make = (
            build_peer("ppo", env, gamma=1.0, **settings).learn(40_000),
            partial(make_env, env),
        )
    else:
        recipe = build_recipe(env, agent, settings)
        model, make = recipe.build().learn(recipe.steps), recipe.make_env
    return float(cvar(play(model, make, TEST_EPISODES).returns, BOXES[task][0]))


def measure_best_rule(task: str) -> float:
    """Its parameter is tuned on the test episodes themselves."""
    alpha, _, _, rule, values = BOXES[task]
    make = partial(make_env, f"klr_rl/{task}-v0")
    policies = (FunctionPolicy(rule, {"level": value}, make()) for value in values)
    return max(float(cvar(play(x, make, TEST_EPISODES).returns, alpha)) for x in policies)


if __name__ == "__main__":
    args = parse_options(__doc__, ["tables", "boxes"])
    if "tables" in args.parts:
        cases = [(measure_table, {"table": t, "agent": a}) for t in TABLES for a in ("KLQ", "KLPO")]
        results = zip(cases, run_cases(cases, args), strict=True)
        rows = [[*case.values(), f"{np.mean(x):.1%} ({max(x):.1%})"] for (_, case), x in results]
        print_table(["Table", "Agent", "Error"], rows)
    for task, (alpha, agent, weights, *_) in BOXES.items() if "boxes" in args.parts else ():
        variants = [{"agent": name, "cvar": alpha} for name in (agent, "KLPO")]
        variants += [{"agent": agent, "lambda_s": weight} for weight in weights] + [
            {"agent": "PPO"}
        ]
        results = run_cases([(measure_agent, {"task": task} | x) for x in variants], args)
        rows = [
            [variant, f"{np.mean(x):.4g} ({min(x):.4g} to {max(x):.4g})"]
            for variant, x in zip(variants, results, strict=True)
        ]
        print_table(
            [task, f"{alpha:.0%} CVaR"], [*rows, ["Best rule", f"{measure_best_rule(task):.4g}"]]
        )
