import tracemalloc
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from klr_rl import TabularMDP, solve
from klr_rl.envs import TabularEnv, make_env
from klr_rl.envs.plotting import trace_route
from klr_rl.envs.tasks.pomdp import TigerEnv

CLIFF = TabularMDP.from_env(gym.make("CliffWalkingSlippery-v1"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "id", [x for x in gym.registry if x.startswith("klr_rl/") and "Log" not in x]
)
def test_registered_envs_pass_check_env(id):
    keywords = {"Tabular": {"mdp": CLIFF}, "POMDP": {"model": TigerEnv().model}}
    check_env(make_env(id, **keywords.get(gym.spec(id).name, {})).unwrapped)


def test_tabular_env_samples_its_table():
    env, observed = TabularEnv(TabularMDP.from_env(make_env("klr_rl/RandomTable-v0"))), Counter()
    env.reset(seed=0)
    for _ in range(5000):
        env.s = 3
        observed[env.step(np.array(1))[:3]] += 1 / 5000
    assert observed == pytest.approx({tuple(rest): p for p, *rest in env.P[3][1]}, abs=0.02)


def test_tabular_env_replaces_a_disallowed_action():
    env = TabularEnv(TabularMDP.from_table({0: {0: [], 1: [(1.0, 0, 2.0, True)]}}))
    env.reset(seed=0)
    assert env.step(0)[:3] == env.P[0][1][0][1:] == (0, 2.0, True)
    assert (env.P[0][0], env.allowed_actions.tolist()) == ([], [[False, True]])
    assert solve(env).q.tolist() == [[-np.inf, 2.0]]
    with pytest.raises(ValueError, match="action -1"):
        env.step(-1)


def test_exploring_starts_cover_nonfinal_states_and_keep_values():
    env = make_env("FrozenLake-v1", exploring_starts=True)
    assert {env.reset(seed=seed)[0] for seed in range(200)} == set(range(16)) - {5, 7, 11, 12, 15}
    original = solve(gym.make("FrozenLake-v1"), gamma=0.9)
    np.testing.assert_allclose(solve(env, gamma=0.9).q, original.q, atol=1e-8)
    assert make_env("CliffWalking-v1", exploring_starts=True).spec.max_episode_steps == 100


@pytest.mark.parametrize("gamma", [0.95, 0.99])
@pytest.mark.parametrize(
    ("lambda_s", "steps", "landmark"), [(-0.5, 12, (0, 3)), (0, 6, (3, 3)), (0.5, 6, (5, 4))]
)
def test_hazard_grid_route_depends_on_lambda_s(gamma, lambda_s, steps, landmark):
    env = make_env("klr_rl/HazardGrid-v0")
    exact = solve(env, gamma=gamma, lambda_s=lambda_s)
    cells = [divmod(state, 7) for state in trace_route(env.unwrapped.grid, exact.policy)]
    assert len(cells) == steps + 1
    assert landmark in cells


def test_hazard_grid_renders_the_agent_and_flags_a_catastrophe():
    text = make_env("klr_rl/HazardGrid-v0", map="S.G\n.H.", render_mode="ansi")
    text.reset(seed=0)
    assert not text.step(2)[4]["catastrophe"]
    assert text.render() == "S @ G\n. H .\n"
    assert text.step(1)[4]["catastrophe"]


@pytest.mark.parametrize(
    ("id", "lambda_s", "action"),
    [
        ("CatastropheChain", 0, 1),
        ("CatastropheChain", -1, 0),
        ("Prospector", 0, 1),
        ("Prospector", -1, 0),
    ],
)
def test_tables_favor_the_risky_action_only_when_neutral(id, lambda_s, action):
    exact = solve(make_env(f"klr_rl/{id}-v0"), gamma=0.99, lambda_s=lambda_s)
    assert exact.policy[-1].argmax() == action


def test_random_table_scales_values_by_reward_scale():
    envs = (make_env("klr_rl/RandomTable-v0", seed=4, reward_scale=scale) for scale in (1, 100))
    small, large = (solve(env, gamma=0.9).q for env in envs)
    np.testing.assert_allclose(large, 100 * small, atol=1e-5)


def test_tabular_env_memory_is_linear_with_distinct_action_labels():
    table = {s: {f"exit{s}": [(1, s, s, True)]} for s in range(3000)}  # S·A is 9 million.
    env = TabularEnv(TabularMDP.from_table(table), start=7)
    other = TabularEnv(env.mdp.replace(reward=env.mdp.reward + 1))
    env.reset(seed=0)
    tracemalloc.start()
    assert env.fingerprint != other.fingerprint
    assert env.step(0)[1] == 7
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1e6
