"""Agreement with the answers of an independent solver."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from klr_rl.exact import solve, solve_lqg

CASES = json.loads((Path(__file__).parents[1] / "data" / "reference_values.json").read_text())


def get_problem(case):
    weights = {name: float(case[name]) for name in ("gamma", "lambda_p", "lambda_s")}
    return weights | {"horizon": case["horizon"]}


@pytest.mark.parametrize("case", CASES["tabular"])
@pytest.mark.usefixtures("each_operator")
def test_solve_matches_reference_values(case):
    env = gym.make(case["env"], **case["env_kwargs"])
    solution = solve(env, **get_problem(case), radius=case["radius"])
    v = solution.v[0] if case["horizon"] else solution.v
    np.testing.assert_allclose(v, case["v"], rtol=0, atol=1e-8)
    assert solution.error_bound <= 1e-8


@pytest.mark.parametrize("case", CASES["lqg"])
def test_solve_lqg_matches_reference_values(case):
    solution = solve_lqg(
        *(case[m] for m in ("A", "B", "Q", "R", "W", "K0", "S0")), **get_problem(case)
    )
    for name in "PcKS":
        actual = getattr(solution, name)[0] if case["horizon"] else getattr(solution, name)
        np.testing.assert_allclose(actual, case[name], rtol=0, atol=1e-8)
