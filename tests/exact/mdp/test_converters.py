"""Building models from tables, arrays, environments and maps."""

import numpy as np
import pytest
from scipy import sparse

from klr_rl.exact import TabularMDP, solve


@pytest.mark.parametrize("convert", [sparse.csr_array, sparse.coo_matrix, sparse.lil_matrix])
def test_from_arrays_accepts_sparse_pair_rewards(convert):
    transitions = sparse.csr_array(np.eye(3)[[0, 1, 0, 2, 2, 0]])
    rewards = np.array([[0, 2], [-np.inf, 0], [1, 0]])
    model = TabularMDP.from_arrays(transitions, convert(rewards), convert(rewards == 1))
    assert np.array_equal(solve(model, horizon=1).q[0], rewards)
    assert model.terminated.tolist() == [False, False, False, True, False]


def test_from_arrays_accepts_every_array_format():
    rng = np.random.default_rng(0)
    p, r = rng.dirichlet(np.ones(4), size=(4, 2)), rng.normal(size=(4, 2, 4))
    expected = np.log((p * np.exp(-r)).sum(axis=2)) / -1
    flat, by_columns = sparse.csr_matrix(p.reshape(8, 4)), sparse.csc_array(p.reshape(8, 4))
    for arrays in [
        (p, r),
        (p.astype(np.float32), r),
        (p.tolist(), expected),
        (flat, r.ravel()),
        (flat, sparse.csr_matrix(r.reshape(8, 4))),
        (by_columns, r.reshape(8, 4).T.ravel()),
        (flat.tocoo(), r),
    ]:
        actual = solve(TabularMDP.from_arrays(*arrays), horizon=1, lambda_s=-1)
        np.testing.assert_allclose(actual.q[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({0: {0: [(0.9, 0, 0, False)]}}, "sum to 0.9"),
        ({0: {0: [(1, 0, np.nan, False)]}}, "reward nan"),
        ({0: {0: [(1, 7, 0, False)]}}, "next state 7 has no transitions"),
        ({0: {0: [(1, 0, 0)]}}, "expected a list"),
        ({0: {0: [(1, 0, 0, True)]}, 1: {}}, "state 1 allows no action"),
        ({}, "no transitions"),
    ],
)
def test_from_table_rejects_invalid_tables(table, message):
    with pytest.raises(ValueError, match=message):
        TabularMDP.from_table(table)


def test_from_table_keeps_a_column_for_an_action_that_no_state_allows():
    model = TabularMDP.from_table({0: {0: [], 1: [(1, 1, 2.0, True)], 2: []}})
    assert model.allowed.tolist() == [[False, True, False]] * 2
