"""The keys of `policy_kwargs`, and the encoder and networks that they describe."""

import copy
import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN

from klr_rl.agents.config.hyperparameters import PolicyHyperparameters
from klr_rl.agents.config.registry import POLICY_NAMES
from klr_rl.agents.networks.encoders import Encoder, TrainableEncoder
from klr_rl.agents.networks.fused_mlp import ACTIVATIONS, FusedMLP
from klr_rl.agents.networks.network import Network
from klr_rl.agents.networks.observations import get_subspaces
from klr_rl.agents.networks.recurrent_encoder import RecurrentEncoder
from klr_rl.agents.networks.torch_network import TorchNetwork
from klr_rl.utils.validation import check_keys, validate_integer

SB3_EXTRACTORS = (None, FlattenExtractor, NatureCNN, CombinedExtractor)
MAX_PARAMETERS = 10**8
MIN_IMAGE_SIDE = 36  # NatureCNN's kernels need it. A smaller image is a grid of plain features.
_IGNORED = (
    "clip_mean enable_critic_lstm full_std n_critics optimizer_class optimizer_kwargs ortho_init "
    "share_features_extractor shared_lstm squash_output use_expln use_sde"
)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    net_arch: Sequence[int] | dict[str, Sequence[int]] = (64, 64)
    activation_fn: Any = None  # The name of a fused one, or else a function that makes a module.
    network_class: Callable[[int], torch.nn.Module] | None = None  # In place of those two.
    log_std_init: float = 0.0
    lstm_hidden_size: int = 64  # For a recurrent policy.
    n_lstm_layers: int = 1
    features_extractor_class: Any = None
    features_extractor_kwargs: dict[str, Any] = field(default_factory=dict)
    normalize_images: bool = True

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        names = [field.name for field in fields(cls)]
        for name in keywords.keys() - set(names):
            if name not in _IGNORED.split():
                check_keys([name], names, "key of policy_kwargs")
            warnings.warn(f"policy_kwargs' {name} has no counterpart, and is ignored", stacklevel=2)
        values = {name: keywords[name] for name in names if keywords.get(name) is not None}
        if activation := values.get("activation_fn"):
            values["activation_fn"] = _resolve_activation(activation)
        if (
            isinstance(layers := values.get("net_arch"), list)
            and layers
            and isinstance(layers[0], dict)
        ):
            values["net_arch"] = layers[0]  # The form of Stable-Baselines3 before 1.8.
        if values.get("n_lstm_layers", 1) != 1:
            raise ValueError("n_lstm_layers must be 1: raise lstm_hidden_size for more memory")
        return cls(**values)

    @property
    def has_user_modules(self) -> bool:
        is_custom = self.features_extractor_class not in SB3_EXTRACTORS
        return is_custom or self.network_class is not None or callable(self.activation_fn)

    def create_encoder(
        self,
        name: str,
        space: spaces.Space,
        horizon: int | None,
        config: PolicyHyperparameters,
        action_size: int,
    ) -> Encoder:
        check_keys([name], POLICY_NAMES, "policy")
        encoder = self._create_stateless_encoder(name.replace("Lstm", ""), space, horizon, config)
        if "Lstm" not in name:
            return encoder
        size = validate_integer("lstm_hidden_size", self.lstm_hidden_size)
        _check_weight_count(4 * size * (size + encoder.size + action_size))
        return RecurrentEncoder(encoder, action_size, size, config)

    def _create_stateless_encoder(
        self, name: str, space: spaces.Space, horizon: int | None, config: PolicyHyperparameters
    ) -> Encoder:
        if isinstance(space, spaces.Dict) != (name == "MultiInputPolicy"):
            raise ValueError("Dict observations, and only they, take the 'MultiInputPolicy'")
        extractor_class, options, subspaces = (
            self.features_extractor_class,
            {},
            get_subspaces(space),
        )
        if extractor_class is None and name != "MlpPolicy":
            options = {"normalized_image": not self.normalize_images}
            images: Any = [x for x in subspaces.values() if is_image_space(x, **options)]
            if any(min(image.shape[1:]) >= MIN_IMAGE_SIDE for image in images):
                extractor_class = NatureCNN if name == "CnnPolicy" else CombinedExtractor
            elif name == "CnnPolicy" and not images:
                raise ValueError(f"'CnnPolicy' needs uint8 images from 0 to 255, not {space}")
        if extractor_class is None or extractor_class is FlattenExtractor:
            return Encoder(subspaces, horizon, config)
        if extractor_class in (NatureCNN, CombinedExtractor):
            options = {"normalized_image": not self.normalize_images}
        keywords = options | self.features_extractor_kwargs
        extractor = _create_module(extractor_class, space, **keywords)
        return TrainableEncoder(space, horizon, config, extractor, self.normalize_images)

    def create_network(
        self,
        keys: Sequence[str],
        sizes: tuple[int, int],
        rng: np.random.Generator,
        activation: str,
        ensemble_size: int = 1,
        use_rms_norm: bool = False,
    ) -> Network:
        """With these input and output `sizes`, and the first of `keys` in a dict `net_arch`."""
        create_module: Any = partial(_create_module, self.network_class)
        if self.network_class is None:
            widths, activation = self._get_widths(keys, sizes), self.activation_fn or activation
            if isinstance(activation, str):
                check_keys([activation], ACTIVATIONS, "activation_fn")
                return FusedMLP(widths, rng, ensemble_size, activation, use_rms_norm)
            create_module = lambda _: _create_mlp(widths[:-1], activation)  # noqa: E731
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            return TorchNetwork(create_module, list(sizes), ensemble_size)

    def _get_widths(self, keys: Sequence[str], sizes: tuple[int, int]) -> list[int]:
        """As in Stable-Baselines3, a network that a dict leaves out has no hidden layer."""
        widths: Any = self.net_arch
        if isinstance(widths, dict):
            check_keys(widths, ("pi", "vf", "qf"), "key of net_arch")
            widths = next((widths[key] for key in keys if key in widths), [])
        if not isinstance(widths, list | tuple):
            raise ValueError(
                f"net_arch must be a list of widths, or a dict of them, not {self.net_arch!r}"
            )
        widths = [sizes[0], *(validate_integer("a width in net_arch", w) for w in widths), sizes[1]]
        _check_weight_count(np.dot(np.array(widths[1:], float), widths[:-1]))
        return widths


def get_policy_name(policy: Any) -> str:
    """`policy`, or the name of one of Stable-Baselines3's own policy classes."""
    if isinstance(policy, str):
        return policy
    for algorithm in (PPO, DQN, SAC, TD3):
        for name, policy_class in algorithm.policy_aliases.items():
            if policy is policy_class:
                return name
    raise ValueError(
        f"policy must be one of {', '.join(POLICY_NAMES)}, not {policy!r:.60}: give your own "
        "modules as features_extractor_class or network_class in policy_kwargs"
    )


def _check_weight_count(count: float) -> None:
    if count > MAX_PARAMETERS:
        raise ValueError(f"a network of {count:,.0f} weights exceeds {MAX_PARAMETERS:,}")


def _resolve_activation(activation: Any) -> Any:
    name = getattr(activation, "__name__", activation)
    standard = getattr(torch.nn, name, None) if isinstance(name, str) else None
    if not (isinstance(activation, str) or activation is standard):
        return activation
    if name not in ACTIVATIONS and name in torch.nn.modules.activation.__all__:
        return standard
    return name


def _create_module(factory: Any, argument: Any, **keywords: Any) -> torch.nn.Module:
    """A copy of a module, or `factory(argument)`, or `factory()` if it has no use for one."""
    if isinstance(factory, torch.nn.Module):
        return copy.deepcopy(factory)
    parameters = [
        p for p in inspect.signature(factory).parameters.values() if p.name not in keywords
    ]
    module = factory(argument, **keywords) if parameters else factory(**keywords)
    if not isinstance(module, torch.nn.Module):
        raise ValueError(f"{factory!r:.60} must return a torch.nn.Module, not {module!r:.60}")
    return module


def _create_mlp(widths: list[int], activation: Any) -> torch.nn.Module:
    layers = ((torch.nn.Linear(*pair), activation()) for pair in pairwise(widths))
    return torch.nn.Sequential(*(module for layer in layers for module in layer))
