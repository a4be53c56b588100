"""The specification of a run. Field names are hashed into stored paths: do not rename them."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from klr_rl.experiments.peers import Peer
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.storage.fingerprints import compute_digest


@dataclass(frozen=True)
class Training:
    """Everything that determines what a run learns, and nothing else: its digest names the run."""

    learner: Recipe | Peer
    seed: int
    steps: int | None
    seconds: float | None = None
    clock: str = "wall"
    curve_points: int = 1
    curve_episodes: int = 1
    code: str = ""

    @property
    def is_peer(self) -> bool:
        return isinstance(self.learner, Peer)


@dataclass(frozen=True)
class Condition:
    """Everything that determines a test of a trained agent. No `changes` means as trained."""

    episodes: int
    max_steps: int | None = None
    changes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SweepCondition(Condition):
    code: str = ""
    """The digest of the changed environment, which may have a table or modules of its own."""


@dataclass(frozen=True)
class Run:
    env: str
    agent: str
    training: Training
    conditions: tuple[Condition, ...]

    @property
    def key(self) -> str:
        # Both clocks are recorded, so the choice matters only to a budget in seconds.
        is_timed = self.training.seconds is not None
        return compute_digest(self.training if is_timed else replace(self.training, clock="wall"))

    @property
    def name(self) -> str:
        return format_run_name(self.env, self.agent, self.training.seed)


def format_run_name(env: str, agent: str, seed: int) -> str:
    """A readable relative path."""
    return f"{slugify(env)}/{slugify(agent)}/seed{seed}"


def get_figure_path(env: str, name: str) -> str:
    return f"figures/{slugify(env)}-{slugify(name)}.svg"


def slugify(label: str) -> str:
    return re.sub(r"[^\w=+.-]+", "_", label).strip("._")[:120] or "_"
