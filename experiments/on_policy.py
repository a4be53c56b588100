"""KLPO against PPO with RL Zoo's settings on MuJoCo, at equal steps.

OMP_NUM_THREADS=1 python experiments/on_policy.py [TASK ...]
"""

from algorithms import set_up_agent
from equal_steps import MAX_STEPS
from harness import parse_options, print_table, run_cases
from large_tasks import PUBLISHED
from race import COLUMNS, Curve, format_race, train_curve


def measure_curve(task: str, library: str, seed: int) -> Curve:
    build, make = set_up_agent(f"{task}-v5", library, "KLPO" if library == "klr" else "PPO")
    return train_curve(build(seed=seed), make, MAX_STEPS, 8 if library == "klr" else 1, 10)


if __name__ == "__main__":
    args, rows = parse_options(__doc__, PUBLISHED, seeds=3), []
    for task in args.parts:
        cases = [(measure_curve, {"task": task, "library": x}) for x in ("sb3", "klr")]
        rows.append([task, *format_race(*run_cases(cases, args))])
    print_table(["Task", *COLUMNS], rows)
