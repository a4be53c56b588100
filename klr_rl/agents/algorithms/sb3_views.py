"""Stable-Baselines3's (SB3) network and optimizer objects, over an agent's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from klr_rl.agents.networks.autograd import apply_network
from klr_rl.agents.networks.network import Network


class NetworkView(nn.Module):
    """A critic that takes observation tensors, and returns values in reward units."""

    policy: Any

    def __init__(self, policy: Any, network: Network) -> None:
        super().__init__()
        self.encoder, self.network = policy.encoder, network
        vars(self)["policy"] = policy  # Its parameters are not this module's.

    features_extractor = property(lambda self: self.policy.features_extractor)

    def forward(self, obs: Any, actions: torch.Tensor | None = None) -> Any:
        """KLQ: Q as (n, A). KLPO: V as (n, 1). KLAC: each critic's (n, 1) at scaled `actions`."""
        policy = self.policy
        features = policy.encoder.forward_with_grad(policy.prepare_tensors(obs))
        if actions is not None:
            features = torch.cat([features, actions.reshape(features.shape[1], -1).T.float()])
        outputs = apply_network(self.network, features)[
            :, : policy.codec.size if policy.q_heads else 1
        ]
        values = policy.get_agent().value_normalizer.denormalize(outputs).mT
        return values[0] if actions is None else tuple(values)

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        return self.policy.predict(*arguments, **keywords)

    def load_state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        with self.policy.get_agent().adopt_changes():
            return super().load_state_dict(*arguments, **keywords)


class _ParameterGroup(dict):
    def __init__(self, values: dict[str, Any], set_learning_rate: Callable[[float], None]) -> None:
        super().__init__(values)
        self.set_learning_rate = set_learning_rate

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            self.set_learning_rate(value)
        elif key in self and self[key] != value:
            raise ValueError(f"the optimizer's {key} cannot be changed, only its lr")
        super().__setitem__(key, value)


class PolicyOptimizer(torch.optim.Adam):
    """For a user's own steps on the policy. Setting a group's "lr" sets the agent's."""

    def __init__(self, policy: Any) -> None:
        super().__init__(policy.parameters())
        self.agent = policy.get_agent()
        self.param_groups = [_ParameterGroup(self.param_groups[0], self._set_learning_rate)]

    def read_learning_rate(self) -> None:
        dict.update(self.param_groups[0], lr=self.agent.lr_schedule(self.agent.progress_remaining))

    def step(self, closure: Any = None) -> Any:
        with self.agent.adopt_changes():
            return super().step(closure)

    def _set_learning_rate(self, value: float) -> None:
        self.agent.learning_rate = value
