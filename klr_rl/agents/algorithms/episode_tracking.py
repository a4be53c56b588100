"""Connects an agent to its trackers: the budget of `cvar`, and a recurrent policy's memory."""

from typing import Any

import numpy as np

from klr_rl.agents.algorithms.agent_state import AgentState
from klr_rl.agents.data.budget_tracker import BudgetTracker
from klr_rl.agents.data.memory_tracker import MemoryTracker
from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.data.trackers import EpisodeTracker


class EpisodeTracking(AgentState):
    budget_tracker: BudgetTracker | None = None

    def _setup_trackers(self) -> None:
        self.trackers: list[EpisodeTracker] = []
        if self.policy.budget:
            self.budget_tracker = BudgetTracker(self.policy.budget, self.config, self.rng)
            self.trackers.append(self.budget_tracker)
        if self.policy.memory_size:
            self.trackers.append(MemoryTracker(self.policy, self.config.reward_dropout, self.rng))

    def _track_step(
        self, transitions: Transitions, actions: Any, is_valid: np.ndarray | None
    ) -> Transitions:
        """A row that is not valid only resets its environment."""
        for tracker in self.trackers:
            transitions = tracker.record_step(transitions, actions)
            tracker.restart_episodes(
                transitions.dones if is_valid is None else transitions.dones | ~is_valid
            )
        return transitions

    def _get_greedy_mask(self) -> np.ndarray | None:
        """The environments in which the agent must not explore."""
        tracker = self.budget_tracker
        return tracker.episodes["is_greedy"] if tracker and self.update_count else None

    def _get_budget_diagnostics(self) -> dict[str, float]:
        if not (tracker := self.budget_tracker):
            return {}
        return {"risk/threshold": tracker.budget.threshold, "risk/cvar": tracker.recent_cvar}

    def get_state(self, random_state: bool = False) -> dict[str, Any]:
        state = super().get_state(random_state)
        state["budget_tracker"] = self.budget_tracker and self.budget_tracker.get_state()
        if random_state:
            state["open_episodes"] = [tracker.episodes for tracker in self.trackers]
        return state

    def set_state(self, state: dict[str, Any], transitions: dict[str, Any] | None = None) -> None:
        if bool(self.budget_tracker) != bool(state.get("budget_tracker")):
            raise ValueError("cvar changes the networks' inputs, so load cannot add or remove it")
        if self.budget_tracker:
            self.budget_tracker.set_state(state["budget_tracker"])
        for tracker, episodes in zip(self.trackers, state.get("open_episodes", ()), strict=False):
            tracker.episodes = {name: np.array(rows) for name, rows in episodes.items()}
        super().set_state(state, transitions)
