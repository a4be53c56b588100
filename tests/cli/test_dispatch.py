import re
import subprocess
import sys

import pytest

from klr_rl.cli import main
from klr_rl.cli.dispatch import COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_main_prints_help_for_every_command(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "Print the results as JSON" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("trian", "did you mean 'train'"),
        ("train", "name an environment"),
        ("train CartPol-v1", "did you mean 'CartPole-v1'"),
        ("train no_such_module:Env-v0", "no_such_module"),
        ("train missing.toml", "missing.toml"),
        ("train CartPole-v1 --lamda-s 1", "did you mean '--lambda-s'"),
        ("train CartPole-v1 --lambda-s nan", "lambda_s must not be NaN"),
        ("train CartPole-v1 --lambda-s much", "much"),
        ("train CartPole-v1 --lambda-p -1", "invalid lambda_p=-1"),
        ("train CartPole-v1 --steps 0", "invalid steps=0"),
        ("train CartPole-v1 --checkpoint-seconds -1", "at least 0"),
        ("train CartPole-v1 --buffer-size 1e12", "lower buffer_size"),
        ("train CartPole-v1 --policy-kwargs 3", "policy_kwargs"),
        ("train CartPole-v1 --baseline missing.zip", "missing.zip"),
        ("train Blackjack-v1", "Tuple observations are not supported"),
        ("train Pendulum-v1 --agent KLQ", "use KLAC"),
        ("train --resume nowhere", "no run to resume"),
        ("train --resume nowhere --gamma 0.5", "keeps its directory and its settings"),
        ("validate CartPole-v1", "no transition table"),
        ("validate FrozenLake-v1 --env-kwargs map_name=None", "draws a new table"),
        ("validate klr_rl/LQG-v0 --lambda-s -100", "unbounded"),
        ("validate klr_rl/LQG-v0 --env-kwargs ActionNoise.std=1", "does not describe ActionNoise"),
        ("validate FrozenLake-v1 --tolerance nan", "at least 0"),
    ],
)
def test_main_reports_bad_input_in_one_line_and_writes_nothing(klr, tmp_path, command, reason):
    status, out, err = klr(command)
    assert (status > 0, out, err.count("\n")) == (True, "", 1)
    assert reason in err
    assert not list(tmp_path.iterdir())


def test_main_imports_no_torch_for_help_solve_or_random_log(tmp_path):
    script = """
import sys, klr_rl
assert not {"tyro", "jinja2", "pebble"} & sys.modules.keys()
from klr_rl.cli.dispatch import COMMANDS, main
statuses = []
for command in COMMANDS:
    try:
        main([command, "--help"])
    except SystemExit as exit_request:
        statuses.append(exit_request.code)
assert statuses == [0] * len(COMMANDS)
assert main(["--help"]) == main(["solve", "FrozenLake-v1", "--lambda-s", "-1e-2"]) == 0
assert main(["record", "random", "Pendulum-v1", "--steps", "9", "--out", sys.argv[1]]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "log.csv"], check=True, stdout=subprocess.DEVNULL
    )


def test_help_in_a_new_process_lists_the_agents_settings():
    command = [sys.executable, "-m", "klr_rl", "train", "--help"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert re.search(r"--gae-lambda VALUE\W+The decay", output)
