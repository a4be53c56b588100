"""Checks of a log's columns. An error has its row and column, which a file's reader renames."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

_BOOL: Any = np.bool_
FLAG_SPACE = spaces.Box(0, 1, (), _BOOL)
REWARD_SPACE = spaces.Box(-np.inf, np.inf, (), np.float32)
_BOUND_TOLERANCE = 1e-4  # Of a Box action's range, for numbers that were printed with few digits.


class InvalidCellError(ValueError):
    """`row` counts from 0, and `component` is the index within a flattened row of `field`."""

    def __init__(self, row: int, field: str, component: int | None, cause: str) -> None:
        column = field if component is None else f"{field}[{component}]"
        super().__init__(f"row {row}, column {column}: {cause}")
        self.row, self.field, self.component, self.cause = row, field, component, cause


def validate_rows(name: str, rows: Any, space: Any, count: int, has_bounds: bool = False) -> Any:
    """`rows` as (count, *shape) in the space's dtype. A Box's bounds count only if `has_bounds`."""
    if isinstance(space, spaces.Dict):
        if not isinstance(rows, Mapping) or rows.keys() != space.keys():
            raise ValueError(f"{name} must be a dict of arrays with the keys {list(space)}")
        return {k: validate_rows(f"{name}[{k!r}]", rows[k], x, count) for k, x in space.items()}
    low, high = _get_bounds(name, space, has_bounds)
    try:
        array = np.asarray(rows)
        array = array if array.dtype.kind in "biuf" else array.astype(float)  # None becomes NaN.
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be an array of numbers, with rows of one length") from None
    shape = count, *space.shape
    if [n for n in array.shape[1:] if n != 1] != [n for n in shape[1:] if n != 1] or (
        array.shape[:1] != shape[:1]
    ):
        raise ValueError(f"{name} must have the shape {shape}, not {array.shape}")
    flat = array.reshape(count, -1)

    def reject_any(is_invalid: np.ndarray, cause: str) -> None:
        if is_invalid.any():
            row, component = map(int, np.unravel_index(is_invalid.argmax(), flat.shape))
            column = component if space.shape else None
            raise InvalidCellError(row, name, column, cause.format(flat[row, component]))

    expected = "0 or 1" if space.dtype == np.bool_ else f"in {space!s:.80}"
    if array.dtype.kind == "f":
        reject_any(np.isnan(flat), "the value is missing")
        if space.dtype.kind != "f":
            reject_any(flat != np.floor(flat), f"{{}} is not {expected}")
    if space.dtype.kind == "f":
        limit = np.finfo(space.dtype).max
        reject_any((flat < -limit) | (flat > limit), f"{{}} is not a finite {space.dtype}")
    slack = _BOUND_TOLERANCE * (high - low) if space.dtype.kind == "f" else 0
    reject_any((flat < low - slack) | (flat > high + slack), f"{{}} is not {expected}")
    flat = flat.clip(low, high) if has_bounds and space.dtype.kind == "f" else flat
    return flat.astype(space.dtype, copy=False).reshape(shape)


def validate_masks(name: str, masks: Any, space: Any, count: int) -> np.ndarray:
    """In sb3-contrib's layout: an entry for each value of each component."""
    size = int(_list_component_sizes(space).sum())
    return validate_rows(name, masks, spaces.Box(0, 1, (size,), _BOOL), count)


def check_actions_allowed(actions: np.ndarray, masks: np.ndarray, space: Any) -> None:
    sizes = _list_component_sizes(space)
    offsets = sizes.cumsum() - sizes - np.ravel(getattr(space, "start", 0))
    is_allowed = np.take_along_axis(masks, actions.reshape(len(masks), -1) + offsets, axis=1)
    for row, component in np.argwhere(~is_allowed)[:1]:
        column = int(component) if space.shape else None
        raise InvalidCellError(int(row), "actions", column, "its action mask does not allow it")


def _list_component_sizes(space: Any) -> np.ndarray:
    if isinstance(space, spaces.Box):
        raise ValueError(f"action masks need discrete actions, not {space}")
    low, high = _get_bounds("actions", space, has_bounds=True)
    return np.broadcast_to(high - low + 1, math.prod(space.shape))


def _get_bounds(name: str, space: Any, has_bounds: bool) -> tuple[Any, Any]:
    match space:
        case spaces.Discrete():
            return int(space.start), int(space.start + space.n - 1)
        case spaces.MultiDiscrete():
            return space.start.ravel(), (space.start + space.nvec - 1).ravel()
        case spaces.MultiBinary():
            return 0, 1
        case spaces.Box() if has_bounds or space.dtype.kind != "f":  # type: ignore[union-attr]
            return space.low.ravel(), space.high.ravel()
        case spaces.Box():
            return -math.inf, math.inf
    raise ValueError(
        f"{name} need a Box, Discrete, MultiDiscrete or MultiBinary space, not {space!r:.60}"
    )
