"""Each mechanism turned off, on a task where it should matter. Cells are: mean ± standard error.

OMP_NUM_THREADS=1 python experiments/ablation.py [TASK ...]

The results determine defaults, so the runs have tuning seeds.
"""

import time
from functools import partial
from math import inf
from typing import Any

import numpy as np
from accuracy import measure_control, measure_lqg, measure_pixels, measure_tabular
from harness import parse_options, print_table, run_cases
from memory import measure_tiger
from risk_benchmark import measure_task
from stable_baselines3.common.env_util import make_vec_env

from klr_rl import KLAC, KLQ, solve
from klr_rl.agents.config.registry import get_agent_class
from klr_rl.envs import make_env
from klr_rl.experiments.evaluation import play

EVALUATION_COUNT = 5
NO_MM = {"lambda_mm": inf}
# The other off values are hyperparameters.
KEYWORDS = {"lambda_mm", "learning_rate", "tau", "batch_size", "policy_kwargs"}


def measure_curve(env: str, agent: str, steps: int, **settings: Any) -> dict[str, float]:
    """The mean return over evenly spaced evaluations, which is higher if learning is faster."""
    envs, returns = make_vec_env(env, 8 if agent == "KLPO" else 1), []
    model, started = get_agent_class(agent)("MlpPolicy", envs, **settings), time.process_time()
    for _ in range(EVALUATION_COUNT):
        model.learn(steps // EVALUATION_COUNT, reset_num_timesteps=False)
        returns.append(play(model, lambda: make_env(env), 6).returns.mean())
    return {"return": float(np.mean(returns)), "seconds": time.process_time() - started}


def measure_divergent(**keywords: Any) -> dict[str, float]:
    """`measure_tabular`, with an infinite error for a run whose values overflow."""
    try:
        return measure_tabular(**keywords)
    except ValueError as error:
        if "NaN" not in str(error):
            raise
        return {"mean_error": inf}


def measure_horizon(steps: int, **settings: Any) -> dict[str, float]:
    """Q's rms error over all steps of a long horizon, as a fraction of its range."""
    env = make_env("klr_rl/RandomTable-v0", seed=7, exploring_starts=True, max_episode_steps=100)
    problem: dict[str, Any] = {"gamma": 0.9, "lambda_p": 2.0, "horizon": 100}
    exact, agent = solve(env, **problem).q, KLQ("MlpPolicy", env, **problem, **settings)
    agent.learn(steps)
    errors = [agent.q_values(np.arange(len(q)), step=step) - q for step, q in enumerate(exact)]
    return {"error": float(np.mean(np.square(errors)) ** 0.5 / np.ptp(exact))}


def measure_fine_tuning(steps: int, **settings: Any) -> dict[str, float]:
    """The largest fall below the baseline's return, as a fraction of the return then."""
    make = partial(make_env, "Pendulum-v1")
    baseline = KLAC("MlpPolicy", make(), seed=settings["seed"]).learn(3000)
    agent = KLAC("MlpPolicy", make(), baseline=baseline, target_kl=0.3, **settings)
    returns = [play(agent, make, 20).returns.mean()]
    for _ in range(steps // 500):
        agent.learn(500, reset_num_timesteps=False)
        returns.append(play(agent, make, 20).returns.mean())
    return {"fall": 1 - returns[0] / min(returns)}


# The function, its keywords, the metric and its format, and the off values.
TASKS: dict[str, tuple[Any, dict[str, Any], str, str, list[dict[str, Any]]]] = {
    "CartPole": (
        measure_curve,
        {"env": "CartPole-v1", "agent": "KLQ", "steps": 8000},
        "return",
        ".0f",
        [
            NO_MM,
            {"normalize_observations": False},
            {"use_rms_norm": False},
            {"ema_fraction": 0},
            {"use_double_q": False},
            {"policy_loss_weight": 1, "log_ratio_floor": 30},
        ],
    ),
    "CartPole-V": (
        measure_control,
        {"env": "CartPole-v1", "agent": "KLQ", "steps": 8000},
        "value",
        ".0f",
        [{"use_value_bound": False}],
    ),
    "CartPole-averse": (
        measure_control,
        {"env": "CartPole-v1", "agent": "KLQ", "steps": 16_000, "lambda_s": -1},
        "return",
        ".0f",
        [{"max_input_rescale": 0}],
    ),
    "Acrobot-V": (
        measure_control,
        {"env": "Acrobot-v1", "agent": "KLQ", "steps": 12_000, "lambda_s": -1},
        "value",
        ".0f",
        [{"use_pivot": False}, {"error_exponent_range": (1e9, 1e9)}],
    ),
    "MountainCar": (
        measure_curve,
        {"env": "MountainCarContinuous-v0", "agent": "KLAC", "steps": 12_000},
        "return",
        ".0f",
        [NO_MM, {"max_correlated_noise_updates": 0}, {"correlated_noise_extension": 0}],
    ),
    "Acrobot": (
        measure_curve,
        {"env": "Acrobot-v1", "agent": "KLPO", "steps": 40_000},
        "return",
        ".0f",
        [
            NO_MM,
            {"rollout_size_range": (4096, 4096)},
        ],
    ),
    "Cliff": (
        measure_divergent,
        {"table": "Slippery Cliff", "agent": "KLQ", "steps": 50_000, "lambda_s": -10},
        "mean_error",
        ".1%",
        [{"max_recorded_pairs": 0}, {"exponent_clip": inf}],
    ),
    "CartPole×100": (
        measure_control,
        {"env": "CartPole-v1", "agent": "KLQ", "steps": 8000, "scale": 100.0},
        "return",
        ".0f",
        [{"popart_rate": 0}],
    ),
    "FrozenLake": (
        measure_tabular,
        {"table": "FrozenLake", "agent": "KLQ", "steps": 50_000, "lambda_s": -3},
        "mean_error",
        ".2%",
        [{"one_hot_scale": 1}, {"batch_size": 128}],
    ),
    "FrozenLake8x8": (
        measure_curve,
        {"env": "FrozenLake8x8-v1", "agent": "KLQ", "steps": 20_000},
        "return",
        ".2f",
        [
            {"max_counted_pairs": 0},
            {"final_exploration_rate": 0, "exploration_period": 1},
            {"wait_for_reward": False},
        ],
    ),
    "Portfolio": (
        measure_task,
        {"task": "Portfolio", "agent": "KLAC", "steps": 20_000, "gamma": 0.9, "lambda_s": -0.5},
        "regret",
        ".0%",
        [{"noise_threshold": inf}, {"weight_decay": {"start": 0}, "noise_weight_decay": 0}],
    ),
    "Cliff-KLPO": (
        measure_tabular,
        {"table": "Slippery Cliff", "agent": "KLPO", "steps": 100_000, "lambda_s": -0.1},
        "mean_error",
        ".1%",
        [
            {"control_variate_shrinkage": 0},
            {"use_trace_cutting": False},
            {"advantage_buffer_size": 2048},
        ],
    ),
    "Hopper": (
        measure_curve,
        {"env": "Hopper-v5", "agent": "KLAC", "steps": 40_000},
        "return",
        ".0f",
        [{"recency_bias_exponent": 1}, {"pessimism_slope": 0}],
    ),
    "LQG": (
        measure_lqg,
        {"system": "Double integrator", "fraction": 1 / 3, "steps": 15_000},
        "value",
        ".1%",
        [{"reward_outlier_factor": inf}],
    ),
    "LQG-1D": (
        measure_lqg,
        {"system": "1-D", "fraction": 1 / 3, "steps": 12_000},
        "gain",
        ".3f",
        [{"tau": 0.05}],
    ),
    "Pendulum": (
        measure_curve,
        {"env": "Pendulum-v1", "agent": "KLAC", "steps": 3000},
        "seconds",
        ".1f",
        [{"block_size": 1}, {"policy_delay": 1}],
    ),
    "Pendulum-return": (
        measure_curve,
        {"env": "Pendulum-v1", "agent": "KLAC", "steps": 3000},
        "return",
        ".0f",
        [NO_MM],
    ),
    "Pendulum-final": (
        measure_control,
        {"env": "Pendulum-v1", "agent": "KLAC", "steps": 8000},
        "return",
        ".0f",
        [{"use_rms_norm": True}],
    ),
    "Pendulum-KLPO": (
        measure_curve,
        {"env": "Pendulum-v1", "agent": "KLPO", "steps": 50_000},
        "return",
        ".0f",
        [NO_MM],
    ),
    "Pendulum-inf": (
        measure_control,
        {"env": "Pendulum-v1", "agent": "KLAC", "steps": 4000, "lambda_p": inf},
        "return",
        ".0f",
        [{"proximal_std": 0}],
    ),
    "Throttle-inf": (
        measure_task,
        {
            "task": "Throttle",
            "agent": "KLAC",
            "steps": 8000,
            "gamma": 0.9,
            "lambda_p": inf,
            "lambda_s": -0.08,
        },
        "regret",
        ".0%",
        [{"min_exploration_std": 0}],
    ),
    "Acrobot-neutral": (
        measure_control,
        {"env": "Acrobot-v1", "agent": "KLQ", "steps": 8000},
        "value",
        ".0f",
        [{"use_unregularized_critic": False}],
    ),
    "Random-table": (
        measure_tabular,
        {"table": "Random table", "agent": "KLQ", "steps": 50_000, "lambda_s": -1},
        "mean_error",
        ".1%",
        [{"learning_rate": 1e-3}, {"policy_kwargs": {"activation_fn": "ReLU"}}],
    ),
    "Horizon": (
        measure_horizon,
        {"steps": 20_000},
        "error",
        ".1%",
        [{"use_inverse_time_feature": False}],
    ),
    "Fine-tuning": (measure_fine_tuning, {"steps": 5000}, "fall", ".0%", [{"critic_warmup": 0}]),
    "Throttle-seeking": (
        measure_task,
        {"task": "Throttle", "agent": "KLAC", "steps": 30_000, "gamma": 0.9, "lambda_s": 0.08},
        "gain_fraction",
        ".0%",
        [{"kl_integral_gain": 0, "kl_proportional_gain": 0}],
    ),
    "Inventory": (
        measure_task,
        {"task": "Inventory", "agent": "KLQ", "steps": 20_000, "gamma": 0.95, "lambda_s": -0.06},
        "gain_fraction",
        ".1%",
        [{"lambda_p_schedule": {"start": 1.5}}],
    ),
    "FrozenLake8x8-KLPO": (
        measure_curve,
        {"env": "FrozenLake8x8-v1", "agent": "KLPO", "steps": 40_000},
        "seconds",
        ".1f",
        [{"wait_for_reward": False}],
    ),
    "HalfCheetah": (
        measure_control,
        {"env": "HalfCheetah-v5", "agent": "KLAC", "steps": 25_000},
        "return",
        ".0f",
        [{"target_smoothing": {"start": 0}}, {"max_soap_width": 0}],
    ),
    "Pixels": (
        measure_pixels,
        {"steps": 4000, "lambda_s": 0},
        "error",
        ".1%",
        [{"extractor_learning_rate_scale": 1}],
    ),
    "Tiger": (
        measure_tiger,
        {"agent": "KLQ", "steps": 60_000},
        "error",
        "+.0%",
        [{"use_action_gap_unit": False}, {"sharpening_period": inf}],
    ),
    "Underwriting": (
        measure_task,
        {"task": "Underwriting", "agent": "KLQ", "gamma": 0.9, "lambda_s": -0.2},
        "gain_fraction",
        ".1%",
        [NO_MM, {"mean_gradient_gain": 0}],
    ),
}


def convert_to_keywords(values: dict[str, Any]) -> dict[str, Any]:
    keywords = {key: value for key, value in values.items() if key in KEYWORDS}
    return keywords | {"hyperparameters": {k: v for k, v in values.items() if k not in KEYWORDS}}


def format_mean(values: list[float], spec: str) -> str:
    return f"{np.mean(values):{spec}} ± {np.std(values, ddof=1) / len(values) ** 0.5:{spec}}"


if __name__ == "__main__":
    args, rows = parse_options(__doc__, TASKS, first_seed=1), []
    for name in args.parts:
        function, keywords, metric, spec, variants = TASKS[name]
        cases = [(function, keywords | convert_to_keywords(values)) for values in [{}, *variants]]
        results = run_cases(cases, args)
        default, *cells = (format_mean([x[metric] for x in seeds], spec) for seeds in results)
        for values, cell in zip(variants, cells, strict=True):
            label = ", ".join(f"`{key}={value}`" for key, value in values.items())
            rows.append([label, name, metric, default, cell])
    print_table(["Off value", "Task", "Metric", "Default", "Off"], rows)
