"""Solving (I − βJ)·x = b for a large sparse chain J, by the cheapest method that converges.

| The chain                                   | Method                                   |
| mixes fast                                  | Jacobi sweeps                            |
| moves only between nearby states            | Banded elimination                       |
| still changes from one solve to the next    | A few symmetric Gauss-Seidel sweeps      |
| is constant, and mixes slowly               | BiCGSTAB, preconditioned by those sweeps |
| stalls BiCGSTAB, as long cycles do          | GMRES (Saad and Schultz, 1986) with ILU  |

None needs to be exact: the caller measures the true residual afterwards. SciPy's banded LU and
BiCGSTAB make the solver benchmark up to 50% and 25% slower, so those two are kernels here.
"""

__lazy_modules__ = ["scipy", "scipy.sparse"]

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from klr_rl.exact.kernels import sweeps
from klr_rl.exact.kernels.base import Jacobian
from klr_rl.exact.kernels.sweeps import axpy, dot
from klr_rl.exact.tolerances import REGULARIZED_DIAGONAL

_ZEROS = np.empty(0)
_FAST_RATE = 0.75  # The slowest contraction per Jacobi sweep that counts as fast mixing.
_NARROW_BAND, _WIDE_BAND = 20, 100
_MIN_SWEEPS = 5
_KRYLOV_LEVEL = 3  # Each level below this doubles the sweeps.
_KRYLOV_STEPS = 150
_UNDAMPED_ACCURACY = 0.01


class LinearSystem:
    """The system of the current `jacobian`. `run` applies a kernel to every block."""

    def __init__(self, jacobian: Jacobian, run: Callable[..., list[Any]]) -> None:
        self._jacobian, self._run = jacobian, run
        self._mixes_fast = self._is_narrow = self._krylov_converges = True
        self._last_residual = 0.0  # The squared change of x in the last solve's last sweep.
        self._level = 0

    @property
    def mixes_slowly(self) -> bool:
        """Whether Jacobi sweeps have proved too slow."""
        return not self._mixes_fast

    def propagate(self, b: np.ndarray, x: np.ndarray) -> np.ndarray:
        """b + J·x."""
        out = np.empty_like(x)
        self._run(sweeps.sweep_jacobi, self._jacobian, 1.0, b, x, out)
        return out

    def solve(self, b: np.ndarray, beta: float, accuracy: float, is_centered: bool) -> np.ndarray:
        """x, to about that relative accuracy, and only up to a constant if `is_centered`."""
        x = b.copy()
        if self._mixes_fast:
            x, self._mixes_fast = self._solve_jacobi(b, beta, x, accuracy, is_centered)
            if self._mixes_fast:
                return x
        self._is_narrow = self._is_narrow and self._solve_banded(b, beta, x, _NARROW_BAND)
        return x if self._is_narrow else self._solve_gauss_seidel(b, beta, x, accuracy)

    def _solve_jacobi(
        self, b: np.ndarray, beta: float, x: np.ndarray, accuracy: float, is_centered: bool
    ) -> tuple[np.ndarray, bool]:
        """Sweep until accurate (True), or until progress proves slow (False)."""

        def compute_norm(low: float, high: float) -> float:
            return high - low if is_centered else max(high, -low)

        out = np.empty_like(b)
        error = allowed = compute_norm(b.min(), b.max())
        tolerance = accuracy * error
        while error > tolerance:
            ranges = self._run(sweeps.sweep_jacobi, self._jacobian, beta, b, x, out)
            error = compute_norm(min(low for low, _ in ranges), max(high for _, high in ranges))
            x, out = out, x
            if error > allowed:
                return x, False
            allowed *= _FAST_RATE
        return x, True

    def _solve_banded(self, b: np.ndarray, beta: float, x: np.ndarray, max_bandwidth: int) -> bool:
        """Solve exactly into x, unless the band is too wide."""
        below, above = sweeps.compute_bandwidths(self._jacobian)
        if max(below, above) > max_bandwidth:
            return False
        factor, row = np.empty((len(b), above)), np.empty(below + above + 1)
        sweeps.solve_banded(self._jacobian, beta, b, x, factor, row)
        return True

    def _solve_gauss_seidel(
        self, b: np.ndarray, beta: float, x: np.ndarray, accuracy: float
    ) -> np.ndarray:
        """Plain sweeps never overshoot, so they are preferred while the policy changes."""
        x, out = np.empty_like(x), x
        first = residual = self._sweep(beta, b, out, x)
        # A residual near the last solve's means that this solver limits convergence.
        change = 1 if first < 2 * self._last_residual else -1
        self._level = min(max(self._level + change, 0), _KRYLOV_LEVEL)
        # Damping keeps Krylov's overshoots small, and high accuracy needs Krylov anyway.
        use_krylov = self._level == _KRYLOV_LEVEL or beta < 1 or accuracy < 1e-6
        tolerance = first * accuracy**2
        for _ in range((_MIN_SWEEPS << self._level) - 1):
            previous, residual = residual, self._sweep(beta, b, x, out)
            x, out = out, x
            if residual <= tolerance or (use_krylov and residual > previous / 2):
                break
        self._last_residual = first if use_krylov else residual
        if residual <= tolerance or not use_krylov:
            return x
        if beta == 1:
            tolerance = min(tolerance, first * _UNDAMPED_ACCURACY**2)
        if self._krylov_converges:
            solution, self._krylov_converges = self._solve_bicgstab(b, beta, x, tolerance)
        if not self._krylov_converges:
            solution = self._solve_gmres(b, beta, x)
        return solution

    def _sweep(self, beta: float, b: np.ndarray, x: np.ndarray, out: np.ndarray) -> float:
        return sum(self._run(sweeps.sweep_gauss_seidel, self._jacobian, beta, b, x, out))

    def _solve_bicgstab(
        self, b: np.ndarray, beta: float, start: np.ndarray, tolerance: float
    ) -> tuple[np.ndarray, bool]:
        """BiCGSTAB (van der Vorst, 1992) for a sweep's fixed point, to a residual of √tolerance."""

        def apply(x: np.ndarray, out: np.ndarray) -> None:
            self._sweep(beta, _ZEROS, x, out)
            axpy(out, x, -1.0, out)

        x, (r, v, t) = start.copy(), np.empty((3, len(b)))
        rho = self._sweep(beta, b, x, r)
        r -= x
        shadow, p = r.copy(), r.copy()
        for _ in range(_KRYLOV_STEPS):
            if not tolerance < dot(r, r) < math.inf:
                break
            apply(p, v)
            alpha = rho / (dot(shadow, v) or math.inf)
            axpy(x, x, alpha, p)
            axpy(r, r, -alpha, v)
            apply(r, t)
            omega = dot(t, r) / (dot(t, t) or math.inf)
            axpy(x, x, omega, r)
            axpy(r, r, -omega, t)
            previous, rho = rho, dot(shadow, r)
            axpy(p, p, -omega, v)
            axpy(p, r, rho * alpha / (previous * omega or math.inf), p)
        return x + r, dot(r, r) <= tolerance

    def _solve_gmres(self, b: np.ndarray, beta: float, start: np.ndarray) -> np.ndarray:
        x = np.empty_like(b)
        if self._solve_banded(b, beta, x, _WIDE_BAND):
            return x
        first, last, column, data, diagonal = self._jacobian
        counts = (last - first).astype(np.int64)
        offsets = np.append(0, counts.cumsum())
        index = np.repeat(first.astype(np.int64) - offsets[:-1], counts) + np.arange(offsets[-1])
        entries = data[index].astype(float), column[index], offsets
        off_diagonal = beta * sparse.csr_matrix(entries, shape=(len(b), len(b)))
        matrix = (sparse.diags(REGULARIZED_DIAGONAL - beta * diagonal) - off_diagonal).tocsc()
        try:  # The cap on fill keeps memory linear. Below it, the factors are nearly exact.
            factors = linalg.spilu(matrix, drop_tol=1e-12, fill_factor=20, diag_pivot_thresh=0)
        except RuntimeError:  # Singular, as a recurrent chain is at γ = 1.
            return start
        inverse = linalg.LinearOperator(matrix.shape, factors.solve)
        return linalg.gmres(matrix, b, start, M=inverse, rtol=1e-9, maxiter=5)[0]
