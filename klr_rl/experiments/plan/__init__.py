"""Study files, and their expansion into runs."""

from klr_rl.experiments.plan.runs import Training

__all__ = ["Training"]
