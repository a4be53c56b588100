"""How often the final agent is within 10% of its run's best, measured from random actions' score.

OMP_NUM_THREADS=1 python experiments/stability.py [TASK ...]
"""

from algorithms import set_up_agent
from equal_steps import measure_random_score
from harness import parse_options, print_table, run_cases
from race import Curve, train_curve

BUDGETS = {
    "Pendulum-v1": {"KLAC": 8000, "KLPO": 80_000},
    "CartPole-v1": {"KLQ": 20_000, "KLPO": 40_000},
    "Acrobot-v1": {"KLQ": 20_000, "KLPO": 50_000},
    "MountainCarContinuous-v0": {"KLAC": 12_000},
    "InvertedPendulum-v5": {"KLAC": 8000, "KLPO": 40_000},
    "InvertedDoublePendulum-v5": {"KLAC": 20_000},
    "Reacher-v5": {"KLAC": 15_000, "KLPO": 60_000},
}


def measure_curve(task: str, name: str, seed: int) -> Curve:
    build, make = set_up_agent(task, "klr", name)
    return train_curve(build(seed=seed), make, BUDGETS[task][name], 5, 10)


if __name__ == "__main__":
    args, rows = parse_options(__doc__, BUDGETS), []
    cases = [(measure_curve, {"task": t, "name": name}) for t in args.parts for name in BUDGETS[t]]
    for (_, case), curves in zip(cases, run_cases(cases, args), strict=True):
        floor = measure_random_score(case["task"])
        gains = [[score - floor for _, score in curve] for curve in curves]
        count = sum(x[-1] >= 0.9 * max(x) > 0 for x in gains)
        rows.append([*case.values(), f"{count} of {len(curves)}"])
    print_table(["Task", "Agent", "Runs that end within 10% of their best"], rows)
