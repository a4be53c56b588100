from functools import partial

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

from klr_rl import KLAC, TransitionDataset
from klr_rl.experiments.recording import RandomPolicy, record_dataset

ARRAYS = {
    "observation_space": spaces.Discrete(5),
    "action_space": spaces.Discrete(2),
    "observations": [0, 1, 0, 3],
    "actions": [1, 0, 1, 1],
    "rewards": [0.5, 1, -2, 0],
    "next_observations": [1, 2, 2, 4],
    "terminated": [0, 1, 0, 0],
}
LOG = """episode,step,observation_0,observation_1,action,reward,terminated
a,0,0.5,1,1,1.5,false
a,1,0.25,2,0,-1,true
b,0,0.5,3,0,2,false
b,1,0.75,4,1,3,false
b,2,1.5,5,1,4,false
"""
FIELDS = "observations actions rewards next_observations terminated truncated action_masks"


def list_fields(dataset):
    return {name: np.asarray(getattr(dataset, name)).tolist() for name in FIELDS.split()}


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8", **columns):
        (path := tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return TransitionDataset.from_file(path, **columns)

    return read_text


def test_a_jump_between_rows_is_a_truncation():
    dataset = TransitionDataset(**ARRAYS)
    assert dataset.truncated.tolist() == [False, False, True, True]
    assert (dataset.steps.tolist(), dataset.episode_returns.tolist()) == (
        [0, 1, 0, 0],
        [1.5, -2, 0],
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [0, 0, None, 0]}, "row 2, column rewards: the value is missing"),
        ({"rewards": [0, np.inf, 0, 0]}, "row 1, column rewards: inf"),
        ({"actions": [0, 0, 0, 2]}, r"row 3, column actions: 2 is not in Discrete\(2\)"),
        ({"actions": [0, 0.5, 0, 0]}, "row 1, column actions: 0.5"),
        ({"action_space": spaces.Box(-1, 0.5, (1,))}, r"row 0, column actions\[0\]: 1 "),
        ({"next_observations": [5, 0, 0, 0]}, "row 0, column next_observations"),
        ({"terminated": [0, 2, 0, 0]}, "row 1, column terminated: 2 is not 0 or 1"),
        ({"action_masks": [[1, 1], [0, 1], [1, 1], [1, 1]]}, "row 1, column actions: its action"),
        ({"observations": [0, 1]}, r"observations must have the shape \(4,\)"),
    ],
)
def test_errors_in_arrays_name_the_row_and_column(changes, message):
    with pytest.raises(ValueError, match=message):
        TransitionDataset(**ARRAYS | changes)


def test_next_observations_come_from_the_next_row(read):
    assert list_fields(read(LOG)) == {
        "observations": [[0.5, 1], [0.25, 2], [0.5, 3], [0.75, 4]],
        "actions": [1, 0, 0, 1],
        "rewards": [1.5, -1, 2, 3],
        "next_observations": [[0.25, 2], [0.25, 2], [0.75, 4], [1.5, 5]],
        "terminated": [False, True, False, False],
        "truncated": [False, False, False, True],
        "action_masks": None,
    }


def test_a_spreadsheet_export_gives_the_same_dataset(read):
    text = (
        LOG.replace(",", ";").replace(".", ",").replace("false", "FALSCH").replace("true", "WAHR")
    )
    text = f"Größen\n\n{text.replace('observation_0', 'Füllstand')};;;;;;\n\n".replace("\n", "\r\n")
    assert read(LOG.replace(",1,3,", ",1.0,3,")).action_space == spaces.Discrete(2)
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        dataset = read(text, encoding, observation=["Füllstand", "Observation 1"])
        assert list_fields(dataset) == list_fields(read(LOG))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.75", "", "row 5, column 'observation_0': the value is missing"),
        ("0,2,false", "0,two,false", "row 4, column 'reward': .* not 'two'"),
        ("3,0,2", "3,7,2", "row 4, column 'action': 7 is not in Discrete"),
        ("b,1,0.75", "  \n\nb,1,", "row 7, column 'observation_0'"),
        ("b,1", "b,3", "row 5, column 'step': 3 follows 0"),
        ("b,2", "a,2", "row 6, column 'episode': it recurs"),
        ("1.5,false", "1.5,true", "row 3, column 'episode': it goes on"),
        ("terminated", "done", "no column says where episodes terminate"),
        ("-1,true", "-1", "Row #3"),
    ],
)
def test_errors_in_files_name_the_row_and_column(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(LOG.replace(old, new), action_space=spaces.Discrete(2))


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "FrozenLake-v1"])
def test_a_saved_log_reads_back(tmp_path, env_id, suffix):
    make = partial(gym.make, env_id, max_episode_steps=7)
    dataset = record_dataset(RandomPolicy(make(), 0), make, 60)
    dataset.save(path := tmp_path / f"log{suffix}")
    assert list_fields(TransitionDataset.from_file(path)) == list_fields(dataset)
    assert TransitionDataset.from_file(path, spaces_of=env_id).action_space == make().action_space


@pytest.mark.parametrize(("cls", "env_count"), [(SAC, 2), (KLAC, 1)])
def test_a_replay_buffer_gives_ordered_steps_in_the_environments_units(cls, env_count):
    env = make_vec_env("Pendulum-v1", env_count, env_kwargs={"max_episode_steps": 5})
    agent = cls("MlpPolicy", env, buffer_size=24, learning_starts=99, seed=0)
    agent.learn(20 if cls is KLAC else 30)
    dataset = TransitionDataset.from_replay_buffer(agent.replay_buffer)
    cosine, sine, speed = dataset.observations.T
    costs = np.arctan2(sine, cosine) ** 2 + 0.1 * speed**2 + 0.001 * dataset.actions[:, 0] ** 2
    np.testing.assert_allclose(dataset.rewards, -costs, atol=1e-5)
    assert (dataset.steps.max(), dataset.terminated.any()) == (4, False)


@pytest.mark.filterwarnings("ignore")
def test_minari_episodes_keep_their_ends(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffers = [
        EpisodeBuffer(
            None, 0, None, [0, 1, 2], [1, 0], [0.5, 1], [False, True], [False, False], {}
        ),
        EpisodeBuffer(None, 1, None, [0, 2], [1], [-2.0], [False], [True], {}),
        EpisodeBuffer(None, 2, None, [3, 4], [1], [0.0], [False], [True], {}),
    ]
    keywords = {key: ARRAYS[key] for key in ("observation_space", "action_space")}
    minari.create_dataset_from_buffers("toy-v0", buffers, data_format="arrow", **keywords)
    expected = list_fields(TransitionDataset(**ARRAYS))
    assert list_fields(TransitionDataset.from_minari("toy-v0")) == expected
