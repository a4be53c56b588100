import numpy as np
import pytest

from klr_rl import TabularMDP, solve
from klr_rl.envs import make_env
from klr_rl.exact.solvers.tails.frontier import compute_frontier


def test_one_decision_keeps_the_undominated_gambles():
    gambles = [(1, 1), (0, 3.5), (-2, 6), (-2, 4)]  # Two equally likely rewards.
    table = {0: {a: [(0.5, 0, r, True) for r in pair] for a, pair in enumerate(gambles)}}
    assert compute_frontier(TabularMDP.from_table(table), 5, 0.5) == [(-2, 2), (0, 1.75), (1, 1)]


def test_its_ends_are_the_best_mean_and_the_best_cvar():
    model = TabularMDP.from_env(make_env("klr_rl/HazardGrid-v0"))
    tails, means = np.transpose(compute_frontier(model, 20, 0.05))
    assert means[0] == pytest.approx(solve(model, gamma=1, horizon=20).start_value)
    assert tails[-1] == pytest.approx(solve(model, gamma=1, horizon=20, cvar=0.05).start_value)
    assert (np.diff(means) < 0).all()
