"""The Bellman operator of a large model: compiled sweeps, shared among the cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numba
import numpy as np

from klr_rl.exact.kernels.ambiguity import minimize_rows
from klr_rl.exact.kernels.backup import back_up, make_scratch
from klr_rl.exact.kernels.base import Jacobian, Outcomes
from klr_rl.exact.kernels.sweeps import sweep_greedy
from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.operators.linear_solver import LinearSystem
from klr_rl.exact.operators.stage import Backup, Stage
from klr_rl.objective import AMBIGUITY_SETS

# Below this much work, in a backup and in a linear sweep, waking a thread costs more than it saves.
_OUTCOMES_PER_THREAD, _STATES_PER_THREAD = 40_000, 12_000
_MAX_STEPS_WITHOUT_SWEEP = 10  # More suggest that the policy improves by one state a step.
_UNUSED = np.empty(0)


class CompiledOperator:
    """See `BellmanOperator`. Beyond the model and results, it holds 8 bytes an outcome for J."""

    def __init__(self, model: TabularMDP, linearize: bool = True) -> None:
        self.model = model
        n_states, n_pairs, size = model.n_states, len(model.pairs), len(model.reward)
        self._outcomes = view_outcomes(model)
        self._v = np.empty(n_states)
        self._q, self._policy = np.empty((2, n_pairs))
        self._dual_weights = np.zeros(n_pairs)  # The next backup's initial guess.

        widest = min(model.max_actions * model.max_outcomes, size)
        blocks = _split_states(model, size // _OUTCOMES_PER_THREAD)
        self._blocks = {block: make_scratch(widest) for block in blocks}
        self._threads = _BlockRunner(blocks)

        rows, entries = (n_states, size) if linearize else (0, 0)
        first, last = np.empty((2, rows), np.uint64)
        column, data = np.empty(entries, np.uint32), np.empty(entries, np.float32)
        self._jacobian = Jacobian(first, last, column, data, diagonal=np.empty(rows))
        self._sweepers = _BlockRunner(_split_states(model, n_states // _STATES_PER_THREAD))
        self._system = LinearSystem(self._jacobian, self._sweepers.run)
        self.propagate = self._system.propagate
        self._upwards, self._step_count = False, 0

    def backup(self, stage: Stage, next_values: np.ndarray) -> Backup:
        """See `BellmanOperator.backup`."""
        ambiguity = list(AMBIGUITY_SETS).index(stage.ambiguity)
        weights = (stage.gamma, stage.lambda_p, stage.lambda_s, ambiguity)
        per_pair = (
            flatten_for_kernel(stage.prior),
            flatten_for_kernel(stage.radius),
            flatten_for_kernel(stage.step_reward),
        )
        results = (self._v, self._q, self._policy, self._dual_weights)
        arguments = (self._outcomes, next_values, weights, per_pair, results, self._jacobian)
        self._threads.run(lambda block: back_up(block, self._blocks[block], *arguments))
        if stage.penalty is not None:
            self._v -= stage.penalty
        self._last = stage, next_values
        dual_weights = stage.lambda_s if stage.radius is None else self._dual_weights
        dual_weights = dual_weights if stage.ambiguity == "kl" else np.nan  # No weight gives those.
        return Backup(self._v, self._q, self._policy, dual_weights, next_values)

    def compute_step(self, residual: np.ndarray, beta: float, accuracy: float) -> np.ndarray:
        """See `BellmanOperator.compute_step`."""
        stage, next_values = self._last
        step = self._system.solve(residual, beta, accuracy, stage.is_centered(self.model))
        is_greedy = stage.lambda_p == np.inf and abs(stage.lambda_s) in (0, np.inf)
        self._step_count += 1
        is_slow = self._system.mixes_slowly or self._step_count > _MAX_STEPS_WITHOUT_SWEEP
        if not (is_greedy and is_slow and stage.radius is None and 0 < stage.gamma < 1):
            return step
        # A backup improves the policy one state further out. A sweep in place carries the
        # improvement across the whole model, which saves about half the backups.
        stepped = next_values.copy()
        stepped[:-1] += stage.gamma * step
        shift, out = next_values[:-1] + stage.gamma * (residual - self._v), stepped.copy()
        prior, self._upwards = flatten_for_kernel(stage.prior), not self._upwards
        weights = stage.gamma, float(np.sign(stage.lambda_s))
        self._sweepers.run(
            sweep_greedy, self._outcomes, prior, weights, shift, stepped, out, self._upwards
        )
        return (out - next_values)[:-1] / stage.gamma


def view_outcomes(model: TabularMDP) -> Outcomes:
    offsets = (x.view(np.uint64) for x in (model.state_offsets, model.pair_offsets))
    columns = model.successor.view(np.uint32), model.probability, model.reward
    return Outcomes._make([*offsets, *columns])


def compute_worst_case(model: TabularMDP, stage: Stage, next_values: np.ndarray) -> np.ndarray:
    """The worst probabilities within each pair's `radius`, aligned with `model.probability`."""
    y, starts = model.reward + next_values[model.successor], view_outcomes(model).offsets
    radius, kind = flatten_for_kernel(stage.radius), list(AMBIGUITY_SETS).index(stage.ambiguity)
    results = np.empty(len(radius)), np.zeros(len(radius)), np.empty(len(y))
    minimize_rows(kind, y, model.probability, starts, radius, results)
    return results[2]


class _BlockRunner:
    """Runs a kernel on each block of states. The threads exit on garbage collection."""

    def __init__(self, blocks: list[tuple[int, int]]) -> None:
        self._first_block, *self._other_blocks = blocks
        self._pool = ThreadPoolExecutor(len(blocks)) if self._other_blocks else None

    def run(self, task: Callable[..., Any], *arguments: Any) -> list[Any]:
        if self._pool is None:
            return [task(self._first_block, *arguments)]
        others = [self._pool.submit(task, block, *arguments) for block in self._other_blocks]
        return [task(self._first_block, *arguments), *(other.result() for other in others)]


def _split_states(model: TabularMDP, max_count: int) -> list[tuple[int, int]]:
    """Blocks of states with equally many outcomes, at most one for each core."""
    count = min(max_count, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    if count < 2:
        return [(0, model.n_states)]
    boundaries = np.arange(count + 1) * len(model.reward) // count
    cuts = np.searchsorted(model.pair_offsets[model.state_offsets], boundaries)
    return list(pairwise(np.unique(cuts).tolist()))


def flatten_for_kernel(array: np.ndarray | None) -> np.ndarray:
    """Flat and writable, since numba compiles again for an array that is read-only."""
    if array is None:
        return _UNUSED
    return array.ravel() if array.flags.writeable else array.flatten()
