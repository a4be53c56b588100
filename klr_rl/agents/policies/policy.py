"""What an agent acts with: an encoder, a reference policy, and a network that departs from it."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from klr_rl.agents.config.hyperparameters import PolicyHyperparameters
from klr_rl.agents.networks.arrays import to_device, to_numpy
from klr_rl.agents.networks.network import Network
from klr_rl.agents.networks.observations import (
    MASK_KEY,
    MEMORY_KEY,
    STEP_KEY,
    Observations,
    get_subspaces,
    move_observations,
    validate_observations,
)
from klr_rl.agents.policies.action_codecs import (
    COMPOSITE_SPACES,
    BoxActionCodec,
    DiscreteActionCodec,
    get_components,
)
from klr_rl.agents.policies.action_masks import ActionMasks
from klr_rl.agents.policies.architecture import Architecture
from klr_rl.agents.policies.distributions import Categorical, Gaussian
from klr_rl.agents.policies.export import export_program
from klr_rl.agents.policies.factored_actions import Factored, FactoredActionCodec, FactoredReference
from klr_rl.agents.policies.factored_reference import FactoredReferencePolicy, is_joint_baseline
from klr_rl.agents.policies.logging_policy import LOGGED_BASELINE, LoggingPolicy
from klr_rl.agents.policies.reference_policy import ReferencePolicy
from klr_rl.agents.policies.return_budget import ReturnBudget
from klr_rl.risk import Array
from klr_rl.utils.validation import convert_value


class Policy(nn.Module):
    """`network` is an EMA of the online network. With `q_heads`, its first two heads are Q and
    log(π_k/ρ), which `logit_coefficients` combine."""

    def __init__(
        self,
        name: str,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        policy_kwargs: dict[str, Any],
        hyperparameters: Mapping[str, Any],
        horizon: int | None = None,
        baseline: Any = None,
        baseline_spread: float | None = None,
        q_heads: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.name, self.policy_kwargs, self.horizon = name, policy_kwargs, horizon
        self.observation_space, self.action_space = observation_space, action_space
        self.config = convert_value("hyperparameters", hyperparameters, PolicyHyperparameters)
        self.architecture = architecture = Architecture.from_keywords(policy_kwargs)
        self.subspaces = get_subspaces(observation_space)
        self.codec = codec = self._create_codec(baseline)
        self.is_factored = isinstance(codec, FactoredActionCodec)
        self.is_discrete, self.q_heads = isinstance(codec, DiscreteActionCodec), q_heads
        self.rng, self.logit_coefficients = np.random.default_rng(seed), (0.0, 0.0)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.encoder: Any = architecture.create_encoder(
                name, observation_space, horizon, self.config, codec.size
            )
        self.memory_size: int = getattr(self.encoder, "memory_size", 0)
        self.budget: ReturnBudget | None = None  # An agent with cvar sets it.
        self.logging_policy = None
        if isinstance(baseline, str) and baseline == LOGGED_BASELINE and not self.is_factored:
            baseline = self.logging_policy = self._create_logging_policy()
        self.reference = (FactoredReferencePolicy if self.is_factored else ReferencePolicy)(
            baseline, baseline_spread, observation_space, codec, horizon
        )
        box_size = 0 if self.is_discrete else getattr(codec, "box_size", codec.size)
        if q_heads:
            self.network = self.create_critic(
                0, q_heads * codec.size, "ReLU", self.config.use_rms_norm
            )
        else:
            sizes = self.encoder.size, codec.size + box_size
            self.network = architecture.create_network(["pi"], sizes, self.rng, "ReLU")
        if box_size and baseline is None:
            self.network.rescale_output_layer(slice(codec.size, None), 1, architecture.log_std_init)

    @property
    def masks(self) -> ActionMasks | None:
        """None unless the agent uses action masks."""
        return self.reference.masks

    def create_masks(self) -> ActionMasks:
        if not getattr(self.codec, "sizes", ()):
            raise ValueError(f"action masks need discrete actions, not {self.action_space}")
        return ActionMasks(self.observation_space, self.codec.sizes)

    def restore_masks(self, state: Mapping[str, np.ndarray] | None) -> None:
        """From `masks.get_state()`. None changes nothing."""
        if state is not None:
            self.reference.masks = masks = self.masks or self.create_masks()
            masks.set_state(state)

    @property
    def is_capturable(self) -> bool:
        """Whether a CUDA graph can repeat it. A user's own code may branch, or use the host."""
        source = self.reference.source
        if self.architecture.has_user_modules or self.memory_size:
            return False
        if self.logging_policy:
            return True
        return source.is_capturable if isinstance(source, Policy) else not callable(source)

    @property
    def device(self) -> torch.device:
        return self.network.get_parameters()[0].device

    def create_critic(
        self,
        extra_inputs: int,
        outputs: int,
        activation: str,
        use_rms_norm: bool,
        ensemble_size: int = 1,
    ) -> Network:
        """A value network on the encoder's features, followed by `extra_inputs`."""
        sizes = self.encoder.size + extra_inputs, outputs
        return self.architecture.create_network(
            ["qf", "vf"], sizes, self.rng, activation, ensemble_size, use_rms_norm
        )

    def split_online_network(self) -> Network:
        """Return `network` for training, and keep an EMA copy in its place."""
        online, self.network = self.network, self.network.make_ema_copy()
        return online

    def create_distribution(self, reference: Any, output: Array) -> Any:
        """The policy, from the reference at some states and a network's (outputs, n) there."""
        if self.is_factored:
            return Factored(self.codec, reference, output, self.config.log_std_range)
        if not self.is_discrete:
            return Gaussian(reference, output, self.config.log_std_range)
        if self.q_heads:
            size, (by_q, by_log_ratio) = self.codec.size, self.logit_coefficients
            output = by_q * output[:size] + by_log_ratio * output[size : 2 * size]
        return Categorical(reference, output)

    def compute_distribution(
        self, observations: Observations, network: Network | None = None
    ) -> Any:
        """The policy at observations that are already on its device."""
        return self.create_distribution(*self.evaluate(observations, network or self.network))

    def evaluate(self, observations: Observations, network: Network) -> tuple[Any, Array]:
        """The arguments of `create_distribution`."""
        features = self.encoder.forward(observations)
        return self.reference(observations, features), network.forward(features)[0]

    def prepare_batch(
        self,
        observation: Any,
        step: Any = 0,
        action_masks: Any = None,
        state: Any = None,
        reward: Any = None,
    ) -> tuple[Observations, bool]:
        """A user's observations on the device, and whether there was only one."""
        batch, is_single = self._validate_batch(observation, step, action_masks)
        if self.memory_size and state is not None:
            batch[MEMORY_KEY] = self._join_memory(state, reward, len(batch[MEMORY_KEY]))
        elif state is not None:
            raise ValueError("only a recurrent policy's values take state")
        batch = self.budget.insert_budgets(batch) if self.budget else batch
        return move_observations(batch, self.device), is_single

    def compute_next_state(self, observations: Observations, actions: Array) -> Array:
        """A recurrent policy's, once it has taken the encoded `actions`."""
        if not torch.compiler.is_exporting():
            actions = to_device(actions, self.device)
        return self.encoder.compute_next_state(observations, self.codec.to_features(actions))

    def _join_memory(self, state: Any, reward: Any, count: int) -> np.ndarray:
        rows = np.concatenate(state[:3], axis=-1)[0]
        if len(rows) != count:
            raise ValueError(f"state is for {len(rows)} observations, but there are {count}")
        return self.encoder.join_memory(
            rows, np.full(count, np.nan if reward is None else reward, "f")
        )

    def _validate_batch(
        self, observation: Any, step: Any, action_masks: Any
    ) -> tuple[Observations, bool]:
        batch, is_single = validate_observations(observation, self.subspaces)
        count = len(next(iter(batch.values())))
        if self.budget:
            rows = batch[self.budget.key]  # They may be integers.
            batch[self.budget.key] = rows.astype(np.result_type(rows, np.float32))
        if self.memory_size:
            batch[MEMORY_KEY] = np.zeros((count, self.memory_size), np.float32)
        if self.horizon:
            batch[STEP_KEY] = np.zeros(count, np.int64) + step
            if np.any((batch[STEP_KEY] < 0) | (batch[STEP_KEY] >= self.horizon)):
                raise ValueError(f"step must be from 0 to {self.horizon - 1}, not {step}")
        if action_masks is not None:
            batch[MASK_KEY] = (self.masks or self.create_masks()).validate(action_masks, count)
        return batch, is_single

    def require_masks(self, batch: Observations, allow_unvisited: bool = False) -> None:
        """An agent that was trained with masks has learned nothing of the illegal actions."""
        if self.masks and MASK_KEY not in batch:
            states = to_numpy(next(iter(batch.values())))
            if not self.masks.are_known(states, allow_unvisited).all():
                raise ValueError(
                    "the agent was trained with action masks, and does not know this state's: "
                    "pass action_masks=env.action_masks(). To evaluate it, use klr_rl's "
                    "RiskEvalCallback or play, or sb3-contrib's maskable evaluate_policy"
                )

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
        reward: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """As in Stable-Baselines3. `state` has the memory, the budget and the step, in that order,
        as far as the policy uses them. A recurrent policy also takes the previous `reward`."""
        is_start, step = np.ravel(False if episode_start is None else episode_start) > 0, 0
        if self.horizon and state is not None:
            step = np.where(is_start, 0, state[-1])  # type: ignore[assignment]
        batch, is_single = self._validate_batch(observation, step, action_masks)
        next_state: tuple[np.ndarray, ...] = ()
        if self.budget:
            previous = state and state[3 * bool(self.memory_size) :]
            returns = self.budget.get_entries(batch).astype(float)
            next_state = self.budget.track_budgets(returns, previous, is_start)
            batch = self.budget.replace_entries(batch, next_state[0])
        if self.horizon:
            next_state += ((batch[STEP_KEY] + 1) % self.horizon,)
        if self.memory_size and state is not None:
            memory = self._join_memory(state, reward, len(batch[MEMORY_KEY]))
            batch[MEMORY_KEY] = np.where(is_start[:, None], 0, memory)
        self.require_masks(batch := move_observations(batch, self.device))
        distribution = self.compute_distribution(batch)
        sample = distribution.get_mode() if deterministic else self._sample(distribution)
        encoded = to_numpy(distribution.to_action(sample))
        if self.memory_size:
            memory, size = self.compute_next_state(batch, encoded), self.encoder.hidden_size
            next_state = *np.split(to_numpy(memory)[None], [size, 2 * size], -1), *next_state
        actions = self.codec.decode(encoded)
        return actions[0] if is_single else actions, next_state or state

    def export(self) -> torch.export.ExportedProgram:
        """The deterministic `predict`, as a program. `Agent.export` also has VecNormalize in it."""
        return export_program(self, {})

    def to_reference(self, observations: Observations) -> Any:
        """This policy in the form that its reference policy returns."""
        distribution = self.compute_distribution(observations)
        if self.is_factored:
            gaussian = distribution.gaussian.to_reference()
            return FactoredReference(distribution.log_probabilities, gaussian)
        return distribution.log_probabilities if self.is_discrete else distribution.to_reference()

    def _sample(self, distribution: Any) -> Array:
        return distribution.sample(self.rng)

    def _create_logging_policy(self) -> Any:
        encoder, size = copy.deepcopy(self.encoder), self.codec.size * (2 - self.is_discrete)
        network = self.architecture.create_network(["pi"], (encoder.size, size), self.rng, "ReLU")
        return LoggingPolicy(
            self.observation_space, self.codec, encoder, network, self.config.min_support_ratio
        )

    def _create_codec(self, baseline: Any) -> Any:
        """A baseline that is stated for each combination needs a joint policy, if one fits."""
        space, config = self.action_space, self.config
        if isinstance(space, spaces.Box):
            return BoxActionCodec(space)
        if config.use_factored_actions and not isinstance(space, spaces.Discrete):
            is_small = not isinstance(space, COMPOSITE_SPACES) and (
                math.prod(get_components(space)[0]) <= config.max_joint_actions
            )
            if not (is_small and is_joint_baseline(baseline, self.observation_space)):
                return FactoredActionCodec(space)
        return DiscreteActionCodec(space, config.max_joint_actions)

    def get_extra_state(self) -> torch.Tensor:
        std = [self.codec.action_std] if getattr(self.codec, "region", None) else []
        return torch.tensor([*self.logit_coefficients, *std], dtype=torch.float64)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.logit_coefficients = (float(state[0]), float(state[1]))
        if isinstance(self.codec, BoxActionCodec):
            self.codec.set_action_std(float(state[2]) if len(state) > 2 else math.inf)
