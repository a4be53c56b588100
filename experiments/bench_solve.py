"""Time `solve` beside QuantEcon's DiscreteDP at equal accuracy, and print a Markdown table.

Building a model is left out for both, and so is compilation. QuantEcon's time is that of its
fastest method. Its value and policy iteration are far slower, so they run on small models only.
"""

import argparse
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
from scipy import sparse

from klr_rl.exact import TabularMDP, solve

GAMMA, TOL, N_ACTIONS, N_OUTCOMES = 0.99, 1e-6, 4, 5
SOFT_RISKY = {"lambda_p": 5.0, "lambda_s": -1.0}
BALL = {"lambda_p": 5.0, "radius": 0.05}

Arrays = tuple[sparse.csr_matrix, np.ndarray]


def build_matrix(targets: np.ndarray, weights: np.ndarray) -> sparse.csr_matrix:
    """The (S·A, S) matrix whose rows have these `targets`, in proportion to `weights`."""
    n_pairs, width = targets.shape
    weights /= weights.sum(axis=1, keepdims=True)
    offsets = np.arange(n_pairs + 1, dtype=np.int32) * width
    matrix = sparse.csr_matrix(
        (weights.ravel(), targets.ravel(), offsets), shape=(n_pairs, n_pairs // N_ACTIONS)
    )
    matrix.sum_duplicates()
    return matrix


def make_random_model(n_states: int, rng: np.random.Generator) -> Arrays:
    """Successors anywhere, so the chain mixes fast."""
    shape = (n_states * N_ACTIONS, N_OUTCOMES)
    targets = rng.integers(n_states, size=shape, dtype=np.int32)
    return build_matrix(targets, rng.random(shape)), rng.random((n_states, N_ACTIONS))


def make_banded_model(n_states: int, rng: np.random.Generator) -> Arrays:
    """Successors within 10 states, as in a queue or a stock level."""
    shape = (n_states * N_ACTIONS, N_OUTCOMES)
    states = np.arange(n_states).repeat(N_ACTIONS)[:, None]
    targets = (states + rng.integers(-10, 11, size=shape)).clip(0, n_states - 1)
    return build_matrix(targets, rng.random(shape)), rng.random((n_states, N_ACTIONS))


def make_grid_model(n_states: int, rng: np.random.Generator) -> Arrays:
    """A slippery square with a cost for each step, scattered hazards, and a goal in a corner."""
    side = round(n_states**0.5)
    rows, columns = np.divmod(np.arange(side * side)[:, None], side)
    moved = (rows + np.array([0, 1, 0, -1]), columns + np.array([-1, 0, 1, 0]))
    neighbors = np.ravel_multi_index(moved, (side, side), mode="clip")
    neighbors[-1] = side * side - 1
    targets = neighbors[:, (np.arange(4)[:, None] + [0, -1, 1]) % 4].reshape(-1, 3)
    costs = np.where(rng.random(side * side) < 0.02, 10.0, 1.0)
    costs[-1] = 0
    weights = np.tile([0.8, 0.1, 0.1], (len(targets), 1))
    return build_matrix(targets, weights), -costs[:, None].repeat(N_ACTIONS, axis=1)


MODELS = {"random": make_random_model, "banded": make_banded_model, "grid": make_grid_model}


def time_call(call: Callable[[], Any], budget: float = 0.5) -> tuple[float, Any]:
    """The least time of as many calls as fit in the budget, and the result."""
    times: list[float] = []
    while sum(times) < budget and len(times) < 30:
        start_time = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start_time)
    return min(times), result


def time_quantecon(transitions: Any, rewards: np.ndarray) -> tuple[float, str, np.ndarray]:
    """The time, name and values of DiscreteDP's fastest method. Its ε bounds the error by ε/2."""
    from quantecon.markov import DiscreteDP

    states, actions = np.divmod(np.arange(rewards.size), N_ACTIONS)
    problem = DiscreteDP(rewards.ravel(), transitions, GAMMA, states, actions)
    limits = {"mpi": 10_000} | ({"vi": 10_000, "pi": 50} if len(rewards) < 2_000 else {})
    runs = {
        method: time_call(partial(problem.solve, method, epsilon=2 * TOL, max_iter=limit))
        for method, limit in limits.items()  # Its policy iteration can cycle among tied actions.
    }
    best = min(runs, key=lambda method: runs[method][0])
    return runs[best][0], best, runs[best][1].v


def time_solve(model: TabularMDP, **problem: Any) -> tuple[float, np.ndarray]:
    """The time and values of `solve`."""
    seconds, solution = time_call(partial(solve, model, tol=TOL, **{"gamma": GAMMA} | problem))
    assert solution.error_bound <= TOL
    return seconds, solution.v


def compare_solvers(kind: str, n_states: int, seed: int) -> str:
    """One row of the table."""
    arrays = MODELS[kind](n_states, np.random.default_rng(seed))
    model = TabularMDP.from_arrays(*arrays)
    peer, method, peer_values = time_quantecon(*arrays)
    neutral, values = time_solve(model)
    difference = np.abs(values - peer_values).max()
    assert difference <= 2 * TOL, f"the two solvers differ by {difference:g}"
    soft, ball = time_solve(model, **SOFT_RISKY)[0], time_solve(model, **BALL)[0]
    high_gamma = time_solve(model, gamma=0.9999)[0]
    return (
        f"| {kind} | {model.n_states:,} | {peer:.3g} ({method}) | {neutral:.3g} | "
        f"{peer / neutral:.1f} | {difference:.0e} | {soft:.3g} | {soft / peer:.2f} | {ball:.3g} | "
        f"{ball / soft:.1f} | {high_gamma:.3g} |"
    )


def measure_peak_memory(n_outcomes: int) -> float:
    """Gigabytes at the peak of building and solving a model, the user's own arrays included."""
    arrays = make_random_model(n_outcomes // (N_ACTIONS * N_OUTCOMES), np.random.default_rng(0))
    solve(TabularMDP.from_arrays(*arrays), gamma=GAMMA, tol=TOL, **SOFT_RISKY)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    """Print the table, then the memory that a large model takes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", default=[10**3, 10**4, 10**5, 10**6])
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--memory-outcomes", type=int, default=30_000_000, help="0 skips it")
    parser.add_argument("--seed", type=int, default=100)
    args = parser.parse_args()

    compare_solvers("grid", 1_000, args.seed)  # Compiles the kernels of both.
    if args.memory_outcomes:  # First, since a child's peak starts from its parent's size.
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as executor:
            gigabytes = executor.submit(measure_peak_memory, args.memory_outcomes).result()
        print(f"Peak memory with {args.memory_outcomes:,} outcomes: {gigabytes:.2f} GB\n")
    print(
        "| Model | States | QuantEcon (s) | Neutral (s) | Speed-up | Difference in V "
        "| Soft and averse (s) | ÷ QuantEcon | KL ball (s) | ÷ soft | Neutral, γ = 0.9999 (s) |"
    )
    print("| --- " * 11 + "|")
    for kind in args.models:
        for n_states in args.sizes:
            print(compare_solvers(kind, n_states, args.seed), flush=True)


if __name__ == "__main__":
    main()
