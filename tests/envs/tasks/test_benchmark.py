import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from klr_rl.envs import make_env

TABLE_TASKS = ["Wear", "Inventory", "Queue", "Reservoir", "Throttle", "Harvest"]
TASKS = [*TABLE_TASKS, "Portfolio", "Underwriting"]


def make_task(name):
    return make_env(f"klr_rl/{name}-v0").unwrapped


def compute_start_value(task, policy_weight, lambda_s):
    actions = task.compute_optimal_actions(task.gamma, policy_weight)
    return task.start_probabilities @ task.evaluate_actions(actions, task.gamma, lambda_s)


def test_wear_has_the_known_values():
    values = [compute_start_value(make_task("Wear"), weight, -0.03) for weight in (-0.03, 0)]
    assert values == pytest.approx([-71.69, -86.51], abs=0.005)


def test_portfolio_matches_the_unconstrained_closed_form():
    task, lambda_s = make_task("Portfolio"), -5.0  # No position reaches its bound.
    gain = task.loadings @ np.linalg.inv(task.covariance) / -lambda_s
    actions = task.compute_optimal_actions(0.9, lambda_s)
    np.testing.assert_allclose(actions, task.test_observations @ gain, atol=1e-6)
    # A step's value is xᵀMx with x from N(0, I), and E exp(t·xᵀMx) = det(I − 2tM)^(−1/2).
    M = gain @ task.loadings.T / 2
    future = -np.linalg.slogdet(np.eye(4) - 2 * 0.9 * lambda_s * M)[1] / (2 * lambda_s) / 0.1
    expected = np.trace(M) + future
    assert compute_start_value(task, lambda_s, lambda_s) == pytest.approx(expected, rel=2e-3)


@pytest.mark.filterwarnings("ignore:.*Box")  # Unbounded observations, unnormalized actions.
@pytest.mark.parametrize("name", TASKS)
def test_benchmark_task_passes_the_env_checker(name):
    check_env(make_task(name), skip_render_check=True)


@pytest.mark.parametrize("name", TASKS)
def test_benchmark_task_optimum_beats_the_neutral_policy(name):
    task = make_task(name)
    for weight in task.risk_weights:
        optimum, neutral = (compute_start_value(task, w, weight) for w in (weight, 0))
        assert optimum > neutral + 0.005 * abs(optimum)


@pytest.mark.parametrize("name", TASKS)
def test_benchmark_task_steps_satisfy_the_bellman_equation(name):
    """With the stated V, the mean of exp(λ·(r + γ·V(s') − V(s))) over sampled steps is 1."""
    task, rng = make_task(name), np.random.default_rng(0)
    weight, observations = task.risk_weights[0], task.test_observations
    actions = task.compute_optimal_actions(task.gamma, weight)
    values = task.evaluate_actions(actions, task.gamma, weight)
    indices = {observation.tobytes(): index for index, observation in enumerate(observations)}
    index, residuals = indices.get(task.reset(seed=0)[0].tobytes(), 0), []
    for _ in range(10_000):
        if name not in TABLE_TASKS:  # V is stated only at `test_observations`.
            task.context = observations[index]
        observation, reward, *_ = task.step(actions[index])
        next_index = indices.get(observation.tobytes(), rng.integers(len(values)))
        residuals.append(reward + task.gamma * values[next_index] - values[index])
        index = next_index
    ratios = np.exp(weight * np.array(residuals))
    assert ratios.mean() == pytest.approx(1, abs=4 * ratios.std() / len(ratios) ** 0.5)
