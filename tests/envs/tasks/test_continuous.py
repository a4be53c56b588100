import math

import numpy as np
import pytest

from klr_rl.envs import make_env


def run_episode(env, action, seed):
    env.reset(seed=seed)
    total, done = 0.0, False
    while not done:
        _, reward, terminated, truncated, info = env.step(np.array([action], np.float32))
        total, done = total + reward, terminated or truncated
    return total, info


def test_lqg_env_follows_its_matrices():
    A, B, W = [[0.9, 0.2], [0.0, 0.7]], [[0.0], [1.0]], [[0.2, 0.1], [0.1, 0.3]]
    env = make_env("klr_rl/LQG-v0", A=A, B=B, W=W, Q=2.0, R=3.0).unwrapped
    x, _ = env.reset(seed=0)
    noise = []
    for _ in range(4000):
        next_state, reward, *_ = env.step(np.array([0.5], np.float32))
        assert reward == pytest.approx(-(2 * x @ x + 3 * 0.25), rel=1e-4)
        noise.append(next_state - np.dot(A, x) - np.dot(B, [0.5]))
        x = next_state
    np.testing.assert_allclose(np.cov(np.transpose(noise)), W, atol=0.02)


@pytest.mark.parametrize("invalid", [{"W": -1.0}, {"A": [[1.0, 2.0]]}, {"Q": math.nan}])
def test_lqg_env_rejects_an_invalid_matrix(invalid):
    with pytest.raises(ValueError, match=f"{next(iter(invalid))} must be"):
        make_env("klr_rl/LQG-v0", **invalid)


def test_trading_env_has_the_published_optimum():
    env = make_env("klr_rl/Trading-v0")
    assert env.unwrapped.optimum(-1.0) == pytest.approx((7.5, 1.125))
    returns = np.array([run_episode(env, 7.5, seed)[0] for seed in range(2000)])
    assert returns.mean() - returns.var() / 2 == pytest.approx(1.125, abs=0.12)


def test_icy_road_trades_mean_return_against_crashes():
    env = make_env("klr_rl/IcyRoad-v0")
    results = {}
    for name, action in {"fast": 0.2, "careful": -0.4}.items():
        episodes = [run_episode(env, action, seed) for seed in range(500)]
        results[name] = np.mean([(total, info["catastrophe"]) for total, info in episodes], axis=0)
    assert results["fast"][0] > results["careful"][0]
    assert results["fast"][1] > 0.12
    assert results["careful"][1] < 0.03
