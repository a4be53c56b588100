"""The theorems, each against a list of all the trajectories of a tiny model."""

from itertools import product

import gymnasium as gym
import numpy as np
import pytest

from klr_rl import exact
from klr_rl.exact import discounted_weights, evaluate, solve

T = 3
LINEAR = {"gamma": 1, "horizon": T, "lambda_p": 0.7, "lambda_s": 0.7}


@pytest.fixture
def model(random_model):
    return random_model(3)


def sample_policies(model, seed):
    probabilities = np.random.default_rng(seed).random((T, *model.allowed.shape)) * model.allowed
    return probabilities / probabilities.sum(axis=-1, keepdims=True)


def compute_entropic_risk(episodes, weight, gamma=1.0):
    total = sum(p * np.exp(weight * np.polyval(rewards[::-1], gamma)) for p, _, rewards in episodes)
    return np.log(total) / weight


@pytest.mark.parametrize(("weight", "gamma"), [(-1.5, 1), (0.8, 1), (-1.5, 0.7)])
def test_solve_maximizes_the_risk_of_the_whole_return(model, trajectories, weight, gamma):
    final = np.array([2.0, -1.0, 0.5])
    plans = [
        np.eye(2)[[[a, b, 1], [c, d, 1], [e, f, 1]],]
        for a, b, c, d, e, f in product((0, 1), repeat=6)
    ]
    best = max(
        compute_entropic_risk(trajectories(model, plan, 0, final), weight, gamma) for plan in plans
    )
    weights = discounted_weights(weight, gamma, T)
    solution = solve(model, gamma=gamma, horizon=T, lambda_s=weights, terminal_reward=final)
    assert solution.v[0, 0] == pytest.approx(best, abs=1e-12)


@pytest.mark.usefixtures("each_operator")
def test_solve_attains_the_time_varying_objective(model, trajectories):
    lambda_p, lambda_s, baseline = [0.5, 2, 1], [-1, 0.4, -3], sample_policies(model, 0)
    extra = np.random.default_rng(1).normal(size=baseline.shape)
    problem = {
        "lambda_p": lambda_p,
        "lambda_s": lambda_s,
        "baseline": baseline,
        "step_reward": extra,
    }
    solution = solve(model, gamma=0.9, horizon=T, **problem)
    tilts = [solution.tilted_probabilities(t) / model.probability for t in range(T)]
    objective = 0.0
    for p, steps, rewards in trajectories(model, solution.policy, 0):
        payoff = 0.0
        for t, (s, a, i) in enumerate(steps):
            p *= tilts[t][i]
            policy_cost = np.log(solution.policy[t, s, a] / baseline[t, s, a]) / lambda_p[t]
            payoff += 0.9**t * (
                rewards[t] + extra[t, s, a] - policy_cost - np.log(tilts[t][i]) / lambda_s[t]
            )
        objective += p * payoff
    assert solution.v[0, 0] == pytest.approx(objective, abs=1e-12)


@pytest.mark.usefixtures("each_operator")
@pytest.mark.parametrize("weight", [-2, 1])
def test_trajectory_risk_tilts_the_actions_too(model, trajectories, weight):
    policy, problem = sample_policies(model, 0), {"gamma": 1, "horizon": T, "lambda_s": weight}
    whole = exact.trajectory_risk(model, policy, **problem).v[0, 0]
    assert whole == pytest.approx(
        compute_entropic_risk(trajectories(model, policy, 0), weight), abs=1e-12
    )
    assert np.sign(weight) * (whole - evaluate(model, policy, **problem).v[0, 0]) > 0.01


@pytest.mark.parametrize(
    "problem",
    [
        {},
        {"lambda_s": -1},
        {"lambda_s": 1},
        {"radius": 0.1},
        {"lambda_p": 2, "lambda_s": -1},
        {"horizon": T},
    ],
)
def test_iterate_mm_increases_to_the_optimum(model, problem):
    problem = problem | {"gamma": 0.9, "baseline": sample_policies(model, 0)[0]}
    trace = exact.iterate_mm(model, lambda_mm=10, **problem)
    assert len(trace.values) > 2
    assert np.diff(trace.values, axis=0).min() >= -2e-8
    np.testing.assert_allclose(trace.last.v, solve(model, **problem).v, atol=1e-6)


def test_iterate_mm_recovers_underflowed_actions():
    cliff = gym.make("CliffWalking-v1")
    assert exact.iterate_mm(cliff, lambda_mm=1e4, gamma=1).last.v[36] == pytest.approx(-13)


def test_iterate_em_matches_the_posterior_and_increases_the_likelihood(model, trajectories):
    problem, uniform = {"gamma": 1, "horizon": T, "lambda_s": 0.7}, [model.uniform_policy] * T
    once = exact.iterate_em(model, rounds=1, **problem)
    np.testing.assert_allclose(once.last.policy, exact.smooth(model, **LINEAR).solution.policy)
    assert once.values[0, 0] == pytest.approx(
        compute_entropic_risk(trajectories(model, uniform, 0), 0.7)
    )
    trace = exact.iterate_em(model, **problem)
    assert np.diff(trace.values, axis=0).min() >= -1e-12
    np.testing.assert_allclose(trace.last.v, solve(model, **problem).v, atol=1e-6)


def test_smooth_returns_the_posterior_marginals(model, trajectories):
    model, expected = model.replace(start=[0.2, 0.8, 0]), np.zeros((T, 3, 2))
    for start in (0, 1):
        for p, steps, rewards in trajectories(model, [model.uniform_policy] * T, start):
            for t, (s, a, _) in enumerate(steps):
                expected[t, s, a] += model.start[start] * p * np.exp(0.7 * sum(rewards))
    posterior = exact.smooth(model, **LINEAR)
    assert posterior.log_evidence == pytest.approx(np.log(expected[0].sum()))
    np.testing.assert_allclose(posterior.pairs, expected / expected[0].sum(), atol=1e-12)


@pytest.mark.parametrize("project", [exact.i_projection, exact.m_projection])
def test_projections_minimize_their_divergences(model, trajectories, project):
    episodes = trajectories(model, [model.uniform_policy] * T, 0)
    target = np.array([p * np.exp(0.7 * sum(rewards)) for p, _, rewards in episodes])
    target /= target.sum()

    def divergence(policy):
        p = np.array([p for p, _, _ in trajectories(model, policy, 0)])
        return (
            p @ np.log(p / target) if project is exact.i_projection else target @ np.log(target / p)
        )

    best = project(model, 0.7, gamma=1, horizon=T).policy
    nearby = [0.999 * best + 0.001 * sample_policies(model, seed) for seed in range(10)]
    assert divergence(best) < min(map(divergence, nearby))


def test_active_inference_minimizes_free_energy(model, trajectories):
    preferences, uniform = np.array([0.7, 0.1, 0.2]), model.uniform_policy
    solution = exact.active_inference(model, preferences, lambda_p=4, gamma=1, horizon=T)
    free_energy = sum(
        p * np.log(solution.policy[t, s, a] / uniform[s, a] / preferences[model.next_state[i]])
        for p, steps, _ in trajectories(model, solution.policy, 0)
        for t, (s, a, i) in enumerate(steps)
    )
    assert solution.formulation == "SP-SOC"
    assert -4 * solution.v[0, 0] == pytest.approx(free_energy)


def test_desirability_is_the_path_integral_and_solves_a_linear_equation(model, trajectories):
    result = exact.desirability(model, **LINEAR)
    episodes = trajectories(model, [model.uniform_policy] * T, 0)
    assert result.log_z[0, 0] == pytest.approx(0.7 * compute_entropic_risk(episodes, 0.7))
    matrix, exits = result.equation(0)
    np.testing.assert_allclose(result.z[0], matrix @ result.z[1] + exits)


def test_desirability_avoids_underflow():
    coin = exact.TabularMDP.from_table({0: {0: [(0.5, 0, -5.0, False), (0.5, 0, -9.0, False)]}})
    result = exact.desirability(coin, gamma=1, horizon=400, lambda_p=2, lambda_s=2)
    assert result.z[0, 0] == 0
    assert result.log_z[0, 0] == pytest.approx(400 * np.log((np.exp(-10) + np.exp(-18)) / 2))


@pytest.mark.parametrize("horizon", [None, T])
def test_compose_equals_solving_the_mixed_task(model, horizon):
    rng, problem = np.random.default_rng(0), LINEAR | {"horizon": horizon}
    exits, finals = rng.normal(size=(2, len(model.reward))), rng.normal(size=(2, 3))

    def task(exit_rewards, final):
        rewards = np.where(model.terminated, exit_rewards, -np.abs(model.reward))
        return solve(
            model.replace(reward=rewards), terminal_reward=final if horizon else None, **problem
        )

    composed = exact.compose([task(exits[0], finals[0]), task(exits[1], finals[1])], [1, 3])
    direct = task(*(np.log([0.25, 0.75] @ np.exp(0.7 * x)) / 0.7 for x in (exits, finals)))
    for name in ("v", "q", "policy"):
        np.testing.assert_allclose(getattr(composed, name), getattr(direct, name), atol=1e-10)
    np.testing.assert_allclose(composed.tilted_probabilities(), direct.tilted_probabilities())


def test_formulations_reject_unmet_conditions(model):
    discounted, policy = LINEAR | {"gamma": 0.9}, model.uniform_policy
    for call in (
        lambda: exact.desirability(model, **discounted),
        lambda: exact.smooth(model, **discounted),
        lambda: exact.compose([solve(model, **discounted)]),
        lambda: exact.iterate_em(model, gamma=0.9, lambda_s=1),
        lambda: exact.i_projection(model, 1, gamma=0.9),
        lambda: exact.trajectory_risk(model, policy, gamma=0.9, lambda_s=1),
    ):
        with pytest.raises(ValueError, match="needs gamma=1"):
            call()
    with pytest.raises(ValueError, match="needs lambda_p = lambda_s"):
        exact.desirability(model, **LINEAR | {"lambda_s": -0.7})
    costlier = model.replace(reward=model.reward - 1)
    with pytest.raises(ValueError, match="non-terminal rewards"):
        exact.compose([solve(model, **LINEAR), solve(costlier, **LINEAR)])
    with pytest.raises(ValueError, match="evaluated policy"):
        exact.compose([evaluate(model, policy, **LINEAR)])
