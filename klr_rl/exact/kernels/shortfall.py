"""The Bellman backup of the expected shortfall U(s, z) = min over policies of E[max(z − G, 0)].

U is piecewise linear in the budget z: floor + Σ weight·max(z − atom, 0). An outcome maps each atom
to r + γ·atom, so Q is a merge of sorted lists, and U is the lower envelope of the actions' Q. Nodes
that a chord passes within a tolerance are then dropped, which keeps the lists short.
"""

from typing import NamedTuple

import numpy as np

from klr_rl.exact.kernels.base import Array, Outcomes, allocating_kernel


class Shortfall(NamedTuple):
    """U of each state, and last of termination."""

    floors: Array  # U as z → −inf.
    offsets: Array  # Each state's first row in `atoms`.
    atoms: Array  # Rows of (z, the change of slope there), ascending in z.


@allocating_kernel
def back_up_shortfall(
    model: Outcomes,
    ranking: Array,
    step_reward: Array,
    gamma: float,
    following: Shortfall,
    tolerances: tuple[float, float],
) -> tuple[Shortfall, Array, Array, float, int]:
    """U, the offsets and rows of (lowest z, pair) of its minimizers, its error, and the atom count.

    `ranking` lists each state's pairs by preference, with −1 for those that may not be used.
    `tolerances` are those of a chord and of a tie.
    """
    state_count, error, atom_count = len(model.state_offsets) - 1, 0.0, 0
    floors, offsets = np.zeros(state_count + 1), np.zeros((2, state_count + 2), np.int64)
    atoms, switches = np.empty((len(following.atoms) + 1, 2)), np.empty((2 * state_count, 2))
    for state in range(state_count):
        best = np.empty((0, 3))
        for pair in ranking[model.state_offsets[state] : model.state_offsets[state + 1]]:
            if pair >= 0:
                nodes, count = compute_pair_nodes(model, pair, step_reward[pair], gamma, following)
                best = _take_envelope(best, nodes, tolerances[1]) if len(best) else nodes
                atom_count += count
        own_atoms, own_error = _simplify_nodes(best, tolerances[0])
        own_switches = _list_switches(best)
        atoms = _write_rows(atoms, offsets[0, state], own_atoms)
        switches = _write_rows(switches, offsets[1, state], own_switches)
        offsets[0, state + 1] = offsets[0, state] + len(own_atoms)
        offsets[1, state + 1] = offsets[1, state] + len(own_switches)
        floors[state], error = best[0, 1], max(error, own_error)
    atoms = _write_rows(atoms, offsets[0, -2], following.atoms[-1:])
    offsets[0, -1] = offsets[0, -2] + 1
    result = Shortfall(floors, offsets[0], atoms[: offsets[0, -1]])
    return result, offsets[1, :-1], switches[: offsets[1, -2]], error, atom_count


@allocating_kernel
def compute_pair_nodes(
    model: Outcomes, pair: int, step_reward: float, gamma: float, following: Shortfall
) -> tuple[Array, int]:
    """Rows of (z, Q, pair) after a first one at z = −inf, and the number of atoms merged.

    Q is constant before its first finite node, and has slope 1 after its last.
    """
    first, end = np.int64(model.offsets[pair]), np.int64(model.offsets[pair + 1])
    runs, value = np.zeros(end - first + 1, np.int64), 0.0
    for k in range(end - first):
        target = np.int64(model.successor[first + k])
        runs[k + 1] = runs[k] + following.offsets[target + 1] - following.offsets[target]
    atoms = np.empty((runs[-1], 2))
    for k in range(end - first):
        target, p = model.successor[first + k], model.probability[first + k]
        reward, shift = model.reward[first + k] + step_reward, following.offsets[target] - runs[k]
        value += p * gamma * following.floors[target]
        for i in range(runs[k], runs[k + 1]):
            atoms[i, 0] = reward + gamma * following.atoms[i + shift, 0]
            atoms[i, 1] = p * following.atoms[i + shift, 1]
    atoms = _merge_runs(atoms, runs)
    nodes, count, slope, z = np.empty((len(atoms) + 1, 3)), 1, 0.0, atoms[0, 0]
    nodes[0, 0], nodes[0, 1], nodes[0, 2] = -np.inf, value, pair
    for i in range(len(atoms)):
        value, z = value + slope * (atoms[i, 0] - z), atoms[i, 0]
        nodes[count, 0], nodes[count, 1], nodes[count, 2] = z, value, pair
        count, slope = count + (z > nodes[count - 1, 0]), slope + atoms[i, 1]
    return nodes[:count], len(atoms)


@allocating_kernel
def _merge_runs(source: Array, runs: Array) -> Array:
    """Sort rows that are already sorted between the offsets `runs`."""
    target, width, last = np.empty_like(source), 1, len(runs) - 1
    while width < last:
        for k in range(0, last, 2 * width):
            i, middle, end = runs[k], runs[min(k + width, last)], runs[min(k + 2 * width, last)]
            j = middle
            for out in range(i, end):
                is_left = j == end or (i < middle and source[i, 0] <= source[j, 0])
                index = i if is_left else j
                target[out, 0], target[out, 1] = source[index, 0], source[index, 1]
                i, j = i + is_left, j + (not is_left)
        source, target, width = target, source, 2 * width
    return source


@allocating_kernel
def _take_envelope(a: Array, b: Array, tie: float) -> Array:
    """The nodes of min(a, b). A node's pair applies from its z on, and `a` wins within `tie`."""
    out, count, i, j = np.empty((2 * (len(a) + len(b)), 3)), 1, 1, 1
    last_z, last_a, last_gap = -np.inf, a[0, 1], a[0, 1] - b[0, 1] - tie
    for column in range(3):
        out[0, column] = b[0, column] if last_gap > 0 else a[0, column]
    while i < len(a) or j < len(b):
        z_a, z_b = a[i, 0] if i < len(a) else np.inf, b[j, 0] if j < len(b) else np.inf
        z = min(z_a, z_b)
        value_a, value_b = _interpolate(a, i, z), _interpolate(b, j, z)
        gap = value_a - value_b - tie
        if (gap > 0) != (last_gap > 0):
            fraction = last_gap / (last_gap - gap)
            out[count, 0] = min(last_z + fraction * (z - last_z), z)
            out[count, 1] = last_a + fraction * (value_a - last_a)
            out[count, 2] = b[j - 1, 2] if gap > 0 else a[i - 1, 2]
            count += 1
        i, j, last_z, last_a, last_gap = i + (z == z_a), j + (z == z_b), z, value_a, gap
        if z == (z_b if gap > 0 else z_a):
            out[count, 0], out[count, 1] = z, value_b if gap > 0 else value_a
            out[count, 2] = b[j - 1, 2] if gap > 0 else a[i - 1, 2]
            count += 1
    return out[:count]


@allocating_kernel
def _interpolate(nodes: Array, index: int, z: float) -> float:
    """The value at z, which is after the node `index − 1` and at most that of the node `index`."""
    start, value = nodes[index - 1, 0], nodes[index - 1, 1]
    if index == len(nodes):
        return value + (z - start)
    if index == 1:
        return value
    if z == nodes[index, 0]:  # A crossing may round to a node, which leaves an empty segment.
        return nodes[index, 1]
    return value + (nodes[index, 1] - value) * (z - start) / (nodes[index, 0] - start)


@allocating_kernel
def _simplify_nodes(nodes: Array, tolerance: float) -> tuple[Array, float]:
    """The atoms of a function within `tolerance` of `nodes`, and the distance between the two.

    Each segment grows while one slope passes every node (Sklansky and Gonzalez, 1980).
    """
    atoms, count, error, last = np.empty((len(nodes), 2)), 0, 0.0, len(nodes) - 1
    anchor, value, previous_slope = 1, nodes[0, 1], 0.0
    while anchor < last:
        z, low, high, end, slope = nodes[anchor, 0], -np.inf, np.inf, anchor + 1, previous_slope
        for i in range(anchor + 1, last + 1):
            if nodes[i, 0] > z:
                inverse, rise = 1 / (nodes[i, 0] - z), nodes[i, 1] - value
                if low <= rise * inverse <= high:
                    end, slope = i, rise * inverse
                low = max(low, (rise - tolerance) * inverse)
                high = min(high, (rise + tolerance) * inverse)
                if low > high or i > 2 * end - anchor + 8:  # The second keeps the scan linear.
                    break
        slope = min(max(slope, 0.0), 1.0)  # Between close nodes, it is mostly rounding.
        for i in range(anchor, end + 1):
            error = max(error, abs(value + slope * (nodes[i, 0] - z) - nodes[i, 1]))
        atoms[count, 0], atoms[count, 1] = z, slope - previous_slope
        count += slope != previous_slope
        anchor, value, previous_slope = end, value + slope * (nodes[end, 0] - z), slope
    atoms[count, 0], atoms[count, 1] = nodes[last, 0], 1 - previous_slope
    return atoms[: count + 1], error


@allocating_kernel
def _list_switches(nodes: Array) -> Array:
    """Rows of (z, pair) where the pair changes."""
    switches, count = np.empty((len(nodes), 2)), 0
    for i in range(len(nodes)):
        switches[count, 0], switches[count, 1] = nodes[i, 0], nodes[i, 2]
        count += i == 0 or nodes[i, 2] != nodes[i - 1, 2]
    return switches[:count]


@allocating_kernel
def _write_rows(buffer: Array, start: int, rows: Array) -> Array:
    """`buffer`, or a larger copy of it, with `rows` from the index `start` on."""
    if start + len(rows) > len(buffer):
        buffer = np.concatenate((buffer, np.empty((len(buffer) + len(rows), 2))))
    for i in range(len(rows)):
        buffer[start + i, 0], buffer[start + i, 1] = rows[i, 0], rows[i, 1]
    return buffer
