"""Train an agent on a linear-quadratic-Gaussian system, and compare it with the closed form."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from klr_rl.exact import solve_lqg
from klr_rl.exact.mdp.env_table import list_transforming_wrappers
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.training.progress import OnProgress, learn_with_logging
from klr_rl.experiments.training.scoring import get_final_problem, get_stated_problem
from klr_rl.experiments.validation.comparison import SampleComparison

_TEST_STATES = 500


@dataclass(frozen=True)
class LqgValidation(SampleComparison):
    """Learned against exact, on states that start an episode. With a horizon, at the first step."""

    CHECKED_METRICS: ClassVar = {"v_error": "V's mean error", "gain_error": "the gain's error"}

    gain: np.ndarray
    """The linear map from states that fits the agent's actions best."""
    exact_gain: np.ndarray

    def compute_metrics(self) -> dict[str, float]:
        return {
            "v_error": float(np.abs(self.v - self.exact_v).mean() / np.abs(self.exact_v).mean()),
            "gain_error": float(np.abs(self.gain - self.exact_gain).max()),
        }

    def get_arrays(self) -> dict[str, np.ndarray]:
        return {"gain": self.gain, "exact_gain": self.exact_gain}


class LqgValidator:
    """Trains against the baseline N(0, I), since the closed form needs a Gaussian one."""

    def __init__(self, recipe: Recipe) -> None:
        if recipe.settings.get("baseline") is not None or recipe.normalize:
            raise ValueError("an LQG system is validated without normalize or a baseline of yours")
        with recipe.make_env() as env:
            if wrappers := list_transforming_wrappers(env):
                raise ValueError(f"the closed form does not describe {wrappers[0]}")
            self.system = env.get_wrapper_attr("system")
            self.states = np.array([env.reset(seed=seed)[0] for seed in range(_TEST_STATES)])
        size = self.system["B"].shape[1]
        reference = torch.distributions.Normal(torch.zeros(size), torch.ones(size))
        self.agent, self.steps = recipe.build(baseline=lambda _: reference), recipe.steps
        self.callbacks = recipe.create_callbacks()
        self._solve_exactly(get_final_problem(self.agent))  # Rejects a weight past breakdown.

    def run(self, logs: Path | None = None, on_progress: OnProgress | None = None) -> LqgValidation:
        """Train, with TensorBoard's files in `logs`, and compare."""
        agent, states = self.agent, self.states
        learn_with_logging(agent, self.steps, logs, on_progress, *self.callbacks)
        exact = self._solve_exactly(get_stated_problem(agent))
        first = 0 if agent.settings.horizon else ...
        actions = agent.predict(states, deterministic=True)[0]
        return LqgValidation(
            agent=agent,
            v=agent.values(states),
            exact_v=exact.values(states)[first],
            actions=actions,
            exact_actions=states @ exact.K[first].T,
            gain=np.linalg.lstsq(states, actions)[0].T,
            exact_gain=exact.K[first],
        )

    def _solve_exactly(self, problem: dict[str, Any]) -> Any:
        del problem["baseline"]  # N(0, I) is the closed form's default.
        return solve_lqg(**self.system, **problem)
