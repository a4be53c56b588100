"""The reference policy of actions with independent components."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from klr_rl.agents.networks.arrays import (
    DeviceConstant,
    compute_log_softmax,
    convert_like,
    get_namespace,
)
from klr_rl.agents.networks.observations import (
    Observations,
    from_observation_dict,
    to_observation_dict,
)
from klr_rl.agents.policies.distributions import ReferenceGaussian
from klr_rl.agents.policies.factored_actions import FactoredReference
from klr_rl.agents.policies.reference_policy import ReferencePolicy, list_components, mask_logits
from klr_rl.risk import Array


class FactoredReferencePolicy(ReferencePolicy):
    """A call returns a `FactoredReference`."""

    def __init__(
        self, source: Any, spread: float | None, space: Any, codec: Any, horizon: Any
    ) -> None:
        if codec.box_size and not (source is None or hasattr(source, "to_reference")):
            raise ValueError(f"for the actions {codec.space}, baseline must be a KLPO agent")
        super().__init__(source, spread, space, codec, horizon)
        self.sizes = np.repeat(codec.sizes, codec.sizes).astype(np.float32)[:, None]
        self.uniform = DeviceConstant(-np.log(self.sizes))

    def __call__(self, observations: Observations, features: Array) -> FactoredReference:
        result = self._evaluate_source(observations, features)
        if (masks := self.get_masks(observations)) is None:
            return result
        logits = mask_logits(result.log_probabilities, masks.T)
        with np.errstate(invalid="ignore"):
            log_probabilities = self.codec.map_components(compute_log_softmax, logits)
        return FactoredReference(
            self.check_support(log_probabilities, observations), result.gaussian
        )

    def _evaluate_source(self, observations: Observations, features: Array) -> FactoredReference:
        if hasattr(self.source, "to_reference"):
            return self.source.to_reference(observations)
        if self.source is None:
            values = self.uniform.get(features)
        else:
            with torch.no_grad():
                result = self._query_source(observations)[0]
                values = convert_like(self._to_component_probabilities(result).log(), features)
        shape = self.codec.logit_count, features.shape[1]
        values = get_namespace(features).broadcast_to(values, shape)
        return FactoredReference(values, ReferenceGaussian())

    def _to_component_probabilities(self, result: Any) -> torch.Tensor:
        """(logits, n). A deterministic baseline's `baseline_spread` applies to each component."""
        if (components := list_components(result)) is None:
            spread, actions = self._require_spread(), np.asarray(result)
            return torch.tensor((1 - spread) * self.codec.encode(actions) + spread / self.sizes)
        if (sizes := tuple(p.shape[-1] for p in components)) != self.codec.sizes:
            raise ValueError(
                f"the baseline's components have {sizes} values, not {self.codec.sizes}"
            )
        return torch.cat([torch.atleast_2d(p) for p in components], dim=1).T.float()


def is_joint_baseline(source: Any, observation_space: spaces.Space) -> bool:
    """Whether `source` gives a probability to each combination, and not to each component."""
    if source is None or isinstance(source, BasePolicy):
        return False
    if hasattr(source, "to_reference") or not callable(source):
        return getattr(source, "is_discrete", True)
    space = copy.deepcopy(observation_space)
    space.seed(0)
    sample = to_observation_dict(space.sample())
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        batch = {key: torch.tensor(np.array([value] * 2)) for key, value in sample.items()}
        return list_components(source(from_observation_dict(batch))) is None
