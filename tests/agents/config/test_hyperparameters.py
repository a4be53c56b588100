"""`hyperparameters=`, and the off value of each mechanism."""

import ast
import inspect
import math
import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from klr_rl import KLAC, KLPO, KLQ
from klr_rl.agents.config import hyperparameters as hyperparameters_module
from klr_rl.agents.config.hyperparameters import (
    KLACHyperparameters,
    KLPOHyperparameters,
    KLQHyperparameters,
)
from klr_rl.envs import ObserveReturn
from tests.agents.helpers import (
    ENV_IDS,
    UNIT_BOX,
    ToyEnv,
    build_agent,
    for_each_agent,
    record_random_log,
)
from tests.fixtures.write_fixtures import EXTRACTOR

AGENT_BY_CONFIG = {KLQHyperparameters: KLQ, KLACHyperparameters: KLAC, KLPOHyperparameters: KLPO}
# The off values whose comments are not literals.
DESCRIBED_OFF_VALUES = {
    "weight_decay": {"start": 0},
    "target_smoothing": {"start": 0},
    "rollout_size_range": (16, 16),
    "advantage_buffer_size": 32,
}


def read_off_values():
    """Those that the comments in config/hyperparameters.py state, and False for each Boolean."""
    source = inspect.getsource(hyperparameters_module)
    stated = re.findall(r"^    (\w+): .*#.*\b[Oo]ff: (\(.*?\)|[\w.]*\w)", source, re.MULTILINE)
    assert len(stated) == source.lower().count("off:")
    values = dict.fromkeys(re.findall(r"^    (\w+): bool =", source, re.MULTILINE), False)
    for name, text in stated:
        literal = text.replace("inf", "1e999")
        values[name] = DESCRIBED_OFF_VALUES.get(name) or ast.literal_eval(literal)
    return values


OFF_VALUES = read_off_values()
TABLE, TWO_ACTIONS = {"env": "CliffWalking-v1"}, {"env": "Reacher-v5"}
RISK, LARGE_RISK = {"lambda_s": -1.0}, {"lambda_s": 10.0}
NARROW_POLICY = {"policy_kwargs": {"net_arch": [8], "log_std_init": -4.0}}
CVAR = {"env": ObserveReturn(gym.make("CartPole-v1")), "cvar": 0.2}
MEMORY = {"policy": "MlpLstmPolicy"}
LOG = {"env": record_random_log(KLAC)}
SHORT_CLONING = {"cloning_update_range": (1, 1)}
CONTROLLER = {"baseline": lambda x: -x[:, 2:], "baseline_spread": 0.1}
NOISY = {"noise_threshold": 0, "td_variance_rate": 1}
# Where the defaults leave a mechanism inactive in a short run: settings and hyperparameters.
SETUPS = {
    "observation_clip": ({}, {"observation_clip": 1}),
    "observation_outlier_factor": ({}, {"observation_outlier_factor": 0.1}),
    "max_observation_sparsity": ({}, {"max_observation_sparsity": 0.5}),
    "reward_clip_factor": ({"env": "Pendulum-v1"}, {"reward_clip_factor": 0.5}),
    "use_factored_actions": ({"env": ToyEnv(UNIT_BOX, spaces.MultiBinary(2))}, {}),
    "use_rms_norm": ({}, {"use_rms_norm": True}),
    "one_hot_scale": (TABLE, {}),
    "use_inverse_time_feature": ({"horizon": 9}, {}),
    "log_std_range": ({"env": "Pendulum-v1"}, {"log_std_range": (-0.001, 0.001)}),
    "min_value_std": ({}, {"min_value_std": 100}),
    "weight_decay": ({}, {"weight_decay": {"start": 0.1}}),
    "max_soap_width": ({}, {"max_soap_width": 128}),
    "variance_exponent": ({}, {"variance_exponent": 1}),
    "target_smoothing": ({}, {"target_smoothing": {"start": 1}}),
    "noise_threshold": ({}, NOISY),
    "min_update_fraction": ({"train_freq": None, "gradient_steps": None}, NOISY),
    "noise_weight_decay": ({}, NOISY | {"noise_weight_decay": 1}),
    "mean_gradient_gain": ({}, NOISY),
    "reward_trace_decay": ({"env": "klr_rl/Underwriting-v0"}, {"reward_trace_decay": 0.5}),
    "min_support_ratio": (
        {"env": record_random_log(KLQ)},
        SHORT_CLONING | {"min_support_ratio": 1},
    ),
    "min_log_kl": (LOG, SHORT_CLONING | {"log_critic_warmup": 0}),
    "use_value_bound": ({"gamma": 0.1, "learning_rate": 0.1}, {}),
    "wait_for_reward": ({"env": "FrozenLake8x8-v1"}, {}),
    "max_unsearched_range": ({"env": "Pendulum-v1"}, {"max_unsearched_range": 0}),
    "extractor_learning_rate_scale": (EXTRACTOR, {}),
    "critic_warmup": ({"baseline": [0.3, 0.7]}, {}),
    "kl_proportional_gain": ({"target_kl": 0.1}, {}),
    "max_lambda_p": ({"target_kl": 0.1}, {"max_lambda_p": 0.01}),
    "exponent_clip": (LARGE_RISK, {"use_pivot": False}),
    "max_recorded_pairs": (TABLE | RISK, {}),
    "use_pivot": (RISK, {}),
    "error_exponent_range": (RISK, {"error_exponent_range": (0.01, 0.01)}),
    "reward_outlier_factor": ({}, {"reward_outlier_factor": 0.5}),
    **dict.fromkeys(
        ["threshold_range", "optimistic_episode_fraction"],
        (CVAR, {"optimistic_episode_fraction": 0.9}),
    ),
    **dict.fromkeys(["greedy_episode_fraction", "relabel_std"], (CVAR, {})),
    **dict.fromkeys(["max_sequence_length", "reward_dropout"], (MEMORY, {})),
    **dict.fromkeys(["log_critic_warmup", "log_pessimism"], (LOG, SHORT_CLONING)),
    "max_narrow_inputs": ({"policy_kwargs": None}, {"max_narrow_inputs": 3}),
    "min_exploration_std": (NARROW_POLICY, {"max_correlated_noise_updates": 0}),
    "use_action_gap_unit": ({"env": "klr_rl/Inventory-v0"}, {}),
    "max_tabular_states": (TABLE, {}),
    "final_exploration_rate": ({}, {"exploration_period": 1, "final_exploration_rate": 0.5}),
    "max_counted_pairs": (TABLE, {}),
    "min_bonus_jitter": (TABLE, {}),
    "pessimism_slope": (TWO_ACTIONS, {"pessimism_threshold": 0}),
    "max_correlated_noise_updates": ({"gamma": 0.5}, {}),
    "correlated_noise_extension": ({}, {"monitor_interval": 2, "value_std_ratios": (99, 0.03, 20)}),
    "rollout_size_range": (
        {"n_steps": None},
        {"rollout_size_range": (16, 64), "rollout_divisor": 1},
    ),
    "control_variate_shrinkage": (RISK, {}),
    "use_trace_cutting": (RISK, {}),
    "advantage_buffer_size": (RISK, {"max_advantage_passes": 2}),
    "advantage_learning_rate_scale": (RISK, {"max_advantage_passes": 2}),
}


def train_networks(cls, settings, hyperparameters):
    """The networks' tensors after a short run, as one vector, which must be finite."""
    agent = build_agent(cls, hyperparameters=hyperparameters, **settings).learn(96)
    vector = torch.cat([x.double().flatten() for x in agent.networks.state_dict().values()])
    assert vector.isfinite().all()
    assert np.isfinite(agent.values(agent.observation_space.sample())).all()
    return vector


@pytest.mark.parametrize("name", OFF_VALUES)
def test_off_value_changes_training(name):
    settings, active = SETUPS.get(name, ({}, {}))
    cls = next(cls for config, cls in AGENT_BY_CONFIG.items() if name in config.__struct_fields__)
    cls = KLAC if settings.get("env") in (ENV_IDS[KLAC], LOG["env"]) else cls
    cls = KLPO if name == "use_factored_actions" else cls
    disabled = train_networks(cls, settings, active | {name: OFF_VALUES[name]})
    assert not torch.equal(disabled, train_networks(cls, settings, active))


@pytest.mark.parametrize(("config", "cls"), AGENT_BY_CONFIG.items())
@pytest.mark.parametrize(
    "settings", [{}, {"lambda_s": -0.01, "horizon": 9}], ids=["neutral", "averse"]
)
def test_off_values_together_train_with_finite_results(config, cls, settings):
    values = {name: value for name, value in OFF_VALUES.items() if name in config.__struct_fields__}
    assert train_networks(cls, settings, values).any()


@for_each_agent
def test_override_changes_only_named_hyperparameter(cls):
    preset = build_agent(cls).settings.get_hyperparameters()
    agent = build_agent(cls, hyperparameters={"popart_rate": 0.125})
    assert agent.settings.get_hyperparameters() == preset | {"popart_rate": 0.125} != preset


@pytest.mark.parametrize(
    ("cls", "hyperparameters", "message"),
    [
        (KLQ, {"popart_rat": 0.1}, "did you mean 'popart_rate'"),
        (KLQ, {"policy_delay": 1}, "unknown hyperparameter 'policy_delay'"),
        (KLQ, {"popart_rate": 2}, "popart_rate=2"),
        (KLQ, {"popart_rate": math.nan}, "popart_rate=nan"),
        (KLQ, {"use_double_q": "maybe"}, "use_double_q='maybe'"),
        (KLQ, {"weight_decay": {"strat": 0}}, "weight_decay.*strat"),
        (KLAC, {"policy_delay": 0}, "policy_delay=0"),
        (KLAC, {"critic_activation": "Relu"}, "'Relu'"),
        (KLPO, {"rollout_size_range": [16]}, "rollout_size_range"),
        (KLPO, [("popart_rate", 0.1)], "must be a mapping"),
    ],
)
def test_invalid_hyperparameter_is_rejected(cls, hyperparameters, message):
    with pytest.raises(ValueError, match=message):
        build_agent(cls, hyperparameters=hyperparameters)
