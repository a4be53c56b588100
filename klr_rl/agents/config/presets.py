"""Each agent's defaults, by its spaces."""

import math
from typing import Any

from gymnasium import spaces

from klr_rl.agents.config.hyperparameters import (
    LARGE_INPUT_COUNT,
    KLACHyperparameters,
    KLPOHyperparameters,
    KLQHyperparameters,
)
from klr_rl.agents.config.schedules import PowerSchedule
from klr_rl.utils.validation import NonNegative, convert_value

_HUGE_INPUT_COUNT = 128


def _has_many_features(policy_name: str, observation_size: int) -> bool:
    """An MLP on so many inputs overfits. Other policies may reduce them with an extractor."""
    return policy_name == "MlpPolicy" and observation_size > _HUGE_INPUT_COUNT


def get_klq_defaults(
    has_discrete_observations: bool, policy_name: str, shape: tuple[int, ...]
) -> dict[str, Any]:
    """Discrete observations can be learned exactly, so they favor coverage and precision."""
    shared = {"refresh_interval": 8, "learning_starts": 500}
    if not has_discrete_observations:
        rate, tau, updates = PowerSchedule(2e-3, 4000, 0.1), PowerSchedule(0.25, 2000, 0.4), 0.5
        # Frequent updates lower the scores on grids, and raise them on long vectors.
        if len(shape) == 3 and _has_many_features(policy_name, math.prod(shape)):
            rate, tau, updates = PowerSchedule(1e-3, 10_000, 0.1), PowerSchedule(0.1), 0.125
        return shared | {
            "batch_size": 128,
            "learning_rate": rate,
            "tau": tau,
            "policy_kwargs": {"activation_fn": "ReLU"},
            "hyperparameters": KLQHyperparameters(updates_per_step=updates, ema_fraction=0.25),
        }
    return shared | {
        "batch_size": 256,
        "learning_rate": PowerSchedule(1e-3, 2500, 0.02),
        "tau": PowerSchedule(0.1, 5000, 0.02),
        "policy_kwargs": {"activation_fn": "Squareplus"},
        "hyperparameters": KLQHyperparameters(
            updates_per_step=0.25,
            noise_threshold=math.inf,
            reward_outlier_factor=math.inf,
            lambda_p_schedule=PowerSchedule(10, 200, power=2),
            lambda_mm_schedule=PowerSchedule(3, 1000, power=1),
            recency_bias_exponent=1.0,
            use_action_gap_unit=False,
            use_double_q=False,
            sharpening_period=math.inf,
            final_exploration_rate=0.3,
        ),
    }


def get_klac_widths(input_count: int, overrides: dict[str, Any]) -> list[int]:
    """By the sizes of the observation and the action together."""
    limit = convert_value(
        "max_narrow_inputs", overrides.get("max_narrow_inputs", LARGE_INPUT_COUNT), NonNegative
    )
    return [128, 128] if input_count > limit else [64, 64]


def get_klac_defaults(
    has_discrete_observations: bool, feature_count: int, action_size: int
) -> dict[str, Any]:
    """With many inputs the critic must fit quickly, and can overfit."""
    tau, min_rate_fraction, overrides = PowerSchedule(0.05, 10_000, 0.1), 0.1, dict[str, Any]()
    if has_discrete_observations:
        overrides = {"reward_outlier_factor": math.inf, "noise_threshold": math.inf}
        overrides["recency_bias_exponent"] = 1.0
    elif feature_count + action_size > 8:
        tau, min_rate_fraction = PowerSchedule(0.1, 200_000, 0.2), 0.035
        overrides = {
            "weight_decay": PowerSchedule(0.05, 100_000),
            "noise_weight_decay": 1.5,
            "max_soap_width": 128,
            "policy_delay": 4,
            "target_smoothing": PowerSchedule(1.0, 30_000),
            "pessimism_threshold": 0.35,
        }
        if feature_count + action_size > LARGE_INPUT_COUNT:
            overrides["recency_bias_exponent"] = 4.0
        if feature_count + action_size > _HUGE_INPUT_COUNT:  # With fewer, it finds local optima.
            overrides["variance_exponent"] = 1.0
    else:  # With few inputs, RMSNorm adds false maxima to V, at which the policy then stays.
        overrides = {"use_rms_norm": False, "correlated_noise_extension": 1.0}
    controller: Any = {"kl_ema_rate": 0.01, "kl_integral_gain": 0.003, "initial_lambda_p": 1.0}
    return {
        "learning_rate": PowerSchedule(4e-3, 5000, min_rate_fraction),
        "tau": tau,
        "batch_size": 128,
        "refresh_interval": 16,
        # With many components, a policy that starts from little data ends in a local optimum.
        "learning_starts": min(max(250 * action_size**2, 500), 10_000),
        "hyperparameters": KLACHyperparameters(advantage_std_rate=0.02, **controller, **overrides),
    }


def get_klpo_defaults(
    has_discrete_observations: bool, action_space: Any, policy_name: str, observation_size: int
) -> dict[str, Any]:
    """Each discrete state moves by itself, so a long step could drop its best action for good."""
    defaults = {"learning_rate": PowerSchedule(4e-3, 20_000, 0.02), "batch_size": 128}
    defaults, overrides = defaults | {"n_epochs": 6, "gae_lambda": 0.95}, dict[str, Any]()
    if "Lstm" in policy_name:
        defaults |= {"batch_size": 256}
        overrides = {"extractor_learning_rate_scale": 1.0, "reward_trace_decay": 0.8}
    elif has_discrete_observations:
        defaults["learning_rate"] = PowerSchedule(4e-3, 15_000, 0.02)
        defaults |= {"batch_size": 256, "gae_lambda": 0.8}
        overrides = {
            "rollout_divisor": 48,
            "advantage_sample_count": 32_768,
            "lambda_mm_scale": 0.15,
            "lambda_p_schedule": PowerSchedule(100, 50_000, power=1),
        }
    elif isinstance(action_space, spaces.Discrete):
        overrides = {"lambda_mm_scale": 1.3}  # Rare shocks inflate the unit, and leave π flat.
        if _has_many_features(policy_name, observation_size):
            defaults |= {"n_epochs": 3, "gae_lambda": 0.8}
            overrides = {"lambda_mm_scale": 0.4}
    elif isinstance(action_space, spaces.Box) and observation_size > 8:
        # Large control tasks learn faster from many short steps, with less noise.
        defaults |= {"learning_rate": PowerSchedule(2e-3, 200_000, 0.04), "n_epochs": 10}
        defaults["policy_kwargs"] = {"log_std_init": -1.0}
        overrides = {"lambda_mm_scale": 0.35, "rollout_divisor": 128}
        if _has_many_features(policy_name, observation_size):
            defaults["learning_rate"] = PowerSchedule(5e-4, 200_000, 0.04)
            defaults |= {"n_epochs": 5, "gae_lambda": 0.85}
    hyperparameters = KLPOHyperparameters(
        use_factored_actions=True,
        max_input_rescale=0.0,
        popart_rate=0.3,
        critic_warmup=8192,
        advantage_std_rate=0.5,
        kl_ema_rate=0.12,
        kl_integral_gain=0.12,
        kl_proportional_gain=2.0,
        initial_lambda_p=7.0,  # Relative to the automatic lambda_mm.
        model_step_count=32,
        greedy_episode_fraction=0.25,
        model_fraction_rate=0.05,
        **overrides,
    )
    return defaults | {"hyperparameters": hyperparameters}
