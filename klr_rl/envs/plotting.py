"""Draw a grid with routes, values and a policy."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from klr_rl.envs.tasks.hazard_grid import compute_cell_colors
from klr_rl.exact.io.grid_map import MOVES, Grid

_ROUTE_COLORS = ("#0072B2", "#009E73", "#B4358F", "#D55E00", "#333333")
_MAX_LABELED_SIZE = 24  # Cells per side. Above this, labels are unreadable.


def trace_route(grid: Grid, policy: ArrayLike) -> list[int]:
    """The states that a policy passes from the start if it never slips, until it ends or loops.

    `policy` is (S,) actions, or (S, A) probabilities or values.
    """
    actions = _select_actions(policy)
    standable, neighbors = grid.standable(), grid.compute_neighbors()
    state = int(grid.get_layer("start").argmax())
    visited: dict[int, None] = {}
    while state not in visited:
        visited[state] = None
        state = int(neighbors[state, actions[state]]) if standable[state] else state
    return list(visited)


def draw_grid(
    grid: Grid,
    *,
    routes: Mapping[str, ArrayLike] | None = None,
    values: ArrayLike | None = None,
    policy: ArrayLike | None = None,
    title: str = "",
    axes: Axes | None = None,
) -> Figure:
    """The map, with a line for each labeled policy in `routes`, and `values` (S,) and `policy`.

    Actions are left, down, right, up. Save the result with `.savefig(path)`.
    """
    if axes is None:
        inches = np.array(grid.shape[::-1]) * min(0.75, 12 / max(grid.shape))
        figure = Figure(figsize=(max(inches[0], 4.5) + 0.8, inches[1] + 1), layout="constrained")
        axes = figure.add_subplot()
    axes.imshow(compute_cell_colors(grid))
    axes.set_axis_off()
    axes.set_title(title, parse_math=False)
    if values is not None:
        _draw_values(axes, grid, np.asarray(values, dtype=float))
    if max(grid.shape) <= _MAX_LABELED_SIZE:
        _draw_symbols(axes, grid)
    if policy is not None:
        _draw_arrows(axes, grid, _select_actions(policy))
    if routes:
        _draw_routes(axes, grid, routes)
    return axes.get_figure(root=True)  # type: ignore[return-value]


def _select_actions(policy: ArrayLike) -> np.ndarray:
    policy = np.asarray(policy)
    return policy.argmax(axis=-1) if policy.ndim == 2 else policy


def _draw_symbols(axes: Axes, grid: Grid) -> None:
    height, width = grid.shape
    axes.hlines(np.arange(height + 1) - 0.5, -0.5, width - 0.5, color="white", linewidth=1)
    axes.vlines(np.arange(width + 1) - 0.5, -0.5, height - 0.5, color="white", linewidth=1)
    for state in range(height * width):
        (row, column), cell = divmod(state, width), grid.get_cell(state)
        label = "start" if cell.start else f"{cell.slip:.0%} slip" if cell.slip else ""
        if cell.reward:
            label = f"{cell.reward:+g}" + (f" ({cell.chance:.0%})" if cell.chance < 1 else "")
        axes.text(column, row - 0.34, label, ha="center", va="center", size=7.5, zorder=5)


def _draw_values(axes: Axes, grid: Grid, values: np.ndarray) -> None:
    shown = np.ma.masked_array(values, ~grid.standable()).reshape(grid.shape)
    image = axes.imshow(shown, cmap="YlGn", alpha=0.6)
    axes.figure.colorbar(image, ax=axes, label="Value", shrink=0.7)
    if max(grid.shape) > _MAX_LABELED_SIZE:
        return
    for row, column in np.argwhere(~np.ma.getmaskarray(shown)):
        axes.text(column, row + 0.34, f"{shown[row, column]:.3g}", ha="center", va="center", size=8)


def _draw_arrows(axes: Axes, grid: Grid, actions: np.ndarray) -> None:
    if max(grid.shape) <= 4 * _MAX_LABELED_SIZE:
        states = np.flatnonzero(grid.standable())
        rows, columns = np.divmod(states, grid.shape[1])
        down, right = 0.36 * MOVES[actions[states]].T
        units: Any = dict.fromkeys(("angles", "scale_units", "units"), "xy")
        axes.quiver(columns, rows, right, down, pivot="middle", scale=1, width=0.04, **units)


def _draw_routes(axes: Axes, grid: Grid, routes: Mapping[str, ArrayLike]) -> None:
    for index, (policy, color) in enumerate(zip(routes.values(), cycle(_ROUTE_COLORS))):
        # Keeps overlapping routes visible.
        shift = 0.3 * (index - (len(routes) - 1) / 2) / len(routes)
        rows, columns = np.array(np.divmod(trace_route(grid, policy), grid.shape[1])) + shift
        axes.plot(columns, rows, color=color, linewidth=3.5, marker="o", markevery=[-1], ms=9)
    lines = axes.get_lines()[-len(routes) :]
    position: Any = {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "ncols": min(len(routes), 3),
    }
    for text in axes.legend(lines, list(routes), frameon=False, fontsize=9, **position).get_texts():
        text.set_parse_math(False)
