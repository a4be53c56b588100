"""Every keyword of the agents, documented and validated."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from types import UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

import msgspec

from klr_rl.agents.config.schedules import PowerSchedule, Schedule
from klr_rl.objective import Objective
from klr_rl.utils.validation import (
    Count,
    Fraction,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveFraction,
    check_keys,
    convert_value,
)

RISK_SETTINGS = ("lambda_s", "radius", "cvar")  # An agent takes one of them.
_MULTI_STEP_REASON = (
    "n-step returns and hindsight buffers sum rewards linearly and drop the KL terms between, "
    "which changes the objective"
)
_ROLLOUT_REASON = "its advantages would leave out the risk and the KL terms"
# SB3's keywords that would change the objective: their harmless values, and the reason.
_REJECTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "_init_setup_model": ((True,), "an agent is always built whole"),
    "rollout_buffer_class": ((None, "RolloutBuffer", "DictRolloutBuffer"), _ROLLOUT_REASON),
    "rollout_buffer_kwargs": ((None, {}), _ROLLOUT_REASON),
    "ent_coef": ((0, "auto"), "set lambda_p=1/ent_coef instead, or leave lambda_p at 'auto'"),
    "target_entropy": (("auto",), "set target_kl instead"),
    "n_steps": ((1,), _MULTI_STEP_REASON),
    "replay_buffer_class": ((None, "ReplayBuffer", "DictReplayBuffer"), _MULTI_STEP_REASON),
    "replay_buffer_kwargs": ((None, {}, {"handle_timeout_termination": True}), _MULTI_STEP_REASON),
    "optimize_memory_usage": ((False,), "it loses the final observation of a time-out"),
}
# SB3's keywords that only affect training, and have no counterpart.
_IGNORED = {
    name: reason
    for names, reason in [
        ("clip_range clip_range_vf normalize_advantage", "lambda_mm limits each policy step"),
        ("max_grad_norm", "clipping would cut exactly the rare outcomes that carry the risk"),
        ("vf_coef", "the critic has its own optimizer"),
        ("target_update_interval", "refresh_interval and tau update the target networks"),
        ("use_sde sde_sample_freq action_noise", "the agent sets its own exploration noise"),
        ("use_sde_at_warmup", "the agent sets its own exploration noise"),
        ("exploration_fraction exploration_initial_eps", "the agent sets its own exploration"),
        ("exploration_final_eps", "the agent sets its own exploration"),
    ]
    for name in names.split()
}
UNSUPPORTED_REASONS = {name: reason for name, (_, reason) in _REJECTED.items()} | _IGNORED
UNSUPPORTED_REASONS |= dict.fromkeys(("log_ent_coef", "ent_coef_tensor"), _REJECTED["ent_coef"][1])
UNSUPPORTED_REASONS["exploration_schedule"] = "assign exploration_rate"


def _simplify_sb3_value(value: Any) -> Any:
    """Stable-Baselines3's own classes by name, and "auto_0.1" as "auto"."""
    if isinstance(value, type) and value.__module__.startswith("stable_baselines3."):
        return value.__name__
    return value.partition("_")[0] if isinstance(value, str) else value


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    """The keywords that all agents share. An agent replaces None by the default for its spaces."""

    gamma: float = 0.99
    """The discount."""
    lambda_p: NonNegative | Literal["auto"] | Schedule = "auto"
    """The policy weight. "auto" starts soft, in the rewards' own scale, and keeps rising."""
    lambda_s: float | Schedule = 0.0
    """The transition weight: averse below 0, seeking above."""
    radius: float | None = None
    """Take the worst case over a KL ball of this radius, in place of lambda_s."""
    cvar: float | None = None
    """Maximize the mean of this worst fraction of returns, in place of lambda_s."""
    horizon: Count | None = None
    """The number of decisions in an episode."""
    baseline: Any = None
    """The reference policy: a model, a table or a function. Uniform by default."""
    baseline_spread: PositiveFraction | None = None
    """For a deterministic baseline: the standard deviation as a fraction of half the action
    range, or the probability of a uniformly random action."""
    use_action_masks: bool | str | None = None
    """By default the environment's `action_masks()` is used, if it has one. False ignores it. A
    string names the key of `info` that has the mask. True takes the method or "action_mask"."""
    target_kl: Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None = None
    """Adapt lambda_p to hold the mean KL to the baseline at this value."""
    lambda_mm: Positive | Literal["auto"] | Schedule = "auto"
    """The weight of the KL to the previous policy. inf turns refreshing off."""
    refresh_interval: Count | None = None
    """Updates between refreshes of the previous policy. KLPO also refreshes at each rollout."""
    learning_rate: PositiveFraction | PowerSchedule | Schedule | None = None
    """The critic's. `hyperparameters` scales it for the actor and for a feature extractor."""
    batch_size: Count | None = None
    """Transitions in each update."""
    policy_kwargs: dict[str, Any] | None = None
    """net_arch, activation_fn, log_std_init, network_class, lstm_hidden_size, and SB3's
    extractor keywords."""
    hyperparameters: Any = None
    """A mapping that overrides tuned constants, by the names in `agent.settings`."""
    seed: NonNegativeInt | None = None
    """Makes the run repeatable."""
    device: Any = "auto"
    """"auto" takes a GPU for a feature extractor or a wide network, and else the faster CPU."""
    verbose: NonNegativeInt | bool = 0
    """1 prints the logs."""
    tensorboard_log: Any = None
    """The directory for TensorBoard's files."""
    stats_window_size: Count = 100
    """The number of recent episodes that the logs summarize."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, is_union = (
                getattr(self, field.name),
                get_origin(field.type) in (Union, UnionType),
            )
            options = get_args(field.type) if is_union else (field.type,)
            data_types = tuple(kind for kind in options if get_origin(kind) is not Callable)
            if field.type is not Any and not (callable(value) and data_types != options):
                value = convert_value(field.name, value, Union[data_types])  # noqa: UP007
                object.__setattr__(self, field.name, value)
        lambda_s = 1.0 if callable(self.lambda_s) else self.lambda_s
        lambda_p = math.inf if self.lambda_p in ("auto", math.inf) else 1.0
        objective = Objective(
            gamma=self.gamma, radius=self.radius, lambda_s=lambda_s, lambda_p=lambda_p
        )
        if objective.validate_tail(cvar=self.cvar) and self.target_kl is not None:
            raise ValueError("cvar states the whole objective: set cvar or target_kl, not both")
        if self.target_kl is not None and self.lambda_p != "auto":
            raise ValueError("target_kl adapts lambda_p: set one of them, not both")
        if self.baseline_spread is not None and self.baseline is None:
            raise ValueError("baseline_spread is set, but baseline is not")
        if isinstance(self.hyperparameters, msgspec.Struct | None | Mapping):
            return
        raise ValueError(f"hyperparameters must be a mapping, not {self.hyperparameters!r:.60}")

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        """The constructor, with messages for misspelt keywords and Stable-Baselines3's."""
        names = [field.name for field in fields(cls)]
        for name in [name for name in keywords if name not in names]:
            value = keywords.pop(name)
            if name in _REJECTED:
                harmless_values, reason = _REJECTED[name]
                if _simplify_sb3_value(value) not in harmless_values:
                    raise ValueError(f"{name}={value!r} is not supported: {reason}")
            elif name not in _IGNORED:
                check_keys([name], names, "setting")
            elif value:
                warnings.warn(f"{name} is ignored: {_IGNORED[name]}", stacklevel=3)
        return cls(**keywords)

    @property
    def has_fixed_weight(self) -> bool:
        """Whether a weight is stated in the rewards' units."""
        return self.lambda_s != 0 or self.lambda_p not in ("auto", math.inf)

    def get_hyperparameters(self) -> dict[str, Any]:
        """The hyperparameters that are set, as plain data."""
        return msgspec.to_builtins(self.hyperparameters or {})

    def apply_defaults(self, **defaults: Any) -> Self:
        """A copy with `defaults` for None, and beneath `policy_kwargs` and `hyperparameters`."""
        values = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        if "policy_kwargs" in defaults:
            overrides = {k: v for k, v in (self.policy_kwargs or {}).items() if v is not None}
            values["policy_kwargs"] = defaults["policy_kwargs"] | overrides
        if preset := defaults.get("hyperparameters"):
            annotations = {field.name: field.type for field in msgspec.structs.fields(preset)}
            overrides = self.get_hyperparameters()
            check_keys(overrides, annotations, "hyperparameter")
            overrides = {k: convert_value(k, v, annotations[k]) for k, v in overrides.items()}
            values["hyperparameters"] = msgspec.structs.replace(preset, **overrides)
        return replace(self, **values)


@dataclass(frozen=True, kw_only=True, eq=False)
class OffPolicySettings(Settings):
    """The keywords of KLQ and KLAC."""

    buffer_size: Count | None = None
    """Transitions kept for replay: by default a million, or as many as fit in 4 GB."""
    learning_starts: NonNegativeInt | None = None
    """Steps taken with the baseline before the first update."""
    train_freq: Count | None = None
    """As in SB3: `gradient_steps` updates are due every `train_freq` steps of the vectorized
    environment. With neither set, the hyperparameter `updates_per_step` applies."""
    gradient_steps: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    """-1 means one for each transition."""
    tau: PositiveFraction | PowerSchedule | None = None
    """The Polyak rate of the target critic, for each update."""

    def __post_init__(self) -> None:
        if isinstance(self.train_freq, tuple | list):  # SB3's (count, unit).
            if list(self.train_freq[1:]) != ["step"]:
                raise ValueError(f"train_freq must count steps, not {self.train_freq!r}")
            object.__setattr__(self, "train_freq", self.train_freq[0])
        super().__post_init__()


@dataclass(frozen=True, kw_only=True, eq=False)
class OnPolicySettings(Settings):
    """The keywords of KLPO."""

    n_steps: Count | None = None
    """Steps of each environment in a rollout. By default rollouts grow during training."""
    n_epochs: Count | None = None
    """Passes over each rollout."""
    gae_lambda: Fraction | None = None
    """The decay of generalized advantage estimation."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.radius is not None:
            raise ValueError("KLPO has no KL ball: use radius with KLQ or KLAC, or set lambda_s")
