"""Spaces, settings and normalization statistics as plain data."""

import io
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

import klr_rl
from klr_rl import KLAC
from klr_rl.agents.checkpoint import serialization
from klr_rl.agents.checkpoint.archive import read_archive, write_archive
from klr_rl.agents.checkpoint.serialization import (
    deserialize_setting,
    deserialize_space,
    serialize_setting,
    serialize_space,
)
from tests.agents.helpers import (
    build_agent,
    save_to_stream,
)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-np.inf, np.array([1.0, 2.0]), dtype=np.float64),
        spaces.Box(0, 255, (3, 4, 4), np.uint8),
        spaces.Box(0, 1, ()),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 3], start=[1, -4]),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 2]),
        spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.MultiBinary(2))]),
    ],
    ids=repr,
)
def test_space_round_trips(space):
    file = io.BytesIO()
    write_archive(file, "space", serialize_space(space))
    restored = deserialize_space(read_archive(file, "space"))
    assert (restored, repr(restored)) == (space, repr(space))


def test_schedules_and_known_classes_round_trip():
    policy_kwargs = {"net_arch": {"pi": [4], "qf": [8]}, "activation_fn": torch.nn.Tanh}
    agent = build_agent(KLAC, lambda_s=LinearSchedule(0, -2, 0.5), policy_kwargs=policy_kwargs)
    loaded = KLAC.load(save_to_stream(agent))
    assert loaded.settings.lambda_s(0.75) == -1
    assert loaded.settings.policy_kwargs == policy_kwargs


def test_vec_normalize_round_trips_with_or_without_environment():
    env = VecNormalize(make_vec_env("Pendulum-v1"), clip_obs=1.5)
    file, observations = (
        save_to_stream(build_agent(KLAC, env).learn(50)),
        np.array([[0.5, 9.0, -3.0]]),
    )
    for argument in (None, gym.make("Pendulum-v1"), VecNormalize(make_vec_env("Pendulum-v1", 2))):
        restored = klr_rl.load(save_to_stream(KLAC.load(file, argument))).get_vec_normalize_env()
        assert (
            restored.normalize_obs(observations).tolist()
            == env.normalize_obs(observations).tolist()
        )
    late = KLAC.load(file)
    late.set_env(gym.make("Pendulum-v1"))
    assert late.get_env().obs_rms.mean.tolist() == env.obs_rms.mean.tolist()
    with pytest.raises(ValueError, match="raw observations"):
        KLAC.load(save_to_stream(build_agent(KLAC)), env)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (ConstantSchedule(3.0), [3, 3, 3]),
        (FloatSchedule(LinearSchedule(1, 3, 1)), [1, 2, 3]),
        # Importing RL Zoo would patch Gymnasium, so this class only has the same name.
        (
            type("SimpleLinearSchedule", (), {"__module__": "rl_zoo3.utils", "initial_value": 4})(),
            [4, 2, 0],
        ),
    ],
)
def test_schedule_round_trips(schedule, expected):
    restored = deserialize_setting(serialize_setting(schedule))
    assert [restored(remaining) for remaining in (1, 0.5, 0)] == expected


def test_paths_and_devices_become_strings_and_sequences_keep_type():
    data = serialize_setting([Path("logs"), (torch.device("cpu"), np.float32(2))])
    assert deserialize_setting(data) == ["logs", ("cpu", 2)]


def test_restore_vec_normalize_requires_same_norm_obs():
    data = serialization.serialize_vec_normalize(VecNormalize(make_vec_env("CartPole-v1")))
    with pytest.raises(ValueError, match="norm_obs=True"):
        serialization.restore_vec_normalize(
            data, VecNormalize(make_vec_env("CartPole-v1"), norm_obs=False)
        )
