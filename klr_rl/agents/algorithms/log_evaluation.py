"""What a log can tell of an agent's policy, with no environment."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from scipy import sparse

from klr_rl.agents.data.replay_buffer import Transitions
from klr_rl.agents.losses.critic import LinexLoss
from klr_rl.agents.losses.policy_evaluation import estimate_value
from klr_rl.agents.networks.arrays import get_namespace, to_device, to_numpy
from klr_rl.agents.networks.observations import (
    DEFAULT_KEY,
    STEP_KEY,
    Observations,
    move_observations,
    select_rows,
)

_FEATURE_COUNT, _CHUNK_SIZE = 192, 2048
_MAX_DENSE_ROWS, _MAX_TABULAR_ROWS = 30_000, 2_000_000


class LogEvaluator:
    """Of the deterministic policy, with no KL penalty."""

    def __init__(self, agent: Any) -> None:
        self.agent, self.policy, self.rng = agent, agent.policy, np.random.default_rng(0)
        is_discrete = isinstance(agent.observation_space, spaces.Discrete)
        self.is_tabular = is_discrete and self.policy.is_discrete
        size = self.policy.encoder.size + self.policy.codec.size + 1
        self.projection = self.rng.standard_normal((size, _FEATURE_COUNT)) / size**0.5

    def compute_held_out_metrics(self, batch: Transitions) -> dict[str, float]:
        """Twice the critic's loss, which is the squared error if neutral, and the policy's KL."""
        agent, batch = self.agent, self._sample_rows(batch, _MAX_DENSE_ROWS)
        values = self._map_chunks(agent._compute_values, batch.next_observations)
        q = self._map_chunks(self._compute_q, batch.observations, batch.actions)
        errors = batch.rewards + agent.gamma * ~batch.terminated * values - q
        weight, limit = agent.problem["lambda_s"], agent.risk_scheduler.max_exponent
        loss = LinexLoss().compute_loss(
            0.0, torch.tensor(errors, dtype=torch.float64), weight, limit
        )
        return {
            "held_out_loss": 2 * float(loss) / len(errors),
            "kl": float(self._map_chunks(self._compute_kl, batch.observations).mean()),
        }

    def estimate_values(
        self, batch: Transitions, starts: Observations, weight: float
    ) -> dict[str, float]:
        """The mean return and the nested risk at `weight`, each with a 95% interval."""
        batch = self._sample_rows(batch, _MAX_TABULAR_ROWS if self.is_tabular else _MAX_DENSE_ROWS)
        starts = select_rows(starts, slice(_MAX_DENSE_ROWS))
        q, features = self._describe_pairs(batch.observations, batch.actions)
        next_q, next_features = self._describe_pairs(batch.next_observations)
        start_q, start_features = self._describe_pairs(starts)
        discounts = self.agent.gamma * ~batch.terminated
        td_errors = batch.rewards + discounts * next_q - q
        arguments = features, next_features * discounts[:, None], td_errors, start_features, start_q
        q_table = None
        if self.is_tabular:
            means = features.T @ q / np.maximum(features.sum(axis=0), 1)
            q_table = means.reshape(-1, self.policy.codec.size)
        intervals = {x: estimate_value(*arguments, x, q_table) for x in {0.0, weight}}
        return {
            f"{name}{suffix}": number
            for name, interval in (("value", intervals[0.0]), ("risk", intervals[weight]))
            for suffix, number in zip(("", "_low", "_high"), interval, strict=True)
        }

    def _sample_rows(self, batch: Transitions, limit: int) -> Transitions:
        if (count := len(batch.rewards)) <= limit:
            return batch
        rows = self.rng.choice(count, limit, replace=False)
        return batch.map(lambda array: array[rows])

    def _describe_pairs(self, observations: Observations, actions: Any = None) -> tuple[Any, Any]:
        """Q and the features φ, by default at the policy's actions."""
        policy, size = self.policy, self.policy.codec.size
        actions = (
            self._map_chunks(self._select_actions, observations) if actions is None else actions
        )
        q = self._map_chunks(self._compute_q, observations, actions).astype(float)
        if not self.is_tabular:
            inputs = self._map_chunks(self._join_inputs, observations, actions)
            hidden = inputs @ self.projection[:-1] + self.projection[-1]
            hidden[:, 0] = 1
            return q, hidden.clip(min=0)
        space: Any = policy.observation_space
        states = observations[DEFAULT_KEY] - space.start + space.n * observations.get(STEP_KEY, 0)
        cells = np.arange(len(q)), states * size + actions
        shape = len(q), space.n * (policy.horizon or 1) * size
        return q, sparse.csr_array((np.ones(len(q)), cells), shape)

    def _map_chunks(self, function: Any, observations: Observations, *actions: Any) -> np.ndarray:
        """`function` takes observations on the device and action columns, and returns columns."""
        results = []
        for start in range(0, len(next(iter(observations.values()))), _CHUNK_SIZE):
            rows = slice(start, start + _CHUNK_SIZE)
            chunk = move_observations(select_rows(observations, rows), self.policy.device)
            columns = (to_device(x[rows].T, self.policy.device) for x in actions)
            results.append(to_numpy(function(chunk, *columns)).T)
        return np.concatenate(results)

    def _select_actions(self, observations: Observations) -> Any:
        distribution = self.policy.compute_distribution(observations)
        return distribution.to_action(distribution.get_mode())

    def _compute_q(self, observations: Observations, actions: Any) -> Any:
        q = self.agent._compute_q(self.policy.encoder(observations), actions)
        return self.agent.value_normalizer.denormalize(q)

    def _compute_kl(self, observations: Observations) -> Any:
        distribution = self.policy.compute_distribution(observations)
        if self.policy.is_discrete:
            return distribution.compute_kl(distribution.log_reference)
        return distribution.compute_log_ratio(distribution.sample(self.rng))

    def _join_inputs(self, observations: Observations, actions: Any) -> Any:
        parts = self.policy.encoder(observations), 2 * self.policy.codec.to_features(actions)
        return get_namespace(actions).concatenate(parts)
