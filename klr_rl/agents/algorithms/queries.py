"""What a user can query: an agent's values, its policy, and the problem that they solve."""

import math
from abc import abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np

from klr_rl.agents.algorithms.sb3_algorithm import SB3Algorithm
from klr_rl.agents.config.schedules import evaluate_setting
from klr_rl.agents.losses.risk_scheduler import RiskWeightScheduler
from klr_rl.agents.networks.arrays import to_device, to_numpy
from klr_rl.agents.networks.observations import Observations
from klr_rl.agents.networks.popart import PopArtNormalizer
from klr_rl.agents.policies.action_codecs import COMPOSITE_SPACES, DiscreteActionCodec
from klr_rl.agents.policies.temperatures import InverseTemperatures
from klr_rl.risk import Array


class ValueQueries(SB3Algorithm):
    value_normalizer: PopArtNormalizer
    temperatures: InverseTemperatures
    risk_scheduler: RiskWeightScheduler
    _has_mask_table = False

    def values(
        self, observations: Any, step: Any = 0, action_masks: Any = None, **memory: Any
    ) -> np.ndarray:
        """Soft V of a batch, shape (n,), in reward units. `step` counts within a horizon.

        In each query, a recurrent agent also takes the `state` and `reward` that `predict` would.
        """
        batch = self.policy.prepare_batch(observations, step, action_masks, **memory)[0]
        if self.policy.q_heads:  # Elsewhere V has a network of its own.
            self.policy.require_masks(batch, allow_unvisited=True)
        return self._convert_values(to_numpy(self._compute_values(batch)), batch)

    def q_values(
        self,
        observations: Any,
        actions: Any = None,
        step: Any = 0,
        action_masks: Any = None,
        **memory: Any,
    ) -> np.ndarray:
        """Q of a batch in reward units: (n, A), or (n,) for `actions`. −inf where disallowed."""
        policy = self.policy
        batch = policy.prepare_batch(observations, step, action_masks, **memory)[0]
        features, masks = policy.encoder(batch), policy.reference.get_masks(batch)
        if actions is None:
            codec = self._get_joint_codec("continuous actions cannot be listed: pass actions")
            q = self._compute_q_table(features).T
            is_allowed = masks is None or codec.join_masks(to_numpy(masks)).T
        else:
            encoded, count = policy.codec.encode(actions), features.shape[1]
            if encoded.shape[-1] != count:
                raise ValueError(f"got {encoded.shape[-1]} actions for {count} observations")
            q = self._compute_q(features, to_device(encoded, self.device))
            is_allowed = masks is None or policy.codec.are_allowed(encoded, to_numpy(masks))
        q = self._convert_values(to_numpy(self.value_normalizer.denormalize(q)).T, batch).T
        return np.where(is_allowed, q, -np.inf)

    def action_probabilities(
        self, observations: Any, step: Any = 0, action_masks: Any = None, **memory: Any
    ) -> np.ndarray:
        """The policy of an agent with discrete actions, shape (n, A)."""
        codec = self._get_joint_codec("continuous actions have no table of probabilities")
        batch = self.policy.prepare_batch(observations, step, action_masks, **memory)[0]
        self.policy.require_masks(batch, allow_unvisited=True)
        log_p = to_numpy(self.policy.compute_distribution(batch).log_probabilities)
        log_p = codec.gather_components(log_p).sum(axis=0) if self.policy.is_factored else log_p
        p = np.exp(log_p).T.astype(float)
        return p / p.sum(axis=1, keepdims=True)

    @property
    def lambda_p(self) -> float:
        """The policy weight of the values that the agent is learning now."""
        stated = math.inf if self._is_unregularized else self._evaluate_setting("lambda_p")
        return self.temperatures.lambda_p if stated is None else stated

    @property
    def problem(self) -> dict[str, Any]:
        """The keywords that state to `solve` what the agent is learning now."""
        settings, policy, space = self.settings, self.policy, self.observation_space
        baseline = policy.logging_policy or settings.baseline
        # A table of the environment's own already has its masks.
        has_masks = policy.masks and policy.masks.is_tabular and not self._has_mask_table
        is_evaluated = callable(baseline) or (has_masks and np.ndim(baseline) < 3)
        if is_evaluated and isinstance(space, gym.spaces.Discrete) and policy.is_discrete:
            batch = policy.prepare_batch(space.start + np.arange(space.n))[0]
            baseline = np.exp(to_numpy(policy.reference(batch, policy.encoder(batch))).T)
        return {
            "gamma": settings.gamma,
            "lambda_p": self.lambda_p,
            "lambda_s": self.risk_scheduler.cap_weight(self._evaluate_setting("lambda_s")),
            "radius": settings.radius,
            "horizon": settings.horizon,
            "baseline": baseline,
        } | ({} if settings.cvar is None else {"cvar": settings.cvar})

    def _convert_values(self, values: np.ndarray, batch: Observations) -> np.ndarray:
        """With cvar, the critics hold the values of another problem."""
        if not (budget := self.policy.budget):
            return values
        return budget.convert_values(values, to_numpy(budget.get_entries(batch)))

    @property
    def _is_unregularized(self) -> bool:
        """Whether the KL terms only shape the policy, and the values are its plain return."""
        settings = self.settings
        is_automatic = settings.lambda_p == "auto" and not settings.target_kl
        return is_automatic and settings.hyperparameters.use_unregularized_critic

    def _get_joint_codec(self, error_message: str) -> DiscreteActionCodec:
        """Numbers the combinations of the discrete actions."""
        if isinstance(self.action_space, gym.spaces.Box | COMPOSITE_SPACES):
            raise ValueError(error_message)
        return (
            DiscreteActionCodec(self.action_space) if self.policy.is_factored else self.policy.codec
        )

    def _evaluate_setting(self, name: str, count: float = 0) -> Any:
        return evaluate_setting(self.settings, name, self.progress_remaining, count)

    @abstractmethod
    def _compute_values(self, observations: Observations) -> Array:
        """(n,), in reward units."""

    @abstractmethod
    def _compute_q(self, features: Array, actions: Array) -> Array:
        """(n,), normalized."""

    def _compute_q_table(self, features: Array) -> Array:
        """(A, n), normalized."""
        count, actions = features.shape[1], self._get_joint_codec("").table[:, None]
        columns = (
            to_device(self.policy.codec.encode(x).repeat(count, -1), self.device) for x in actions
        )
        return np.stack([to_numpy(self._compute_q(features, column)) for column in columns])
