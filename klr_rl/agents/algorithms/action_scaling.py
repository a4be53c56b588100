"""Runs the search for the size of useful actions, in an agent's first steps."""

import copy
from typing import Any

import numpy as np

from klr_rl.agents.algorithms.episode_tracking import EpisodeTracking
from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.exploration.action_scale import ActionScaleSearch
from klr_rl.agents.policies.action_codecs import BoxActionCodec


class ActionScaling(EpisodeTracking):
    """A stated baseline, lambda_p or target_kl makes ρ part of the problem, so it stays as is."""

    action_search: ActionScaleSearch | None = None

    def _setup_action_search(self) -> None:
        codec, settings = self.policy.codec, self.settings
        has_default_baseline = settings.baseline is None and not settings.target_kl
        if (
            has_default_baseline
            and settings.lambda_p == "auto"
            and isinstance(codec, BoxActionCodec)
        ):
            is_wide = codec.half_range.max() > self.config.max_unsearched_range / 2
            self.action_search = ActionScaleSearch() if is_wide else None

    def _get_action_search(self) -> ActionScaleSearch | None:
        """Weights that were trained or assigned have a meaning that the search would change."""
        if self.action_search and self.policy.network.get_output_layer()[0].any():
            self.action_search = None
        return self.action_search

    def _update_action_search(self, search: ActionScaleSearch, batch: Transitions) -> None:
        codec, lambda_s = self.policy.codec, self._evaluate_setting("lambda_s")
        changes = (
            (batch.next_observations[key].astype(float) - x).reshape(len(x), -1)
            for key, x in batch.observations.items()
        )
        step = np.column_stack([batch.rewards, *changes])
        if (std := search.update(step, codec.half_range.max(), lambda_s)) is not None:
            codec.set_action_std(std)
            self.action_search = None

    def get_state(self, random_state: bool = False) -> dict[str, Any]:
        search = self.action_search
        return super().get_state(random_state) | {"action_search": search and vars(search)}

    def set_state(self, state: dict[str, Any], transitions: dict[str, Any] | None = None) -> None:
        saved = self.action_search and state.get("action_search")
        self.action_search = ActionScaleSearch(**copy.deepcopy(saved)) if saved else None
        super().set_state(state, transitions)
        if self.settings.lambda_p != "auto" and getattr(self.policy.codec, "region", None):
            raise ValueError(
                "this agent narrowed its baseline to the useful actions, so load cannot state "
                "lambda_p for the uniform one: train a new agent with that lambda_p"
            )
