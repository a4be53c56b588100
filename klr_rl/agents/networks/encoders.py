"""From observations to a network's input features, of shape (size, n)."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import nn

from klr_rl.agents.config.hyperparameters import PolicyHyperparameters
from klr_rl.agents.networks.adam import Adam
from klr_rl.agents.networks.arrays import (
    DeviceConstant,
    convert_like,
    get_namespace,
    split_batch,
    to_float32,
)
from klr_rl.agents.networks.observations import (
    CATEGORICAL_SPACES,
    STEP_KEY,
    Observations,
    from_observation_dict,
    get_subspaces,
    select_rows,
)
from klr_rl.agents.networks.standardizer import Standardizer
from klr_rl.risk import Array

MAX_FEATURES = 1_000_000


class OneHot(nn.Module):
    """A row for each value of each component."""

    def __init__(self, space: Any, scale: float) -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self.size, self.scale = _validate_size(sum(map(int, sizes))), scale
        starts = zip(np.ravel(space.start), sizes, strict=True)
        values = np.concatenate([int(start) + np.arange(n) for start, n in starts])
        self.values = DeviceConstant(values[:, None])
        self.components = DeviceConstant(np.repeat(np.arange(len(sizes)), sizes))

    def forward(self, x: Array) -> Array:
        rows = x.reshape(x.shape[0], -1).T
        rows = rows[self.components.get(x)] if rows.shape[0] > 1 else rows
        return to_float32(rows == self.values.get(x)) * self.scale


class Encoder(nn.Module):
    """Fixed features, followed by those of the time left if there is a horizon."""

    is_trainable = False

    def __init__(
        self, subspaces: dict[str, Any], horizon: int | None, config: PolicyHyperparameters
    ) -> None:
        super().__init__()
        self.horizon = horizon
        for space in subspaces.values():
            _validate_size(math.prod(space.shape))
        self.time_feature_count = 1 + config.use_inverse_time_feature if horizon else 0
        self.encoders: dict[str, OneHot | Standardizer] = {
            key: OneHot(space, config.one_hot_scale)
            if isinstance(space, CATEGORICAL_SPACES)
            else Standardizer(space, config)
            for key, space in subspaces.items()
        }
        self.submodules = nn.ModuleList(self.encoders.values())  # A ModuleDict limits its keys.
        self.size = sum(encoder.size for encoder in self.encoders.values())
        self.size += self.time_feature_count

    def forward(self, observations: Observations) -> Array:
        blocks = [encoder.forward(observations[key]) for key, encoder in self.encoders.items()]
        return self._join_blocks(blocks, observations)

    def forward_with_grad(self, observations: Observations) -> torch.Tensor:
        """For tensors, in evaluation mode."""
        return self.forward(observations)

    def update_moments(self, observations: Observations) -> tuple[np.ndarray, np.ndarray]:
        """Returns the factor and the shift that map the new features to the old ones."""
        factor, shift, start = np.ones(self.size, np.float32), np.zeros(self.size, np.float32), 0
        for key, encoder in self.encoders.items():
            rows, start = slice(start, start + encoder.size), start + encoder.size
            if isinstance(encoder, Standardizer):
                mean, scale = encoder.mean.array, encoder.scale.array
                encoder.update_moments(observations[key])
                factor[rows] = scale / encoder.scale.array
                shift[rows] = (encoder.mean.array - mean) * scale
        return factor, shift

    def iterate_minibatches(
        self, observations: Observations, features: Array, size: int
    ) -> Iterator[tuple[slice, Array]]:
        """Each minibatch's slice and features. `features` are those of all the observations."""
        for columns in split_batch(features.shape[1], size):
            yield columns, features[:, columns]

    def step(self, grad_features: Array, learning_rate: float) -> None:
        """Learn from the gradient of the last minibatch's features."""

    def _join_blocks(self, blocks: list[Array], observations: Observations) -> Array:
        if self.horizon:
            left = self.horizon - to_float32(observations[STEP_KEY])[None]
            blocks += [left * (2 / self.horizon) - 1, 2 / (left + 1)][: self.time_feature_count]
        return blocks[0] if len(blocks) == 1 else get_namespace(blocks[0]).concatenate(blocks)


class TrainableEncoder(Encoder):
    """Features from any module, trained through autograd. Only minibatches are in training mode."""

    is_trainable = True

    def __init__(
        self,
        space: spaces.Space,
        horizon: int | None,
        config: PolicyHyperparameters,
        extractor: Any,
        normalize_images: bool,
    ) -> None:
        super().__init__({}, horizon, config)
        self.space, self.normalize_images = copy.deepcopy(space), normalize_images
        subspaces = get_subspaces(space).items()
        self.starts = {
            k: DeviceConstant(np.asarray(s.start))
            for k, s in subspaces
            if isinstance(s, CATEGORICAL_SPACES)
        }
        self.extractor = extractor.eval()
        example = {
            key: np.zeros((2, *s.shape), s.dtype) + getattr(s, "start", False)
            for key, s in subspaces
        }
        with torch.no_grad():  # This also gives lazy modules their parameters.
            self.size += self._extract_features(example).shape[1]
        self.optimizer = Adam(p for p in extractor.parameters() if p.requires_grad)
        self.unoptimized = [p for p in extractor.parameters() if not p.requires_grad]
        self._output: Any = None

    @torch.no_grad()
    def forward(self, observations: Observations) -> Array:
        return self._join_output(self._extract_features(observations), observations)

    def forward_with_grad(self, observations: Observations) -> torch.Tensor:
        return self._join_output(self._extract_features(observations), observations)

    def iterate_minibatches(
        self, observations: Observations, features: Array, size: int
    ) -> Iterator[tuple[slice, Array]]:
        for columns in split_batch(features.shape[1], size):
            minibatch = select_rows(observations, columns)
            # Batch normalization has no statistics of a single sample.
            with torch.enable_grad():
                self._output = self._extract_features(minibatch, features[:, columns].shape[1] > 1)
            yield columns, self._join_output(self._output.detach(), minibatch)

    def step(self, grad_features: Array, learning_rate: float) -> None:
        output, self._output, parameters = self._output, None, self.optimizer.targets
        if any(parameter.requires_grad for parameter in self.unoptimized):
            raise ValueError(
                "a parameter of the feature extractor was frozen when the agent was built, so it "
                "has no optimizer: build the agent first, and then freeze and unfreeze parameters"
            )
        if not output.requires_grad:
            return
        upstream = convert_like(grad_features[: output.shape[1]].T, output)
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        computed = iter(torch.autograd.grad(output, trainable, upstream, materialize_grads=True))
        gradients = [next(computed) if p.requires_grad else torch.zeros_like(p) for p in parameters]
        # Adam's momentum would still move a parameter that the user has frozen since.
        frozen = [(p, p.clone()) for p in parameters if not p.requires_grad]
        self.optimizer.step([gradient.contiguous() for gradient in gradients], learning_rate)
        for parameter, value in frozen:
            parameter.copy_(value)

    def _extract_features(self, observations: Observations, is_training: bool = False) -> Any:
        tensors = {key: torch.as_tensor(value) for key, value in observations.items()}
        for key, start in self.starts.items():
            tensors[key] = tensors[key] - start.get(tensors[key])
        batch = preprocess_obs(from_observation_dict(tensors), self.space, self.normalize_images)
        if self.extractor.training != is_training:
            self.extractor.train(is_training)
        return self.extractor(batch).flatten(1)

    def _join_output(self, output: torch.Tensor, observations: Observations) -> Array:
        example = next(iter(observations.values()))
        return self._join_blocks([convert_like(output, example).T], observations)


def _validate_size(size: int) -> int:
    if size > MAX_FEATURES:
        raise ValueError(f"the observation has {size:,} features; the limit is {MAX_FEATURES:,}")
    return size
