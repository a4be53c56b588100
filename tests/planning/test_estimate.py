import gymnasium as gym
import numpy as np
import pytest

from klr_rl.exact import TabularMDP, discounted_weights, solve
from klr_rl.planning import path_integral

PROBLEM = {"gamma": 1, "horizon": 8, "lambda_p": 3, "lambda_s": 3, "baseline": [0.1, 0.3, 0.5, 0.1]}


def make_lake():
    return gym.make("FrozenLake-v1", desc=["SFH", "FFG"])


def assert_within_errors(estimate, value, policy):
    assert abs(estimate.value - value) < 4 * estimate.standard_error < 0.15
    assert (np.abs(estimate.policy - policy) < 4 * estimate.policy_standard_error).all()


@pytest.mark.parametrize("changes", [{}, {"horizon": None}, {"terminal_reward": np.arange(6) / 9}])
def test_path_integral_matches_solve_on_a_model(changes):
    model, problem = TabularMDP.from_env(make_lake()), PROBLEM | changes
    exact, first = solve(model, **problem), (0, 1) if problem["horizon"] else 1
    assert_within_errors(
        path_integral(model, state=1, **problem), exact.v[first], exact.policy[first]
    )


def test_path_integral_matches_solve_on_a_discounted_environment():
    weights = discounted_weights(3, 0.8, 8)
    problem = PROBLEM | {"gamma": 0.8, "lambda_p": weights, "lambda_s": weights}
    exact = solve(make_lake(), **problem)
    assert_within_errors(
        path_integral(make_lake(), n_rollouts=1500, **problem), exact.v[0, 0], exact.policy[0, 0]
    )


def test_path_integral_standard_error_matches_the_std_over_seeds():
    model = TabularMDP.from_env(make_lake())
    runs = [path_integral(model, n_rollouts=500, seed=seed, **PROBLEM) for seed in range(100)]
    spread = np.std([run.value for run in runs])
    assert np.mean([run.standard_error for run in runs]) == pytest.approx(spread, rel=0.2)
    assert 10 < runs[0].effective_sample_size < 500


class GaussianRewardEnv(gym.Env):
    """Pays the action plus unit noise, from a generator of its own."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        return 0, {}

    def step(self, action):
        return 0, action[0] + self.rng.normal(), True, False, {}


def test_path_integral_resamples_noise_after_a_seeded_reset():
    problem = {"gamma": 1, "lambda_p": 0.5, "lambda_s": 0.5, "n_rollouts": 3000}
    estimate = path_integral(
        GaussianRewardEnv(), baseline=lambda _, rng: rng.normal(size=1), **problem
    )
    assert_within_errors(estimate, value=0.5, policy=0.5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gamma": 0.9}, "needs gamma=1"),
        ({"lambda_s": -3}, "lambda_p = lambda_s"),
        ({}, "truncated after 2"),
    ],
)
def test_path_integral_rejects_invalid_problems(changes, message):
    with pytest.raises(ValueError, match=message):
        path_integral(gym.wrappers.TimeLimit(make_lake(), 2), **PROBLEM | changes)


def test_path_integral_reports_no_standard_error_for_equal_returns():
    model = TabularMDP.from_env(gym.make("FrozenLake-v1", map_name="8x8"))
    with pytest.warns(UserWarning, match="all 50 rollouts returned 0"):
        estimate = path_integral(model, n_rollouts=50, **PROBLEM)
    assert estimate.standard_error == estimate.policy_standard_error.min() == np.inf


def test_path_integral_standard_error_scales_with_tiny_rewards():
    model = TabularMDP.from_table({0: {0: [(0.5, 0, 0, True), (0.5, 0, 1e-30, True)]}})
    estimate = path_integral(model, gamma=1, lambda_p=1, lambda_s=1)
    assert estimate.standard_error * 1e30 == pytest.approx(0.005, rel=0.01)
