"""An agent on a table with disallowed actions solves the problem that `solve` does."""

import io

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from klr_rl import KLPO, KLQ, TabularMDP, solve
from klr_rl.agents.networks.observations import DEFAULT_KEY
from klr_rl.envs import TabularEnv

MODEL = TabularMDP.from_table(
    {
        0: {0: [(1.0, 1, 0.0, False)], 2: [(1.0, 0, 2.0, True)]},
        1: {1: [(1.0, 0, -1.0, True)], 2: [(1.0, 0, 1.0, True)]},
    }
)


def make_tabular_env():
    env = TabularEnv(MODEL, exploring_starts=True)
    vars(env).setdefault("allowed_actions", MODEL.allowed)
    return env


@pytest.mark.parametrize("cls", [KLQ, KLPO])
def test_agent_renormalizes_baseline_over_allowed_actions(cls):
    problem, stream = {"gamma": 0.9, "lambda_p": 0.5}, io.BytesIO()
    agent = cls("MlpPolicy", make_vec_env(make_tabular_env, 8), seed=0, **problem).learn(12_000)
    agent.save(stream)
    agent, exact = cls.load(stream), solve(MODEL, **problem)
    assert agent.values([0, 1]) == pytest.approx(exact.v, abs=0.1)
    assert agent.q_values([0, 1]) == pytest.approx(exact.q, abs=0.25)
    assert agent.q_values([0, 1], [1, 1])[0] == -np.inf
    assert not agent.action_probabilities([0, 1])[~MODEL.allowed].any()


def test_exploration_takes_no_disallowed_action():
    stored = (
        KLQ("MlpPolicy", make_tabular_env(), seed=0)
        .learn(700)
        .replay_buffer.get_by_age(np.arange(700))
    )
    assert MODEL.allowed[stored.observations[DEFAULT_KEY], stored.actions].all()


def test_baseline_without_allowed_action_is_rejected():
    with pytest.raises(ValueError, match="state 1 allows"):
        KLQ("MlpPolicy", make_tabular_env(), baseline=[1.0, 0.0, 0.0])
