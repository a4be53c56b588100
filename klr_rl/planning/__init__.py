"""Planning by sampling: path-integral estimates and MPPI. Only MPPI imports torch."""

__lazy_modules__ = ["klr_rl.planning.mppi"]

from klr_rl.planning.estimate import Estimate, path_integral
from klr_rl.planning.mppi import MPPI

__all__ = ["MPPI", "Estimate", "path_integral"]
