"""A training run that is stored in a directory, and resumes from it after any interruption."""

import math
import re
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from klr_rl.agents.checkpoint.persistence import OPTIONAL_PARTS, load
from klr_rl.envs.factory import LOG_ENV_ID
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.storage.directories import (
    AGENT,
    BEST,
    CHECKPOINT,
    LOGS,
    RECIPE,
    claim_directory,
    create_unique_directory,
    lock_directory,
)
from klr_rl.experiments.training.estimates import Score, record_prediction, record_returns
from klr_rl.experiments.training.progress import OnProgress, learn_with_logging
from klr_rl.experiments.training.record import check_problem, read_record, write_record
from klr_rl.experiments.training.scoring import (
    Evaluation,
    ObjectiveScorer,
    get_stated_problem,
    truncate_absorbing_states,
)
from klr_rl.utils.file_io import write_atomically

CHECKPOINT_SECONDS = 10.0
_MAX_SAVING_FRACTION = 0.05  # Of the time: by default, a large buffer is saved less often.


@dataclass(frozen=True)
class TrainingResult:
    directory: Path
    agent: Any
    score: float | None
    """By the agent's own objective. None if the run was stopped."""
    best_score: float
    mean_return: float | None
    seconds: float
    stopped_by: signal.Signals | None


class TrainingRun:
    """Make one with `start` or `resume`, then call `train`."""

    def __init__(self, recipe: Recipe, directory: Path, agent: Any = None) -> None:
        self.recipe, self.directory, self._new_agent = recipe, directory, agent

    @classmethod
    def start(cls, recipe: Recipe, directory: Path | None = None) -> Self:
        """A new run. Nothing is written until the recipe has proved valid."""
        if recipe.settings.get("seed") is None:
            recipe = recipe.with_settings(seed=secrets.randbelow(2**31))
        agent = recipe.build()
        recipe.create_callbacks()
        recipe = recipe.resolve_defaults(agent)
        text = recipe.to_toml().encode()
        with claim_directory(directory, f"{recipe.env}-{recipe.agent}") as directory:
            shared_logs = recipe.settings.get("tensorboard_log")
            # Runs with the same name must not write to one log, where each would purge the other.
            name = directory.resolve().name
            logs = create_unique_directory(name, Path(shared_logs)) if shared_logs else None
            write_atomically(directory / RECIPE, text)
            write_record(directory, recipe, logs)
        return cls(recipe, directory, agent)

    @classmethod
    def resume(cls, directory: Path, steps: int | None = None) -> Self:
        """The run in `directory`. `steps` replaces its total."""
        if not (directory / RECIPE).is_file():
            raise FileNotFoundError(f"{directory} holds no run to resume: it has no {RECIPE}")
        recipe = Recipe.find(directory / RECIPE)
        check_problem(directory, recipe, "start a new run")
        return cls(recipe if steps is None else replace(recipe, steps=steps), directory)

    def train(
        self, checkpoint_seconds: float | None = None, on_progress: OnProgress | None = None
    ) -> TrainingResult:
        """Train to the recipe's total. Ctrl-C or SIGTERM ends it early, after a checkpoint."""
        with lock_directory(self.directory), _defer_signals() as signals:
            agent, started = self._load_or_build_agent(), time.perf_counter()
            truncate_absorbing_states(agent)
            horizon, shared_logs = agent.settings.horizon, agent.settings.tensorboard_log
            scorer = ObjectiveScorer(self.recipe.make_env, horizon, self.recipe.eval_episodes)
            callback = _CheckpointCallback(self, scorer, checkpoint_seconds, signals)
            callbacks = [*self.recipe.create_callbacks(), callback]
            name = self.directory.resolve().name
            logs = Path(str(shared_logs), name) if shared_logs else self.directory / LOGS
            logs = Path(read_record(self.directory).get("shared_logs") or logs)
            with scorer.evaluator, closing(agent.get_env()):
                try:
                    learn_with_logging(agent, self.recipe.steps, logs, on_progress, *callbacks)
                except (Exception, SystemExit):
                    callback.save_if_consistent(agent)
                    raise
        scores = callback.last_score, callback.best_score.value, callback.mean_return
        seconds, stopped_by = time.perf_counter() - started, next(iter(signals), None)
        return TrainingResult(self.directory, agent, *scores, seconds, stopped_by)

    def _load_or_build_agent(self) -> Any:
        agent, self._new_agent = self._new_agent, None
        if (self.directory / CHECKPOINT).exists():
            agent = self.load_agent(CHECKPOINT, self.recipe.make_vec_env())
            if self.recipe.steps + agent.n_envs <= agent.num_timesteps:
                raise ValueError(
                    f"steps is the run's total, and it has already taken {agent.num_timesteps:,}"
                )
        elif (self.directory / AGENT).exists():  # A run writes it only after a checkpoint.
            raise FileExistsError(
                f"{self.directory} has no {CHECKPOINT}, and a restart would replace its {AGENT}"
            )
        if self.recipe.steps != Recipe.find(self.directory / RECIPE).steps:
            self._write_steps()
        return agent or self.recipe.build()

    def _write_steps(self) -> None:
        """Change only the value of `steps`, since the user may have added comments."""
        path, setting = self.directory / RECIPE, f"steps = {self.recipe.steps}"
        head, *tables = re.split(r"(?m)^(?=\s*\[)", path.read_text("utf-8-sig"), maxsplit=1)
        head, count = re.subn(r"(?m)^[ \t]*['\"]?steps['\"]?\s*=\s*[\w.+]+", setting, head)
        write_atomically(path, "".join(["" if count else f"{setting}\n", head, *tables]).encode())

    def load_agent(self, name: str, env: Any = None) -> Any:
        device = self.recipe.settings.get("device", "auto")
        return load(self.directory / name, env, device=device, **self.recipe.import_settings())


class _CheckpointCallback(BaseCallback):
    """Saves the best agent and the checkpoint, and stops training after a signal."""

    def __init__(
        self,
        run: TrainingRun,
        scorer: ObjectiveScorer,
        interval: float | None,
        signals: list[signal.Signals],
    ) -> None:
        super().__init__()
        self.run, self.scorer, self.interval, self.signals = run, scorer, interval, signals
        self.last_score: float | None = None
        self.mean_return: float | None = None
        # Scoring the file again, on the same episodes, leaves no second record to keep in step.
        self.best_score = Score(-math.inf)
        if (run.directory / BEST).exists() and run.recipe.env != LOG_ENV_ID:
            self.best_score = self._score_agent(run.load_agent(BEST)).score
        self._schedule_checkpoint(0.0)
        self._is_updating = False

    def save_if_consistent(self, agent: Any) -> None:
        """Checkpoint after an exception, unless it interrupted an update or left NaN statistics."""
        self.model, normalizer = agent, agent.get_vec_normalize_env()
        statistics = [getattr(normalizer, name, {}) for name in ("obs_rms", "ret_rms")]
        moments = [m for s in statistics for m in (s.values() if isinstance(s, dict) else [s])]
        if not self._is_updating and all(np.isfinite(m.var).all() for m in moments):
            with suppress(OSError):  # The first exception is the one to report.
                self._save_checkpoint()

    def _on_rollout_end(self) -> None:
        self._is_updating = True

    def _on_rollout_start(self) -> None:
        self._is_updating = False

    def _on_step(self) -> bool:
        steps = self.num_timesteps
        if steps % self.run.recipe.eval_every < self.model.n_envs and steps < self.run.recipe.steps:
            self._evaluate_agent()
        if time.monotonic() >= self._checkpoint_due:
            self._save_checkpoint()
        return not self.signals

    def _on_training_end(self) -> None:
        self._save_checkpoint()
        if self.signals:
            self.last_score = self.mean_return = None
        else:
            self._evaluate_agent()

    def _score_agent(self, agent: Any) -> Evaluation:
        """The final agent's step budget follows the whole run's length, not `eval_every`."""
        recipe = self.run.recipe
        steps = recipe.steps if agent.num_timesteps >= recipe.steps else recipe.eval_every
        return self.scorer(agent, steps)

    def _evaluate_agent(self) -> None:
        if getattr(self.model, "dataset", None):
            self._evaluate_log(self.model)
            return
        score, returns, realized_risk, start_values = self._score_agent(self.model)
        self.last_score, self.mean_return = score.value, float(returns.mean())
        problem = get_stated_problem(self.model)
        record_returns(self.logger, returns, problem.get("cvar", 0.05))
        record_prediction(self.logger, start_values, problem["lambda_s"], realized_risk)
        self.logger.record("eval/objective", score.value)
        self.logger.dump(self.model.num_timesteps)
        if not self.best_score.is_significantly_above(score):  # Prefer the longer training.
            self.best_score = score
            self.model.save(self.run.directory / BEST)

    def _evaluate_log(self, agent: Any) -> None:
        """The last agent is kept, since selecting by the log would select its errors."""
        if agent.num_timesteps >= self.run.recipe.steps:
            metrics = agent.evaluate_log()
            self.last_score, self.mean_return = metrics["risk"], metrics["value"]
            self.best_score = Score(metrics["risk"])
            agent.save(self.run.directory / BEST)

    def _save_checkpoint(self) -> None:
        started = time.monotonic()
        self.model.save(self.run.directory / CHECKPOINT, include=OPTIONAL_PARTS)
        self.model.save(self.run.directory / AGENT)
        self._schedule_checkpoint(time.monotonic() - started)

    def _schedule_checkpoint(self, saving_seconds: float) -> None:
        default = max(CHECKPOINT_SECONDS, saving_seconds / _MAX_SAVING_FRACTION)
        interval = default if self.interval is None else self.interval
        self._checkpoint_due = time.monotonic() + interval


@contextmanager
def _defer_signals() -> Iterator[list[signal.Signals]]:
    """Collects Ctrl-C and SIGTERM, so that training stops between steps. A second acts at once."""
    received: list[signal.Signals] = []
    previous: dict[signal.Signals, Any] = {}

    def defer(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        signal.signal(number, previous[received[-1]])

    if threading.current_thread() is threading.main_thread():
        previous |= {kind: signal.signal(kind, defer) for kind in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for kind, handler in previous.items():
            signal.signal(kind, handler)
