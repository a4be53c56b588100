"""The choice between the NumPy operator and the compiled one."""

__lazy_modules__ = ["klr_rl.exact.operators.compiled"]

from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.operators.bellman import BellmanOperator
from klr_rl.exact.operators.compiled import CompiledOperator
from klr_rl.exact.operators.dense import DenseOperator
from klr_rl.exact.operators.stage import Stage

# Up to these sizes, NumPy finishes before numba has loaded.
_DENSE_STATES, _DENSE_OUTCOMES = 600, 12_000


def make_operator(model: TabularMDP, stage: Stage, linearize: bool = True) -> BellmanOperator:
    """The faster operator for this model. Backups alone are cheaper without `linearize`."""
    padded_size = model.n_states * model.max_actions * model.max_outcomes
    if model.n_states <= _DENSE_STATES and padded_size <= _DENSE_OUTCOMES and stage.radius is None:
        return DenseOperator(model)
    return CompiledOperator(model, linearize)
