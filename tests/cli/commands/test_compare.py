import csv
import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from klr_rl.cli import main


def test_compare_writes_consistent_outputs_and_escapes_names(inline_cli, capsys):
    name = "=<b>$x^$[red]"
    Path("study.toml").write_text(
        f"""name = "{name}"
        curve_points = 2
        agents = [{{ name = "{name}" }}, {{ agent = "ppo", settings.n_steps = 32 }}]
        envs = [{{ env = "klr_rl/IcyRoad-v0", sweep.ice = [0, 1] }}, {{ env = "klr_rl/LQG-v0" }}]"""
    )
    flags = "--against ppo dqn --seeds 2 --steps 64 --episodes 20 --lambda-s -1e-2 --json --out out"
    assert main(["compare", "study.toml", *flags.split()]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads(Path("out/results.json").read_text())
    assert "DQN is left out" in printed["notices"][0]
    assert {row["env"] for row in printed["improvement"]} >= {"(all)", "klr_rl/LQG-v0"}
    assert [0 <= row["mean_low"] <= row["mean_high"] <= 1 for row in printed["aggregate"]] == [
        True
    ] * 2
    with Path("out/summary.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [float(row["cvar"]) for row in rows] == [row["cvar"] for row in printed["summary"]]
    assert rows[0]["agent"] == f"'{name} lambda_s=-0.01"
    assert [run["lambda_s"] for run in printed["runs"][:4]] == [-0.01, -0.01, None, None]
    page = Path("out/report.html").read_text()
    assert "Final lambda_s" in page
    assert "<b>" not in page
    assert page.count("src=") == page.count('src="data:') == 5
    log = EventAccumulator("out/tensorboard/klr_rl_LQG-v0/PPO/seed101").Reload()
    assert [event.step for event in log.Scalars("eval/mean_reward")] == [32, 64]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("CartPole-v1 --set learnin_rate=1", "did you mean 'learning_rate'"),
        ("CartPole-v1 --against ppo2", "did you mean 'ppo'"),
        ("CartPole-v1 --lambda-s nan", "lambda_s"),
        ("CartPole-v1 --steps 10 --seconds 3", "not both"),
        ("CartPole-v1 --lambda-s 0 0", "two runs are called"),
        ("CartPole-v1 --sweep ShiftParameters.lenght=1,2", "'lenght'; it has length"),
        ("CartPole-v1 --episodes 1e9", "invalid episodes"),
    ],
)
def test_compare_rejects_bad_input_before_training(arguments, message, inline_cli, capsys):
    assert main(["compare", *arguments.split(), "--out", "out"])
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
