import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from klr_rl import KLPO, KLQ, TabularMDP, load, solve
from klr_rl.agents.config.hyperparameters import Hyperparameters
from klr_rl.agents.data.budget_tracker import BudgetTracker
from klr_rl.agents.policies.return_budget import ReturnBudget
from klr_rl.envs import ObserveReturn, TabularEnv
from klr_rl.experiments.evaluation import play
from klr_rl.risk import cvar
from tests.agents.helpers import (
    ENV_IDS,
    FULL_STATE,
    build_agent,
    for_each_agent,
    get_learned_state,
    save_to_stream,
)

# After a coin toss, the best tail gambles only if it is behind. No policy of the state alone does.
TOSS = [(0.5, 1, 0.0, False), (0.5, 1, 4.0, False)]
CHOICE = {0: [(1.0, 1, 0.0, True)], 1: [(0.5, 1, 4.0, True), (0.5, 1, -2.0, True)]}
MODEL = TabularMDP.from_table({0: {0: TOSS, 1: TOSS}, 1: CHOICE})


def make_gamble():
    return ObserveReturn(TabularEnv(MODEL))


@pytest.mark.parametrize(("cls", "steps", "env_count"), [(KLQ, 3000, 4), (KLPO, 8000, 8)])
def test_the_policy_depends_on_the_return_as_the_optimum_does(cls, steps, env_count):
    env = make_vec_env(make_gamble, env_count)
    agent = cls("MultiInputPolicy", env, gamma=1, cvar=0.7, seed=0).learn(steps)
    exact = solve(make_gamble(), **agent.problem)
    learned, optimal = (play(x, make_gamble, 300).returns for x in (agent, exact))
    assert cvar(learned, 0.7) == cvar(optimal, 0.7)
    states = {"observation": [1, 1], "return": [[0.0], [4.0]]}
    assert agent.predict(states, deterministic=True)[0].tolist() == [1, 0]


@pytest.mark.parametrize("gamma", [0.7, 1.0])
@pytest.mark.parametrize("threshold", [-3.0, 0.5, 9.0])
def test_payments_sum_to_the_shortfall(gamma, threshold):
    budget, rewards = ReturnBudget(gym.spaces.Box(0, 1, (1,)), 0.1, gamma), [2.0, -4.0, 1.5]
    z, total = np.array([threshold]), 0.0
    for step, reward in enumerate(rewards):
        total += gamma**step * budget.compute_payments(z, reward)[0]
        z = budget.spend(z, reward, np.inf)
    shortfall = max(threshold - np.polyval(rewards[::-1], gamma), 0)
    assert total == pytest.approx(max(threshold, 0) - shortfall, abs=1e-5)


def test_the_threshold_stays_among_those_with_the_best_tail():
    # 1 episode in 10 crashes, so the 5% quantile is a crash. It costs least past the threshold 5.
    budget = ReturnBudget(gym.spaces.Box(0, 1, (1,)), 0.05, 1.0)
    tracker = BudgetTracker(budget, Hyperparameters(), np.random.default_rng(0))
    thresholds = np.arange(1500) % 499 / 50
    returns = np.where(np.arange(1500) % 10, 10.0, np.where(thresholds > 5, -20.0, -30.0))
    tracker.history[:1500], tracker.episode_count = np.c_[thresholds, returns, np.ones(1500)], 1500
    tracker._update_threshold()
    assert 4 < budget.threshold < 10


def test_klpo_does_not_learn_from_greedy_episodes():
    settings = {"cvar": 0.5, "n_steps": 64, "hyperparameters": {"greedy_episode_fraction": 0.75}}
    agent = KLPO("MultiInputPolicy", make_vec_env(make_gamble, 8), seed=0, **settings).learn(1000)
    assert agent.rollout_buffer.get_validity().mean() == pytest.approx(0.25, abs=0.08)


@for_each_agent
def test_training_resumes_exactly(cls):
    def make():
        return ObserveReturn(gym.make(ENV_IDS[cls], max_episode_steps=9))

    agent = build_agent(cls, make(), cvar=0.2).learn(70)
    resumed = load(save_to_stream(agent, include=FULL_STATE), make())
    for x in (agent, resumed):
        x.learn(60, reset_num_timesteps=False)
    assert get_learned_state(resumed) == get_learned_state(agent)
    assert resumed.policy.budget.threshold == agent.policy.budget.threshold != 0


def test_predict_discounts_the_budget_and_export_has_the_threshold():
    env = ObserveReturn(gym.make("Pendulum-v1", max_episode_steps=9))
    agent = build_agent(KLPO, env, cvar=0.2, gamma=0.5).learn(64)
    threshold, observations = agent.policy.budget.threshold, np.zeros((2, 4), np.float32)
    state, observations[1, -1] = agent.predict(observations[0])[1], -1.0
    assert agent.predict(observations[1], state)[1][0] == (threshold + 1) / 0.5
    with pytest.warns(UserWarning, match="pass back"):
        expected = agent.predict(observations, deterministic=True)[0]
    with pytest.warns(UserWarning, match="gamma=1"):
        program = agent.policy.export().module()
    np.testing.assert_allclose(program(torch.tensor(observations)), expected, atol=1e-6)


@pytest.mark.parametrize("other", ["lambda_s", "radius", "lambda_p", "target_kl"])
def test_contradictory_keywords_are_both_named(other):
    with pytest.raises(ValueError, match=f"cvar or {other}, not both"):
        KLQ("MultiInputPolicy", make_gamble(), cvar=0.1, **{other: 0.5})


def test_the_return_must_be_observed_in_reward_units():
    env = ObserveReturn(gym.make("CartPole-v1"))
    for wrong in ("CartPole-v1", gym.wrappers.TransformReward(env, lambda r: 2 * r)):
        with pytest.raises(ValueError, match=r"ObserveReturn\(env\)"):
            KLQ("MlpPolicy", wrong, cvar=0.1).learn(5)
    with pytest.raises(ValueError, match="norm_obs=False"):
        KLQ("MlpPolicy", VecNormalize(make_vec_env(lambda: env)), cvar=0.1)
