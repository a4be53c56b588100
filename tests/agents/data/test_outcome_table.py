"""Which state-action pairs count as random, and how often each has occurred."""

import numpy as np
import pytest
from gymnasium import spaces

from klr_rl.agents.data.outcome_table import OutcomeTable
from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.networks.observations import DEFAULT_KEY


def build_batch(*rows):
    """Each row is (state, action, next state, reward, terminated)."""
    states, actions, next_states, rewards, terminated = map(np.array, zip(*rows, strict=True))
    return Transitions(
        observations={DEFAULT_KEY: states},
        actions=actions,
        rewards=rewards,
        next_observations={DEFAULT_KEY: next_states},
        terminated=terminated,
        dones=terminated,
    )


@pytest.mark.parametrize("is_one_batch", [False, True])
@pytest.mark.parametrize(
    ("outcome", "expected"),
    [((5, -1.0, False), 0), ((6, -1.0, False), 1), ((5, 0.0, False), 1), ((5, -1.0, True), 1)],
)
def test_pair_is_random_once_two_outcomes_differ(outcome, expected, is_one_batch):
    table = OutcomeTable(spaces.Discrete(2, start=5), 2)
    rows = [(5, 1, 5, -1.0, False), (6, 0, 6, 2.0, True), (5, 0, 6, 3.0, False), (5, 1, *outcome)]
    for part in [rows] if is_one_batch else [[row] for row in rows]:
        table.update(build_batch(*part))
    restored = OutcomeTable(spaces.Discrete(2, start=5), 2)
    restored.load_state_dict(table.state_dict())
    factors, _ = restored.get_hints(build_batch(*rows))
    assert factors == pytest.approx([expected, 0, 0, expected], abs=1e-6)


@pytest.mark.parametrize("count", [1, 2, 7, 8, 1000])
def test_log_count_bounds_count_within_factor_of_two_after_recount(count):
    table = OutcomeTable(spaces.Discrete(2), 1)
    batch = build_batch(*[(0, 0, 1, 0.0, False)] * count, (1, 0, 1, 0.0, False))
    table.update(batch)
    for _ in range(2):
        table.update(batch, is_recount=True)
    limits = np.exp(table.get_hints(batch)[1]).round()
    assert count < limits[0] <= 2 * count
    assert limits[-1] == 2
