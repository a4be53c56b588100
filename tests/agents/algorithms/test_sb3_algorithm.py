"""Stable-Baselines3's tools, TensorBoard and RL Zoo, none of them mocked."""

import multiprocessing
import re
import runpy
import sys
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import (
    CheckpointCallback,
    EvalCallback,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from klr_rl import KLAC, KLPO, KLQ
from tests.agents.helpers import (
    ENV_IDS,
    IMAGE_SPACE,
    build_agent,
    build_toy_env,
    for_each_agent,
    get_fast_settings,
)

pytestmark = pytest.mark.filterwarnings("ignore:rich is experimental")
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks, to import torch only once")


@pytest.mark.parametrize(("cls", "env_id"), ENV_IDS.items())
def test_learn_supports_callbacks_monitor_and_progress_bar(cls, env_id, tmp_path, capsys):
    monitor = Monitor(gym.make(env_id, max_episode_steps=20), str(tmp_path / "log"))
    test_env = VecNormalize(make_vec_env(env_id, 2, env_kwargs={"max_episode_steps": 20}))
    callbacks = [
        EvalCallback(test_env, eval_freq=50, best_model_save_path=tmp_path, log_path=tmp_path),
        CheckpointCallback(50, tmp_path, save_replay_buffer=True, save_vecnormalize=True),
    ]
    env = VecNormalize(make_vec_env(lambda: monitor))
    agent = build_agent(cls, env, lambda_s=-0.01).learn(100, callbacks, progress_bar=True)
    assert "100/100" in capsys.readouterr().out
    assert np.load(tmp_path / "evaluations.npz")["timesteps"].tolist() == [50, 100]
    assert cls.load(tmp_path / "best_model").num_timesteps in (50, 100)
    halfway = cls.load(tmp_path / "rl_model_50_steps")
    assert halfway.num_timesteps == 50
    halfway.load_replay_buffer(tmp_path / "rl_model_replay_buffer_50_steps.pkl")
    assert halfway.replay_buffer.size() == (32 if cls is KLPO else 50)
    assert [episode["l"] for episode in agent.ep_info_buffer] == monitor.get_episode_lengths() != []


def test_eval_callback_stops_training():
    stop = StopTrainingOnRewardThreshold(1)
    callback = EvalCallback(Monitor(gym.make("CartPole-v1")), stop, eval_freq=30, verbose=0)
    assert build_agent(KLQ, "CartPole-v1").learn(1000, callback).num_timesteps == 30


@pytest.mark.parametrize("cls", [KLQ, KLPO])
def test_evaluate_policy_supports_discrete_observations(cls):
    agent = build_agent(cls, "FrozenLake-v1", baseline=[0, 0, 0, 1], horizon=7).learn(40)
    returns, lengths = evaluate_policy(agent, agent.get_env(), 3, return_episode_rewards=True)
    assert (returns, lengths) == ([0] * 3, [7] * 3)  # "Up" never leaves the top row.


@needs_fork
@pytest.mark.parametrize(("cls", "env_id"), ENV_IDS.items())
def test_subprocess_environments_are_seeded_and_resume(cls, env_id, tmp_path):
    def create():
        return make_vec_env(
            env_id, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
        )

    agents = [build_agent(cls, create()).learn(100) for _ in range(2)]
    observations = agents[0].get_env().reset()
    assert agents[0].values(observations).tolist() == agents[1].values(observations).tolist()
    agents[0].save(tmp_path / "a", include=["replay_buffer", "random_state"])
    agents.append(cls.load(tmp_path / "a", create()).learn(100, reset_num_timesteps=False))
    assert agents[2].num_timesteps == 200
    assert agents[2].update_count > agents[0].update_count
    for agent in agents:
        agent.get_env().close()


@needs_fork
def test_vectorized_environments_end_at_horizon():
    agent = build_agent(KLAC, make_vec_env("Pendulum-v1", 2), horizon=7, learning_starts=999).learn(
        420
    )
    assert [episode["l"] for episode in agent.ep_info_buffer] == [7] * 60
    remote = SubprocVecEnv([lambda: gym.make("Pendulum-v1")], "fork")
    with closing(remote), pytest.raises(ValueError, match="max_episode_steps=7"):
        build_agent(KLAC, remote, horizon=7).learn(10)


def run_zoo_commands(script):
    for cls, env_id in ENV_IDS.items():
        name = cls.__name__.lower()
        keywords = "n_steps: 32" if cls is KLPO else "learning_starts: 20"
        Path("conf.yml").write_text(
            f"{env_id}: {{policy: MlpPolicy, n_timesteps: 100, lambda_s: -0.01, normalize: true,"
            f" learning_rate: lin_1e-3, policy_kwargs: 'dict(net_arch=[8])', {keywords}}}"
        )
        common = f"--algo {name} --env {env_id} -f logs"
        train = (
            f"train {common} -conf conf.yml --eval-freq 60 --eval-episodes 1 --save-replay-buffer"
        )
        resume = f"{train} -i logs/{name}/{env_id}_1/{env_id}.zip"
        for command in (train, resume, f"enjoy {common} --no-render -n 30 --load-best"):
            sys.argv = [script, *command.split()]
            runpy.run_path(script, run_name="__main__")


@needs_fork
def test_rl_zoo_runs_documented_script(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[3] / "docs/saving.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    Path("zoo.py").write_text(re.search(r"```py\n(# zoo\.py.*?)```", manual, re.DOTALL)[1])
    # In a process of its own, since importing the Zoo patches Gymnasium.
    process = multiprocessing.get_context("spawn").Process(target=run_zoo_commands, args=["zoo.py"])
    process.start()
    process.join()
    assert process.exitcode == 0
    for cls, env_id in ENV_IDS.items():
        agent = cls.load(f"logs/{cls.__name__.lower()}/{env_id}_2/{env_id}.zip")
        assert (agent.settings.lambda_s, agent.lifetime_steps) == (-0.01, 200)


@for_each_agent
def test_training_preserves_global_state(cls):
    def get_global_state():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            torch.get_num_threads(),
        )

    before = get_global_state()
    build_agent(
        cls, build_toy_env(cls, IMAGE_SPACE), "CnnPolicy", batch_size=2, **get_fast_settings(cls)
    ).learn(20)
    assert get_global_state() == before


@for_each_agent
def test_tensorboard_receives_risk_tags_and_shortfall_warns(cls, tmp_path):
    env = "Pendulum-v1" if cls is KLAC else "CartPole-v1"
    with pytest.warns(UserWarning, match="short of lambda_s=-1e"):
        build_agent(cls, env, lambda_s=-1e9, tensorboard_log=tmp_path).learn(220).logger.close()
    events = EventAccumulator(str(tmp_path / f"{cls.__name__}_1")).Reload()
    expected = """rollout/ep_rew_mean rollout/ep_rew_cvar rollout/ep_len_mean time/fps kl/baseline
        kl/refresh kl/transition weights/lambda_p weights/lambda_s weights/lambda_mm mm/refreshes
        risk/effective_sample_size train/learning_rate train/n_updates"""
    assert set(expected.split()) <= set(events.Tags()["scalars"])
    assert (
        events.Scalars("weights/lambda_s")[-1].value < 0 < events.Scalars("mm/refreshes")[-1].value
    )
    assert events.PluginTagToContent("hparams")
