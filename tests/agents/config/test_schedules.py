"""Settings that change during training."""

import math

import pytest

from klr_rl.agents.config.schedules import PowerSchedule, evaluate_setting
from klr_rl.agents.config.settings import Settings


def test_power_schedule_follows_power_law_to_floor():
    assert [PowerSchedule(8, 10, 0.25).get_value(n) for n in (0, 10, 1000)] == [8, 4, 2]
    assert PowerSchedule(2, 10, power=2).get_value(20) == 18


@pytest.mark.parametrize(
    ("name", "value"), [("lambda_p", -1), ("lambda_mm", 0), ("lambda_s", math.nan)]
)
def test_schedule_value_is_validated(name, value):
    with pytest.raises(ValueError, match=f"{name} schedule's value"):
        evaluate_setting(Settings(**{name: lambda _: value}), name, 1.0)
