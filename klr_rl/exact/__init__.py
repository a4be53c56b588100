"""Exact solvers for finite models and for linear-quadratic-Gaussian systems."""

__lazy_modules__ = [
    "klr_rl.exact.formulations.inference",
    "klr_rl.exact.formulations.linear_mdp",
    "klr_rl.exact.formulations.lqg",
    "klr_rl.exact.formulations.mm",
    "klr_rl.exact.io.pomdp_reader",
    "klr_rl.exact.mdp.pomdp",
    "klr_rl.exact.solvers.beliefs.solver",
]

from klr_rl.exact.errors import ConvergenceError, UnboundedError
from klr_rl.exact.formulations.inference import (
    Posterior,
    active_inference,
    i_projection,
    m_projection,
    smooth,
)
from klr_rl.exact.formulations.linear_mdp import Composition, Desirability, compose, desirability
from klr_rl.exact.formulations.lqg import LQGSolution, breakdown_weight, solve_lqg
from klr_rl.exact.formulations.mm import Trace, iterate_em, iterate_mm
from klr_rl.exact.io.csv_reader import read_csv
from klr_rl.exact.io.grid_map import read_grid
from klr_rl.exact.io.pomdp_reader import read_pomdp
from klr_rl.exact.mdp.model import TabularMDP
from klr_rl.exact.mdp.pomdp import TabularPOMDP
from klr_rl.exact.solvers.beliefs.solver import BeliefSolution
from klr_rl.exact.solvers.solution import Solution
from klr_rl.exact.solvers.solve import evaluate, solve, trajectory_risk
from klr_rl.exact.solvers.tails.solution import TailSolution
from klr_rl.objective import discounted_weights

__all__ = [
    "BeliefSolution",
    "Composition",
    "ConvergenceError",
    "Desirability",
    "LQGSolution",
    "Posterior",
    "Solution",
    "TabularMDP",
    "TabularPOMDP",
    "TailSolution",
    "Trace",
    "UnboundedError",
    "active_inference",
    "breakdown_weight",
    "compose",
    "desirability",
    "discounted_weights",
    "evaluate",
    "i_projection",
    "iterate_em",
    "iterate_mm",
    "m_projection",
    "read_csv",
    "read_grid",
    "read_pomdp",
    "smooth",
    "solve",
    "solve_lqg",
    "trajectory_risk",
]
