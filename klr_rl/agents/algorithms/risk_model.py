"""The table or model that separates the transitions' noise from the critic's error."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from klr_rl.agents.algorithms.device_updates import DeviceUpdates
from klr_rl.agents.data.outcome_table import OutcomeTable
from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.data.sb3_replay_buffer import SB3ReplayBuffer
from klr_rl.agents.losses.critic import CriticLoss
from klr_rl.agents.losses.pivot_model import ModelEstimate, PivotModel
from klr_rl.agents.losses.risk_scheduler import RiskHints
from klr_rl.agents.networks.arrays import to_float32
from klr_rl.agents.networks.scalars import is_nonzero
from klr_rl.risk import Array


class RiskModelUpdates(DeviceUpdates):
    """A neutral agent has neither `outcome_table` nor `pivot_model`."""

    config: Any  # settings.hyperparameters
    replay_buffer: SB3ReplayBuffer
    critic_loss: CriticLoss

    def _setup_risk_model(self) -> None:
        self.outcome_table: OutcomeTable | None = None
        self.pivot_model: PivotModel | None = None
        policy, config, space = self.policy, self.config, self.observation_space
        if not (self.settings.lambda_s or self.settings.radius):
            return
        if (
            policy.is_discrete
            and isinstance(space, gym.spaces.Discrete)
            and int(space.n) * policy.codec.size <= config.max_recorded_pairs
        ):
            self.outcome_table = self._register_module(
                "risk_model", OutcomeTable(space, policy.codec.size)
            )
        elif config.use_pivot:
            sizes = policy.encoder.size, policy.codec.size, self.critic_loss.head_count
            self.pivot_model = self._register_module(
                "risk_model", PivotModel(*sizes, config, policy.rng)
            )

    def _record_outcomes(self, transitions: Transitions | None = None) -> None:
        """Of `transitions`, or else of the whole replay buffer."""
        if self.outcome_table is not None:
            buffer = self.replay_buffer
            batch = transitions or buffer.get_by_age(np.arange(buffer.size()))
            self.outcome_table.update(batch, is_recount=transitions is None)

    def _get_risk_hints(self, batch: Transitions, other_q: Array = None) -> RiskHints:
        """`other_q` is normalized."""
        table = self.outcome_table
        return RiskHints(other_q, *(table.get_hints(batch) if table else ()))

    def _fit_pivot_model(
        self,
        estimate: ModelEstimate,
        next_features: Array,
        batch: Transitions,
        targets: Array,
        learning_rate: Any,
    ) -> None:
        """`targets` are in reward units."""
        assert self.pivot_model is not None
        scheduler, std = self.risk_scheduler, self.value_normalizer.std
        weight = scheduler.effective_lambda_s * std
        gradient = partial(
            self.critic_loss.compute_gradient, weight=weight, max_exponent=scheduler.max_exponent
        )
        scheduler.noise_fraction = self.pivot_model.fit(
            estimate,
            next_features,
            batch.rewards,
            to_float32(batch.terminated),
            targets,
            gradient,
            std,
            learning_rate,
        )

    def _estimate_model_q(
        self, features: Array, actions: Array, compute_values: Callable[[Array], Array]
    ) -> ModelEstimate | None:
        if self.pivot_model is None or not is_nonzero(self.risk_scheduler.target_lambda_s):
            return None
        actions = self.policy.codec.to_features(actions)
        return self.pivot_model.estimate_q(features, actions, self.gamma, compute_values)
