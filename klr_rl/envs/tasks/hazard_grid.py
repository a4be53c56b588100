"""A grid world with hazards, read from a text map."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from klr_rl.envs.tasks.tabular import TabularEnv
from klr_rl.exact.io.grid_map import Cell, Grid, parse_grid, read_grid

COLORS = {
    "floor": (247, 245, 240),
    "wall": (84, 90, 99),
    "hazard": (226, 128, 118),
    "prize": (244, 208, 98),
    "slippery": (150, 200, 232),
    "agent": (20, 60, 140),
}
_FRAME_PIXELS = 400


class HazardGridEnv(TabularEnv):
    """`map` is a file's path, a map's own text, or a parsed `Grid`. The default has three routes.

    A step that costs as much as the least costly terminal hazard is a catastrophe.
    """

    metadata = {"render_modes": ["rgb_array", "ansi"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self, map: str | Path | Grid | None = None, render_mode: str | None = None
    ) -> None:
        if map is None:
            map = files(__package__).joinpath("three_routes.txt").read_text(encoding="utf-8")
        if not isinstance(map, Grid):
            map = parse_grid(str(map)) if "\n" in str(map) else read_grid(map)
        self.grid, self.render_mode = map, render_mode
        rewards = map.get_layer("reward")
        fatal = rewards[map.get_layer("ends") & (rewards < 0)]
        threshold = float(map.step + fatal.max()) if fatal.size else None
        super().__init__(map.to_mdp(), catastrophe=threshold)

    def render(self) -> Any:
        row, column = divmod(self.s, self.grid.shape[1])
        if self.render_mode == "ansi":
            rows = [list(text) for text in self.grid.rows]
            rows[row][column] = "@"
            return "".join(" ".join(cells) + "\n" for cells in rows)
        return self._render_frame(row, column) if self.render_mode == "rgb_array" else None

    def _render_frame(self, row: int, column: int) -> np.ndarray:
        size = max(_FRAME_PIXELS // max(self.grid.shape), 4)
        frame = compute_cell_colors(self.grid).repeat(size, axis=0).repeat(size, axis=1)
        frame[::size] = frame[:, ::size] = 255
        y, x = np.ogrid[:size, :size]
        disc = np.hypot(y - size / 2, x - size / 2) < size / 3
        frame[row * size :, column * size :][:size, :size][disc] = COLORS["agent"]
        return frame


def compute_cell_colors(grid: Grid) -> np.ndarray:
    """An RGB image with one pixel a cell."""
    palette = {symbol: _compute_color(cell) for symbol, cell in grid.legend.items()}
    return np.array([[palette[symbol] for symbol in row] for row in grid.rows], np.uint8)


def get_grid(env: gym.Env) -> Grid | None:
    """The map to draw for a HazardGrid or a FrozenLake. None for the rest."""
    unwrapped: Any = env.unwrapped
    if isinstance(unwrapped, HazardGridEnv):
        return unwrapped.grid
    if type(unwrapped).__name__ == "FrozenLakeEnv":
        return parse_grid(b"\n".join(map(b"".join, unwrapped.desc)).decode())
    return None


def _compute_color(cell: Cell) -> np.ndarray:
    """Paler where the cell's effect is less likely."""
    if cell.wall:
        kind, strength = "wall", 1.0
    elif cell.reward:
        kind, strength = "prize" if cell.reward > 0 else "hazard", cell.chance * cell.ends
    else:
        kind, strength = "slippery" if cell.slip else "floor", min(2 * (cell.slip or 0), 1)
    opacity = 0.35 + 0.65 * strength
    return opacity * np.array(COLORS[kind]) + (1 - opacity) * np.array(COLORS["floor"])
