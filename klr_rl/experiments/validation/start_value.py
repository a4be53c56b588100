"""Validation where the exact solver gives one number: CVaR on a table, or a POMDP's value."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from matplotlib.figure import Figure

from klr_rl.envs.tasks.pomdp import POMDPEnv
from klr_rl.exact import solve
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.recording import record_dataset
from klr_rl.experiments.training.progress import OnProgress, learn_with_logging
from klr_rl.experiments.training.scoring import get_final_problem, normalize_observations
from klr_rl.risk import cvar
from klr_rl.utils.adapters import get_time_limit

DEFAULT_HISTORY_LENGTH = 4
_TEST_STEPS, _POMDP_TEST_STEPS = 200_000, 10_000


@dataclass(frozen=True)
class StartValueValidation:
    """`rows` has the learned and the exact figure under each label. The first is checked."""

    CHECKED_METRICS: ClassVar = {"error": "the error"}

    agent: Any
    rows: dict[str, tuple[float, float]]
    scale: float
    scale_label: str
    exact_error: float
    returns: tuple[np.ndarray, np.ndarray]

    def compute_metrics(self) -> dict[str, float]:
        learned, exact = next(iter(self.rows.values()))
        error = max(abs(learned - exact) - self.exact_error, 0.0) / (self.scale or 1.0)
        return {"error": error, "learned_value": learned, "exact_value": exact}

    def get_arrays(self) -> dict[str, Any]:
        return {"rows": self.rows, "exact_error_bound": self.exact_error}

    def draw_plot(self) -> Figure:
        figure = Figure(figsize=(7, 4.4), layout="constrained")
        axes = figure.subplots()
        for label, returns in zip(("Learned policy", "Exact policy"), self.returns, strict=True):
            axes.ecdf(returns, label=label)
        axes.set(xlabel="Discounted return", ylabel="Episodes at or below it", yscale="log")
        axes.legend(frameon=False)
        return figure


class StartValueValidator:
    """Solves first, so that a problem with no exact solution costs no training."""

    def __init__(self, recipe: Recipe) -> None:
        with recipe.make_env() as env:
            self.is_pomdp, limit = isinstance(env.unwrapped, POMDPEnv), get_time_limit(env)
        has_history = any(key.startswith("ObserveHistory") for key in recipe.env_kwargs)
        if self.is_pomdp and not has_history and "Lstm" not in (recipe.policy or ""):
            history = {"ObserveHistory.length": DEFAULT_HISTORY_LENGTH}
            recipe = replace(recipe, env_kwargs=recipe.env_kwargs | history)
        self.recipe, self.agent = recipe, recipe.build()
        self.problem = get_final_problem(self.agent)
        self.exact = solve(recipe.make_env(), **self.problem)
        plain = {k: v for k, v in recipe.env_kwargs.items() if not k.startswith("ObserveHistory")}
        self.exact_recipe = replace(recipe, env_kwargs=plain)
        # Test episodes last until the discount has hidden the rest, as the solver's do.
        gamma, horizon = self.problem["gamma"], self.problem["horizon"]
        self.length = horizon or (int(8 / (1 - gamma)) if gamma < 1 else limit)

    def run(
        self, logs: Path | None = None, on_progress: OnProgress | None = None
    ) -> StartValueValidation:
        agent, recipe, exact = self.agent, self.recipe, self.exact
        learn_with_logging(agent, recipe.steps, logs, on_progress, *recipe.create_callbacks())
        learned_log, learned = self._sample_returns(agent, recipe)
        exact_log, optimal = self._sample_returns(exact, self.exact_recipe)
        means = {"Mean return": (float(learned.mean()), float(optimal.mean()))}
        if self.is_pomdp:
            start = normalize_observations(agent, learned_log.observations[:1])
            rows = {"V at the start": (float(agent.values(start)[0]), exact.start_value)} | means
            for action, label in enumerate(exact.model.action_labels):
                learned_rate, exact_rate = (
                    (x.actions == action).mean() for x in (learned_log, exact_log)
                )
                rows[f"Fraction of steps with {label!r}"] = float(learned_rate), float(exact_rate)
            scale, scale_label = abs(exact.start_value), "the exact value"
        else:
            rows = {"CVaR": (float(cvar(learned, exact.alpha)), exact.start_value)} | means
            neutral = solve(recipe.make_env(), **self.problem | {"cvar": 1.0})
            returns = np.concatenate([optimal, self._sample_returns(neutral, recipe)[1]])
            scale, scale_label = (
                float(np.ptp(returns)),
                "the range of the optimal policies' returns",
            )
        return StartValueValidation(
            agent, rows, scale, scale_label, exact.error_bound, (learned, optimal)
        )

    def _sample_returns(self, policy: Any, recipe: Recipe) -> tuple[Any, np.ndarray]:
        steps = _POMDP_TEST_STEPS if self.is_pomdp else _TEST_STEPS
        make = lambda: recipe.make_env(max_episode_steps=self.length)  # noqa: E731
        log = record_dataset(
            policy, make, max(steps, 20 * (self.length or 1)), seed=10**9, deterministic=True
        )
        returns = np.add.reduceat(self.problem["gamma"] ** log.steps * log.rewards, log.first_rows)
        return log, returns[:-1]  # The last episode is cut off.
