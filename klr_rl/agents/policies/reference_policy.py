"""The reference policy ρ, from the user's `baseline`: a model, a table or a function."""

import copy
import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.sac.policies import SACPolicy
from torch import distributions

from klr_rl.agents.networks.arrays import (
    DeviceConstant,
    compute_log_softmax,
    convert_like,
    encode_one_hot,
    get_namespace,
)
from klr_rl.agents.networks.observations import (
    DEFAULT_KEY,
    MASK_KEY,
    STEP_KEY,
    Observations,
    from_observation_dict,
)
from klr_rl.agents.policies.action_codecs import DiscreteActionCodec
from klr_rl.agents.policies.action_masks import ActionMasks
from klr_rl.agents.policies.distributions import ReferenceGaussian
from klr_rl.risk import Array
from klr_rl.utils.adapters import get_constructor_arguments, predict_from_tensors
from klr_rl.utils.validation import validate_distribution


def copy_baseline(baseline: Any) -> Any:
    """A model's policy as it is now, so that training the model further cannot move ρ."""
    if not isinstance(baseline, BaseAlgorithm):
        return baseline
    policy = baseline.policy
    if not isinstance(policy, BasePolicy):
        return copy.deepcopy(policy)
    with torch.random.fork_rng(devices=[]):
        clone = type(policy)(**get_constructor_arguments(policy))
    clone.load_state_dict(policy.state_dict())
    return clone


def check_baseline_normalization(baseline: Any, vec_normalize: Any) -> None:
    """A baseline gets the agent's observations, so both need VecNormalize if one does."""
    if isinstance(baseline, BaseAlgorithm):
        wrappers = baseline.get_vec_normalize_env(), vec_normalize
        expected, actual = (bool(wrapper and wrapper.norm_obs) for wrapper in wrappers)
        if expected and not actual:
            raise ValueError(
                "the baseline was trained on normalized observations: wrap the environment in a "
                "VecNormalize with the baseline's statistics"
            )
        if actual and not expected and baseline.get_env() is not None:
            raise ValueError("the baseline was trained on raw observations: set norm_obs=False")


def list_components(result: Any) -> list[torch.Tensor] | None:
    """Each component's (n, values) probabilities, if a baseline returned independent ones."""
    if isinstance(result, distributions.Independent):
        result = result.base_dist
    if isinstance(result, distributions.Bernoulli):
        return list(torch.stack([1 - result.probs, result.probs], -1).unbind(-2))
    if isinstance(result, list) and all(isinstance(x, distributions.Categorical) for x in result):
        return [component.probs for component in result]
    return None


def mask_logits(logits: Array, is_allowed: Array) -> Array:
    return get_namespace(logits).where(is_allowed, logits, -math.inf)


class ReferencePolicy:
    """A call returns log ρ as (A, n) for discrete actions, and else a `ReferenceGaussian`."""

    def __init__(
        self,
        source: Any,
        spread: float | None,
        observation_space: spaces.Space,
        codec: Any,
        horizon: int | None,
    ) -> None:
        self.source, self.spread, self.codec = source, spread, codec
        self.is_discrete = isinstance(codec, DiscreteActionCodec)
        self.table: DeviceConstant | None = None
        self.masks: ActionMasks | None = None
        for name, expected in (("observation", observation_space), ("action", codec.space)):
            actual = getattr(source, f"{name}_space", expected)
            if actual.shape != expected.shape or (name == "action" and actual != expected):
                raise ValueError(f"the baseline's {name} space is {actual}, not {expected}")
        if getattr(source, "horizon", None) not in (None, horizon):
            raise ValueError(f"the baseline was trained with horizon={source.horizon}: set it too")
        if getattr(source, "budget", None) or getattr(source, "memory_size", 0):
            raise ValueError("a baseline cannot be a recurrent policy, or one trained with cvar")
        if isinstance(source, BasePolicy):
            source.set_training_mode(False)
        elif source is not None and not callable(source):
            self._read_table(observation_space, horizon)

    def __call__(self, observations: Observations, features: Array) -> Any:
        result = self._evaluate_source(observations, features)
        if (masks := self.get_masks(observations)) is None:
            return result
        logits = mask_logits(result, self.codec.join_masks(masks))
        with np.errstate(invalid="ignore"):
            return self.check_support(compute_log_softmax(logits), observations)

    def get_masks(self, observations: Observations) -> Array | None:
        return self.masks.get_masks(observations) if self.masks else observations.get(MASK_KEY)

    def check_support(self, log_probabilities: Array, observations: Observations) -> Array:
        is_checked = self.source is not None and isinstance(log_probabilities, np.ndarray)
        if is_checked and np.isnan(log_probabilities).any():
            row = np.isnan(log_probabilities).any(axis=0).argmax()
            state = from_observation_dict({key: x[row] for key, x in observations.items()})
            raise ValueError(
                f"baseline gives no probability to any action that the state {state!s:.80} allows"
            )
        return log_probabilities

    def _evaluate_source(self, observations: Observations, features: Array) -> Any:
        if self.source is None and not self.is_discrete and self.codec.region is None:
            return ReferenceGaussian()
        xp, shape = get_namespace(features), (self.codec.size, features.shape[1])
        if self.source is None and not self.is_discrete:
            mean, scale = xp.broadcast_to(self.codec.region.get(features), (2, *shape))
            return ReferenceGaussian(mean, scale, uses_tanh=False)
        if self.source is None:
            return xp.full(shape, -math.log(shape[0]), dtype=features.dtype, device=features.device)
        if self.table is not None:
            table = self.table.get(features)
            if table.ndim == 1:
                return xp.broadcast_to(table[:, None], shape)
            steps = (observations[STEP_KEY],) if table.ndim == 3 else ()
            return table[(*steps, observations[DEFAULT_KEY] - self.first_state)].T
        if hasattr(self.source, "to_reference"):
            result = self.source.to_reference(observations)
            if hasattr(result, "log_probabilities"):  # Independent components.
                return self.codec.gather_components(result.log_probabilities).sum(axis=0)
            return result
        with torch.no_grad():
            result, uses_tanh = self._query_source(observations)
            if self.is_discrete:
                return convert_like(self._to_probabilities(result, shape[1]).log().T, features)
            mean, scale = (
                convert_like(x, features) for x in self._to_gaussian(result, uses_tanh, shape[1])
            )
            return ReferenceGaussian(mean, scale, uses_tanh)

    def _read_table(self, observation_space: spaces.Space, horizon: int | None) -> None:
        if not self.is_discrete:
            raise ValueError(
                f"for the actions {self.codec.space!s:.80}, baseline must be a trained model "
                f"or a function, not {self.source!r:.60}"
            )
        shapes: list[tuple[int, ...]] = [(self.codec.size,)]
        if isinstance(observation_space, spaces.Discrete):
            self.first_state = int(observation_space.start)
            shapes.append((int(observation_space.n), self.codec.size))
            shapes += [(horizon, *shapes[-1])] if horizon else []
        probabilities = validate_distribution("baseline", self.source, shapes)
        with np.errstate(divide="ignore"):
            self.table = DeviceConstant(np.log(probabilities, dtype=np.float32))

    def _query_source(self, observations: Observations) -> tuple[Any, bool]:
        """The source's distribution or actions, and whether they still pass through tanh."""
        source = self.source
        device = source.device if isinstance(source, BasePolicy) else "cpu"
        tensors = {key: torch.as_tensor(x).to(device) for key, x in observations.items()}
        batch = from_observation_dict(tensors)
        if isinstance(source, SACPolicy):
            mean, log_std, extra = source.actor.get_action_dist_params(batch)
            result = source.actor.action_dist.proba_distribution(mean, log_std, **extra)
            return result.distribution, True
        if isinstance(source, BasePolicy) and hasattr(source, "get_distribution"):
            # sb3-contrib keeps the components in a list.
            result = source.get_distribution(batch)  # type: ignore[operator]
            return getattr(
                result, "distributions", None
            ) or result.distribution, source.squash_output
        if isinstance(source, BasePolicy):
            actions = predict_from_tensors(source, batch).cpu()
            if self.is_discrete:
                return self._mix_with_uniform(actions), False
            return self.codec.decode(actions.T) if source.squash_output else actions, False
        return source(batch), False

    def _to_probabilities(self, result: Any, count: int) -> torch.Tensor:
        """(n, A)."""
        size = self.codec.size
        if components := list_components(result):
            joint = components[0]
            for component in components[1:]:
                joint = (joint[:, :, None] * component[:, None]).flatten(1)
            return joint
        if isinstance(result, distributions.Categorical):
            result = result.probs
        result = torch.as_tensor(result).cpu()
        if result.is_floating_point() and result.shape == (count, size)[-max(result.ndim, 1) :]:
            if not torch.compiler.is_exporting():  # An exported program cannot branch on values.
                result = validate_distribution("baseline", result.numpy(), [result.shape])
            return torch.as_tensor(result).float().expand(count, size)
        indices = torch.from_numpy(self.codec.encode(result.numpy()))
        return self._mix_with_uniform(indices).expand(count, size)

    def _mix_with_uniform(self, indices: torch.Tensor) -> torch.Tensor:
        epsilon, size = self._require_spread(), self.codec.size
        return (1 - epsilon) * encode_one_hot(indices, size).T + epsilon / size

    def _to_gaussian(self, result: Any, uses_tanh: bool, count: int) -> tuple[Array, Array]:
        """The mean and scale of a `ReferenceGaussian`."""
        if isinstance(result, distributions.Independent):
            result = result.base_dist
        size = self.codec.size
        middle, half = torch.tensor(self.codec.middle), torch.tensor(self.codec.half_range)
        if uses_tanh:
            middle, half = torch.zeros_like(middle), torch.ones_like(half)
        if isinstance(result, distributions.MultivariateNormal):
            mean = result.loc
            scale = (result.scale_tril.cpu() / half[:, None]).expand(count, size, size)
        elif isinstance(result, distributions.Normal):
            mean = result.loc
            scale = (result.scale.cpu().reshape(-1, size) / half).expand(count, size)
        elif isinstance(result, distributions.Distribution):
            raise ValueError(
                "a continuous baseline must be a Normal or a MultivariateNormal, "
                f"not a {type(result).__name__}"
            )
        else:
            mean, scale = torch.as_tensor(result), torch.full((count, size), self._require_spread())
        is_finite = torch.compiler.is_exporting() or mean.isfinite().all()
        if mean.numel() not in (count * size, size) or not is_finite:
            raise ValueError(
                f"the baseline must return finite actions of shape {(count, size)} for {count} "
                f"observations, but returned shape {tuple(mean.shape)}"
            )
        mean = ((mean.cpu().reshape(-1, size) - middle) / half).expand(count, size)
        return mean.T.float(), scale.movedim(0, -1).float()

    def _require_spread(self) -> float:
        if self.spread is None:
            raise ValueError(
                "the baseline returns actions, not a distribution, so every other policy has an "
                "infinite KL from it: set baseline_spread, such as baseline_spread=0.1"
            )
        return self.spread
