"""Any finite model as a Gymnasium environment."""

import hashlib
from bisect import bisect
from collections.abc import Hashable
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from klr_rl.exact import TabularMDP, read_csv
from klr_rl.exact.io.csv_reader import replace_start
from klr_rl.utils.adapters import get_time_limit

EXPLORING_TIME_LIMIT = 100  # Exploring starts cover the states only if episodes keep starting.
_MAX_DENSE_PAIRS = 1_000_000

Outcome = tuple[float, int, float, bool]


class TabularEnv(gym.Env):
    """Samples a `TabularMDP`, and exposes it as the table `P`.

    Args:
        mdp: The model, or the path of its CSV table. An action that a state does not allow has no
            outcomes in `P`, and `action_masks()` leaves it out. For agents with no mask, `step`
            uses the first allowed one.
        exploring_starts: Start uniformly over the states that are not final.
        catastrophe: A reward of at most this sets `info["catastrophe"]`.
        start: The label of the start state, or a list of equally likely ones.
    """

    def __init__(
        self,
        mdp: TabularMDP | str | Path,
        exploring_starts: bool = False,
        catastrophe: float | None = None,
        start: Hashable | list[Hashable] = None,
    ) -> None:
        mdp = read_csv(mdp) if isinstance(mdp, str | Path) else mdp
        if not isinstance(mdp, TabularMDP):
            raise ValueError(f"mdp must be a TabularMDP, not {type(mdp).__name__}")
        mdp = mdp if start is None else replace_start(mdp, start)
        self.mdp, self.catastrophe = mdp, catastrophe
        self.observation_space = gym.spaces.Discrete(mdp.n_states)
        self.action_space = gym.spaces.Discrete(mdp.n_actions)
        self.set_start(_find_nonfinal_states(mdp) if exploring_starts else mdp.start)
        self.s = int(self.initial_state_distrib.argmax())
        self._truncating_states: set[int] = set()
        if len(mdp.pairs) < mdp.n_states * mdp.n_actions:  # Otherwise agents need no masks.
            self.action_masks = self._get_action_masks
        self._rows: dict[tuple[int, int], tuple[list[float], list[Outcome]]] = {}

    @cached_property
    def P(self) -> dict[int, dict[int, list[Outcome]]]:
        return self.mdp.to_table()

    @property
    def allowed_actions(self) -> np.ndarray:
        """(S, A) booleans: the actions that each state allows."""
        return self.mdp.allowed

    @property
    def fingerprint(self) -> str:
        """Changes with the model, which may have come from a file that was edited since."""
        m = self.mdp
        # Stored runs hold the digest of the dense offsets, which only a small model can afford.
        is_small = m.n_states * m.n_actions <= max(len(m.pairs), _MAX_DENSE_PAIRS)
        digest = hashlib.sha256()
        for array in [m.offsets] if is_small else [m.pairs, m.pair_offsets]:
            digest.update(array.tobytes())
        for array in (m.next_state, m.probability, m.reward, m.terminated, m.start):
            digest.update(array.tobytes())
        digest.update(repr((m.state_labels, m.action_labels)).encode())
        return digest.hexdigest()

    def set_start(self, weights: np.ndarray) -> None:
        self.initial_state_distrib = weights / weights.sum()
        cumulative = np.cumsum(self.initial_state_distrib)
        self._start_edges = cumulative / cumulative[-1]

    def truncate_absorbing_states(self) -> None:
        """Truncate an episode after one step in a state that no action leaves."""
        sources = self.mdp.pair_of_outcome() // self.mdp.n_actions
        exits = sources[self.mdp.next_state != sources]
        self._truncating_states = set(np.setdiff1d(sources, exits).tolist())

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.s = int(self._start_edges.searchsorted(self.np_random.random(), side="right"))
        return self.s, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        pair = (self.s, int(action))
        if pair not in self._rows:
            outcomes = self._list_outcomes(*pair)
            self._rows[pair] = list(accumulate(p for p, *_ in outcomes[:-1])), outcomes
        edges, outcomes = self._rows[pair]
        _, self.s, reward, terminated = outcomes[bisect(edges, self.np_random.random())]
        info = {} if self.catastrophe is None else {"catastrophe": reward <= self.catastrophe}
        return self.s, reward, terminated, pair[0] in self._truncating_states, info

    def _get_action_masks(self) -> np.ndarray:
        m, mask = self.mdp, np.zeros(self.mdp.n_actions, bool)
        mask[m.pairs[m.state_offsets[self.s] : m.state_offsets[self.s + 1]] % m.n_actions] = True
        return mask

    def _list_outcomes(self, state: int, action: int) -> list[Outcome]:
        m = self.mdp
        if not 0 <= action < m.n_actions:
            raise ValueError(f"action {action} is not in {self.action_space}")
        span = m.get_outcome_slice(state, action)
        if span.start == span.stop:
            span = m.get_outcome_slice(*divmod(m.pairs[m.state_offsets[state]], m.n_actions))
        columns = (m.probability, m.next_state, m.reward, m.terminated)
        return list(zip(*(column[span].tolist() for column in columns), strict=True))


def with_exploring_starts(env: gym.Env) -> gym.Env:
    """An environment with a table, changed to start anywhere. A `TabularEnv` is mutated."""
    unwrapped = env.unwrapped
    if isinstance(unwrapped, TabularEnv):
        unwrapped.set_start(_find_nonfinal_states(unwrapped.mdp))
        return env
    limit = get_time_limit(env) or EXPLORING_TIME_LIMIT
    mdp = TabularMDP.from_env(env)
    return gym.make("klr_rl/Tabular-v0", mdp=mdp, exploring_starts=True, max_episode_steps=limit)


def _find_nonfinal_states(mdp: TabularMDP) -> np.ndarray:
    return mdp.start if mdp.is_final.all() else ~mdp.is_final
