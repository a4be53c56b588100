import json

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger, configure
from stable_baselines3.common.monitor import Monitor

from klr_rl import KLAC, KLQ, RiskEvalCallback
from klr_rl.envs import make_env
from tests.experiments.helpers import RISKY, SAFE, make_gamble


@pytest.mark.parametrize(
    ("make_callback", "expected"),
    [
        (EvalCallback, RISKY),
        (RiskEvalCallback, SAFE),
        (lambda env, **rest: RiskEvalCallback(env, metric="cvar", alpha=0.2, **rest), SAFE),
        (lambda env, **rest: RiskEvalCallback(env, weight=0.5, **rest), RISKY),
    ],
)
def test_callback_saves_the_best_agent_by_its_metric(make_callback, expected, tmp_path):
    env = Monitor(make_gamble())
    env.reset(seed=0)
    callback = make_callback(env, n_eval_episodes=60, eval_freq=1, best_model_save_path=tmp_path)
    for policy in (RISKY, SAFE, RISKY):
        agent = KLQ("MlpPolicy", make_gamble(), baseline=policy, lambda_s=-1)
        agent.set_logger(Logger(None, []))
        callback.init_callback(agent)
        callback.on_step()
    assert KLQ.load(tmp_path / "best_model").settings.baseline.tolist() == expected


def test_risk_eval_callback_caps_an_endless_episode():
    callback = RiskEvalCallback(
        Monitor(gym.make("CliffWalking-v1")), n_eval_episodes=1, eval_freq=1
    )
    KLQ("MlpPolicy", "CliffWalking-v1", baseline=[1, 0, 0, 0]).learn(1, callback)
    assert callback.best_mean_reward == -1000


@pytest.mark.parametrize("make", [make_env, make_vec_env])
def test_risk_eval_callback_ends_episodes_at_the_agents_horizon(make):
    callback = RiskEvalCallback(make("Pendulum-v1"), n_eval_episodes=2, eval_freq=5)
    KLAC("MlpPolicy", "Pendulum-v1", horizon=7, seed=0).learn(10, callback)
    assert callback.evaluations_length == [[7, 7], [7, 7]]


def test_risk_eval_callback_logs_the_predicted_and_the_realized_risk(tmp_path):
    agent = KLQ("MlpPolicy", "CartPole-v1", gamma=0.5, horizon=3, lambda_s=-1, seed=0)
    agent.set_logger(configure(str(tmp_path), ["json"]))
    agent.values = lambda observations, **_: np.arange(len(observations))
    callback = RiskEvalCallback(make_vec_env("CartPole-v1", 2), n_eval_episodes=4, eval_freq=1)
    callback.init_callback(agent)
    callback.on_step()
    agent.logger.close()
    logs = json.loads((tmp_path / "progress.json").read_text())
    assert logs["eval/predicted_risk"] == pytest.approx(-np.log((1 + np.exp(-1)) / 2))
    assert logs["eval/realized_risk"] == logs["eval/realized_risk_low"] == 1.75
    assert logs["eval/cvar_high"] == pytest.approx(3)
