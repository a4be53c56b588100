"""Table files in `klr solve`, `klr train` and `klr validate`, and the files that these write."""

import math
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from klr_rl.exact import read_csv
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.storage.directories import lock_directory
from klr_rl.experiments.training.scoring import evaluate_exactly

# State 1 is absorbing, state 2 disallows action 3, and state 3 disallows action 1.
TABLE = """idstatefrom,idaction,idstateto,probability,reward
1,1,1,1.0,0.0
2,1,1,1.0,1.0
2,2,1,1.0,2.0
3,2,1,1.0,4.0
3,3,1,1.0,6.0
"""


@pytest.fixture(autouse=True)
def table_path(tmp_path):
    (tmp_path / "table.csv").write_text(TABLE)
    return tmp_path / "table.csv"


@pytest.mark.parametrize("name", ["table.csv", "table.txt", "table.dat"])
def test_commands_pose_the_same_problem(klr, name):
    Path(name).write_text(TABLE.replace(",", "\t"), encoding="utf-16")
    flags = f"{name} --gamma 0.5 --lambda-p 1 --env-kwargs start=3 --json"
    expected = math.log((math.exp(4) + math.exp(6)) / 2)
    assert klr(f"solve {flags}")[1]["start_value"] == pytest.approx(expected)
    env = Recipe.find(name).make_env(start=3)
    assert env.reset(seed=0)[0] == 2
    record = klr(f"validate {flags} --steps 300 --seed 0")[1]
    assert record["exact_v"][2] == pytest.approx(expected)
    assert (record["q_range"], record["exact_q"][2][0]) == (pytest.approx(6), "-inf")


def test_validate_measures_states_that_lead_to_an_absorbing_one(klr):
    status, record, _ = klr("validate table.csv --gamma 0.5 --steps 3000 --seed 0 --json")
    # 3,000 steps are 15 full episodes, or 1,800 that are truncated in the absorbing state.
    assert np.sum(record["tries"][1:]) > 1000
    assert (status, record["v"]) == (0, pytest.approx([0, 2, 6], abs=0.3))


def test_train_truncates_episodes_in_absorbing_states(klr):
    klr("train table.csv --env-kwargs start=3 --steps 100 --eval-episodes 1 --out run")
    events = EventAccumulator("run/tensorboard").Reload()
    assert events.Scalars("rollout/ep_len_mean")[-1].value == 2


def test_recipe_reads_a_map_whose_comment_names_columns(tmp_path):
    (tmp_path / "map.txt").write_text("; state, action, probability, reward\nS.G\n")
    assert Recipe.find(tmp_path / "map.txt").env == "klr_rl/HazardGrid-v0"


@pytest.mark.parametrize(("lambda_p", "expected"), [(math.inf, [0, 1, 4]), (0, [0, 1.2, 4.6])])
def test_evaluate_exactly_maps_disallowed_actions_as_the_environment_does(
    table_path, lambda_p, expected
):
    agent = SimpleNamespace(
        observation_space=SimpleNamespace(n=3),
        settings=SimpleNamespace(horizon=None),
        action_probabilities=lambda states: np.tile([0.5, 0.2, 0.3], (len(states), 1)),
    )
    problem = {"gamma": 0.5, "lambda_p": lambda_p, "baseline": [0.5, 0.2, 0.3]}
    assert evaluate_exactly(read_csv(table_path), agent, problem).v == pytest.approx(
        expected, abs=1e-6
    )


def test_dynamics_out_preserves_labels_and_start(klr):
    labels = ["+1", "=A1", "'=A1", "@x", "-2", "'tis", "é"]
    cells = ["+1", "=A1", "''=A1", "@x", "-2", "'tis", "é"]
    rows = "".join(f"1,{cell},2,1,0\n2,{cell},1,1,0\n" for cell in cells)
    Path("table.csv").write_text(f"state,action,next_state,probability,reward\n{rows}", "utf-8")
    assert klr("solve table.csv --env-kwargs start=2 --dynamics-out world.csv")[0] == 0
    model = read_csv("world.csv")
    assert (model.action_labels, model.start.tolist()) == (labels, [0, 1])
    assert ",'=A1," in Path("world.csv").read_text("utf-8")


@pytest.mark.parametrize(
    "option", ["--out a.csv", "--out a.json", "--dynamics-out a.csv", "--picture a.svg"]
)
def test_solve_replaces_only_its_own_unedited_output(klr, option):
    command, path = f"solve FrozenLake-v1 {option}", Path(option.split()[1])
    assert [klr(command)[0], klr(f"{command} --gamma 0.5")[0]] == [0, 0]
    path.write_text("edited")
    assert (klr(command)[0], path.read_text()) == (1, "edited")


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("source", ["world.csv", "klr_rl/Tabular-v0 --env-kwargs mdp=world.csv"])
def test_solve_keeps_an_input_that_was_an_output(klr, link, source):
    klr("solve table.csv --dynamics-out world.csv")
    content = Path("world.csv").read_bytes()
    link("world.csv", "link.csv")
    for output in ("link.csv", Path("world.csv").resolve()):
        assert klr(f"solve {source} --out {output}")[0] == 1
        assert Path(output).read_bytes() == content


def test_validate_rejects_a_locked_directory(klr):
    with lock_directory(Path("run")):
        status, _, error = klr("validate table.csv --steps 100 --out run")
    assert (status, "another process" in error) == (1, True)
    assert not Path("run/tensorboard").exists()
