import numpy as np
import pytest

from klr_rl.exact import TabularMDP
from klr_rl.exact.operators import factory


@pytest.fixture(params=["dense", "compiled"])
def each_operator(request, monkeypatch):
    """Run a test on a small model both ways: with NumPy, and with the kernels of large models."""
    if request.param == "compiled":
        monkeypatch.setattr(factory, "_DENSE_STATES", 0)


@pytest.fixture(scope="session")
def random_model():
    """Makes small models with termination, repeated successors and actions that are not allowed."""

    def make(seed=0, n_states=3, n_actions=2, n_outcomes=2, p_end=0.2):
        rng = np.random.default_rng(seed)

        def sample_outcomes():
            probabilities = rng.dirichlet(np.full(n_outcomes, 2.0))
            return [
                (p, int(rng.integers(n_states)), rng.normal(), rng.random() < p_end)
                for p in probabilities
            ]

        table = {s: {a: sample_outcomes() for a in range(n_actions)} for s in range(n_states)}
        del table[n_states - 1][0]
        return TabularMDP.from_table(table)

    return make


@pytest.fixture(scope="session")
def trajectories():
    """Lists a state's episodes as (probability, (state, action, outcome) steps, rewards)."""

    def walk(model, policies, state, final=None):
        if not len(policies):
            yield 1.0, (), (0.0 if final is None else final[state],)
            return
        for action in np.flatnonzero(model.allowed[state]):
            span = model.get_outcome_slice(state, action)
            for i in range(span.start, span.stop):
                probability = policies[0][state, action] * model.probability[i]
                rest = walk(model, policies[1:], model.next_state[i], final)
                for p, steps, rewards in [(1.0, (), ())] if model.terminated[i] else rest:
                    yield probability * p, ((state, action, i), *steps), (model.reward[i], *rewards)

    return lambda *arguments: list(walk(*arguments))
