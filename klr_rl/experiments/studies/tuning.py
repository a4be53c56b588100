"""Search an agent's settings with Optuna, for the mean, the CVaR or the entropic risk."""

__lazy_modules__ = ["optuna"]

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import optuna

from klr_rl.agents.config.registry import get_default_agent
from klr_rl.experiments.evaluation import FIRST_SEED, check_episodes
from klr_rl.experiments.jobs.executors import Executor
from klr_rl.experiments.jobs.job import RECORD, Job, get_episodes_filename, read_episodes
from klr_rl.experiments.metrics import Metric, Tail
from klr_rl.experiments.plan.expansion import check_settings
from klr_rl.experiments.plan.runs import Condition, Training
from klr_rl.experiments.recipes import Recipe, get_setting_names

# Comparisons test on other episodes, so a tuned recipe has not seen those.
_SEARCH_TEST_SEED, _FRESH_TEST_SEED = FIRST_SEED + 10**8, FIRST_SEED + 2 * 10**8


@dataclass(frozen=True, kw_only=True)
class Search:
    """What to maximize, and the search's budget."""

    objective: Metric = "mean"
    tail: Tail = field(default_factory=Tail)
    trials: int = 20
    seeds: int = 2
    """Runs for each trial. Its score is their mean."""
    episodes: int | None = None
    batch_size: int = 1
    """Trials proposed before their scores are known."""
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Values to try for each setting, in place of the default space."""

    def __post_init__(self) -> None:
        if min(self.trials, self.seeds, self.batch_size) < 1:
            raise ValueError("trials and seeds must be at least 1")
        check_episodes(self.condition.episodes)

    @property
    def condition(self) -> Condition:
        default = 100 if self.objective == "mean" else self.tail.get_episode_count(None)
        return Condition(default if self.episodes is None else self.episodes)


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    score: float
    """NaN if any of its runs failed."""
    return_scale: float = 1.0
    error: str | None = None
    untrained: int = 0
    """The number of its runs that made no update."""


@dataclass(frozen=True)
class TuningResult:
    """Selection biases the scores of `trials` upward. Those of `fresh_trials` are unbiased."""

    recipe: Recipe
    """The best trial if it beat the untuned recipe on fresh seeds, or else the untuned recipe."""
    trials: list[Trial]
    fresh_trials: list[Trial]
    """The best trial first, and the untuned recipe last."""


def tune_recipe(
    recipe: Recipe,
    search: Search,
    executor: Executor,
    on_trial: Callable[[Trial, Trial], None] = lambda trial, best: None,
) -> TuningResult:
    """The first trial is `recipe` itself. The settings it states stay as they are."""
    if not find_spec("optuna"):
        raise ImportError("tuning needs Optuna: pip install 'klr-rl[tune]'")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with recipe.make_env() as env:
        recipe = replace(recipe, agent=recipe.agent or get_default_agent(env.action_space))
    for change in [{}, *({key: v} for key, values in search.choices.items() for v in values)]:
        check_settings(recipe.with_settings(**change), str(recipe.agent))

    if search.trials > 1 and not (search.choices or _list_free_settings(recipe, search)):
        raise ValueError("the recipe fixes every setting of the default space: give --search")

    trials = _score_recipes([recipe], search, executor)
    if trials[0].error:
        raise ValueError(f"training fails before any tuning. {trials[0].error}")
    on_trial(trials[0], trials[0])
    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=max(search.trials // 4, 3))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    while len(trials) < search.trials:
        count = min(search.batch_size, search.trials - len(trials))
        proposals = [study.ask() for _ in range(count)]
        recipes = [
            recipe.with_settings(**_suggest_settings(a, trials[0], search)) for a in proposals
        ]
        for proposal, trial in zip(
            proposals, _score_recipes(recipes, search, executor), strict=True
        ):
            study.tell(proposal, -math.inf if trial.error else trial.score)
            trials.append(trial)
            on_trial(trial, _get_best_trial(trials))
    best = _get_best_trial(trials).recipe
    finalists = [best] if best == recipe else [best, recipe]
    fresh = _score_recipes(finalists, search, executor, is_fresh=True)
    tuned, untuned = fresh[0], fresh[-1]
    is_better = not tuned.error and (untuned.error or tuned.score > untuned.score)
    return TuningResult(best if is_better else recipe, trials, fresh)


def _get_best_trial(trials: list[Trial]) -> Trial:
    return max((trial for trial in trials if not trial.error), key=lambda trial: trial.score)


def _suggest_settings(proposal: Any, first: Trial, search: Search) -> dict[str, Any]:
    def choose_value(name: str, values: Sequence[Any]) -> Any:
        return values[proposal.suggest_categorical(name, range(len(values)))]

    def draw_log_uniform(name: str, low: float, high: float) -> float:
        return float(f"{proposal.suggest_float(name, low, high, log=True):.3g}")

    if search.choices:
        return {name: choose_value(name, values) for name, values in search.choices.items()}
    sign = 1 if search.objective == "entropic" and search.tail.weight > 0 else -1
    scale = first.return_scale  # lambda_s has the unit 1/reward.
    space: dict[str, Callable[[str], Any]] = {
        "learning_rate": lambda name: draw_log_uniform(name, 1e-4, 1e-2),
        "batch_size": lambda name: choose_value(name, [64, 128, 256]),
        "policy_kwargs": lambda name: {"net_arch": [choose_value(name, [32, 64, 128])] * 2},
        "n_epochs": lambda name: choose_value(name, [4, 10, 20]),
        "gae_lambda": lambda name: choose_value(name, [0.8, 0.9, 0.95, 0.98]),
        "tau": lambda name: draw_log_uniform(name, 0.003, 0.1),
        "lambda_s": lambda name: sign * draw_log_uniform(name, 0.05 / scale, 5 / scale),
    }
    return {name: space[name](name) for name in _list_free_settings(first.recipe, search)}


def _list_free_settings(recipe: Recipe, search: Search) -> list[str]:
    """The settings of the default space that the agent has and `recipe` does not state."""
    names = ["learning_rate", "batch_size", "policy_kwargs", "n_epochs", "gae_lambda", "tau"]
    if search.objective != "mean" and not recipe.settings.keys() & {"radius", "cvar"}:
        names.append("lambda_s")
    free = get_setting_names(str(recipe.agent)) - recipe.settings.keys()
    return [name for name in names if name in free]


def _score_recipes(
    recipes: list[Recipe], search: Search, executor: Executor, is_fresh: bool = False
) -> list[Trial]:
    seeds = range(is_fresh * search.seeds, (is_fresh + 1) * search.seeds)
    test_seed = _FRESH_TEST_SEED if is_fresh else _SEARCH_TEST_SEED
    jobs = {
        f"{index}/{seed}": Job(
            Training(recipe, seed, recipe.steps), (search.condition,), None, test_seed
        )
        for index, recipe in enumerate(recipes)
        for seed in seeds
    }
    results = dict(executor(jobs))
    trials = []
    for index, recipe in enumerate(recipes):
        recipe_results = [results[f"{index}/{seed}"] for seed in seeds]
        if errors := [result.error for result in recipe_results if result.error]:
            trials.append(Trial(recipe, math.nan, error=errors[0]))
            continue
        name = get_episodes_filename(search.condition)
        returns = np.array([read_episodes(result.files[name]).returns for result in recipe_results])
        score = float(search.tail.compute_metric(search.objective, returns).mean())
        return_scale = max(returns.std(), np.abs(returns).mean() / 10)
        untrained = sum(
            not json.loads(result.files[RECORD])["updates"] for result in recipe_results
        )
        trials.append(Trial(recipe, score, float(return_scale) or 1.0, untrained=untrained))
    return trials
