"""Tasks whose observation is drawn afresh from N(0, I) at each step.

With g(s) the risk of one step's reward, V(s) = g(s) + risk(γ·g(s'); lambda_s)/(1 − γ). That risk
is taken over `test_observations`, which are a Sobol sample.
"""

import itertools
from abc import abstractmethod
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from scipy.special import expit
from scipy.stats import qmc

from klr_rl.envs.tasks.benchmark.base import BenchmarkEnv
from klr_rl.risk import risk

SAMPLE_COUNT = 4096


@cache
def _sample_contexts(size: int) -> np.ndarray:
    return qmc.MultivariateNormalQMC(np.zeros(size), rng=0).random(SAMPLE_COUNT).astype(np.float32)


class ContextualEnv(BenchmarkEnv):
    def __init__(self, size: int) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.test_observations = _sample_contexts(size)
        self.start_probabilities = np.full(SAMPLE_COUNT, 1 / SAMPLE_COUNT)
        self.context = np.zeros(size, np.float32)

    @abstractmethod
    def sample_reward(self, action: Any) -> float: ...

    @abstractmethod
    def compute_step_values(self, actions: Any, lambda_s: float) -> np.ndarray:
        """g at `test_observations`."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self.context = self.np_random.standard_normal(len(self.context), np.float32)
        return self.context, {}

    def step(self, action: Any) -> Any:
        reward = self.sample_reward(action)
        self.context = self.np_random.standard_normal(len(self.context), np.float32)
        return self.context, reward, False, False, {}

    def evaluate_actions(self, actions: Any, gamma: float, lambda_s: float) -> np.ndarray:
        if not gamma < 1:
            raise ValueError("this task never terminates, so its value needs gamma below 1")
        values = self.compute_step_values(np.asarray(actions), lambda_s)
        return values + risk(gamma * values, self.start_probabilities, lambda_s) / (1 - gamma)


class PortfolioEnv(ContextualEnv):
    """Hold five correlated assets, whose mean returns four signals predict weakly."""

    gamma, risk_weights = 0.9, (-0.5, 0.1)
    max_position = 2.0

    def __init__(self) -> None:
        super().__init__(4)
        self.action_space = gym.spaces.Box(-self.max_position, self.max_position, (5,), np.float32)
        self.loadings = np.random.default_rng(0).normal(0, 0.035, (4, 5))
        self.covariance = 0.25 * (0.7 * np.eye(5) + 0.3)
        self._noise_factor = np.linalg.cholesky(self.covariance)

    def sample_reward(self, action: Any) -> float:
        noise = self._noise_factor @ self.np_random.standard_normal(5)
        positions = np.clip(action, -self.max_position, self.max_position)
        return float(positions @ (self.context @ self.loadings + noise))

    def compute_step_values(self, actions: Any, lambda_s: float) -> np.ndarray:
        means = self.test_observations @ self.loadings
        return (actions * (means + lambda_s / 2 * actions @ self.covariance)).sum(axis=-1)

    def compute_optimal_actions(self, gamma: float, lambda_s: float) -> np.ndarray:
        bound, means = self.max_position, self.test_observations @ self.loadings
        if lambda_s >= 0:  # A convex function's maximum is at a corner.
            corners = np.array(list(itertools.product((-bound, bound), repeat=5)))
            return corners[self.compute_step_values(corners[:, None], lambda_s).argmax(axis=0)]
        actions, step = np.zeros_like(means), 1 / np.linalg.norm(lambda_s * self.covariance, 2)
        for _ in range(150):  # Projected gradient ascent, which contracts by 0.68 at each step.
            gradient = means + lambda_s * actions @ self.covariance
            actions = (actions + step * gradient).clip(-bound, bound)
        return actions


class UnderwritingEnv(ContextualEnv):
    """Insure 0, 1 or 2 units of an applicant, whose 12 features set the probability of a claim."""

    gamma, risk_weights = 0.9, (-0.2, 0.2)
    premium, claim = 1.0, 6.0

    def __init__(self) -> None:
        super().__init__(12)
        self.action_space = gym.spaces.Discrete(3)
        self.coefficients = np.random.default_rng(0).normal(0, 0.4, 12)

    def sample_reward(self, action: Any) -> float:
        has_claim = self.np_random.random() < self._compute_claim_probability(self.context)
        return float(action) * (self.premium - self.claim * bool(has_claim))

    def compute_step_values(self, actions: Any, lambda_s: float) -> np.ndarray:
        p = self._compute_claim_probability(self.test_observations)
        rewards = actions[:, None] * (self.premium - self.claim * np.arange(2))
        return risk(rewards, np.stack([1 - p, p], axis=1), lambda_s)

    def compute_optimal_actions(self, gamma: float, lambda_s: float) -> np.ndarray:
        values = [self.compute_step_values(np.full(SAMPLE_COUNT, a), lambda_s) for a in range(3)]
        return np.argmax(values, axis=0)

    def _compute_claim_probability(self, context: np.ndarray) -> np.ndarray:
        return expit(context @ self.coefficients - 2.5)
