import csv
import json

import gymnasium as gym
import numpy as np
import pytest

from klr_rl.cli import main
from klr_rl.exact import discounted_weights, read_csv, solve
from tests.experiments.helpers import (
    ROOT,
)

ENVS = ROOT / "envs"


@pytest.fixture
def klr_solve(capsys):
    def run(*arguments):
        return main(["solve", *map(str, arguments)]), *capsys.readouterr()

    return run


def test_solve_json_matches_the_solver(klr_solve):
    arguments = "FrozenLake-v1 --lambda-s -2e0 --horizon 9 --whole-return --gamma 0.9 --json"
    record = json.loads(klr_solve(*arguments.split())[1])
    weights = discounted_weights(-2, 0.9, 9)
    expected = solve(gym.make("FrozenLake-v1"), gamma=0.9, horizon=9, lambda_s=weights)
    assert record["formulation"] == "RSOC"
    np.testing.assert_allclose(record["q"], expected.q)


def test_solve_prints_and_draws_a_grid(klr_solve, tmp_path):
    _, out, _ = klr_solve(
        ENVS / "three_routes.txt", "--lambda-p", 5, "--picture", tmp_path / "a.png"
    )
    assert out.startswith("SP-SOC: soft-policy stochastic optimal control")
    assert "→" in out
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("weight", "action"), [(0, "run"), (-0.1, "replace")])
def test_solve_keeps_the_users_labels(klr_solve, tmp_path, weight, action):
    out = tmp_path / "new" / "results.csv"
    klr_solve(ENVS / "maintenance.csv", "--gamma", 0.95, "--lambda-s", weight, "--out", out)
    rows = csv.DictReader(out.read_text().splitlines())
    assert [r["action"] for r in rows if r["state"] == "worn" and float(r["policy"])] == [action]


def test_solve_writes_readable_tilted_dynamics(klr_solve, tmp_path):
    results, world = tmp_path / "results.json", tmp_path / "world.csv"
    klr_solve(ENVS / "inventory.csv", "--radius", 0.1, "--out", results, "--dynamics-out", world)
    record = json.loads(results.read_text())
    assert np.shape(record["transition_weights"]) == (5, 5)
    assert (solve(read_csv(world)).v >= np.array(record["v"]) - 1e-6).all()
    assert (solve(read_csv(world)).v < solve(read_csv(ENVS / "inventory.csv")).v).all()


def test_solve_escapes_labels(klr_solve, tmp_path):
    model, out = tmp_path / "model.txt", tmp_path / "out.csv"
    model.write_text(
        "state\taction\tnext_state\tprobability\treward\n=1+1\t[red]\x1b[0m\t=1+1\t1\t1\n"
    )
    assert "[red]\\x1b[0m" in klr_solve(model, "--out", out)[1]
    assert out.read_text().splitlines()[1].startswith("'=1+1,")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["FrozenLak-v1"], "FrozenLake-v1"),
        (["missing.csv"], "No such file"),
        (["FrozenLake-v1", "--lambda-p", "auto"], "for agents"),
        (["FrozenLake-v1", "--lambda-s", "nan"], "NaN"),
        (["FrozenLake-v1", "--env-kwargs", "map_name=None"], "new map"),
        (["CliffWalkingSlippery-v1", "--gamma", "1", "--lambda-s", "-inf"], "unbounded"),
        (["model.csv", "--out", "./model.csv"], "would overwrite"),
    ],
)
def test_solve_reports_bad_input_in_one_line(klr_solve, arguments, cause):
    status, out, err = klr_solve(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


@pytest.mark.parametrize("measure", ["cvar", "evar"])
def test_tail_flags_match_the_solver(klr_solve, tmp_path, measure):
    arguments = "FrozenLake-v1", "--gamma", 1, "--horizon", 60, f"--{measure}", 0.7
    expected = solve(gym.make("FrozenLake-v1"), gamma=1, horizon=60, **{measure: 0.7})
    record = json.loads(klr_solve(*arguments, "--json")[1])
    assert record["start_value"] == expected.start_value > 0
    assert f"{expected.start_value:.8g}" in klr_solve(*arguments, "--out", tmp_path / "p.csv")[1]
    rows = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    assert [int(row["action"]) for row in rows] == [row["action"] for row in record["policy"]]
    assert f"{measure} or lambda_s" in klr_solve(*arguments, "--lambda-s", -1)[2]


def test_ambiguity_flag_matches_the_solver(klr_solve):
    record = json.loads(
        klr_solve(*["FrozenLake-v1", "--radius=0.1", "--ambiguity=tv", "--json"])[1]
    )
    expected = solve(gym.make("FrozenLake-v1"), radius=0.1, ambiguity="tv")
    assert record["start_value"] == expected.start_value > 0
