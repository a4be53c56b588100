"""Model-predictive path-integral control (Williams et al., 2017, Information Theoretic MPC).

Action sequences u are drawn around the plan U from q = N(U, σ²), and the plan moves to their mean
under the weights

    w ∝ exp(λ·score(u))·(ρ(u)/q(u))^(λ/lambda_p),        1/λ = 1/lambda_p + 1/lambda_mm.

That is one majorization-minimization (MM) iteration against the baseline ρ = N(μ, σ²). A sequence's
score is its return, or the risk of its return at `lambda_s` over sampled dynamics.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from klr_rl.objective import Objective
from klr_rl.risk import risk, tilt
from klr_rl.utils.validation import validate_integer, validate_numbers

_DEFAULT_DYNAMICS_SAMPLES = 16


class MPPI:
    """A controller for a batched torch model, with Stable-Baselines3's `predict`.

    Args:
        dynamics: `(states (n, d), actions (n, m)) -> next states`. It may be random.
        reward: `(states, actions) -> (n,)`, the reward of each state and action.
        action_space: A one-dimensional Box. The model sees actions clipped to its bounds.
        horizon: The number of steps planned. Returns are not discounted.
        spread: The baseline's standard deviation σ: by default a half of each action's range.
        baseline: The baseline's mean μ: by default the middle of the range.
        lambda_p: The penalty is KL(π‖baseline)/lambda_p. At inf, set `lambda_mm`.
        lambda_mm: The MM step size. At inf, each iteration targets the soft optimum directly.
        lambda_s: Below 0 averse, above 0 seeking, over the dynamics' randomness alone.
        n_samples: Action sequences in each iteration.
        n_dynamics_samples: Rollouts of each sequence: 1 by default, or 16 if `lambda_s` is set.
        iterations: MM iterations for each decision.
        terminal_reward: `states -> (n,)`, the reward at the horizon.
        to_state: `observations -> states`, if the model's state is not the observation.
        seed: Seeds the action samples, and not the randomness of `dynamics`.
        device: The torch device of the model.
        dtype: The floating-point type of the model.
    """

    def __init__(
        self,
        dynamics: Callable[[Tensor, Tensor], Tensor],
        reward: Callable[[Tensor, Tensor], Tensor],
        action_space: Any,
        *,
        horizon: int = 30,
        spread: ArrayLike | None = None,
        baseline: ArrayLike | None = None,
        lambda_p: float = 1.0,
        lambda_mm: float = math.inf,
        lambda_s: float = 0.0,
        n_samples: int = 512,
        n_dynamics_samples: int | None = None,
        iterations: int = 1,
        terminal_reward: Callable[[Tensor], Tensor] | None = None,
        to_state: Callable[[Tensor], Tensor] | None = None,
        seed: int | None = None,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.dynamics, self.reward, self.action_space = dynamics, reward, action_space
        self.terminal_reward, self.to_state = terminal_reward, to_state
        self.horizon = validate_integer("horizon", horizon)
        self.n_samples = validate_integer("n_samples", n_samples, low=2)
        self.iterations = validate_integer("iterations", iterations)
        self.lambda_p, self.lambda_s = Objective(lambda_p=lambda_p, lambda_s=lambda_s).get_weights(
            0
        )
        self._weight, self._ratio_exponent = _compute_mm_weights(self.lambda_p, lambda_mm)
        self.n_dynamics_samples = _validate_dynamics_samples(n_dynamics_samples, self.lambda_s)
        self._tensor_options: dict[str, Any] = {"dtype": dtype, "device": device}
        low, high, self._mean, self._std = _validate_action_arrays(action_space, baseline, spread)
        columns = np.array([low, high, self._std])[..., None]
        self._low, self._high, self._scale = self._to_tensor(columns)
        self._bounds = low, high
        self._generator = torch.Generator(device)
        self._generator.manual_seed(self._generator.seed() if seed is None else seed)
        self.reset()

    def reset(self) -> None:
        """Discard the plan."""
        self._plans = np.empty(0)

    @torch.inference_mode()
    def predict(
        self,
        observation: ArrayLike,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = True,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """The action for one observation (d,) or a batch (n, d), and the plans (n, T, m) as state.

        The search starts from the plans in `state`, or else from the last call's, shifted by one
        step. `episode_start` discards them. If not `deterministic`, the action is sampled.
        """
        observations = self._to_tensor(np.array(observation, ndmin=2))
        states = self.to_state(observations) if self.to_state else observations
        plans = self._initialize_plans(states.shape[0], state, episode_start)
        for _ in range(self.iterations):
            plans, sequences, weights = self._update_plans(plans, states)
        self._plans, actions = plans, plans[:, 0]
        if not np.isfinite(actions).all():
            self.reset()
            raise ValueError("the model gave a NaN or +inf return, or −inf forevery sequence")
        if not deterministic:
            indices = torch.multinomial(weights[:, 0], 1, generator=self._generator)[:, 0]
            actions = sequences[range(len(indices)), 0, :, indices].numpy(force=True)
        actions = actions.astype(self.action_space.dtype)
        return actions if np.ndim(observation) > 1 else actions[0], (plans,)

    def _initialize_plans(
        self, count: int, state: Any, episode_start: ArrayLike | None
    ) -> np.ndarray:
        """Plans are small, so NumPy keeps them: its calls cost a fraction of torch's."""
        previous = self._plans if state is None else state[0]
        plans = np.empty((count, self.horizon, len(self._mean)))
        plans[:] = self._mean
        if len(previous) == count:
            plans[:, :-1] = previous[:, 1:]
            if episode_start is not None:
                plans[np.broadcast_to(episode_start, count).astype(bool)] = self._mean
        return plans

    def _update_plans(self, plans: np.ndarray, states: Tensor) -> tuple[np.ndarray, Tensor, Tensor]:
        """One iteration: the new plans, the samples (n, T, m, K), and their weights (n, 1, K).

        Samples run along the last axis, so that each operation is a few long loops.
        """
        pairs = (self.n_samples + 1) // 2  # Antithetic samples reduce the variance.
        half = torch.randn((*plans.shape, pairs), generator=self._generator, **self._tensor_options)
        noise = torch.cat([half, -(half[..., 1:] if self.n_samples % 2 else half)], dim=3)
        sequences = torch.addcmul(self._to_tensor(plans[..., None]), noise, self._scale)
        sequences.clamp_min_(self._low).clamp_max_(self._high)
        scores, noise = self._compute_scores(states, sequences), noise.flatten(1, 2)
        if self._weight == math.inf:
            weights = tilt(scores, 1 / self.n_samples, math.inf)
        else:
            offsets = self._to_tensor(((plans - self._mean) / self._std).reshape(len(plans), 1, -1))
            logits = scores.baddbmm(offsets, noise, beta=self._weight, alpha=-self._ratio_exponent)
            weights = logits.softmax(dim=2)
        step = torch.bmm(weights, noise.mT).numpy(force=True).reshape(plans.shape)
        low, high = self._bounds  # A plan that drifted past them would stop exploring.
        return np.minimum(np.maximum(plans + self._std * step, low), high), sequences, weights

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(**self._tensor_options)

    def _compute_scores(self, states: Tensor, sequences: Tensor) -> Tensor:
        """(n, 1, K) for sequences (n, T, m, K) from states (n, d)."""
        count, repeats = states.shape[0], self.n_dynamics_samples
        actions = sequences.permute(1, 0, 3, 2).flatten(1, 2).contiguous()
        if repeats > 1:
            actions = actions.repeat_interleave(repeats, dim=1)
        x, rewards = states.repeat_interleave(self.n_samples * repeats, dim=0), []
        *leading, last = actions.unbind()
        for u in leading:
            rewards.append(self.reward(x, u))
            x = self.dynamics(x, u)
        rewards.append(self.reward(x, last))
        if self.terminal_reward:
            rewards.append(self.terminal_reward(self.dynamics(x, last)))
        if rewards[0].numel() != last.shape[0] or rewards[-1].shape != rewards[0].shape:
            shapes = f"{tuple(rewards[0].shape)} and {tuple(rewards[-1].shape)}"
            raise ValueError(
                f"rewards must have shape ({last.shape[0]},), one for each state, not {shapes}"
            )
        returns = torch.cat(rewards).view(len(rewards), count, 1, -1).sum(dim=0, dtype=last.dtype)
        if repeats == 1:
            return returns
        floor = torch.finfo(returns.dtype).min / 2  # A −inf return must not produce NaN.
        outcomes = returns.view(count, 1, -1, repeats).clamp_min(floor)
        scores = risk(outcomes, 1 / repeats, self.lambda_s)
        return scores.masked_fill(scores < floor / 2 / repeats, -math.inf)


def _compute_mm_weights(lambda_p: float, lambda_mm: float) -> tuple[float, float]:
    """λ, and the exponent λ/lambda_p of the importance ratio."""
    if not float(validate_numbers("lambda_mm", lambda_mm)) > 0 or lambda_p == 0:
        raise ValueError(f"lambda_p and lambda_mm must be above 0, not {lambda_p} and {lambda_mm}")
    if lambda_p == math.inf:
        return lambda_mm, 0.0
    weight = 1 / (1 / lambda_p + 1 / lambda_mm)
    return weight, weight / lambda_p


def _validate_dynamics_samples(count: int | None, lambda_s: float) -> int:
    if count is None:
        return _DEFAULT_DYNAMICS_SAMPLES if lambda_s else 1
    # The risk of one sample is the sample, so it would ignore lambda_s.
    return validate_integer("n_dynamics_samples", count, low=2 if lambda_s else 1)


def _validate_action_arrays(space: Any, baseline: Any, spread: Any) -> tuple[np.ndarray, ...]:
    """The bounds, and the baseline's mean and standard deviation, each (m,)."""
    if not hasattr(space, "low") or len(space.shape) != 1:
        raise ValueError(f"MPPI needs a one-dimensional Box of actions, not {space}")
    low, high = space.low.astype(float), space.high.astype(float)
    is_bounded = high - low < 1e30
    if spread is None and not is_bounded.all():
        raise ValueError("unbounded actions have no range to take the spread from: set spread")
    middle = (np.where(is_bounded, low, 0) / 2 + np.where(is_bounded, high, 0) / 2).clip(low, high)
    mean = middle if baseline is None else validate_numbers("baseline", baseline)
    half_range = np.where(high > low, (high - low) / 2, 1.0)
    sigma = half_range if spread is None else validate_numbers("spread", spread)
    for name, value in (("baseline", mean), ("spread", sigma)):
        if value.shape not in ((), low.shape) or not np.isfinite(value).all():
            raise ValueError(f"{name} must be a finite number, or {len(low)} of them")
    if sigma.min() <= 0:
        raise ValueError("spread must be above 0")
    return low, high, np.broadcast_to(mean, low.shape), np.broadcast_to(sigma, low.shape)
