"""Train any SB3 algorithm for a budget of steps or seconds, and record its learning curve."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.callbacks import BaseCallback

from klr_rl.experiments.evaluation import FIRST_SEED, Evaluator
from klr_rl.experiments.plan import Training
from klr_rl.experiments.recipes import Recipe
from klr_rl.utils.adapters import override_progress

_UNLIMITED_STEPS = 10**12
_CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


class Stopwatch:
    """Wall and CPU seconds since it was made, less the pauses."""

    def __init__(self) -> None:
        self._origins = {name: clock() for name, clock in _CLOCKS.items()}

    def read(self, name: str) -> float:
        return _CLOCKS[name]() - self._origins[name]

    @contextmanager
    def pause(self) -> Iterator[dict[str, float]]:
        readings = {name: self.read(name) for name in _CLOCKS}
        yield readings
        self._origins = {name: clock() - readings[name] for name, clock in _CLOCKS.items()}


class BudgetCallback(BaseCallback):
    """Evaluates at equal fractions of the budget, with the clock paused, and ends a timed run."""

    def __init__(self, training: Training, evaluator: Evaluator, stopwatch: Stopwatch) -> None:
        super().__init__()
        self.training, self.evaluator, self.stopwatch = training, evaluator, stopwatch
        self.curve: list[dict[str, float]] = []

    def get_progress(self) -> float:
        if self.training.seconds is not None:
            return self.stopwatch.read(self.training.clock) / self.training.seconds
        return self.model.num_timesteps / (self.training.steps or _UNLIMITED_STEPS)

    def _on_step(self) -> bool:
        progress, points = self.get_progress(), self.training.curve_points
        self.extend_curve(min(int(progress * points), points - 1))
        return self.training.seconds is None or progress < 1

    def extend_curve(self, count: int) -> None:
        """Every run gets the same number of points, even if one step passes several points."""
        if len(self.curve) >= count:
            return
        with self.stopwatch.pause() as seconds:
            episodes = self.training.curve_episodes
            # These seeds end where the final test's begin.
            result = self.evaluator.play(self.model, episodes, FIRST_SEED - episodes)
            steps, mean = self.model.num_timesteps, float(result.returns.mean())
            self.curve += [{"steps": steps, "mean": mean, **seconds}] * (count - len(self.curve))
            self.logger.record("eval/mean_reward", mean)
            self.logger.record("eval/training_seconds", seconds[self.training.clock])
            self.logger.dump(steps)


def train_on_budget(
    training: Training, tensorboard_log: Path
) -> tuple[Any, list[dict[str, float]]]:
    """The trained agent and its curve. The clock counts building the agent, but not evaluation."""
    _warm_up_torch()
    with Evaluator(training.learner.make_env) as evaluator:
        callback = BudgetCallback(training, evaluator, Stopwatch())
        agent = training.learner.build(seed=training.seed, tensorboard_log=str(tensorboard_log))
        if training.seconds is not None and training.is_peer:
            # SB3's schedules follow the total steps, which a timed run does not know.
            override_progress(agent, lambda: max(1 - callback.get_progress(), 0.0))
        callbacks = (
            training.learner.create_callbacks() if isinstance(training.learner, Recipe) else []
        )
        try:
            agent.learn(training.steps or _UNLIMITED_STEPS, callback=[callback, *callbacks])
            callback.extend_curve(training.curve_points)
            agent.logger.close()
        finally:
            agent.get_env().close()
    return agent, callback.curve


def _warm_up_torch() -> None:
    """torch imports for seconds at its first optimizer. A worker's first run must not pay that."""
    torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()
