"""A linear system with Gaussian noise and quadratic cost, whose optimum has a closed form.

x' = Ax + Bu + w,   w ~ N(0, W),   reward = −(xᵀQx + uᵀRu)
"""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike


def _validate_matrix(name: str, value: ArrayLike, shape: tuple[int, int]) -> np.ndarray:
    """A number stands for that multiple of the identity."""
    array = np.asarray(value, dtype=float)
    matrix = array * np.eye(*shape) if array.ndim == 0 else array
    if matrix.shape != shape or not np.isfinite(matrix).all():
        raise ValueError(f"{name} must be a finite number or a finite matrix of shape {shape}")
    return matrix


class LQGEnv(gym.Env):
    """Matrices are keywords. `system` holds them as `solve_lqg` takes them.

    The state starts at N(0, start_std²·I). Actions are clipped to ±max_action, which should be
    wide enough never to bind, since the closed form knows no bounds.
    """

    def __init__(
        self,
        A: ArrayLike = 0.9,
        B: ArrayLike = 0.5,
        Q: ArrayLike = 1.0,
        R: ArrayLike = 0.5,
        W: ArrayLike = 0.1,
        start_std: float = 1.0,
        max_action: float = 8.0,
    ) -> None:
        n = next((len(m) for m in map(np.asarray, (A, B, Q, W)) if m.ndim), 1)
        m = next((m.shape[-1] for m in map(np.asarray, (B, R)) if m.ndim), n)
        self.A, self.B = _validate_matrix("A", A, (n, n)), _validate_matrix("B", B, (n, m))
        self.Q, self.R = _validate_matrix("Q", Q, (n, n)), _validate_matrix("R", R, (m, m))
        self.W = _validate_matrix("W", W, (n, n))
        variances, axes = np.linalg.eigh(self.W)
        if variances.min() < -1e-12 or not np.allclose(self.W, self.W.T):
            raise ValueError("W must be a covariance: symmetric, with no negative eigenvalue")
        if not 0 < max_action < np.inf:
            raise ValueError(f"max_action must be positive and finite, not {max_action}")
        self._noise_factor = axes * np.sqrt(variances.clip(min=0))
        self.start_std, self.max_action = start_std, max_action
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (n,), np.float32)
        self.action_space = gym.spaces.Box(-max_action, max_action, (m,), np.float32)
        self.state = np.zeros(n)

    @property
    def system(self) -> dict[str, np.ndarray]:
        return {"A": self.A, "B": self.B, "Q": self.Q, "R": self.R, "W": self.W}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.start_std * self.np_random.standard_normal(len(self.A))
        return self.state.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        x = self.state
        u = np.minimum(np.maximum(action, -self.max_action), self.max_action).reshape(-1)
        cost = x.dot(self.Q).dot(x) + u.dot(self.R).dot(u)
        noise = self._noise_factor.dot(self.np_random.standard_normal(len(x)))
        self.state = self.A.dot(x) + self.B.dot(u) + noise
        return self.state.astype(np.float32), -float(cost), False, False, {}
