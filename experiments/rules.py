"""Fixed rules that an engineer might write in place of training: peers in the studies."""

import math

import numpy as np

from klr_rl.envs.tasks.icy_road import MAX_SPEED, MIN_SPEED
from klr_rl.envs.tasks.warehouse import ORDER_UNIT


def avoid_slippery_cells(state: int) -> int:
    """HazardGrid: up the left edge, along the top, and down to the goal."""
    row, column = divmod(int(state), 7)
    return 1 if column == 6 else 3 if row else 2


def avoid_cliff_edge(state: int) -> int:
    """CliffWalking: keep one row between the path and the cliff."""
    row, column = divmod(int(state), 12)
    return 2 if column == 11 else 0 if row > 1 else 1


def stay_in_top_row(state: int) -> int:
    """FrozenLake: moving up never slips into a hole from there."""
    return 3


def order_up_to(observation: np.ndarray, level: float = 20) -> int:
    """Warehouse: bring the stock to `level`."""
    return min(max(round((level - observation[0]) / ORDER_UNIT), 0), 7)


def hold_position(observation: np.ndarray, level: float = 7.5) -> np.ndarray:
    """Trading: the same position at every step."""
    return np.array([level], np.float32)


def drive_at_safe_speed(observation: np.ndarray, level: float = 1.0) -> np.ndarray:
    """IcyRoad: command `level` times the speed that the observation gives as safe."""
    speed = level * (1 + 0.2 * observation[2])
    return np.array([2 * (speed - MIN_SPEED) / (MAX_SPEED - MIN_SPEED) - 1], np.float32)


def swing_up(observation: np.ndarray) -> np.ndarray:
    """Pendulum: energy control (Åström and Furuta, 2000) for length 1, and PD near the top."""
    cosine, sine, velocity = observation
    if cosine > 0.85:
        torque = -10 * math.atan2(sine, cosine) - 2 * velocity
    else:
        energy = velocity**2 / 2 + 15 * (cosine - 1)  # 0 at rest at the top.
        torque = -math.copysign(1, velocity) * energy
    return np.clip([torque], -2, 2).astype(np.float32)
