"""Settings that change during training."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from klr_rl.utils.validation import NonNegative, Positive, convert_value, validate_numbers

Schedule = Callable[[float], float]
"""A function of the progress that remains, from 1 to 0, as in Stable-Baselines3."""


class PowerSchedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """start·max((1 + count/period)^power, floor): by default, inverse-time decay.

    It counts updates (KLPO: steps) and ignores the budget, so splitting `learn` changes nothing.
    """

    start: NonNegative
    period: Positive = math.inf
    floor: NonNegative = 0.0
    power: float = -1.0

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:  # So that it equals its saved form.
            msgspec.structs.force_setattr(self, name, float(getattr(self, name)))

    def get_value(self, count: float) -> float:
        return self.start * max((1 + count / self.period) ** self.power, self.floor)


@dataclass
class SampledSchedule:
    """Linear between `values`, which are at equal steps of the remaining progress from 0 to 1."""

    values: list[float]

    def __call__(self, progress_remaining: float) -> float:
        return float(
            np.interp(progress_remaining, np.linspace(0, 1, len(self.values)), self.values)
        )


@dataclass
class AssignedSchedule:
    """A function that was assigned to `lr_schedule`. It is no keyword that a user would pass to
    `load` again, so a checkpoint holds samples of it."""

    function: Schedule

    def __call__(self, progress_remaining: float) -> float:
        return self.function(progress_remaining)

    def sample_values(self) -> SampledSchedule:
        return SampledSchedule([float(self(index / 1000)) for index in range(1001)])


def evaluate_setting(settings: Any, name: str, progress_remaining: float, count: float = 0) -> Any:
    """The present value of the setting `name`, or None if it is "auto"."""
    value = getattr(settings, name)
    if isinstance(value, PowerSchedule):
        return value.get_value(count)
    if not callable(value):
        return None if isinstance(value, str) else value
    label = f"{name} schedule's value"
    annotation = {"lambda_s": float, "lambda_mm": Positive}.get(name, NonNegative)
    return convert_value(label, validate_numbers(label, value(progress_remaining)), annotation)
