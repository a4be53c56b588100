"""Fine-tune SB3's SAC and PPO on a longer pendulum, beside their own continued training.

OMP_NUM_THREADS=1 python experiments/fine_tune.py
"""

from typing import Any

import numpy as np
from harness import parse_options, print_table, run_cases
from matplotlib.figure import Figure
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env

from klr_rl import KLAC, KLPO
from klr_rl.envs import make_env
from klr_rl.experiments.evaluation import Evaluator

POINTS = 8
SMALL = {"policy_kwargs": {"net_arch": [64, 64]}, "batch_size": 128, "device": "cpu"}
# The peer, its settings, its steps before the change, our agent, the steps after, and environments.
PAIRS: dict[str, tuple[Any, dict[str, Any], int, Any, int, int]] = {
    "SAC": (SAC, {"learning_rate": 3e-3, "tau": 0.02, "gamma": 0.98}, 3500, KLAC, 12_000, 1),
    "PPO": (PPO, {"learning_rate": 2e-3, "gamma": 0.9, "n_steps": 256}, 45_056, KLPO, 49_152, 8),
}


def make_shifted_env() -> Any:
    return make_env("Pendulum-v1", ShiftParameters={"l": 1.5})


def fine_tune(peer: str, budget: float, seed: int) -> dict[str, Any]:
    algorithm, settings, before, ours, after, n_envs = PAIRS[peer]
    model = algorithm(
        "MlpPolicy", make_vec_env("Pendulum-v1", n_envs), seed=seed, **SMALL, **settings
    )
    model.learn(before).set_env(make_vec_env(make_shifted_env, n_envs, seed=seed))
    agent = ours(
        "MlpPolicy",
        make_vec_env(make_shifted_env, n_envs),
        baseline=model,
        target_kl=budget,
        gamma=model.gamma,
        seed=seed,
    )
    evaluator, result = Evaluator(make_shifted_env), {"ours": [], "peer": [], "kl": []}
    for point in range(POINTS + 1):
        for name, learner in (("ours", agent), ("peer", model)):
            if point:
                learner.learn(after // POINTS, reset_num_timesteps=False)
            result[name].append(float(evaluator.play(learner, 60).returns.mean()))
        result["kl"].append(agent.diagnostics().get("kl/baseline", 0.0))
    return result


def format_summary(curves: np.ndarray) -> str:
    worst_fall = ((curves[:, :1] - curves) / np.abs(curves[:, :1])).max()
    higher = (curves[:, -1] > curves[:, 0]).sum()
    return f"{curves[:, -1].mean():.0f} | {worst_fall:.0%} | {higher} of {len(curves)}"


if __name__ == "__main__":
    args = parse_options(__doc__, PAIRS, budget=0.3)
    figure, rows = Figure(figsize=(9, 3.4), layout="constrained"), []
    all_results = run_cases(
        [(fine_tune, {"peer": peer, "budget": args.budget}) for peer in args.parts], args
    )
    for peer, results, axes in zip(args.parts, all_results, figure.subplots(1, 2), strict=False):
        ours, after = PAIRS[peer][3].__name__, PAIRS[peer][4]
        divergence = np.mean([result["kl"][-POINTS // 2 :] for result in results], axis=1)
        for name, label, color in [
            ("ours", f"{ours} from {peer}", "#0072B2"),
            ("peer", f"{peer}, continued", "#D55E00"),
        ]:
            curves, steps = (
                np.array([result[name] for result in results]),
                np.linspace(0, after, POINTS + 1),
            )
            axes.plot(steps, curves.mean(axis=0), color=color, label=label)
            axes.fill_between(
                steps, curves.min(axis=0), curves.max(axis=0), color=color, alpha=0.15, lw=0
            )
            kl = (
                f"{divergence.mean():.2f} ({divergence.min():.2f} to {divergence.max():.2f})"
                if name == "ours"
                else ""
            )
            rows.append([label, f"{curves[:, 0].mean():.0f}", format_summary(curves), kl])
        axes.set(xlabel="Steps on the longer pendulum", ylabel="Return")
        axes.legend(frameon=False)
    figure.savefig(args.out / "fine_tune.png", dpi=110)
    print_table(
        [
            "Learner",
            "Start",
            "End",
            "Worst fall",
            "Seeds that end higher",
            f"KL (budget {args.budget})",
        ],
        rows,
    )
