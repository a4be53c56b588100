"""KLAC's defaults on MuJoCo after 100,000 steps, beside the best published score at that budget.

OMP_NUM_THREADS=1 python experiments/large_tasks.py [TASK ...] [--steps N] [--lambda-s X]
"""

from functools import partial
from typing import Any

import numpy as np
from harness import parse_options, print_table, run_cases
from race import Curve, train_curve

from klr_rl import KLAC
from klr_rl.envs import make_env

# On v4, from FlashSAC (HalfCheetah, Humanoid), XQC (Hopper), DR.Q (Walker2d) and SimbaV2 (Ant).
PUBLISHED = {"HalfCheetah": 9815, "Hopper": 2828, "Walker2d": 4151, "Ant": 3881, "Humanoid": 6138}


def measure_curve(task: str, steps: int, **settings: Any) -> Curve:
    agent = KLAC("MlpPolicy", f"{task}-v5", device="cpu", **settings)
    return train_curve(agent, partial(make_env, f"{task}-v5"), steps, 10, 10)


if __name__ == "__main__":
    args, rows = parse_options(__doc__, PUBLISHED, seeds=3, steps=100_000, lambda_s=0.0), []
    shared = {"steps": args.steps, "lambda_s": args.lambda_s}
    cases = [(measure_curve, {"task": task} | shared) for task in args.parts]
    for task, curves in zip(args.parts, run_cases(cases, args), strict=True):
        seconds, scores = np.mean(curves, axis=0).T
        cells = [f"{x:,.0f}" for x in (scores[0], scores[4], scores[-1], PUBLISHED[task])]
        cells.insert(3, "; ".join(f"{curve[-1][1]:,.0f}" for curve in curves))
        rows.append(
            [task, *cells, f"{scores[-1] / PUBLISHED[task]:.0%}", f"{seconds[-1] / 60:.1f}"]
        )
    header = ["Task", "At a tenth", "At half", "Final", "By seed", "Best published"]
    print_table([*header, "Fraction", "CPU minutes"], rows)
