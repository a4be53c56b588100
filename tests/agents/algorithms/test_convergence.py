"""The agents converge to what the exact solvers return for the same keywords."""

from math import inf

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

from klr_rl import KLAC, KLPO, KLQ, TabularMDP, evaluate, solve, solve_lqg
from klr_rl.envs import TabularEnv, make_env
from klr_rl.experiments.evaluation import play
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.validation.tabular import Validator

# In each state, action 0 is safe and action 1 is a gamble with a better mean.
GAMBLES = TabularMDP.from_table(
    {
        0: {0: [(1.0, 1, 0.0, False)], 1: [(0.8, 1, 1.0, False), (0.2, 0, -2.0, False)]},
        1: {0: [(1.0, 0, 0.5, True)], 1: [(0.5, 0, 3.0, True), (0.5, 0, -1.0, True)]},
    }
)

STATES = np.arange(2)


def train_on_gambles(cls, steps, **settings):
    env = make_vec_env(lambda: TabularEnv(GAMBLES, exploring_starts=True), 8)
    return cls("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [16, 16]}, **settings).learn(
        steps
    )


@pytest.mark.parametrize(
    ("cls", "problem", "options"),
    [
        (KLQ, {"lambda_p": 2, "lambda_s": -1.5}, {}),
        (KLQ, {"lambda_p": 2, "lambda_s": -1.5}, {"lambda_mm": 0.5}),
        (KLQ, {"lambda_p": 2, "lambda_s": -1.5}, {"lambda_mm": inf}),
        (KLQ, {"lambda_p": 1, "lambda_s": 1.5, "baseline": [[1.0, 0.0], [0.3, 0.7]]}, {}),
        (KLQ, {"lambda_p": 0, "lambda_s": -1}, {}),
        (KLQ, {"lambda_p": 2, "radius": 0.1}, {}),
        (KLPO, {"lambda_p": 1, "lambda_s": -1.5}, {}),
        (KLPO, {"lambda_p": 1, "lambda_s": 1.5}, {}),
    ],
)
def test_agent_converges_to_exact_solution(cls, problem, options):
    agent = train_on_gambles(cls, 20_000, gamma=0.9, **problem, **options)
    exact = solve(GAMBLES, gamma=0.9, **problem)
    neutral = solve(GAMBLES, gamma=0.9, **problem | {"lambda_s": 0, "radius": None})
    assert np.abs(exact.v - neutral.v).max() > 0.3
    assert agent.values(STATES) == pytest.approx(exact.v, abs=0.1)
    is_visited = exact.policy > 0.05
    assert agent.q_values(STATES)[is_visited] == pytest.approx(exact.q[is_visited], abs=0.15)
    assert agent.action_probabilities(STATES) == pytest.approx(exact.policy, abs=0.08)


@pytest.mark.parametrize(("lambda_s", "best"), [(0, 1), (-1.5, 0)])
def test_klq_refreshing_reaches_unregularized_optimum(lambda_s, best):
    problem = {"gamma": 0.9, "lambda_p": inf, "lambda_s": lambda_s}
    agent = train_on_gambles(KLQ, 8000, **problem, lambda_mm=0.5)
    achieved = evaluate(GAMBLES, agent.action_probabilities(STATES), **problem)
    assert achieved.v == pytest.approx(solve(GAMBLES, **problem).v, abs=0.01)
    assert agent.predict(0, deterministic=True)[0] == best


def test_klac_learns_with_no_policy_penalty():
    # The policy's std collapses, which makes an unsmoothed KL(π‖π_k) hold its mean fixed.
    agent = KLAC("MlpPolicy", "Pendulum-v1", lambda_p=inf, seed=0).learn(3500)
    assert play(agent, lambda: make_env("Pendulum-v1"), 20).returns.mean() > -250


class BetEnv(gym.Env):
    """One bet: the reward is a·(1 + noise) − a²/2, where the noise is N(0, 1)."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Box(-2, 2, (1,))

    def __init__(self, scale=1.0):
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed) or (0, {})

    def step(self, action):
        stake = float(action[0])
        reward = stake * (1 + self.np_random.standard_normal()) - stake**2 / 2
        return 0, self.scale * reward, True, False, {}


def test_klac_solves_high_dimensional_lqg():
    env = make_env("klr_rl/LQG-v0", A=0.8 * np.eye(7), B=0.7 * np.eye(7, 2), max_action=3)
    problem, reference = (
        {"gamma": 0.8, "lambda_p": 2},
        torch.distributions.Normal(torch.zeros(2), 1),
    )
    exact = solve_lqg(**env.unwrapped.system, **problem)
    agent = KLAC("MlpPolicy", env, baseline=lambda _: reference, seed=0, **problem).learn(7000)
    x = np.random.default_rng(0).normal(0, 0.6, (500, 7))
    gain = np.linalg.lstsq(x, agent.predict(x, deterministic=True)[0])[0].T
    assert gain == pytest.approx(exact.K, abs=0.15)
    assert agent.values(x).mean() == pytest.approx(exact.values(x).mean(), rel=0.1)


@pytest.mark.parametrize(
    ("cls", "problem", "stake", "value"),
    [
        # The entropic value of a stake is a − (1 − λ)·a²/2. The ball's is a − |a|·√(2η) − a²/2.
        (KLAC, {"lambda_s": -1}, 0.5, 0.25),
        (KLAC, {"radius": 0.125}, 0.5, 0.125),
        (KLPO, {"lambda_s": -1}, 0.5, 0.25),
    ],
)
def test_continuous_agent_converges_to_risk_averse_action(cls, problem, stake, value):
    settings = {"gradient_steps": 2, "batch_size": 256} if cls is KLAC else {}
    agent = cls(
        "MlpPolicy",
        make_vec_env(BetEnv, 16),
        seed=0,
        policy_kwargs={"net_arch": [16, 16]},
        **settings,
        **problem,
    )
    agent.learn(30_000)
    assert agent.predict(0, deterministic=True)[0] == pytest.approx([stake], abs=0.15)
    assert agent.values([0]) == pytest.approx([value], abs=0.06)


@pytest.mark.parametrize("cls", [KLAC, KLPO])
def test_agent_is_invariant_to_reward_scale(cls):
    def train_and_query(scale):
        agent = cls("MlpPolicy", BetEnv(scale), lambda_s=-1 / scale, seed=0).learn(600)
        return agent.values([0])[0] / scale, agent.predict(0, deterministic=True)[0][0]

    assert train_and_query(2.0**-7) == pytest.approx(train_and_query(2.0**7), rel=1e-3)


@pytest.mark.parametrize("cls", [KLQ, KLPO])
def test_target_kl_is_reached(cls):
    agent = train_on_gambles(cls, 30_000, gamma=0.9, baseline=[0.5, 0.5], target_kl=0.1)
    policy = agent.action_probabilities(STATES)
    divergences = (policy * np.log(policy / 0.5)).sum(axis=1)
    assert divergences @ [0.35, 0.65] == pytest.approx(
        0.1, rel=0.25
    )  # The states' visit fractions.


class RotationEnv(gym.Env):
    """Deterministic: the angle advances by 1, and the reward is cos(2·angle)."""

    observation_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angle = self.np_random.uniform(0, 2 * np.pi)
        return encode_angle(self.angle), {}

    def step(self, action):
        reward, self.angle = np.cos(2 * self.angle), self.angle + 1
        return encode_angle(self.angle), reward, False, False, {}


def encode_angle(angle):
    return np.stack([np.cos(angle), np.sin(angle)], axis=-1).astype(np.float32)


def test_risk_leaves_values_of_deterministic_dynamics_unchanged():
    env = RotationEnv(gym.spaces.Box(-1, 1, (1,)))
    agent = KLAC("MlpPolicy", env, gamma=0.9, lambda_s=-10, seed=0).learn(2500)
    angles, times = np.linspace(0, 2 * np.pi, 20), np.arange(200)
    expected = np.cos(2 * (angles[:, None] + times)) @ 0.9**times
    assert agent.values(encode_angle(angles)) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(("use_pivot", "is_biased"), [(True, False), (False, True)])
def test_pivot_keeps_underfitting_from_being_read_as_risk(use_pivot, is_biased):
    settings = {"hyperparameters": {"use_pivot": use_pivot}, "policy_kwargs": {"net_arch": [2]}}
    env = RotationEnv(gym.spaces.Discrete(2))
    agent = KLQ("MlpPolicy", env, gamma=0.9, lambda_s=-10, seed=0, **settings).learn(2500)
    mean_value = agent.values(encode_angle(np.linspace(0, 2 * np.pi, 20))).mean()  # Exactly 0.
    assert (abs(mean_value) > 1) == is_biased


@pytest.mark.parametrize("cls", [KLQ, KLPO])
def test_rare_loss_counts_at_full_weight(cls):
    table = {0: {0: [(1, 0, -20, False)], 1: [(0.995, 0, 1, False), (0.005, 0, -50, False)]}}
    model, problem = TabularMDP.from_table(table), {"gamma": 0, "lambda_s": -0.5}
    env = make_vec_env(lambda: TabularEnv(model), 8)
    agent = cls("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [16]}, **problem).learn(20_000)
    assert agent.problem["lambda_s"] == pytest.approx(-0.5, rel=0.1)
    assert agent.q_values([0])[0] == pytest.approx(solve(model, **problem).q[0], rel=0.1)
    assert agent.predict(0, deterministic=True)[0] == 0


def test_problem_states_effective_weight():
    agent = KLQ("MlpPolicy", TabularEnv(GAMBLES), lambda_s=-1000, learning_starts=20, seed=0)
    assert agent.problem["lambda_s"] == -1000
    with pytest.warns(UserWarning, match="lambda_s"):
        agent.learn(100)
    assert -1000 < agent.problem["lambda_s"] == agent.risk_scheduler.effective_lambda_s < 0


@pytest.mark.parametrize("cls", [KLQ, KLPO])
def test_automatic_lambda_p_leaves_no_penalty_in_values(cls):
    # A constant schedule keeps the policy soft, where the KL penalty would be large.
    model = TabularMDP.from_table({0: {0: [(1, 0, 0, False)], 1: [(1, 0, 1, False)]}})
    settings = {"hyperparameters": {"lambda_p_schedule": {"start": 1}}, "seed": 0, "gamma": 0.8}
    agent = cls("MlpPolicy", make_vec_env(lambda: TabularEnv(model), 8), **settings).learn(12_000)
    policy = agent.action_probabilities([0])
    expected = evaluate(model, policy, **agent.problem).v
    penalized = evaluate(model, policy, gamma=0.8, lambda_p=agent.temperatures.lambda_p).v
    assert expected - penalized > 0.4
    assert agent.values([0]) == pytest.approx(expected, abs=0.15)


def test_klq_values_tend_to_those_of_its_most_likely_action():
    model = TabularMDP.from_table({0: {0: [(1, 0, 0, False)], 1: [(1, 0, 1, False)]}})
    overrides = {"lambda_p_schedule": {"start": 0.5}, "sharpening_period": 100}
    agent = KLQ("MlpPolicy", TabularEnv(model), gamma=0.8, seed=0, hyperparameters=overrides)
    assert agent.learn(4000).action_probabilities([0])[0, 1] < 0.8
    assert agent.values([0]) == pytest.approx(1 / (1 - 0.8), abs=0.1)


def test_klq_values_stay_below_discounted_sum_of_largest_reward():
    agent = KLQ("MlpPolicy", "CartPole-v1", gamma=0.95, seed=1).learn(3000)
    assert agent.values(np.zeros((1, 4))) == pytest.approx(20, rel=0.05)


def test_klpo_caps_its_weight_in_table_while_critic_is_inaccurate():
    assert -100 < train_on_gambles(KLPO, 2000, lambda_s=-1000).problem["lambda_s"] < 0


@pytest.mark.parametrize(("noise_std", "low", "high"), [(0, 0.9, 1), (10, 0.25, 0.7)])
def test_noisy_rewards_bring_fewer_updates(noise_std, low, high):
    rng = np.random.default_rng(0)
    env = RotationEnv(gym.spaces.Discrete(2))
    env = gym.wrappers.TransformReward(env, lambda r: r + noise_std * rng.normal())
    settings = {"learning_starts": 0, "hyperparameters": {"noise_period": 100}}
    agent = KLQ("MlpPolicy", env, gamma=0.5, seed=0, **settings).learn(1600)
    assert low <= agent.update_count / 800 <= high


def test_klpo_recovers_from_spikes_of_the_exponential_loss():
    """A forgotten fall has λδ = 10. Such gradients can leave Q off by more than its range."""
    settings = {"gamma": 0.95, "lambda_p": 1.0, "lambda_s": -0.1, "seed": 100}
    env = "CliffWalkingSlippery-v1"
    recipe = Recipe(env=env, agent="KLPO", steps=80_000, n_envs=8, settings=settings)
    assert Validator(recipe).run().compute_metrics()["mean_error"] < 0.2
