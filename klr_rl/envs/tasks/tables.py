"""Small tables that each test one property of a risk-sensitive agent."""

import numpy as np

from klr_rl.envs.tasks.tabular import TabularEnv
from klr_rl.exact import TabularMDP

MAX_OUTCOMES = 10_000_000


def _check_size(**sizes: int) -> None:
    if min(sizes.values()) < 1 or np.prod(list(sizes.values()), dtype=float) > MAX_OUTCOMES:
        raise ValueError(f"{' × '.join(sizes)} must be from 1 to {MAX_OUTCOMES:,}")


class CatastropheChainEnv(TabularEnv):
    """Walk a chain. Action 0 has reward 0.2. Action 1 has reward 1, but risks a catastrophe."""

    def __init__(self, length: int = 5, probability: float = 0.01, cost: float = 50.0) -> None:
        _check_size(length=length)
        table = {}
        for state in range(length):
            next_state, is_last = min(state + 1, length - 1), state == length - 1
            risky = [(1 - probability, next_state, 1.0, is_last), (probability, state, -cost, True)]
            table[state] = {0: [(1.0, next_state, 0.2, is_last)], 1: risky}
        super().__init__(TabularMDP.from_table(table), catastrophe=-cost)


class ProspectorEnv(TabularEnv):
    """A rare large reward. Action 0 sells the claim for 1; action 1 digs one level, for 0.05.

    Digging through the last level ends the episode, and strikes `jackpot` with `probability`.
    """

    def __init__(self, depth: int = 3, probability: float = 0.02, jackpot: float = 200.0) -> None:
        _check_size(depth=depth)
        table = {
            level: {0: [(1.0, level, 1.0, True)], 1: [(1.0, level + 1, -0.05, False)]}
            for level in range(depth)
        }
        last = depth - 1
        table[last][1] = [(probability, last, jackpot, True), (1 - probability, last, -0.05, True)]
        super().__init__(TabularMDP.from_table(table))


class RandomTableEnv(TabularEnv):
    """Each pair has `branching` random outcomes, with rewards drawn from N(0, reward_scale²).

    `seed` determines the table. An episode starts in any state and never terminates.
    """

    def __init__(
        self,
        seed: int = 0,
        reward_scale: float = 1.0,
        n_states: int = 12,
        n_actions: int = 3,
        branching: int = 3,
    ) -> None:
        _check_size(n_states=n_states, n_actions=n_actions, branching=branching)
        rng, pairs = np.random.default_rng(seed), n_states * n_actions
        mdp = TabularMDP(
            n_states=n_states,
            n_actions=n_actions,
            offsets=branching * np.arange(pairs + 1),
            next_state=rng.integers(n_states, size=pairs * branching),
            probability=rng.dirichlet(np.ones(branching), size=pairs).ravel(),
            reward=reward_scale * rng.standard_normal(pairs * branching),
            terminated=np.zeros(pairs * branching, bool),
            start=np.full(n_states, 1 / n_states),
        )
        super().__init__(mdp)
