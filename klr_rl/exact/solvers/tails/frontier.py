"""The best trade-offs between the mean and the CVaR of a horizon's undiscounted return.

Each maximizes (1 − w)·E[G] + w·(z − E[max(z − G, 0)]/α) over the policy and z, by backward
induction on the reachable pairs of a state and a return.
"""

from typing import Any

import numpy as np

from klr_rl.exact.mdp.model import TabularMDP

MAX_WORK = 100_000_000  # Outcomes of all steps, times the pairs of w and z.
_WEIGHTS = np.array([1e-6, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1 - 1e-6])
_MAX_BLOCK_SIZE = 1_000_000


def compute_frontier(model: TabularMDP, horizon: int, alpha: float) -> list[tuple[float, float]]:
    """Points (CVaR, mean), by rising CVaR. There are none if that would exceed `MAX_WORK`."""
    layers, outcome_count = [], 0
    states = np.flatnonzero(model.start)
    start, returns = model.start[states], np.zeros(len(states))
    for step in range(horizon):
        outcome_count += np.diff(model.pair_offsets[model.state_offsets])[states].sum()
        if outcome_count > MAX_WORK / 50:
            return []
        pairs, pair_counts = _expand_ranges(model.state_offsets, states)
        outcomes, outcome_counts = _expand_ranges(model.pair_offsets, pairs)
        totals = (
            returns.repeat(pair_counts).repeat(outcome_counts) + model.reward[outcomes]
        ).round(9)
        is_live = ~model.terminated[outcomes] & (step < horizon - 1)
        nodes, targets = np.unique(
            totals[is_live] + 1j * model.next_state[outcomes][is_live], return_inverse=True
        )
        layers.append(
            (pair_counts, outcome_counts, model.probability[outcomes], totals, is_live, targets)
        )
        states, returns = nodes.imag.astype(int), nodes.real
        if not len(nodes):
            break
    thresholds = np.unique(np.concatenate([totals[~is_live] for *_, totals, is_live, _ in layers]))

    def evaluate_pairs(weights: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """The CVaR's bound and the mean, as (2, weights, thresholds)."""
        w, z = (x.ravel() for x in np.meshgrid(weights, thresholds, indexing="ij"))
        blocks = np.array_split(
            np.arange(len(w)),
            min(len(w), 1 + len(w) * max(len(x[2]) for x in layers) // _MAX_BLOCK_SIZE),
        )
        values = [_induct_backward(layers, w[block], z[block], alpha) @ start for block in blocks]
        return np.concatenate(values, axis=1).reshape(2, len(weights), -1)

    # An efficient policy's threshold is at least its CVaR, and so at least the neutral policy's.
    probes = thresholds[np.linspace(0, len(thresholds) - 1, 8).astype(int)]
    thresholds = thresholds[thresholds >= evaluate_pairs(_WEIGHTS[:1], probes)[0].max() - 1e-9]
    if outcome_count * len(thresholds) * len(_WEIGHTS) > MAX_WORK:
        return []
    tails, means = evaluate_pairs(_WEIGHTS, thresholds)
    best = np.arange(len(_WEIGHTS)), (means + _WEIGHTS[:, None] * (tails - means)).argmax(axis=1)
    return sorted(
        set(zip(tails[best].round(9).tolist(), means[best].round(9).tolist(), strict=True))
    )


def _expand_ranges(offsets: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The concatenated ranges `offsets[i] : offsets[i + 1]`, and their lengths."""
    counts = offsets[indices + 1] - offsets[indices]
    return np.arange(counts.sum()) + (offsets[indices + 1] - counts.cumsum()).repeat(counts), counts


def _induct_backward(layers: list[Any], w: np.ndarray, z: np.ndarray, alpha: float) -> np.ndarray:
    """(2, pairs of w and z, start states)."""
    values, w, z = np.zeros((2, len(w), 0)), w[:, None], z[:, None]
    for pair_counts, outcome_counts, probabilities, totals, is_live, targets in reversed(layers):
        outcomes = np.empty((2, len(w), len(totals)))
        outcomes[0], outcomes[1] = z - (z - totals).clip(min=0) / alpha, totals
        outcomes[..., is_live] = values[..., targets]
        q = np.add.reduceat(
            outcomes * probabilities, outcome_counts.cumsum() - outcome_counts, axis=2
        )
        scores, firsts = w * q[0] + (1 - w) * q[1], pair_counts.cumsum() - pair_counts
        is_best = scores == np.maximum.reduceat(scores, firsts, axis=1).repeat(pair_counts, axis=1)
        best = np.maximum.reduceat(is_best * np.arange(scores.shape[1]), firsts, axis=1)
        values = np.take_along_axis(q, best[None], axis=2)
    return values
