"""Every tuned constant of the agents. `presets` changes some of them by the spaces.

Automatic values of lambda_p and lambda_mm are in units of 1/(the advantages' standard deviation).
"""

from msgspec import Struct

from klr_rl.agents.config.schedules import PowerSchedule
from klr_rl.utils.validation import (
    Count,
    Fraction,
    NonNegative,
    NonNegativeInt,
    Positive,
)

LARGE_INPUT_COUNT = 16


class PolicyHyperparameters(Struct, frozen=True):
    """Those that define what a policy's networks compute."""

    observation_clip: Positive = 10.0  # In standard deviations. Off: inf.
    observation_outlier_factor: Positive = 3.0  # No one value multiplies a std by more. Off: inf.
    max_observation_sparsity: Positive = 3.0  # Of std to mean absolute deviation. Off: inf.
    use_factored_actions: bool = False  # Independent components, in place of their combinations.
    max_joint_actions: Count = 4096  # Of those combinations.
    one_hot_scale: Positive = 4.0  # At 1 (off), states start out too alike.
    use_inverse_time_feature: bool = True  # Values change fastest near the horizon.
    use_rms_norm: bool = True  # On a critic's last hidden layer.
    min_support_ratio: Fraction = 0.02  # A log's action, over its most likely one. Off: 0.
    log_std_range: tuple[float, float] = (-9.0, 2.0)  # Off: (-inf, inf).


class Hyperparameters(PolicyHyperparameters, frozen=True):
    """Those of every agent."""

    use_unregularized_critic: bool = True  # With lambda_p="auto", no KL term in the target.
    normalize_observations: bool = True
    max_input_rescale: NonNegative = 1.0  # The log factor that EMA networks compensate. Off: 0.
    popart_rate: Fraction = 0.02  # Off: 0.
    min_value_std: NonNegative = 1e-3  # Relative to the first nonzero reward. Off: 0.
    reward_clip_factor: Positive = 100.0  # A lone reward this many times every other. Off: inf.
    max_unterminated_steps: Positive = 100_000.0  # With gamma=1 and no horizon, then an error.
    wait_for_reward: bool = True  # Until one is nonzero, the reference policy is optimal.
    max_unsearched_range: NonNegative = 32.0  # Of Box actions. Past it, a scale search. Off: inf.
    extractor_learning_rate_scale: NonNegative = 0.1  # Off: 1.
    critic_warmup: NonNegativeInt = 3000  # With a baseline. In updates; KLPO: steps. Off: 0.
    advantage_std_rate: Fraction = 0.05  # The EMA rate of the automatic weights' unit. Off: 1.
    # The PI controller of lambda_p for a target KL. Rates are for each update; KLPO: rollout.
    kl_ema_rate: Fraction = 0.03
    kl_integral_gain: NonNegative = 0.005
    kl_proportional_gain: NonNegative = 1.0  # Off: 0.
    initial_lambda_p: Positive = 0.1
    max_lambda_p: Positive = 300.0  # Off: inf.
    exponent_clip: Positive = 4.0  # Of λδ, or the log of the transition count if more. Off: inf.
    max_recorded_pairs: NonNegativeInt = 10**6  # Up to it, deterministic pairs are known. Off: 0.
    # The pivot of the risk loss: from a one-step model, or from KLQ's target network in a table.
    use_pivot: bool = True
    # lambda_s times the rms of Q' − Q is capped at the model's noise fraction, within this range.
    error_exponent_range: tuple[Positive, Positive] = (0.03, 0.5)  # Off: (1e9, 1e9).
    model_widths: tuple[Count, ...] = (64, 64)
    model_activation: str = "Squareplus"
    model_batch_size: Count = 128
    model_step_count: Count = 2  # For each block; KLPO: at most, for each rollout.
    model_scale_rate: Fraction = 0.002
    model_fraction_rate: Fraction = 0.01
    # With cvar, episodes start from thresholds of the recent CVaR plus these multiples of a spread.
    threshold_range: tuple[float, float] = (0.0, 1.1)  # Off: (0, 0).
    optimistic_episode_fraction: Fraction = 0.5  # These start up to the best return. Off: 0.
    threshold_tail_count: Positive = 1000.0  # The search looks back at most this/α episodes.
    greedy_episode_fraction: Fraction = 0.5  # Only these count in the search. Off: 0.


class OffPolicyHyperparameters(Hyperparameters, frozen=True):
    relabel_std: NonNegative = 0.5  # Of replayed budgets, in that spread. Off: 0.
    log_critic_warmup: NonNegativeInt = 500  # `critic_warmup` for a log. Off: 0.
    # Fitting the logging policy.
    cloning_epochs: Positive = 10.0
    cloning_update_range: tuple[Count, Count] = (1000, 10_000)
    cloning_batch_size: Count = 256
    cloning_rate: Fraction = 5e-3
    block_size: Count = 8  # Updates whose targets come from one forward pass. Off: 1.
    updates_per_step: NonNegative = 1.0
    recency_bias_exponent: Positive = 2.0  # The newest transition's replay rate. Off: 1.
    # Noise is the TD error's variance, as a fraction of the values', above this threshold.
    noise_threshold: NonNegative = 0.1  # Off: inf.
    td_variance_rate: Fraction = 0.02
    noise_period: Positive = 1500.0  # The updates fall as 1/(1 + noise·steps/this),
    min_update_fraction: Fraction = 0.25  # down to this fraction. Off: 1.
    noise_weight_decay: NonNegative = 0.0  # Times the noise, added to `weight_decay`. Off: 0.
    weight_decay: PowerSchedule = PowerSchedule(0.0)  # Off: start=0.
    ema_fraction: NonNegative = 0.08  # The EMA networks' span, over all updates. Off: 0.
    max_ema_span: NonNegative = 2000.0
    observation_update_divisor: Count = 50  # Moments are updated once 1/this of the data is new,
    observation_update_window: Count = 50_000  # counting at most this many transitions.
    # Replay skips the oldest segments if their rewards dwarf those of the newest ones.
    reward_outlier_factor: Positive = 4.0  # Off: inf.
    outlier_segment_count: Count = 32
    outlier_newest_segments: Count = 8
    outlier_margin_segments: NonNegativeInt = 1
    outlier_sample_count: Count = 100
    outlier_quantiles: tuple[Fraction, Fraction] = (0.9, 0.75)  # Of the newest, and of an old one.


class KLQHyperparameters(OffPolicyHyperparameters, frozen=True):
    lambda_p_schedule: PowerSchedule = PowerSchedule(1.5, 700, power=1)
    lambda_mm_schedule: PowerSchedule = PowerSchedule(1.0)
    use_action_gap_unit: bool = True  # For lambda_mm, since one bad action inflates the usual unit.
    log_lambda_p_scale: Positive = 10.0  # Replaces that schedule while it learns from a log.
    max_tabular_states: NonNegativeInt = 256  # Up to it, a batch evaluates all states. Off: 0.
    tabular_batch_size: Count = 1024  # The default `batch_size` then.
    use_double_q: bool = True
    sharpening_period: Positive = 5000.0  # In updates, of the policy in the targets. Off: inf.
    use_value_bound: bool = True  # Clips V(s') to what the largest reward so far can add up to.
    mean_gradient_gain: NonNegative = 20.0  # By the noise, moves all actions' Q together. Off: 0.
    log_ratio_floor: Positive = 8.0  # π_k ≥ ρ·exp(−this), so it can recover. Off: 30.
    policy_loss_weight: NonNegative = 0.01  # Small, so that Q keeps the hidden layers. Off: 1.
    final_exploration_rate: Fraction = 0.05  # Off: 0.
    exploration_period: Positive = 5000.0  # In steps.
    max_counted_pairs: NonNegativeInt = 10**6  # For count-based exploration. Off: 0.
    initial_bonus: Positive = 2.0
    bonus_discount: Fraction = 0.95
    bonus_learning_rate: Fraction = 0.7
    min_bonus_jitter: Fraction = 0.97  # Breaks ties. Off: 1.


class KLACHyperparameters(OffPolicyHyperparameters, frozen=True):
    critic_activation: str = "ReLU"  # Unless policy_kwargs has activation_fn.
    max_narrow_inputs: NonNegative = float(LARGE_INPUT_COUNT)  # Past it, twice as wide. Off: inf.
    max_soap_width: NonNegativeInt = 0  # Up to it, SOAP replaces Adam. Off: 0.
    variance_exponent: NonNegative = 0.0  # Weights the loss by TD variance**-this. Off: 0.
    policy_delay: Count = 2  # Off: 1.
    initial_advantage_std: Positive = 0.1  # Relative to the values' standard deviation.
    lambda_mm_scale: Positive = 10 / 0.15
    proximal_std: NonNegative = 0.15  # Smooths both policies in the MM term. Off: 0.
    initial_target_kl: Positive = 0.8  # With lambda_p="auto", for each action component.
    fine_tuning_target_kl: Positive = 0.1  # The same, with a baseline.
    log_target_kl: Positive = 0.12  # The same, after updates on a log,
    min_log_kl: NonNegative = 0.36  # but at least this for all components together. Off: 0.
    target_kl_period: Positive = 20_000.0  # It grows by log(1 + updates/this). Off: inf.
    target_smoothing: PowerSchedule = PowerSchedule(0.0)  # Of the policy's std. Off: start=0.
    value_sample_count: Count = 32  # For `values`.
    pessimism_slope: NonNegative = 2.5  # By the critics' relative difference. Off: 0.
    pessimism_threshold: NonNegative = 0.0  # The relative difference that noise alone gives.
    log_pessimism: Fraction = 1.0  # The least, after updates on a log. Off: 0.
    monitor_interval: Count = 32  # Updates between adaptations of pessimism and exploration.
    monitor_ema_rate: Fraction = 0.1
    min_exploration_std: NonNegative = 0.15  # Off: 0.
    max_correlated_noise_updates: NonNegativeInt = 50_000  # Off: 0.
    correlated_noise_extension: NonNegative = 0.0  # A fraction of its duration so far. Off: 0.
    noise_time_constants: tuple[Positive, ...] = (0.3, 3.0, 30.0)  # In steps.
    value_std_ratios: tuple[float, float, float] = (0.7, 2.0, 20.0)  # Flat, informative, clip.
    max_terminated_fraction: Fraction = 0.02  # Shorter episodes hide no distant goal.


class KLPOHyperparameters(Hyperparameters, frozen=True):
    critic_activation: str = "Squareplus"  # Unless policy_kwargs has activation_fn.
    rollout_size_range: tuple[Count, Count] = (512, 4096)  # In transitions. Off: equal bounds.
    rollout_divisor: Count = 24  # Between those, a rollout is 1/this of the steps so far.
    min_rollout_steps: Count = 16
    lambda_mm_scale: Positive = 0.7
    lambda_p_schedule: PowerSchedule = PowerSchedule(10, 20_000, power=1)
    ema_warmup: Positive = 8.0  # In rollouts.
    min_ema_rate: Fraction = 0.15  # Off: 1.
    control_variate_shrinkage: NonNegative = 4.0  # Off: 0.
    use_trace_cutting: bool = True
    reward_trace_decay: Fraction = 0.0  # Immediate rewards shorten the traces. Off: 0.
    max_sequence_length: Count = 64  # Of backpropagation through time. Off: 1.
    reward_dropout: Fraction = 0.5  # Of episodes, whose rewards the memory does not get. Off: 0.
    advantage_batch_size: Count = 512
    # Under risk, the advantage network is fitted to replayed transitions.
    advantage_buffer_size: Count = 100_000  # Off: the rollout's size.
    advantage_sample_count: Count = 4096  # For each rollout,
    advantage_rollout_multiple: Count = 2  # or this many rollouts if that is more.
    max_advantage_passes: Count = 64
    advantage_learning_rate_scale: NonNegative = 0.5  # Off: 1.
