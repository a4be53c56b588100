"""The Bellman operator of a small model, in NumPy."""

import numpy as np

from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.operators.bellman import share_ties
from klr_rl.exact.operators.stage import Backup, Stage
from klr_rl.exact.tolerances import REGULARIZED_DIAGONAL
from klr_rl.risk import risk, tilt


class DenseOperator:
    """The defining equations, on outcomes padded to (P, K) and pairs to (S, W)."""

    def __init__(self, model: TabularMDP) -> None:
        self.model = model
        index, is_real = _pad_rows(model.pair_offsets, model.max_outcomes)
        self._reward, self._successor = model.reward[index], model.successor[index]
        self._probability = model.probability[index] * is_real
        self._pairs, self._is_pair = _pad_rows(model.state_offsets, model.max_actions)

    def backup(self, stage: Stage, next_values: np.ndarray) -> Backup:
        """See `BellmanOperator.backup`."""
        y = self._reward + next_values[self._successor]
        q = risk(y, self._probability, stage.lambda_s)
        if stage.step_reward is not None:
            q += stage.step_reward
        by_state = q[self._pairs], stage.prior[self._pairs] * self._is_pair, stage.lambda_p
        v = risk(*by_state)
        if stage.penalty is not None:
            v -= stage.penalty
        if stage.lambda_p == np.inf:
            policy = share_ties(self.model, q, stage.prior)
        else:
            policy = tilt(*by_state)[self._is_pair]
        self._last = stage, y, policy
        return Backup(v, q, policy, stage.lambda_s, next_values)

    def compute_step(self, residual: np.ndarray, beta: float, accuracy: float) -> np.ndarray:
        """See `BellmanOperator.compute_step`. A direct solve ignores `accuracy`."""
        matrix = REGULARIZED_DIAGONAL * np.eye(len(residual)) - beta * self._compute_jacobian()
        return np.linalg.solve(matrix, residual)

    def propagate(self, residual: np.ndarray, step: np.ndarray) -> np.ndarray:
        """See `BellmanOperator.propagate`."""
        return residual + self._compute_jacobian() @ step

    def _compute_jacobian(self) -> np.ndarray:
        (stage, y, policy), n = self._last, self.model.n_states
        mass = stage.gamma * policy[..., None] * tilt(y, self._probability, stage.lambda_s)
        cells = self.model.pair_states[:, None] * (n + 1) + self._successor
        return np.bincount(cells.ravel(), mass.ravel(), n * (n + 1)).reshape(n, n + 1)[:, :n]


def _pad_rows(offsets: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices (rows, width) of ragged rows, and a mask that is False on the padding."""
    index = offsets[:-1, None] + np.arange(width)
    is_real = index < offsets[1:, None]
    return index * is_real, is_real
