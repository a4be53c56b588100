"""Time CVaR and EVaR beside plain vectorized NumPy, and each ambiguity set beside a neutral solve.

    python experiments/bench_tails.py [TABLE.csv ...]

The baseline runs value iteration on a uniform grid: of budgets for CVaR, and of weights for EVaR.
`solve` is asked for the error that this grid guarantees for CVaR, and for its default for EVaR.
"""

import math
import sys
from functools import partial
from pathlib import Path

import numpy as np
from bench_solve import make_random_model, time_call, time_solve
from harness import print_table

from klr_rl.envs import make_env
from klr_rl.exact import TabularMDP, read_csv, solve
from klr_rl.objective import AMBIGUITY_SETS

GAMMA, ALPHA, STEP_COUNT, BUDGET_COUNT, WEIGHT_COUNT = 0.9, 0.2, 100, 1001, 200


def get_return_range(model: TabularMDP) -> np.ndarray:
    return np.array([min(model.reward.min(), 0), max(model.reward.max(), 0)]) / (1 - GAMMA)


def solve_cvar_on_grid(model: TabularMDP) -> tuple[float, float]:
    """The value, and its error bound: interpolation loses a quarter of a cell at each step."""
    z, cell = np.linspace(*get_return_range(model), BUDGET_COUNT, retstep=True)
    position = ((z - model.reward[:, None]) / GAMMA - z[0]) / cell
    left = position.astype(int).clip(0, len(z) - 2)
    fraction = (position - left).clip(0, 1)
    excess = cell * (position - (len(z) - 1)).clip(0)
    left += len(z) * model.successor[:, None]
    shortfall = np.tile(z.clip(0), (model.n_states + 1, 1))
    for _ in range(STEP_COUNT):
        y = shortfall.take(left) * (1 - fraction) + shortfall.take(left + 1) * fraction + excess
        q = np.add.reduceat(GAMMA * model.probability[:, None] * y, model.pair_offsets[:-1])
        shortfall[:-1] = np.minimum.reduceat(q, model.state_offsets[:-1])
    return (z - model.start @ shortfall[:-1] / ALPHA).max(), cell / (4 * (1 - GAMMA) * ALPHA)


def solve_evar_on_grid(model: TabularMDP) -> float:
    b = np.geomspace(1, 1e6, WEIGHT_COUNT) / np.ptp(get_return_range(model))
    v, firsts = np.zeros((model.n_states + 1, len(b))), model.pair_offsets[:-1]
    for t in reversed(range(STEP_COUNT)):
        y = model.reward[:, None] + GAMMA * v[model.successor]
        low, weight = np.minimum.reduceat(y, firsts), b * GAMMA**t
        factors = np.exp(weight * (low.repeat(np.diff(model.pair_offsets), axis=0) - y))
        q = low - np.log(np.add.reduceat(model.probability[:, None] * factors, firsts)) / weight
        v[:-1] = np.maximum.reduceat(q, model.state_offsets[:-1])
    starts = v[:-1][model.start > 0]
    moments = model.start[model.start > 0] @ np.exp(b * (starts.min(axis=0) - starts))
    return (starts.min(axis=0) + (math.log(ALPHA) - np.log(moments)) / b).max()


def compare_tails(name: str, model: TabularMDP) -> list[str]:
    solve_tail = partial(solve, model, gamma=GAMMA)
    grid_time, (value, bound) = time_call(partial(solve_cvar_on_grid, model))
    seconds, cvar = time_call(partial(solve_tail, cvar=ALPHA, tol=bound))
    assert abs(cvar.start_value - value) <= 2 * bound
    default_time, default = time_call(partial(solve_tail, cvar=ALPHA))
    cells = [
        name,
        f"{default_time:.1f}",
        f"{default.error_bound:.0e}",
        f"{grid_time / seconds:.1f}",
    ]
    grid_time, value = time_call(partial(solve_evar_on_grid, model))
    seconds, evar = time_call(partial(solve_tail, evar=ALPHA))
    return [
        *cells,
        f"{seconds:.2f}",
        f"{grid_time / seconds:.1f}",
        f"{evar.start_value - value:.0e}",
    ]


if __name__ == "__main__":
    models = {Path(path).name: read_csv(path) for path in sys.argv[1:]} or {
        name: make_env(f"klr_rl/{name}-v0").get_wrapper_attr("model")
        for name in ("Inventory", "Queue", "Reservoir", "Wear")
    }
    for measure in ("cvar", "evar"):  # Loads the kernels.
        solve(next(iter(models.values())), horizon=1, **{measure: ALPHA})
    header = ["Table", "CVaR (s)", "Its bound", "Speed-up", "EVaR (s)", "Speed-up", "Grid's error"]
    print_table(header, [compare_tails(*item) for item in models.items()])
    large = TabularMDP.from_arrays(*make_random_model(50_000, np.random.default_rng(100)))
    neutral = time_solve(large)[0]
    times = [time_solve(large, radius=0.05, ambiguity=kind)[0] for kind in AMBIGUITY_SETS]
    cells = [f"{neutral:.3f}", *(f"× {seconds / neutral:.1f}" for seconds in times)]
    print_table(["Neutral (s)", *AMBIGUITY_SETS], [cells])
