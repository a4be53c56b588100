"""Train an agent on a benchmark task, and compare it with the task's exact solution."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.training.progress import OnProgress, learn_with_logging
from klr_rl.experiments.training.scoring import (
    check_benchmark_problem,
    compute_start_value,
    extract_benchmark,
    get_final_problem,
    normalize_observations,
)
from klr_rl.experiments.validation.comparison import SampleComparison


@dataclass(frozen=True)
class BenchmarkValidation(SampleComparison):
    """The scalars are values from the start distribution, at the stated `lambda_s`."""

    CHECKED_METRICS: ClassVar = {"v_error": "V's error", "regret": "the regret"}

    predicted_value: float
    policy_value: float
    neutral_policy_value: float
    optimal_value: float
    weight_fraction: float

    def compute_metrics(self) -> dict[str, float]:
        scale = abs(self.optimal_value) or 1.0
        signed_v_error = (self.predicted_value - self.optimal_value) / scale
        gain = self.policy_value - self.neutral_policy_value
        optimal_gain = self.optimal_value - self.neutral_policy_value
        return {
            # NaN where the risk-neutral policy is optimal, up to the solver's tolerance.
            "gain_fraction": gain / optimal_gain if optimal_gain > 1e-6 * scale else math.nan,
            "regret": max(self.optimal_value - self.policy_value, 0.0) / scale,
            "v_error": abs(signed_v_error),
            "signed_v_error": signed_v_error,
            "weight_fraction": self.weight_fraction,
        }

    def get_arrays(self) -> dict[str, float]:
        names = ("predicted_value", "policy_value", "neutral_policy_value", "optimal_value")
        return {name: getattr(self, name) for name in names}


class BenchmarkValidator:
    """Solves the task first, so that a problem with no exact solution costs no training."""

    def __init__(self, recipe: Recipe) -> None:
        self.task = task = extract_benchmark(recipe.make_env)
        self.agent, self.steps = recipe.build(), recipe.steps
        self.callbacks = recipe.create_callbacks()
        problem = get_final_problem(self.agent)
        check_benchmark_problem(problem)
        self.gamma, self.lambda_s = problem["gamma"], problem["lambda_s"]
        self.exact_actions = task.compute_optimal_actions(self.gamma, self.lambda_s)
        self.exact_v = self._evaluate_actions(self.exact_actions)
        self.neutral_v = self._evaluate_actions(task.compute_optimal_actions(self.gamma, 0.0))

    def run(
        self, logs: Path | None = None, on_progress: OnProgress | None = None
    ) -> BenchmarkValidation:
        """Train, with TensorBoard's files in `logs`, and compare."""
        agent, task, lambda_s = self.agent, self.task, self.lambda_s
        learn_with_logging(agent, self.steps, logs, on_progress, *self.callbacks)
        observations = normalize_observations(agent, task.test_observations)
        v, actions = agent.values(observations), agent.predict(observations, deterministic=True)[0]
        effective_lambda_s = float(agent.risk_scheduler.effective_lambda_s)
        return BenchmarkValidation(
            agent=agent,
            v=v,
            exact_v=self.exact_v,
            actions=actions,
            exact_actions=self.exact_actions,
            predicted_value=compute_start_value(task, v),
            policy_value=compute_start_value(task, self._evaluate_actions(actions)),
            neutral_policy_value=compute_start_value(task, self.neutral_v),
            optimal_value=compute_start_value(task, self.exact_v),
            weight_fraction=effective_lambda_s / lambda_s if lambda_s else math.nan,
        )

    def _evaluate_actions(self, actions: np.ndarray) -> np.ndarray:
        return self.task.evaluate_actions(actions, self.gamma, self.lambda_s)
