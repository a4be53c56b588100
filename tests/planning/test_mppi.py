import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from klr_rl.exact import solve_lqg
from klr_rl.planning import MPPI

A, B = np.array([[1.0, 0.2], [-0.1, 0.9]]), np.array([[0.3, 0.1], [0.2, 0.8]])
SPREAD, STATES = np.array([0.8, 0.5]), np.array([[1.0, -0.5], [-0.3, 0.8]])


def make_linear_planner(noise=0.0, **settings):
    a, b, generator = torch.tensor(A).float(), torch.tensor(B).float(), torch.manual_seed(0)
    return MPPI(
        lambda x, u: x @ a.T + u @ b.T + noise * torch.randn(x.shape, generator=generator),
        lambda x, u: -(x**2).sum(dim=1) - 0.5 * (u**2).sum(dim=1),
        gym.spaces.Box(-np.inf, np.inf, (2,)),
        **{"horizon": 4, "spread": SPREAD, "n_samples": 8001, "seed": 0} | settings,
    )


@pytest.mark.parametrize(
    ("problem", "method"),
    [
        ({"lambda_p": 0.5}, {"iterations": 2}),
        ({"lambda_p": 0.5}, {"lambda_mm": 0.3, "iterations": 10}),
        ({"lambda_p": np.inf}, {"lambda_mm": 0.5, "iterations": 20}),
        (
            {"lambda_p": 0.5, "lambda_s": 0.5},
            {"noise": 0.5, "n_dynamics_samples": 4, "iterations": 2},
        ),
    ],
)
def test_mppi_matches_the_lqg_gain(problem, method):
    W = method.get("noise", 0) ** 2 * np.eye(2)
    system = (A, B, np.eye(2), 0.5 * np.eye(2), W)
    gain = solve_lqg(*system, S0=np.diag(SPREAD**2), gamma=1, horizon=4, **problem).K[0]
    actions, _ = make_linear_planner(**problem, **method).predict(STATES)
    np.testing.assert_allclose(actions, STATES @ gain.T, atol=0.025)


def test_mppi_finds_the_risk_averse_position():
    generator = torch.manual_seed(0)
    planner = MPPI(
        lambda x, u: x + u * (1 + torch.randn(x.shape, generator=generator)),
        lambda x, u: 0 * x[:, 0],
        gym.spaces.Box(-5, 5, (1,)),
        terminal_reward=lambda x: x[:, 0],
        horizon=1,
        spread=0.3,
        lambda_p=np.inf,
        lambda_mm=5,
        lambda_s=-1,
        n_dynamics_samples=500,
        n_samples=100,
        iterations=15,
        seed=0,
    )
    assert planner.predict([0.0])[0] == pytest.approx([1], abs=0.1)  # μ/(ασ²)


def test_mppi_swings_up_the_pendulum_under_evaluate_policy():
    def dynamics(x, u):
        assert u.abs().max() <= 2
        speed = (x[:, 1] + 0.75 * x[:, 0].sin() + 0.15 * u[:, 0]).clamp(-8, 8)
        return torch.stack([x[:, 0] + 0.05 * speed, speed], dim=1)

    def reward(x, u):
        return -(((x[:, 0] + np.pi) % (2 * np.pi) - np.pi) ** 2) - 0.1 * x[:, 1] ** 2

    def to_state(observed):
        return torch.stack([observed[:, 1].atan2(observed[:, 0]), observed[:, 2]], dim=1)

    env = make_vec_env("Pendulum-v1", n_envs=6, seed=0, env_kwargs={"max_episode_steps": 120})
    planner = MPPI(
        dynamics, reward, env.action_space, to_state=to_state, horizon=20, n_samples=128, seed=0
    )
    assert evaluate_policy(planner, env, n_eval_episodes=6)[0] > -250


def test_mppi_resets_only_the_plans_in_episode_start():
    stale = (np.full((2, 4, 2), 50.0),)
    actions, _ = make_linear_planner().predict(STATES, stale, episode_start=np.array([True, False]))
    assert np.abs(actions[0]).max() < 1 < 40 < actions[1].min()


def test_mppi_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="NaN"):
        make_linear_planner(noise=np.nan).predict(STATES[0])
    with pytest.raises(ValueError, match="n_dynamics_samples"):
        make_linear_planner(lambda_s=-1, n_dynamics_samples=1)
    with pytest.raises(ValueError, match="set spread"):
        make_linear_planner(spread=None)
