import math

import pytest

from klr_rl.cli.commands import compare as compare_command
from klr_rl.cli.commands import train
from klr_rl.cli.parsing import parse_arguments


@pytest.mark.parametrize("text", ["-1e-2", "-inf", "-.5", "-3", "inf"])
def test_parse_arguments_accepts_negative_numbers(text):
    for arguments in (["--lambda-s", text], [f"--lambda_s={text}"]):
        assert parse_arguments(train.Args, [*arguments, "Id"], "klr").get_problem() == {
            "lambda_s": float(text)
        }


def test_parse_arguments_gives_every_setting_an_option():
    arguments = "--learning-rate 1e-3 Id --steps 1e5 --policy-kwargs {net_arch=[8]} --lambda-mm inf"
    args = parse_arguments(
        train.Args, [*arguments.split(), "--env-kwargs", "a=False", "b=4x4"], "klr"
    )
    assert (args.source, args.steps, args.env_kwargs) == ("Id", 100_000, {"a": False, "b": "4x4"})
    layout = {"net_arch": [8]}
    assert args.get_settings() == {
        "learning_rate": 1e-3,
        "policy_kwargs": layout,
        "lambda_mm": math.inf,
    }


def test_parse_arguments_joins_repeated_list_options():
    argv = "--set a=1 --out o --lambda-s=-inf Id --set b=x a=2 --lambda_s -1e-2 3 --against"
    args = parse_arguments(compare_command.Args, argv.split(), "klr")
    assert (args.set, args.lambda_s) == ({"a": 2, "b": "x"}, (-math.inf, -0.01, 3))
    assert (args.source, args.against) == ("Id", ())


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("compare CartPole-v1", "--out"),
        ("train CartPole-v1 extra", "extra"),
        ("train CartPole-v1 --steps", "--steps"),
        ("train CartPole-v1 --steps 1.5", "1.5"),
        ("train CartPole-v1 --agent SAC", "KLAC"),
        ("train CartPole-v1 --lambda-p much", "much"),
        ("train CartPole-v1 --env-kwargs g", "NAME=VALUE"),
    ],
)
def test_parse_arguments_reports_a_usage_error_in_one_line(klr, command, reason):
    status, out, err = klr(command)
    assert (status, out, err.count("\n"), err.isascii()) == (2, "", 1, True)
    assert reason in err
