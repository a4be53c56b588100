"""Each training episode's budget for CVaR, and the search for the best first one.

The critic cannot choose the threshold, since its error counts 1/α times. The α-quantile of the
returns is a fixed point of every locally optimal policy. The best threshold is at least any
policy's CVaR, so episodes start from random ones between that and the best return. The policy takes
the α-quantile of those neighboring thresholds' episodes that had the best tail, kept among those
thresholds: no episode shows that the policy does as well from any other.
"""

from typing import Any

import numpy as np

from klr_rl.agents.config.hyperparameters import Hyperparameters
from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.data.trackers import EpisodeTracker
from klr_rl.agents.networks.observations import Observations
from klr_rl.agents.policies.return_budget import MISSING_RETURN_MESSAGE, ReturnBudget
from klr_rl.risk import cvar

_SEARCH_INTERVAL, _WINDOW_COUNT, _MIN_TAIL_COUNT = 16, 7, 5  # In episodes, windows and episodes.
_MAX_HISTORY = 100_000
_SAVED_ATTRIBUTES = (
    "episode_count",
    "spread",
    "max_return",
    "max_reward",
    "recent_cvar",
)


class BudgetTracker(EpisodeTracker):
    """A greedy episode takes no exploratory action, so its return is that of the policy itself."""

    def __init__(
        self, budget: ReturnBudget, config: Hyperparameters, rng: np.random.Generator
    ) -> None:
        super().__init__(rng)
        self.budget, self.config = budget, config
        size = min(int(config.threshold_tail_count / budget.alpha) + 1, _MAX_HISTORY)
        self.history = np.zeros((size, 3))  # A ring of thresholds, returns and greedy flags.
        self.episode_count = 0
        self.spread = self.max_return = self.max_reward = self.recent_cvar = 0.0

    def start_episodes(self, count: int) -> dict[str, np.ndarray]:
        offsets = self.rng.uniform(*self.config.threshold_range, count)
        thresholds = self.recent_cvar + self.spread * offsets
        is_optimistic = self.rng.random(count) < self.config.optimistic_episode_fraction
        thresholds += (
            is_optimistic * self.rng.random(count) * (self.max_return - thresholds).clip(0)
        )
        sums = ("returns", "discounted_returns", "lengths", "recent_rewards")
        return {name: np.zeros(count) for name in sums} | {
            "thresholds": thresholds,
            "budgets": thresholds,
            "is_greedy": self.rng.random(count) < self.config.greedy_episode_fraction,
        }

    def augment_observations(self, observations: Observations) -> Observations:
        return self.budget.replace_entries(observations, self.episodes["budgets"])

    def record_step(self, transitions: Transitions, actions: Any) -> Transitions:
        budget, episodes, rewards = self.budget, self.episodes, transitions.rewards.astype(float)
        self.max_reward = max(self.max_reward, float(abs(rewards).max()))
        if not self.episode_count:
            self._check_returns(transitions)
        observations = self.augment_observations(transitions.observations)
        lengths = episodes["lengths"] + 1
        episodes["returns"] += rewards
        episodes["discounted_returns"] += budget.gamma ** episodes["lengths"] * rewards
        episodes["recent_rewards"] += (rewards - episodes["recent_rewards"]) * 2 / (lengths + 1)
        episodes["lengths"] = lengths
        episodes["budgets"] = budget.spend(episodes["budgets"], rewards, budget.limit)
        following = self.augment_observations(transitions.next_observations)
        for index in transitions.dones.nonzero()[0]:
            self._record_episode(index, transitions.terminated[index])
        return transitions._replace(observations=observations, next_observations=following)

    def get_state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in _SAVED_ATTRIBUTES}
        return state | {"history": self.history[: self.episode_count].copy()}

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _SAVED_ATTRIBUTES})
        if len(history := state["history"]) != min(self.episode_count, len(self.history)):
            history = history[: len(self.history)]  # It was saved with another cvar.
            self.episode_count = len(history)
        self.history[: len(history)] = history

    def _check_returns(self, transitions: Transitions) -> None:
        observed, expected = self.budget.get_entries(transitions.observations), self.episodes
        tolerance = 1e-4 * self.max_reward * expected["lengths"]
        if (abs(observed - expected["returns"]) > tolerance).any():
            raise ValueError(MISSING_RETURN_MESSAGE)

    def _record_episode(self, index: int, is_terminated: bool) -> None:
        row, gamma = {name: x[index] for name, x in self.episodes.items()}, self.budget.gamma
        total = row["discounted_returns"]
        if gamma < 1 and not is_terminated:  # Past a time limit, the recent rewards would go on.
            total += gamma ** row["lengths"] * row["recent_rewards"] / (1 - gamma)
        position = self.episode_count % len(self.history)
        self.history[position] = row["thresholds"], total, row["is_greedy"]
        self.episode_count += 1
        # A search takes time in proportion to the history, so it becomes less frequent.
        interval = _SEARCH_INTERVAL * (1 + min(self.episode_count, len(self.history)) // 4096)
        if self.episode_count < _SEARCH_INTERVAL**2 or not self.episode_count % interval:
            self._update_threshold()

    def _update_threshold(self) -> None:
        budget, count = self.budget, self.episode_count
        size = min(max(count // 3, _SEARCH_INTERVAL), count, len(self.history))
        recent = self.history[(count - 1 - np.arange(size)) % len(self.history)]
        greedy = recent[recent[:, 2] > 0] if recent[:, 2].any() else recent
        thresholds, returns, _ = greedy[greedy[:, 0].argsort()].T
        self.max_return = float(self.history[:count, 1].max())
        if budget.gamma < 1:
            budget.limit = 2 * float(abs(recent[:, 1]).max()) + self.max_reward or np.inf
        width = max(len(returns) // 4, 1)
        firsts = np.linspace(0, len(returns) - width, _WINDOW_COUNT).astype(int)
        windows = firsts[:, None] + np.arange(width)
        scores = cvar(returns[windows], min(max(budget.alpha, _MIN_TAIL_COUNT / width), 1.0))
        best, tested = (x[windows[scores.argmax()]] for x in (returns, thresholds))
        quantile = np.quantile(best, budget.alpha, method="higher")
        budget.threshold = float(quantile.clip(tested[0], tested[-1]))
        self.recent_cvar = float(cvar(best, budget.alpha))
        self.spread = float(max(returns.mean() - self.recent_cvar, recent[:, 1].std() / 2))


def relabel_budgets(budget: Any, batch: Transitions, shifts: Any, limit: Any) -> Transitions:
    """The budget problem's transitions. The dynamics ignore the budget, so `shifts` may move it."""
    budgets = budget.get_entries(batch.observations) + shifts
    following = budget.spend(budgets, batch.rewards, limit)
    return batch._replace(
        observations=budget.replace_entries(batch.observations, budgets),
        rewards=budget.compute_payments(budgets, batch.rewards),
        next_observations=budget.replace_entries(batch.next_observations, following),
    )
