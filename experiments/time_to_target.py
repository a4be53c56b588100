"""Seconds of training to a target score, beside SB3 and SBX. Figures are medians.

    python experiments/time_to_target.py [TASK ...] [--peers tqc,simba] [--cutoff 600] [--ratio 4]

Each run has a fresh process. The clock covers building the agent and any compilation, but not
evaluation. Imports after Gymnasium's are timed apart. A run that is cut off counts as "> cutoff".
With `--ratio`, a peer is cut off at that multiple of the median of ours, and its last seeds are
skipped once most are cut off.
"""

import argparse
import importlib
import time
from collections.abc import Iterator
from math import ceil, inf
from typing import Any

from algorithms import COUNTERPARTS, dispatch_by_library, import_algorithm, set_up_agent
from harness import parse_options, print_table, run_cases

# The target, the steps between evaluations, and our off-policy agent.
TASKS = {
    "Pendulum-v1": (-200, 250, "KLAC"),
    "CartPole-v1": (475, 1024, "KLQ"),
    "Acrobot-v1": (-100, 1024, "KLQ"),
    "MountainCarContinuous-v0": (90, 2000, "KLAC"),
    "LunarLander-v3": (200, 5000, "KLQ"),
    "LunarLanderContinuous-v3": (200, 2500, "KLAC"),
    "HalfCheetah-v5": (4000, 5000, "KLAC"),
    "Hopper-v5": (1500, 5000, "KLAC"),
    "Walker2d-v5": (2000, 5000, "KLAC"),
    # The defaults were never tuned on these.
    "Ant-v5": (1200, 5000, "KLAC"),
    "Humanoid-v5": (800, 5000, "KLAC"),
    "InvertedDoublePendulum-v5": (9100, 2000, "KLAC"),
    "Reacher-v5": (-5, 1000, "KLAC"),
}
# Our network, batch and first learning rate, on top of RL Zoo's other settings.
SMALL = {"policy_kwargs": {"net_arch": [64, 64]}, "batch_size": 128}
OUR_RATES = {
    "SAC": {"learning_rate": 4e-3, "tau": 0.05},
    "DQN": {"learning_rate": 2e-3},
    "PPO": {"learning_rate": 2e-3},
}
SIMBA = {  # Lee et al., arXiv 2410.09754, at the size that SBX recommends.
    "policy": "SimbaPolicy",
    "policy_kwargs": {"net_arch": {"pi": [128], "qf": [256, 256]}},
    "normalize": {"norm_reward": False},
}
PEERS = ("sb3-zoo", "sb3-small", "sbx-zoo", "sbx-small", "crossq", "tqc", "simba")
SAC_VARIANTS = {"crossq": "CrossQ", "tqc": "TQC", "simba": "SAC"}  # SBX's.
ZOO_STEPS = {"CartPole-v1": {"DQN": 50_000}}  # Schedules run over the Zoo's budget.


@dispatch_by_library
def measure_time_to_target(
    task: str, library: str, name: str, changes: Any, cutoff: float, seed: int
) -> dict[str, Any]:
    importlib.import_module("gymnasium")  # A forked worker has it already, and SBX's does not.
    started = time.perf_counter()
    import_algorithm(library, name)
    imports = time.perf_counter() - started
    from klr_rl.experiments.evaluation import Evaluator
    from klr_rl.experiments.jobs.budget import Stopwatch

    target, interval, _ = TASKS[task]
    build, make_env = set_up_agent(task, library, name, **changes)
    evaluator, result = Evaluator(make_env), {"seconds": inf, "imports": imports}
    stopwatch, evaluation_steps = Stopwatch(), [interval]
    agent = build(seed=seed)

    def should_continue(*_: Any) -> bool:
        if agent.num_timesteps < evaluation_steps[-1]:
            return stopwatch.read("wall") < cutoff
        evaluation_steps.append(evaluation_steps[-1] + interval)
        with stopwatch.pause() as clock:
            # Three episodes first, to spare most of the full evaluations.
            is_near = evaluator.play(agent, 3, seed=0).returns.max() >= target - 0.2 * abs(target)
            if is_near and evaluator.play(agent, 20).returns.mean() >= target:
                result.update(seconds=clock["wall"], steps=agent.num_timesteps)
        return result["seconds"] == inf

    classic = task in list(TASKS)[:3] or name == "DQN"
    agent.learn(
        ZOO_STEPS.get(task, {}).get(name, 100_000 if classic else 1_000_000), should_continue
    )
    return result


def run_seeds(args: argparse.Namespace, **case: Any) -> list[dict[str, Any]]:
    if args.ratio and case["library"] != "klr":
        majority = argparse.Namespace(**vars(args) | {"seeds": args.seeds // 2 + 1})
        (results,) = run_cases([(measure_time_to_target, case)], majority)
        if all(result["seconds"] == inf for result in results):  # That settles the median.
            return results
    return run_cases([(measure_time_to_target, case)], args)[0]


def get_median(results: list[dict[str, Any]], key: str) -> float:
    return sorted(result.get(key, inf) for result in results)[len(results) // 2]


def format_row(task: str, label: str, results: list[dict[str, Any]], cutoff: float) -> list[str]:
    reached = sorted(result["seconds"] for result in results if result["seconds"] < inf)
    seconds, steps = get_median(results, "seconds"), get_median(results, "steps")
    return [
        task,
        label,
        f"{seconds:.1f}" if seconds < inf else f"> {cutoff:g}",
        f"{len(reached)} of {len(results)}",
        f"{reached[0]:.1f} to {reached[-1]:.1f}" if reached else "",
        f"{steps:,}" if steps < inf else "",
        f"{get_median(results, 'imports'):.1f}",
    ]


def iterate_rows(task: str, args: argparse.Namespace) -> Iterator[list[str]]:
    on_policy = ["KLPO"] if task in ("CartPole-v1", "Acrobot-v1") else []
    for name in [TASKS[task][2], *on_policy]:
        case = {"task": task, "name": name, "changes": {}, "cutoff": args.cutoff}
        ours = run_seeds(args, **case, library="klr")
        yield format_row(task, name, ours, args.cutoff)
        if args.ratio:
            case["cutoff"] = ceil(min(args.ratio * get_median(ours, "seconds"), args.cutoff))
        for peer in filter(None, args.peers.split(",")):
            if peer in SAC_VARIANTS and name != "KLAC":
                continue
            case["name"] = algorithm = SAC_VARIANTS.get(peer, COUNTERPARTS[name])
            case["changes"] = SIMBA if peer == "simba" else {}
            if peer.endswith("small"):
                case["changes"] = SMALL | OUR_RATES[algorithm]
            results = run_seeds(args, **case, library="sb3" if "sb3" in peer else "sbx")
            yield format_row(task, f"{algorithm}, {peer}", results, case["cutoff"])


if __name__ == "__main__":
    arguments = parse_options(
        __doc__, TASKS, jobs=1, peers=",".join(PEERS), cutoff=1200.0, ratio=0.0
    )
    print_table(
        ["Task", "Agent", "Seconds", "Seeds that reached it", "Their range", "Steps", "Imports"],
        [cells for task in arguments.parts for cells in iterate_rows(task, arguments)],
    )
