"""KL-regularised, risk-sensitive reinforcement learning for Gymnasium, with exact solvers.

Names load on first use, so that exact solving never pays for importing torch.
"""

__lazy_modules__ = [
    "klr_rl.agents.algorithms.klac",
    "klr_rl.agents.algorithms.klpo",
    "klr_rl.agents.algorithms.klq",
    "klr_rl.agents.checkpoint.persistence",
    "klr_rl.datasets.dataset",
    "klr_rl.exact",
    "klr_rl.experiments.training.risk_callback",
    "klr_rl.objective",
]

from klr_rl import envs  # Registers the "klr_rl/..." environments.
from klr_rl.agents.algorithms.klac import KLAC
from klr_rl.agents.algorithms.klpo import KLPO
from klr_rl.agents.algorithms.klq import KLQ
from klr_rl.agents.checkpoint.persistence import load
from klr_rl.datasets.dataset import TransitionDataset
from klr_rl.exact import TabularMDP, evaluate, solve, solve_lqg
from klr_rl.experiments.training.risk_callback import RiskEvalCallback
from klr_rl.objective import Objective
from klr_rl.version import __version__ as __version__

__all__ = [
    "KLAC",
    "KLPO",
    "KLQ",
    "Objective",
    "RiskEvalCallback",
    "TabularMDP",
    "TransitionDataset",
    "envs",
    "evaluate",
    "load",
    "solve",
    "solve_lqg",
]
