import math
from collections import defaultdict

import numpy as np
import pytest

from klr_rl import solve
from klr_rl.envs import POMDPEnv, make_env
from klr_rl.exact import TabularPOMDP
from klr_rl.exact.solvers.beliefs.heuristic_search import HeuristicSearch, create_risk_scale
from klr_rl.experiments.evaluation import play
from klr_rl.objective import Objective
from klr_rl.risk import risk

TIGER = make_env("klr_rl/Tiger-v0").unwrapped.model
WEIGHTS = [(math.inf, 0), (math.inf, -0.7), (math.inf, 0.7), (2, 0), (2, -0.7), (2, 0.7)]


def build_model(seed):
    """Its rewards take two values, and reveal part of the state."""
    rng = np.random.default_rng(seed)
    transitions, emissions = rng.dirichlet([0.5] * 3, (2, 3)), rng.dirichlet([1] * 2, (2, 3))
    return TabularPOMDP(transitions, emissions, 2.0 * rng.integers(2, size=(2, 3, 3, 1)) - 1)


def enumerate_histories(model, belief, steps, gamma, lambda_p, lambda_s):
    if not steps:
        return 0.0
    q, columns = [], (model.action, model.state, model.next_state, model.observation)
    for action in range(model.n_actions):
        joint = defaultdict(lambda: np.zeros(model.n_states))
        for a, s, target, o, p, r in zip(*columns, model.probability, model.reward, strict=True):
            if a == action and belief[s]:
                joint[o, r][target] += belief[s] * p
        arguments = steps - 1, gamma, lambda_p, lambda_s
        targets = [
            r + gamma * enumerate_histories(model, x / x.sum(), *arguments)
            for (_, r), x in joint.items()
        ]
        q.append(risk(np.array(targets), [x.sum() for x in joint.values()], lambda_s))
    return float(risk(np.array(q), np.full(len(q), 1 / len(q)), lambda_p))


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        ({}, 19.371368),
        ({"gamma": 0.75}, 1.933439),
        ({"lambda_s": -0.03}, 6.174727),
        ({"gamma": 1, "horizon": 8, "lambda_s": -0.03}, 1.154555),
    ],
)
def test_tiger_has_its_reference_values(problem, expected):
    solution = solve(TIGER, **problem)
    assert solution.start_value == pytest.approx(expected, abs=1e-6)
    assert solution.error_bound <= 1e-8


@pytest.mark.parametrize(("lambda_p", "lambda_s"), WEIGHTS)
@pytest.mark.parametrize("gamma", [0.8, 1])
def test_both_methods_match_enumeration(gamma, lambda_p, lambda_s):
    model, problem = build_model(0), {"gamma": gamma, "lambda_p": lambda_p, "lambda_s": lambda_s}
    expected = enumerate_histories(model, model.start, 3, **problem)
    assert solve(model, horizon=3, **problem).start_value == pytest.approx(expected, abs=1e-9)
    objective = Objective(horizon=3, **problem)
    search = HeuristicSearch(model, objective, np.full(2, 0.5), create_risk_scale(model, objective))
    for _ in range(60):
        search.run_trial(math.inf)
    lower, upper = search.compute_bounds()
    assert lower <= expected + 1e-9
    if search.is_convex:
        assert expected - 1e-9 <= upper <= lower + 1e-4


@pytest.mark.parametrize(("lambda_p", "lambda_s"), WEIGHTS)
def test_bounds_under_a_discount_hold_at_any_time_limit(lambda_p, lambda_s):
    model, problem = build_model(1), {"gamma": 0.2, "lambda_p": lambda_p, "lambda_s": lambda_s}
    expected, remainder = enumerate_histories(model, model.start, 4, **problem), 0.2**4 / 0.8
    for time_limit in (1e-6, 0.05):
        solution = solve(model, time_limit=time_limit, **problem)
        assert solution.lower_bound - remainder <= expected <= solution.upper_bound + remainder


def test_the_policy_earns_its_value_in_the_environment():
    model = build_model(2)
    solution = solve(model, gamma=1, horizon=4)
    returns = play(solution, lambda: POMDPEnv(model), 500, max_steps=4).returns
    assert returns.mean() == pytest.approx(solution.start_value, abs=3 * returns.std() / 500**0.5)


def test_an_averse_policy_listens_longer():
    belief = TIGER.update_belief(TIGER.update_belief(TIGER.start, 0, 0), 0, 0)
    assert belief[0] == pytest.approx(0.85**2 / (0.85**2 + 0.15**2))
    policies = [solve(TIGER, lambda_s=x).action_probabilities(belief) for x in (0, -0.03)]
    assert np.argmax(policies, axis=1).tolist() == [2, 0]


@pytest.mark.parametrize("problem", [{"gamma": 1}, {"cvar": 0.1}, {"time_limit": 0}])
def test_an_unsolvable_problem_is_named(problem):
    with pytest.raises(ValueError, match=next(iter(problem))):
        solve(TIGER, **problem)
