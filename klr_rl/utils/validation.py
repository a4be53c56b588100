"""Checks of users' names and values. Each failure is a ValueError that names the parameter."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

SUM_TOLERANCE = 1e-5  # Admits float32 rounding and six printed digits, but not a typing mistake.

Count = Annotated[int, msgspec.Meta(ge=1, le=10**12)]
NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
NonNegative = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
PositiveFraction = Annotated[float, msgspec.Meta(gt=0, le=1)]


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """The end of an error message: the valid name nearest to `name`, or else all of them."""
    valid_names = list(valid_names)
    nearest = difflib.get_close_matches(name, valid_names, n=1)
    return (
        f"; did you mean {nearest[0]!r}?" if nearest else f"; choose from {', '.join(valid_names)}"
    )


def check_keys(keys: Iterable[str], valid_keys: Iterable[str], kind: str = "key") -> None:
    """Reject an unknown key, and name the nearest valid one."""
    valid_keys = list(valid_keys)
    for key in keys:
        if key not in valid_keys:
            raise ValueError(f"unknown {kind} {key!r}{suggest_name(str(key), valid_keys)}")


def convert_value(name: str, value: Any, annotation: Any) -> Any:
    """`value` as the type `annotation`, within the ranges that it is annotated with."""
    try:
        plain = value.tolist() if hasattr(value, "tolist") else value
        return msgspec.convert(plain, annotation, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"invalid {name}={value!r:.60}: {error}") from None


def validate_numbers(name: str, value: ArrayLike) -> np.ndarray:
    """A float copy of a number or an array that holds no NaN."""
    try:
        if value is None or isinstance(value, bool):
            raise TypeError
        array = np.array(value, dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be numeric, not {value!r:.60}") from None
    if np.isnan(array).any():
        raise ValueError(f"{name} must not be NaN")
    return array


def validate_distribution(
    name: str, value: ArrayLike, shapes: Sequence[tuple[int, ...]]
) -> np.ndarray:
    """Probabilities of one of `shapes`, normalized over the last axis."""
    p = validate_numbers(name, value)
    if p.shape not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {p.shape}")
    sums = p.sum(axis=-1, keepdims=True)
    is_invalid = ~(np.abs(sums[..., 0] - 1) <= SUM_TOLERANCE) | (p < 0).any(axis=-1)
    if is_invalid.any():
        row = np.argwhere(is_invalid)[0].tolist() or ""
        raise ValueError(f"{name}{row} must hold probabilities, none negative, that sum to 1")
    return np.ascontiguousarray(p / sums)


def validate_integer(name: str, value: Any, low: int = 1) -> int:
    """`value` as an int of at least `low`. A float such as 1e6 counts."""
    number = validate_numbers(name, value)
    if number.ndim or not float(number).is_integer() or number < low:
        raise ValueError(f"{name} must be an integer of at least {low}, not {value!r}")
    return int(number)
