"""The work of one run, and the processes that execute it."""

from klr_rl.experiments.jobs.job import RECORD, Job, execute

__all__ = ["RECORD", "Job", "execute"]
