"""An agent's `policy`, with the methods of Stable-Baselines3's (SB3) policies."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from klr_rl.agents.algorithms.sb3_views import NetworkView, PolicyOptimizer
from klr_rl.agents.checkpoint.persistence import convert_to_tensors, load, set_scalars
from klr_rl.agents.networks.arrays import convert_like, to_numpy
from klr_rl.agents.networks.autograd import apply_network
from klr_rl.agents.networks.observations import (
    CATEGORICAL_SPACES,
    MASK_KEY,
    STEP_KEY,
    Observations,
    from_observation_dict,
    to_observation_dict,
    validate_observations,
)
from klr_rl.agents.policies.distributions import Categorical
from klr_rl.agents.policies.policy import Policy
from klr_rl.agents.policies.sb3_distributions import convert_distribution
from klr_rl.risk import Array

_AGENT_PREFIX = "agent."  # Of the keys in a state dict that hold the agent's critic and scales.
_SCALES = ("value_normalizer", "temperatures")


class AgentPolicy(Policy):
    """Its tensor methods are differentiable, in evaluation mode. A copy has no `agent`."""

    agent: Any = None
    exploration_rate: float | None = None  # If the user has assigned KLQ's.
    is_on_policy = False
    _optimizer: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"agent": None, "_optimizer": None}

    def get_agent(self) -> Any:
        if self.agent is None:
            raise ValueError("a copy of a policy can only act: its critic stays with the agent")
        return self.agent

    net_arch = property(lambda self: self.architecture.net_arch)
    squash_output = property(lambda self: self._is_actor_only)
    q_net = property(lambda self: self._create_view("ema_critic", self.q_heads))
    q_net_target = property(lambda self: self._create_view("target_critic", self.q_heads))
    critic = property(lambda self: self._create_view("ema_critic", self._is_actor_only))
    critic_target = property(lambda self: self._create_view("target_critic", self._is_actor_only))
    actor = property(lambda self: self)

    @property
    def features_extractor(self) -> nn.Module:
        """Without a trainable one, SB3's default, to which the agent adds its standardization."""
        if (encoder := getattr(self.encoder, "inner", self.encoder)).is_trainable:
            return encoder.extractor
        if isinstance(self.observation_space, spaces.Dict):
            return CombinedExtractor(self.observation_space)
        return FlattenExtractor(self.observation_space)

    pi_features_extractor = vf_features_extractor = features_extractor

    @property
    def optimizer(self) -> PolicyOptimizer:
        self._optimizer = self._optimizer or PolicyOptimizer(self)
        self._optimizer.read_learning_rate()
        return self._optimizer

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(type(self), name, None), property):
            raise AttributeError(f"policy.{name} cannot be replaced: set it through policy_kwargs")
        super().__setattr__(name, value)

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        """A batch of tensors, and whether `observation` was one."""
        batch, is_single = validate_observations(observation, self.subspaces)
        tensors = {key: torch.tensor(x.copy(), device=self.device) for key, x in batch.items()}
        return from_observation_dict(tensors), not is_single

    def is_vectorized_observation(self, observation: Any) -> bool:
        return not validate_observations(observation, self.subspaces)[1]

    def prepare_tensors(self, obs: Any, step: Any = 0, action_masks: Any = None) -> Observations:
        """The minibatch of an extra loss keeps its own steps and masks."""
        if self.agent and self.agent.extra_loss_batch and obs is self.agent.extra_loss_batch[0]:
            return self.agent.extra_loss_batch[1]
        values, batch = to_observation_dict(obs), {}
        for key, space in self.subspaces.items():
            rows = torch.as_tensor(values[key], device=self.device).reshape(-1, *space.shape)
            batch[key] = rows.long() if isinstance(space, CATEGORICAL_SPACES) else rows
        if self.horizon or self.memory_size or action_masks is not None:
            arrays = from_observation_dict({key: to_numpy(x) for key, x in batch.items()})
            extras = self.prepare_batch(arrays, to_numpy(torch.as_tensor(step)), action_masks)[0]
            batch |= {key: convert_like(extras[key], rows) for key in extras.keys() - batch.keys()}
        return self.budget.insert_budgets(batch) if self.budget else batch

    def extract_features(self, obs: Any, features_extractor: Any = None) -> torch.Tensor:
        """(n, features), as the networks get them."""
        if features_extractor is not None:
            space, normalize = self.observation_space, self.architecture.normalize_images
            return features_extractor(preprocess_obs(obs, space, normalize))
        return self.encoder.forward_with_grad(self.prepare_tensors(obs)).T

    def get_distribution(self, obs: Any, action_masks: Any = None, step: Any = 0) -> Any:
        return convert_distribution(self._evaluate_tensors(obs, action_masks, step), self.codec)

    def predict_values(self, obs: Any) -> torch.Tensor:
        """V in reward units, as (n, 1)."""
        agent = self.get_agent()
        if self.is_on_policy:
            return self._create_view("ema_critic", True)(obs)
        batch = {key: to_numpy(x) for key, x in self.prepare_tensors(obs).items()}
        values = agent.values(
            from_observation_dict(batch), batch.get(STEP_KEY, 0), batch.get(MASK_KEY)
        )
        return torch.as_tensor(values, device=self.device)[:, None]

    def evaluate_actions(self, obs: Any, actions: torch.Tensor, action_masks: Any = None) -> Any:
        """V, and the log-probability of `actions` and the entropy."""
        distribution, space = self.get_distribution(obs, action_masks), self.action_space
        if self.is_discrete:
            actions = convert_like(self.codec.encode(to_numpy(actions)), actions)
        else:
            actions = actions.flatten(1) - actions.new_tensor(np.ravel(getattr(space, "start", 0)))
            actions = actions.float()
        return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()

    def forward(self, obs: Any, deterministic: bool | None = None, action_masks: Any = None) -> Any:
        """As SB3's counterpart. KLQ: actions, by default greedy. KLAC: actions in [−1, 1]. KLPO:
        actions, V and log-probabilities."""
        distribution = self._evaluate_tensors(obs, action_masks, 0)
        is_greedy = bool(self.q_heads) if deterministic is None else deterministic
        encoded = distribution.to_action(
            distribution.get_mode() if is_greedy else distribution.sample(self.rng)
        )
        if self._is_actor_only:
            return encoded.T
        actions = self.codec.decode_batch(encoded)
        if self.q_heads:
            return actions
        if self.is_discrete:  # No NumPy, so that this can be traced.
            return actions, self.predict_values(obs), distribution.compute_log_prob(encoded)
        return actions, *self.evaluate_actions(obs, actions, action_masks)[:2]

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        return self.codec.encode(action).T.reshape(np.shape(action))

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        columns = np.reshape(scaled_action, (-1, self.codec.size)).T
        return self.codec.decode(columns).reshape(np.shape(scaled_action))

    def set_training_mode(self, mode: bool) -> None:
        """SB3's callers use this. Each forward pass here sets its own mode."""

    def parameters_to_vector(self) -> np.ndarray:
        return to_numpy(nn.utils.parameters_to_vector(self.parameters()))

    def load_from_vector(self, vector: np.ndarray) -> None:
        parameters = list(self.parameters())
        chunks = torch.as_tensor(vector).split([parameter.numel() for parameter in parameters])
        with self._adopt_changes():
            for parameter, chunk in zip(parameters, chunks, strict=True):
                parameter.data.copy_(chunk.view_as(parameter))

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        """As in SB3, it has the critic too, with the scales that give its outputs their meaning."""
        state = super().state_dict(*arguments, **keywords)
        if self.agent and not keywords.get("prefix"):
            if not self.q_heads:
                self.agent.ema_critic.state_dict(
                    destination=state, prefix=f"{_AGENT_PREFIX}critic."
                )
            for name in _SCALES:
                scalars = convert_to_tensors(asdict(getattr(self.agent, name)))
                state |= {f"{_AGENT_PREFIX}{name}.{key}": x for key, x in scalars.items()}
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Training continues from these parameters."""
        own = {key: x for key, x in state_dict.items() if not key.startswith(_AGENT_PREFIX)}

        def select_part(name: str) -> dict[str, Any]:
            prefix = f"{_AGENT_PREFIX}{name}."
            return {
                k.removeprefix(prefix): x for k, x in state_dict.items() if k.startswith(prefix)
            }

        with self._adopt_changes():
            result = super().load_state_dict(own, strict)
            if self.agent and (critic := select_part("critic")):
                self.agent.ema_critic.load_state_dict(critic, strict)
        for name in _SCALES if self.agent else ():
            set_scalars(self.agent, name, select_part(name))
        return result

    def save(self, path: Any) -> None:
        """The agent's checkpoint, which holds no code."""
        self.get_agent().save(path)

    @classmethod
    def load(cls, path: Any, device: Any = "auto", **settings: Any) -> Self:
        return load(path, device=device, **settings).policy

    @property
    def _is_actor_only(self) -> bool:
        """Whether it stands for SAC's policy."""
        return not (self.q_heads or self.is_on_policy)

    def _adopt_changes(self) -> Any:
        return self.agent.adopt_changes() if self.agent else nullcontext()

    def _create_view(self, name: str, is_available: Any) -> NetworkView:
        if not is_available:
            raise AttributeError("q_net belongs to KLQ, and critic to KLAC")
        agent = self.get_agent()
        is_online = name == "ema_critic" and agent.extra_loss_batch
        return NetworkView(self, agent.online_critic if is_online else getattr(agent, name))

    def _evaluate_tensors(self, obs: Any, action_masks: Any, step: Any) -> Any:
        batch, agent = self.prepare_tensors(obs, step, action_masks), self.agent
        self.require_masks(batch)
        network = agent.online_policy_network if agent and agent.extra_loss_batch else self.network
        features = self.encoder.forward_with_grad(batch)
        output = apply_network(network, features)[0]
        return self.create_distribution(self.reference(batch, features), output)

    def _sample(self, distribution: Any) -> Array:
        if self.exploration_rate is None:
            return distribution.sample(self.rng)
        greedy, logits = distribution.get_mode(), distribution.log_reference
        exploratory = to_numpy(Categorical(logits, 0).sample(self.rng))
        return np.where(
            self.rng.random(len(greedy)) < self.exploration_rate, exploratory, to_numpy(greedy)
        )
