"""Collapsing zero-reward end components (de Alfaro, 1997): sets of states that a policy can stay in
forever with reward 0. They give an undiscounted Bellman equation many solutions."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import chain, islice

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, dijkstra

from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.operators.bellman import share_ties
from klr_rl.exact.operators.stage import Stage
from klr_rl.objective import AMBIGUITY_SETS


def collapse_end_components(
    model: TabularMDP, stage: Stage
) -> tuple[TabularMDP, Stage, np.ndarray]:
    """An equivalent problem, and for each state the one that holds its value there."""
    model = terminate_in_absorbing_states(model, stage)
    if stage.lambda_p == np.inf:  # Any other weight has a KL penalty for staying in a loop.
        problem = _split_outcomes(model, stage) if stage.lambda_s == np.inf else (model, stage)
        is_inner, component = find_end_components(*problem)
        if is_inner.any():
            return _merge_components(*problem, is_inner, component)
    return model, stage, np.arange(model.n_states)


def prefer_exits(
    model: TabularMDP,
    stage: Stage,
    strict: np.ndarray,
    loose: np.ndarray,
    is_zero_value: np.ndarray,
) -> np.ndarray:
    """Keep the tied pairs that lead soonest to termination or to an `is_zero_value` state.

    A random choice among all tied pairs can take exponentially many steps to leave a component.
    `strict` shares ties within rounding, and `loose` within the error bound. The second can lose
    that bound at every step, so it applies only where the first reaches no exit.
    """
    state = model.repeat_by_outcome(model.pair_states)
    exits = np.append(np.flatnonzero(is_zero_value), model.n_states)

    def compute_distances(policy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_edge = model.repeat_by_outcome(policy > 0)
        if stage.radius is not None or math.isinf(
            stage.lambda_s
        ):  # The tilt may exclude an outcome.
            is_edge &= model.probability == 1
        backwards = _build_graph(model, model.successor[is_edge], state[is_edge])
        return is_edge, dijkstra(backwards, indices=exits, unweighted=True, min_only=True)

    policy = np.where(np.isinf(compute_distances(strict)[1])[model.pair_states], loose, strict)
    is_edge, distance = compute_distances(policy)
    remaining, firsts = distance[model.successor], model.pair_offsets[:-1]
    advances = np.logical_or.reduceat(is_edge & (remaining < distance[state]), firsts)
    mean = np.add.reduceat(model.probability * np.minimum(remaining, model.n_states), firsts)
    return share_ties(model, np.where(advances, -mean, -2.0 * model.n_states), policy)


def _build_graph(model: TabularMDP, sources: np.ndarray, targets: np.ndarray) -> csr_array:
    edges = (np.ones(len(sources)), (sources.astype(np.int32), targets.astype(np.int32)))
    return csr_array(edges, shape=(model.n_states + 1,) * 2)  # Node S is termination.


def terminate_in_absorbing_states(model: TabularMDP, stage: Stage) -> TabularMDP:
    """Terminate on reaching a state, such as an absorbing goal, with no reachable reward."""
    state, is_used = map(model.repeat_by_outcome, (model.pair_states, stage.prior > 0))
    has_reward = np.bincount(state[is_used & (model.reward != 0)], minlength=model.n_states) > 0
    if stage.penalty is not None:
        has_reward |= stage.penalty > 0
    is_edge = is_used & ~model.terminated
    backwards = _build_graph(model, model.next_state[is_edge], state[is_edge])
    is_absorbing = ~has_reward
    if has_reward.any():
        is_absorbing = np.isinf(
            dijkstra(backwards, indices=np.flatnonzero(has_reward), min_only=True)
        )
    return model.replace(terminated=model.terminated | is_absorbing[model.next_state])


def _split_outcomes(model: TabularMDP, stage: Stage) -> tuple[TabularMDP, Stage]:
    """Make each outcome an action, since `lambda_s=inf` maximizes over outcomes too."""
    count, repeat = len(model.reward), model.repeat_by_outcome
    n_actions = max(count, model.n_actions)
    split = model.replace(
        n_actions=n_actions,
        pairs=repeat(model.pair_states) * n_actions + np.arange(count),
        offsets=np.arange(count + 1),
        probability=np.ones(count),
        action_labels=None,
    )
    return split, replace(stage, lambda_s=0.0, prior=repeat(stage.prior) * model.probability)


def find_end_components(model: TabularMDP, stage: Stage) -> tuple[np.ndarray, np.ndarray]:
    """The pairs inside maximal zero-reward end components, and each state's component."""
    pair = model.repeat_by_outcome(np.arange(len(model.pairs)))
    state = model.pair_states[pair]
    is_inner = stage.prior > 0
    is_inner[pair[model.terminated | (model.reward != 0)]] = False
    # Moving within a component needs every outcome, and an adversary may exclude one.
    removable = float(stage.lambda_s == -np.inf)
    if stage.radius is not None:
        removable = AMBIGUITY_SETS[stage.ambiguity](stage.radius[pair])
    is_inner[pair[(model.probability < 1) & (model.probability <= removable)]] = False
    search_limit = 4
    while True:
        is_edge = is_inner[pair]
        graph = _build_graph(model, state[is_edge], model.next_state[is_edge])
        component = connected_components(graph, connection="strong")[1]
        leaves = is_edge & (component[state] != component[model.next_state])
        if not leaves.any():
            return is_inner, component
        is_inner[pair[leaves]] = False
        search_limit = min(2 * search_limit, math.isqrt(len(pair)))
        _prune_closed_sets(model, is_inner, pair, set(state[leaves].tolist()), search_limit)


def _prune_closed_sets(
    model: TabularMDP, is_inner: np.ndarray, pair: np.ndarray, pending: set[int], limit: int
) -> None:
    """Clear `is_inner` for pairs that enter a closed set, found within `limit` edges of `pending`.

    Without this, a chain loses one state for each pass of `connected_components`.
    """
    successors: dict[int, dict[int, list[int]]] = defaultdict(dict)  # By state, then by pair.
    incoming: dict[int, list[tuple[int, int]]] = defaultdict(list)
    edges = np.flatnonzero(is_inner[pair])
    columns = model.pair_states[pair[edges]], pair[edges], model.next_state[edges]
    for source, index, target in zip(*(column.tolist() for column in columns), strict=True):
        successors[source].setdefault(index, []).append(target)
        incoming[target].append((source, index))
    while pending:
        stack = [pending.pop()]
        reached, budget = set(stack), limit
        while stack and budget >= 0:
            for target in islice(chain.from_iterable(successors[stack.pop()].values()), limit + 1):
                budget -= 1
                if target not in reached:
                    reached.add(target)
                    stack.append(target)
        for target in reached if budget >= 0 else ():
            for source, index in incoming[target]:
                if source not in reached and index in successors[source]:
                    del successors[source][index]
                    is_inner[index] = False
                    pending.add(source)
            incoming[target] = [edge for edge in incoming[target] if edge[0] in reached]


def _merge_components(
    model: TabularMDP, stage: Stage, is_inner: np.ndarray, component: np.ndarray
) -> tuple[TabularMDP, Stage, np.ndarray]:
    """Give each component the value of its best exit, or 0 for staying.

    Its states become a binary tree that is entered at the root. Two new actions step down the
    tree with reward 0, or terminate below a leaf. They replace the pairs inside the component.
    """
    n_states, n_actions = model.n_states, model.n_actions
    members = np.unique(model.pair_states[is_inner])
    members = members[np.argsort(component[members], kind="stable")]
    first, end = (
        np.searchsorted(component[members], component[members], side) for side in ("left", "right")
    )
    root = np.arange(n_states)
    root[members] = members[first]
    children = (2 * np.arange(len(members)) - first)[:, None] + [1, 2]
    stops = (children >= end[:, None]).ravel()

    keep = model.repeat_by_outcome(~is_inner)
    old_pairs = model.pairs + 2 * model.pair_states
    new_pairs = members[:, None] * (n_actions + 2) + n_actions + [0, 1]
    merged = TabularMDP.from_outcomes(
        np.append(model.repeat_by_outcome(old_pairs)[keep], new_pairs),
        n_states=n_states,
        n_actions=n_actions + 2,
        next_state=np.append(root[model.next_state[keep]], members.take(children, mode="clip")),
        probability=np.append(model.probability[keep], np.ones(len(stops))),
        reward=np.append(model.reward[keep], np.zeros(len(stops))),
        terminated=np.append(model.terminated[keep], stops),
        state_labels=model.state_labels,
    )
    is_old = merged.pairs % (n_actions + 2) < n_actions
    usable, radius = ~is_old, None
    usable[is_old] = stage.prior[~is_inner] > 0
    if stage.radius is not None:
        radius = np.zeros(len(is_old))
        radius[is_old] = stage.radius[~is_inner]
    prior = usable / merged.reduce_by_state(usable)[merged.pair_states]
    return merged, replace(stage, prior=prior, radius=radius), root
